"""Random orders of writes, ends, resets, failures, ticks and cancellations, over the whole stack.

Whatever the order, and behind every runtime:

- the bytes received are a prefix of those sent, and reach one pod at most;
- a clean end means all of them, and a connection that nothing disturbed ends cleanly;
- no byte reaches the next borrower of a tunnel, and that borrower is served;
- nothing waits for ever.
"""

import contextlib
import itertools
import socket
import struct

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

import forward
from tests.support.ends import LOUD, End, is_prefix
from tests.support.exchange import echo
from tests.support.runtime import MANNERS, RuntimeFailure
from tests.support.scripted import cluster_of
from tests.support.streams import read_exactly

CONNECTIONS = 3
ECHO = 7
# The limits of docs/reliability.md, in seconds.
# A link's silent death is found within this.
DISCOVERY = 15
# A departed client's upload waits at least this long for a pod that reads nothing.
DELIVERY = 25
TIME_TO_END = 200


class Connection:
    """Each has a port of its own, by which its pod knows it. Tunnels are shared all the same."""

    def __init__(self, port, by_listener):
        self.port, self.by_listener = port, by_listener
        self.client, self.pods = End(f"client {port}"), [End(f"pod {port}")]
        self.is_disturbed = self.has_reached_a_pod = False

    async def serve(self, stream):
        if self.has_reached_a_pod:  # it has moved
            self.pods[-1].tell("abort")
            self.pods.append(End(f"pod {self.port} {len(self.pods)}"))
            self.pods[-1].tell("close")
        self.has_reached_a_pod, pod = True, self.pods[-1]
        await pod.run(stream)
        pod.done.set()
        if pod.ending != "close":
            raise RuntimeFailure("unheard of") if pod.ending == "fail" else ConnectionResetError

    async def use(self, cluster):
        target = forward.Target.pod(selector="app=any", port=self.port)
        async with contextlib.AsyncExitStack() as stack:
            try:
                if self.by_listener:
                    local = await stack.enter_async_context(cluster.forward_tcp(target))
                    stream = await trio.open_tcp_stream(local.host, local.port)
                else:
                    stream = await cluster.open_stream(target)
                await self.client.run(stream)
                if self.client.ending == "close":
                    await stream.aclose()
                else:
                    if self.by_listener:
                        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    await trio.aclose_forcefully(stream)
            except LOUD as error:
                self.client.error = error
            self.client.done.set()
            await trio.sleep_forever()

    def check(self):
        client, (*former, pod) = self.client, self.pods
        assert not any(each.received for each in former), "bytes reached two pods"
        assert is_prefix(pod.received, client.sent)
        assert is_prefix(client.received, pod.sent)
        if client.saw_end and not client.error:
            assert len(client.received) == len(pod.sent), "a cut download passed for a whole one"
            assert pod.ending == "close", "a clean end that the pod did not give"
        if self.is_disturbed or client.ending != "close" or pod.ending not in (None, "close"):
            return
        was_prompt = pod.paused_at is None or pod.resumed_at - pod.paused_at < DELIVERY
        if not pod.sent and pod.saw_end and was_prompt and not client.error:
            assert len(pod.received) == len(client.sent), "an upload was lost"
        if client.half_closed_at is None and len(pod.received) == len(client.sent):
            assert not client.error, "it failed for no reason"


