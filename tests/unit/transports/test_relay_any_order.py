"""Random orders of writes, ends, slow readers, silent links, drains and exits, through the relay.

Whatever the order:

- the bytes received are a prefix of those sent, and a clean end means all of them, in both directions;
- a clean close delivers every byte to a pod that reads to the end, and waits until the pod has them;
- nothing arrives whose sender was told that nothing had reached the app;
- nothing arrives of a connection that began and was given up while the link was silent;
- a connection that nothing disturbed does not fail;
- nothing waits for ever, and the relays are left with no connection and their whole budget.
"""

import contextlib
import itertools

import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ends import LOUD, End, is_prefix
from tests.support.relay_scene import by_relay, far_clients, open_relay_scene, reset

CONNECTIONS = 3
# The limits of docs/relay.md, in seconds. A link is back this soon after an outage has ended.
RECOVERY = 20
# An upload waits at least this long for a pod that reads nothing.
DELIVERY = 20
TIME_TO_END = 400
# More than a pod's socket holds.
POD_BUFFER = 400_000


class Connection:
    """Each has a port of its own, by which its pod knows it, and a client process of its own if `exits`."""

    def __init__(self, scene, number, by_listener, exits):
        self.scene, self.by_listener, self.exits = scene, by_listener, exits
        self.client, self.pod = End(f"client {number}"), End(f"pod {number}")
        self.is_disturbed = self.has_reached_the_pod = self.must_not_arrive = False
        self.unread_at_close = 0
        self.silent_links = None
        """If it began on a silent link: how many links there had been by then."""

    async def serve(self, stream):
        if self.has_reached_the_pod:  # it has moved, which only a connection that sent nothing may do
            assert not self.pod.received, "it arrived twice"
            await reset(stream)
            return
        self.has_reached_the_pod = True
        await self.pod.run(stream)
        self.pod.done.set()
        if self.pod.ending != "close":
            await reset(stream)

    async def use(self, cluster, port):
        try:
            await self._use(cluster, port)
        except LOUD as error:  # closing a local port reports an upload that was lost
            self.client.error = self.client.error or error
        self.client.done.set()

    async def _use(self, cluster, port):
        async with contextlib.AsyncExitStack() as stack:
            try:
                if self.exits:
                    cluster = await stack.enter_async_context(self.scene.connect())
                if self.by_listener:
                    local = await stack.enter_async_context(cluster.forward_tcp(by_relay(port)))
                    stream = await trio.open_tcp_stream(local.host, local.port)
                else:
                    stream = await cluster.open_stream(by_relay(port))
                await self.client.run(stream)
                if self.client.ending == "close":
                    await stream.aclose()
                    self.unread_at_close = len(self.client.sent) - len(self.pod.received)
                else:
                    await reset(stream) if self.by_listener else stream.abort()
                    # A listener does not read from a client that has half-closed, or is held back.
                    is_read = self.client.half_closed_at is None and len(self.client.sent) < 60_000
                    is_noticed = is_read or not self.by_listener
                    self.must_not_arrive = self.silent_links == self.scene.links and is_noticed
            except LOUD as error:
                self.client.error = self.client.error or error
            if not self.exits:
                self.client.done.set()
                await trio.sleep_forever()
            await trio.sleep(0.001)  # so that a listener has accepted it

    def check(self):
        client, pod = self.client, self.pod
        for sender, receiver in ((client, pod), (pod, client)):
            assert is_prefix(receiver.received, sender.sent)
            # A kernel tells of a reset only once, so a reader finds an end if its writer was the one told.
            if receiver.saw_end and not receiver.error:
                assert len(receiver.received) == len(sender.sent), "a cut stream passed for a whole one"
                assert sender.ending == "close" or sender.half_closed_at is not None, "nobody ended it"
        if self.must_not_arrive or not getattr(client.error, "may_have_arrived", True):
            assert not pod.received, "what had failed arrived"
        pod_read_on = pod.ending in (None, "close") and (pod.saw_end or pod.error or not pod.ending)
        if client.ending != "close" or not pod_read_on:
            return
        was_prompt = pod.paused_at is None or pod.resumed_at - pod.paused_at < DELIVERY
        is_calm = was_prompt and not self.is_disturbed
        # A socket that has closed answers the pod's bytes with a reset, which destroys its own upload.
        is_safe = is_calm and (client.saw_end or not pod.sent)
        if not client.error and (is_safe or not self.by_listener):
            assert len(pod.received) == len(client.sent), "an upload was lost"
        if not (client.error or self.by_listener):
            assert self.unread_at_close < POD_BUFFER, "closing returned while the upload was on its way"
        if is_safe:
            assert not client.error, "it failed for no reason"


class World:
    def __init__(self, scene, cluster, nursery):
        self.scene, self.cluster, self.nursery = scene, cluster, nursery
        self.pod_ip = scene.add_pod("web-0")
        self.connections, self.slots = [], {}
        self.unsettled_until, self.silent_links = 0, None
        self.is_rolling = False

    async def step(self, verb, *arguments):
        if verb in ("client", "pod"):
            slot, style, order = arguments
            if slot not in self.slots or (verb == "client" and self.slots[slot].client.done.is_set()):
                self.slots[slot] = await self._connect(*style)
            getattr(self.slots[slot], verb).tell(*order)
        elif verb == "tick":
            await trio.sleep(*arguments)
        elif verb == "cut":
            self.scene.api.cut_connections()
        elif verb == "silence":
            await trio.sleep(0.001)
            self.scene.silence(*arguments)
            self.silent_links = self.scene.links
            if arguments[0]:  # one silent link delays a connection, and a longer outage may time it out
                self._disturb(arguments[0] + RECOVERY)
        elif not self.is_rolling:
            self.is_rolling = True
            self.nursery.start_soon(self._roll, *arguments)

    async def _roll(self, drain_seconds):
        started = trio.current_time()
        await self.scene.roll_relay(drain_seconds)
        if trio.current_time() >= started + drain_seconds:
            self._disturb(RECOVERY)
        self.is_rolling = False

    def _disturb(self, seconds):
        self.unsettled_until = max(self.unsettled_until, trio.current_time() + seconds)
        for connection in self.connections:
            connection.is_disturbed = True

    async def _connect(self, by_listener, exits, is_refused):
        connection = Connection(self.scene, len(self.connections), by_listener, exits)
        connection.is_disturbed = is_refused or trio.current_time() < self.unsettled_until
        connection.silent_links = self.silent_links
        port = 1 if is_refused else await self.scene.listen(self.pod_ip, connection.serve)
        self.connections.append(connection)
        self.nursery.start_soon(connection.use, self.cluster, port)
        return connection

    async def finish(self):
        for connection in self.connections:
            for end in (connection.client, connection.pod):
                end.tell("resume")
                end.tell("half-close")
                end.tell("read to the end")
                end.tell("close")
        with trio.fail_after(TIME_TO_END):
            for connection in self.connections:
                await connection.client.done.wait()
            await trio.sleep(RECOVERY)
            await trio.sleep_until(self.unsettled_until)
            for connection in self.connections:
                if connection.has_reached_the_pod:
                    await connection.pod.done.wait()
            while any(relay.connections for relay in self.scene.relays):  # noqa: ASYNC110
                await trio.sleep(1)


async def _keep_linked(cluster, task_status):
    async with cluster.forward_tcp(by_relay(1)):
        task_status.started()
        await trio.sleep_forever()


async def play(steps):
    async with open_relay_scene() as scene, scene.connect() as cluster, trio.open_nursery() as nursery:
        world = World(scene, cluster, nursery)
        await nursery.start(_keep_linked, cluster)
        for step in steps:
            await world.step(*step)
        await world.finish()
        for connection in world.connections:
            connection.check()
        await trio.sleep(4)  # for idle windows to shrink
        assert scene.relays[-1].budget.used == 0
        nursery.cancel_scope.cancel()


SMALL = [("send", 1, 1), ("send", 1000, 1), ("send", 100, 60)]
LARGE = [("send", 600_000, 1), ("send", 70_000, 1), ("send", 1_500_000, 1)]
SLOW = [("pause",), ("read slowly", 30_000), ("read slowly", 300_000)]
ANY = [*SMALL, *LARGE, *SLOW, ("resume",), ("half-close",), ("close",), ("abort",)]
PAUSES = [("tick", seconds) for seconds in (0.001, 0.1, 1.1, 5, 20)]
SILENCES = [("silence", 0), ("silence", 0), ("silence", 40), ("silence", 140)]
EVENTS = [*SILENCES, ("cut",), ("roll", 2), ("roll", 120)]
# Whether it goes by a listener, whether its process exits after it, and whether its port refuses.
STYLES = [(*style, False) for style in itertools.product((False, True), repeat=2)] + [(False, False, True)]


@st.composite
def scenes(draw):
    """A few steps of one connection. Single steps alone would seldom meet at its start or its end."""
    slot, style = draw(st.integers(0, CONNECTIONS - 1)), draw(st.sampled_from(STYLES))

    def client(*choices):
        return "client", slot, style, draw(st.sampled_from(choices))

    def pod(*choices):
        return "pod", slot, style, draw(st.sampled_from(choices))

    def any_of(choices):
        return draw(st.sampled_from(choices))

    moment, close = ("tick", 0.001), ("close",)
    match draw(st.integers(0, 11)):
        case 0 | 1:  # an upload is left with a slow pod
            return [pod(*SLOW), client(*LARGE), client(close), any_of(PAUSES), any_of(EVENTS + PAUSES)]
        case 2:  # the pod has half-closed
            return [pod(("half-close",)), moment, any_of(EVENTS), client(*LARGE), client(close)]
        case 3 | 4:  # it begins on a silent link
            ending = client(close, ("abort",), ("half-close",))
            return [any_of(SILENCES), client(*SMALL), any_of(PAUSES), ending, any_of(PAUSES)]
        case 5:
            return [client(*SMALL), client(("half-close",)), any_of(PAUSES), pod(*SMALL, *LARGE)]
        case 6:
            return [any_of(EVENTS)]
        case 7:
            return [any_of(PAUSES)]
        case 8 | 9:
            return [pod(*ANY)]
    return [client(*ANY, ("cancel",))]


steps = st.lists(scenes(), min_size=3, max_size=10).map(lambda scenes: [*itertools.chain(*scenes)])


@given(steps=steps, is_remote=st.booleans())
def test_any_order_through_the_relay_loses_nothing_unsaid_and_ends(steps, is_remote):
    with far_clients() if is_remote else contextlib.nullcontext():
        trio.run(play, steps, clock=trio.testing.MockClock())