class World:
    def __init__(self, api, cluster, nursery, refusing):
        self.api, self.cluster, self.nursery = api, cluster, nursery
        self.connections, self.slots = [], {}
        self.handlers = {ECHO: echo}
        self.unsettled_until = 0
        for name, handlers in {"a": self.handlers, "b": {} if refusing else self.handlers}.items():
            api.add_pod(name, handlers, labels={"app": "any"})

    async def step(self, verb, *arguments):
        if verb in ("client", "pod"):
            slot, by_listener, order = arguments
            # A pod may go on talking after its client has left.
            if slot not in self.slots or (verb == "client" and self.slots[slot].client.done.is_set()):
                self.slots[slot] = self._connect(by_listener)
            connection = self.slots[slot]
            (connection.client if verb == "client" else connection.pods[-1]).tell(*order)
        elif verb == "tick":
            await trio.sleep(*arguments)
        elif verb == "borrow":
            if trio.current_time() >= self.unsettled_until:
                await self.check_next_borrowers()
        elif verb == "yield":
            for _ in range(*arguments):
                await trio.lowlevel.checkpoint()
        else:
            getattr(self.api, verb)()
            self.unsettled_until = trio.current_time() + DISCOVERY
            for connection in self.connections:
                connection.is_disturbed = True

    def _connect(self, by_listener):
        connection = Connection(1000 + len(self.connections), by_listener)
        connection.is_disturbed = trio.current_time() < self.unsettled_until
        self.handlers[connection.port] = connection.serve
        self.connections.append(connection)
        self.nursery.start_soon(connection.use, self.cluster)
        return connection

    async def finish(self):
        for connection in self.connections:
            for end in (connection.client, *connection.pods):
                end.tell("resume")
        await trio.sleep(2)
        for connection in self.connections:
            connection.pods[-1].tell("close")
            connection.client.tell("read to the end")
            connection.client.tell("close")
        with trio.fail_after(TIME_TO_END):
            for connection in self.connections:
                await connection.client.done.wait()
            for connection in self.connections:
                if connection.has_reached_a_pod:
                    await connection.pods[-1].done.wait()
        await trio.sleep_until(self.unsettled_until)

    async def check_next_borrowers(self):
        """Five in turn meet each worker of the tunnel that was used last."""
        target = forward.Target.pod(selector="app=any", port=ECHO)
        for number in range(5 * (self.api.manner != "kata")):
            with trio.fail_after(3):
                async with await self.cluster.open_stream(target) as stream:
                    await stream.send_all(data := b"borrower %d" % number)
                    assert await read_exactly(stream, len(data)) == data


async def play(manner, refusing, steps):
    async with cluster_of(manner=manner) as (api, cluster), trio.open_nursery() as nursery:
        world = World(api, cluster, nursery, refusing)
        for step in steps:
            await world.step(*step)
        await world.finish()
        if manner != "kata":
            for connection in world.connections:
                connection.check()
        await world.check_next_borrowers()
        nursery.cancel_scope.cancel()


SMALL = [("send", 1, 1), ("send", 1000, 1), ("send", 1, 3), ("send", 100, 60)]
LARGE = [("send", 70_000, 1), ("send", 600_000, 1), ("send", 3_000_000, 1)]
COMMON = [*SMALL, *LARGE, ("pause",), ("resume",), ("close",), ("abort",)]
PAUSES = [("tick", seconds) for seconds in (0.001, 0.1, 0.6, 1.1, 5, 20)] + [("yield", n) for n in (1, 3, 10)]


@st.composite
def scenes(draw):
    """A few steps of one connection. Single steps alone would seldom leave a tunnel in a delicate state."""
    slot, by_listener = draw(st.integers(0, CONNECTIONS - 1)), draw(st.booleans())

    def client(*choices):
        return "client", slot, by_listener, draw(st.sampled_from(choices))

    def pod(*choices):
        return "pod", slot, by_listener, draw(st.sampled_from(choices))

    def pause(choices=PAUSES):
        return draw(st.sampled_from(choices))

    leave, moment = [("close",), ("abort",), ("cancel",)], ("tick", 0.001)
    match draw(st.integers(0, 15)):
        case 0 | 1:  # an upload is left with a pod that is not reading
            return [client(*SMALL), pod(("pause",)), client(*LARGE), client(("close",)), pause(), ("borrow",)]
        case 2 | 3:  # the pod talks on after its client
            return [client(*SMALL), moment, client(*leave), moment, pod(*SMALL, *LARGE), ("borrow",)]
        case 4:  # the client talks on after its pod
            return [
                client(*SMALL),
                pod(("close",), ("abort",)),
                pause(),
                client(*SMALL),
                pause(),
                ("borrow",),
            ]
        case 5:
            return [client(*SMALL), client(("half-close",)), pause(), pod(*SMALL), pause(), pod(*SMALL)]
        case 6:
            return [pause([("cut_connections",), ("freeze_tunnels",)])]
        case 7 | 8 | 9:
            return [pause()]
        case 10 | 11 | 12:
            return [pod(*COMMON, ("fail",))]
    return [client(*COMMON, ("half-close",), ("cancel",))]


steps = st.lists(scenes(), min_size=4, max_size=16).map(lambda scenes: [*itertools.chain(*scenes)])


@pytest.mark.parametrize("manner", MANNERS)
@settings(max_examples=settings.default.max_examples // 3)
@given(refusing=st.booleans(), steps=steps)
def test_any_order_loses_nothing_unsaid_and_ends(manner, refusing, steps):
    trio.run(play, manner, refusing, steps, clock=trio.testing.MockClock())
