"""The relay's server and its client over loopback, with links that the test breaks."""

import hashlib
import logging
import random
import socket
import threading
from contextlib import asynccontextmanager, suppress

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from forward.concurrency.nurseries import open_background
from forward.model.cuts import Cut, TunnelLost
from forward.model.errors import NotAllowed, Overloaded, Refused, Timeout, Unavailable, Unsupported
from forward.model.spec import Listen
from forward.net.budget import budget
from forward.net.listen import Listener
from forward.net.sockets import connect_tcp
from forward.net.stream import Layer
from forward.relay.admin import Admin
from forward.relay.serve import open_server
from forward.relay.server import Limits
from forward.transports.relay import carrier
from forward.transports.relay.carrier import read_greeting
from forward.transports.relay.client import SessionClient
from forward.wire.relay import frames, greeting
from forward.wire.relay.frames import Destination, frame
from forward.wire.relay.greeting import Greeting
from forward.wire.relay.windows import INITIAL_CREDIT, WindowBudget
from tests.support.clients import free_port
from tests.support.relay import LoopbackPolicy
from tests.support.streams import read_all, read_exactly

LOOPBACK = Listen(0, ("127.0.0.1",))


class Doomed(Layer):
    """A link that breaks after so many bytes, in either direction."""

    def __init__(self, inner, left):
        super().__init__(inner)
        self.left = left

    def _read(self):
        return self._part_of(self.inner.read())

    async def _readable(self):
        if self.left > 0:
            await super()._readable()
        await trio.lowlevel.checkpoint()

    def write(self, data):
        self.inner.write(self._part_of(data))
        self._part_of(None)

    def _part_of(self, data):
        if self.left <= 0:
            raise Cut("the test cut it")
        if data:
            data, self.left = data[: self.left], self.left - len(data)
        return data


class Rig:
    """A server, and a destination whose connections the test takes with `accepted`."""

    def __init__(self, server, nursery):
        self.server, self.nursery = server, nursery
        self.port = Listener(LOOPBACK, nursery, server.accept).port
        arrivals, self._arrived = trio.open_memory_channel(1000)
        self.destination = Destination("127.0.0.1", Listener(LOOPBACK, nursery, arrivals.send_nowait).port, 5)
        self.accepted = self._arrived.receive
        self.changes, self.links, self.wrap = [], [], lambda link: link
        self.is_reachable = True

    async def open_link(self):
        if not self.is_reachable:
            raise Unavailable("the apiserver is away")
        self.links.append(self.wrap(await connect_tcp("127.0.0.1", self.port)))
        return self.links[-1]

    async def client(self):
        client, before = (
            SessionClient("the relay", self.open_link, WindowBudget(32 << 20), self.changes.append),
            len(self.changes),
        )
        self.nursery.start_soon(client.run)
        await until(lambda: len(self.changes) > before)
        return client

    async def pair(self, client):
        return client.carrier.open(self.destination, "db"), await self.accepted()

    async def greet(self, **fields):
        link = await connect_tcp("127.0.0.1", self.port)
        link.write(Greeting(**fields).encode())
        return link, await read_greeting(link)

    async def lose_link(self, client):
        self.is_reachable = False
        self.links[-1].socket.shutdown(socket.SHUT_RDWR)
        await until(
            lambda: not any(each.is_linked for each in (client.carrier, *self.server.sessions.values()))
        )


@asynccontextmanager
async def open_rig(**limits):
    with trio.fail_after(60):
        async with open_server(LoopbackPolicy(), Limits(**limits)) as server, open_background() as nursery:
            yield Rig(server, nursery)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.002)


async def talk(near, far):
    for source, sink in ((near, far), (far, near)):
        await source.send_all(b"hello")
        assert await read_exactly(sink, 5) == b"hello"


async def assert_reset(stream, error=Cut, match=None):
    with pytest.raises(error, match=match):
        await read_all(stream)


async def test_a_connection_is_a_half_closeable_stream():
    async with open_rig() as rig:
        client = await rig.client()

        async def pair():
            return await rig.pair(client)

        await trio.testing.check_half_closeable_stream(pair, None)


@settings(max_examples=2)
@given(st.integers())
def test_a_checksummed_stream_both_ways_survives_hundreds_of_cuts_of_its_link(seed):
    rng = random.Random(seed)

    async def exchange(stream, sent, received):
        async with trio.open_nursery() as nursery:

            @nursery.start_soon
            async def send():
                for _ in range(40):
                    sent.update(data := rng.randbytes(rng.randrange(100_000)))
                    await stream.send_all(data)
                await stream.send_eof()

            async for data in stream:
                received.update(data)

    async def main():
        async with open_rig() as rig:
            rig.wrap = lambda link: Doomed(link, rng.randrange(30_000) + 200 * (not rig.links))
            client = await rig.client()
            up, down = [hashlib.sha256(), hashlib.sha256()], [hashlib.sha256(), hashlib.sha256()]
            near, far = await rig.pair(client)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(exchange, near, up[0], down[1])
                nursery.start_soon(exchange, far, down[0], up[1])
            assert (up[0].digest(), down[0].digest()) == (up[1].digest(), down[1].digest())
            assert client.resumptions > 200

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forward.concurrency.backoff.Backoff.next", lambda _: 0)
        trio.run(main)


async def test_a_lone_talker_writes_to_the_link_at_once_and_several_share_a_write():
    async with open_rig() as rig:
        client = await rig.client()
        first, second = await rig.pair(client), await rig.pair(client)
        await talk(*first)
        [link] = rig.links
        await trio.testing.wait_all_tasks_blocked()
        before = link.bytes_sent
        first[0].write(b"a")
        assert link.bytes_sent > before
        before = link.bytes_sent
        second[0].write(b"b")
        first[0].write(b"c")
        first[0].write(b"d")
        assert link.bytes_sent == before
        assert (await read_exactly(first[1], 3), await read_exactly(second[1], 1)) == (b"acd", b"b")


async def test_a_lone_talker_never_hears_of_a_link_that_breaks_under_its_write(monkeypatch):
    monkeypatch.setattr("forward.concurrency.backoff.Backoff.next", lambda _: 0)
    rng = random.Random(0)
    async with open_rig() as rig:
        rig.wrap = lambda link: Doomed(link, 300 + rng.randrange(500))
        client = await rig.client()
        near, far = await rig.pair(client)
        for _ in range(200):
            for source, sink in ((near, far), (far, near)):
                await source.send_all(data := rng.randbytes(rng.randrange(1, 100)))
                assert await read_exactly(sink, len(data)) == data
        assert client.resumptions > 30


async def test_a_reset_reaches_the_other_side_as_one_after_what_came_before_it():
    async with open_rig() as rig:
        client = await rig.client()
        for order in (1, -1):
            source, sink = (await rig.pair(client))[::order]
            await talk(source, sink)
            await source.send_all(b"last")
            source.abort()
            assert await read_exactly(sink, 4) == b"last"
            await assert_reset(sink)


async def test_a_reset_frees_a_destination_that_reads_nothing():
    async with open_rig() as rig:
        near, _far = await rig.pair(await rig.client())
        with trio.move_on_after(0.3):
            while True:
                await near.send_all(bytes(1 << 20))
        near.abort()
        await until(lambda: not rig.server.connections)


@pytest.mark.parametrize(
    ("host", "error", "words"),
    [
        ("localhost", Refused, "connection refused"),
        ("db.test", NotAllowed, "no rule"),
        ("a\nb", NotAllowed, "neither"),
    ],
)
async def test_a_failure_to_open_is_typed_and_counted(host, error, words):
    async with open_rig() as rig:
        stream = (await rig.client()).carrier.open(Destination(host, free_port(), 5), "db")
        with pytest.raises(error, match=f"^db: .*{words}"):
            await stream.deliver()
        assert rig.server.totals.connections == {error.reason: 1}


async def test_a_destination_that_does_not_answer_times_out():
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        async with open_rig() as rig:
            stream = (await rig.client()).carrier.open(Destination(*full.getsockname(), 0.05), "db")
            with pytest.raises(Timeout, match=r"no answer within 0\.05 s"):
                await stream.deliver()


async def test_a_goodbye_resets_open_connections_at_once_and_still_delivers_closed_ones():
    async with open_rig() as rig:
        client = await rig.client()
        (_, held), (upload, reader) = await rig.pair(client), await rig.pair(client)
        await upload.send_all(bytes(60_000))
        await upload.aclose()
        rig.nursery.start_soon(assert_reset, held)
        client.leave()
        await until(lambda: not (rig.server.sessions or rig.server.connections))
        assert await read_all(reader) == bytes(60_000)


@pytest.mark.parametrize("reads_last", [False, True])
async def test_closing_waits_until_the_relay_has_the_last_bytes(reads_last):
    async with open_rig() as rig:
        client = await rig.client()
        near, far = await rig.pair(client)
        await talk(near, far)
        await far.send_all(b"no answer to what follows")
        await near.readable()
        await rig.lose_link(client)
        await near.send_all(b"last")
        if reads_last:
            await near.receive_some()
        rig.nursery.start_soon(near.aclose)
        await trio.testing.wait_all_tasks_blocked()
        assert not near.closed
        rig.is_reachable = True
        assert await read_all(far) == b"last"


async def test_an_answer_spares_closing_a_round_trip():
    async with open_rig() as rig:
        client = await rig.client()
        near, far = await rig.pair(client)
        await talk(near, far)
        await rig.lose_link(client)
        await near.aclose()


async def test_both_ends_are_reset_when_no_link_returns_in_time():
    async with open_rig(resume_seconds=5) as rig:
        client = await rig.client()
        near, far = await rig.pair(client)
        await rig.lose_link(client)
        for _ in range(4):
            client.tick()
            rig.server.tick()
        assert rig.server.sessions and not client.carrier.has_ended
        for _ in range(2):
            client.tick()
            rig.server.tick()
        await assert_reset(near, TunnelLost, "no link to the relay returned within 5 s")
        await assert_reset(far)
        assert rig.server.budget.used == 0


async def test_a_client_that_comes_back_too_late_is_told_so():
    async with open_rig(resume_seconds=0) as rig:
        client = await rig.client()
        near, _far = await rig.pair(client)
        await rig.lose_link(client)
        rig.server.tick()
        rig.is_reachable = True
        await assert_reset(near, TunnelLost, "has restarted, or has given up waiting")


async def test_a_silent_link_is_replaced_and_a_quiet_one_is_not():
    async with open_rig() as rig:
        client = await rig.client()
        near, far = await rig.pair(client)
        for _ in range(2 * carrier.SILENT_TICKS):
            client.tick()
            rig.server.tick()
            await trio.testing.wait_all_tasks_blocked()
        assert client.resumptions == 0
        for _ in range(carrier.SILENT_TICKS + 1):
            client.tick()
        await talk(near, far)
        assert client.resumptions == rig.server.totals.resumptions == 1


async def test_the_relay_bears_with_a_link_that_seems_silent_but_not_past_the_time_to_resume():
    async with open_rig(resume_seconds=30) as rig:
        _link, welcome = await rig.greet()
        for _ in range(30 + carrier.SILENT_TICKS):
            rig.server.tick()
        assert rig.server.sessions[welcome.token].is_linked
        rig.server.tick()
        assert rig.server.totals.sessions == {"expired": 1}


async def test_a_new_link_evicts_the_old_one_but_a_stale_greeting_does_not():
    async with open_rig() as rig:
        old, welcome = await rig.greet()
        with pytest.raises(Cut):
            await rig.greet(token=welcome.token, received=1)
        assert rig.server.sessions[welcome.token].is_linked
        _new, again = await rig.greet(token=welcome.token)
        assert again == welcome and len(bytes.fromhex(welcome.token)) == 16
        with suppress(Cut):
            await read_all(old)
        assert rig.server.sessions[welcome.token].is_linked


@pytest.mark.parametrize("fault", ["no greeting", "garbage", "credit"])
async def test_a_peer_that_breaks_the_protocol_ends_its_own_session_alone(fault):
    async with open_rig() as rig:
        near, far = await rig.pair(await rig.client())
        if fault == "no greeting":
            link = await connect_tcp("127.0.0.1", rig.port)
        else:
            link, _ = await rig.greet()
            link.write(frame(frames.OPEN, 1, rig.destination.encode()))
            rig.nursery.start_soon(assert_reset, await rig.accepted())
        with suppress(Cut):
            await link.send_all(
                frame(frames.DATA, 1, bytes(8 << 20)) if fault == "credit" else b"GET / HTTP/1.1\r\n"
            )
            await read_all(link)
        await until(lambda: rig.server.connections == 1)
        assert rig.server.totals.sessions["protocol"] == (fault != "no greeting")
        await talk(near, far)


async def test_a_connection_that_opens_together_with_garbage_leaves_the_budget_whole():
    async with open_rig() as rig:
        link, _ = await rig.greet()
        link.write(frame(frames.OPEN, 1, rig.destination.encode()) + frame(frames.BLOCKED, 1) * 4 + frame(99))
        await until(lambda: rig.server.totals.sessions["protocol"] and not rig.server.connections)
        assert rig.server.budget.used == 0


async def test_a_connection_that_is_reset_as_it_opens_never_reaches_its_destination():
    async with open_rig() as rig:
        link, _ = await rig.greet()
        opening = [frame(frames.OPEN, number, rig.destination.encode()) for number in (1, 2)]
        given_up = frame(frames.DATA, 1, b"given up") + frame(frames.RESET, 1, b"\0")
        link.write(opening[0] + given_up)
        await until(lambda: rig.server.totals.connections)
        link.write(opening[1] + frame(frames.DATA, 2, b"wanted"))
        assert await (await rig.accepted()).receive_some() == b"wanted"


async def test_a_connection_that_lasts_gets_keep_alives():
    async with open_rig() as rig:
        await talk(*await rig.pair(await rig.client()))
        rig.server.tick()
        [destination] = rig.server.destinations
        assert destination.socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


async def test_each_end_names_both_versions_when_they_differ(caplog):
    async with open_rig() as rig:
        rig.wrap = lambda link: link.write(b"forward-relay\n\0\2\0\0") or link
        await rig.client()
        assert "other-version" in str(rig.changes[-1]) and "version 2" in caplog.text
        rig.wrap = lambda link: link.unread(b"forward-relay\n\0\2\0\0") or link
        await rig.client()
        assert isinstance(rig.changes[-1], Unsupported)
        assert "version 2 of the relay's protocol, and this end speaks 1; upgrade" in str(rig.changes[-1])


async def test_one_client_gets_half_of_the_connections_and_all_together_the_limit():
    async with open_rig(connections=4) as rig:
        clients = [await rig.client() for _ in range(3)]
        for client, granted in zip(clients, (2, 2, 0), strict=True):
            for _ in range(granted):
                await client.carrier.open(rig.destination, "db").deliver()
            await assert_reset(client.carrier.open(rig.destination, "db"), Overloaded, "takes 4 connections")


async def test_a_full_relay_turns_a_client_down_unless_it_can_drop_an_abandoned_session():
    async with open_rig(sessions=1) as rig:
        link, welcome = await rig.greet()
        assert (await rig.greet())[1].refusal == greeting.FULL
        link.abort()
        await until(lambda: not rig.server.sessions[welcome.token].is_linked)
        assert (await rig.client()).takes_connections


async def test_a_draining_relay_serves_and_resumes_what_it_has_and_takes_no_new_client():
    async with open_rig() as rig:
        client = await rig.client()
        near, far = await rig.pair(client)
        rig.server.drain()
        await until(lambda: not client.takes_connections)
        assert (await rig.greet())[1].refusal == greeting.DRAINING
        await rig.lose_link(client)
        rig.is_reachable = True
        await talk(near, far)
        assert not rig.server.drained.is_set()
        rig.server.stop()
        await assert_reset(near, TunnelLost, "the relay has stopped")
        await assert_reset(far)
        await rig.server.drained.wait()


async def test_a_connection_is_logged_and_counted_and_the_token_is_in_neither(caplog):
    async def get(path):
        connection = await connect_tcp("127.0.0.1", admin.port)
        await connection.send_all(f"GET {path} HTTP/1.1\r\nHost: pod\r\n\r\n".encode())
        return (await read_all(connection)).decode()

    caplog.set_level(logging.DEBUG)
    async with open_rig() as rig:
        admin = Listener(LOOPBACK, rig.nursery, Admin(rig.server, rig.nursery).accept)
        near, far = await rig.pair(await rig.client())
        await talk(near, far)
        await far.send_all(b"!")
        await near.receive_some()
        assert 'forward_relay_bytes_total{direction="received"} 6.0' in await get("/metrics")
        await near.aclose()
        await until(lambda: not rig.server.connections)
        metrics = await get("/metrics")
        assert 'forward_relay_connections_total{result="ok"} 1.0' in metrics
        assert 'forward_relay_sessions{state="linked"} 1.0' in metrics
        assert f"session 1 to 127.0.0.1:{rig.destination.port}: sent 5 bytes and received 6 in" in caplog.text
        assert next(iter(rig.server.sessions)) not in metrics + caplog.text
        assert " 200 " in await get("/readyz")
        rig.server.drain()
        assert (" 503 " in await get("/readyz"), " 200 " in await get("/livez")) == (True, True)


async def test_a_full_relay_evicts_an_idle_session_and_then_the_one_that_has_been_unlinked_longest():
    async with open_rig(sessions=4) as rig:
        links, welcomes = zip(*[await rig.greet() for _ in range(4)], strict=True)
        tokens = [welcome.token for welcome in welcomes]
        for link in links[:3]:
            link.write(frame(frames.OPEN, 1, rig.destination.encode()))
        await until(lambda: rig.server.connections == 3)
        for index in (1, 2, 0, 3):
            links[index].abort()
            await until(lambda index=index: not rig.server.sessions[tokens[index]].is_linked)
            rig.server.tick()
        for index in (3, 1, 2, 0):
            assert tokens[index] in rig.server.sessions
            assert (await rig.client()).takes_connections
            assert tokens[index] not in rig.server.sessions


async def test_stalled_uploads_leave_another_client_its_windows_and_its_large_reads():
    async def upload_and_stall(client):
        near, far = await rig.pair(client)
        link = rig.links[0]
        rig.nursery.start_soon(near.send_all, bytes(64 << 20))
        await read_exactly(far, 24 << 20)
        before = None
        while before != (before := link.bytes_sent):
            await trio.testing.wait_all_tasks_blocked(0.05)
        return far

    async with open_rig() as rig:
        held, first = budget.held, await rig.client()
        stalled = [await upload_and_stall(first) for _ in range(3)]
        assert 0 < rig.server.budget.used <= rig.server.budget.size // 2
        assert budget.held == held
        near, far = await rig.pair(await rig.client())
        rig.nursery.start_soon(near.send_all, bytes(4 << 20))
        await read_exactly(far, 4 << 20)
        await until(lambda: near.connection.credit > 2 * INITIAL_CREDIT)
        assert not any(each.closed for each in stalled)


async def test_the_unanswered_lookups_of_one_client_do_not_delay_those_of_another(monkeypatch):
    def stub_resolver(name, *_, **__):
        if name != b"localhost":
            gives_up.wait()
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0))]

    gives_up = threading.Event()
    monkeypatch.setattr("forward.relay.lookups.getaddrinfo", stub_resolver)
    monkeypatch.setattr(LoopbackPolicy, "check_name", lambda *_: None)
    async with open_rig() as rig:
        first, second = await rig.client(), await rig.client()
        try:
            for number in range(300):
                first.carrier.open(Destination(f"slow-{number}", rig.destination.port, 30), "db")
            await until(lambda: rig.server.connections == 300)
            await second.carrier.open(rig.destination._replace(host="localhost"), "db").deliver()
        finally:
            gives_up.set()


async def test_a_burst_of_opens_is_taken_a_few_at_a_time_and_all_are_answered():
    async with open_rig(connections=0) as rig:
        link, _ = await rig.greet()
        opens = [frame(frames.OPEN, number, rig.destination.encode()) for number in range(1, 2001)]
        link.write(b"".join(opens))
        answered = 0
        while answered < len(opens):
            await trio.lowlevel.checkpoint()  # this task stands for any other client's
            before, answered = answered, rig.server.totals.connections["overloaded"]
            assert answered - before <= 100


async def test_a_client_hears_that_the_destination_has_closed_once_that_refuses_a_single_write():
    async with open_rig() as rig:
        near, far = await rig.pair(await rig.client())
        far.close()
        assert await read_all(near) == b"" and not near.peer_has_left()
        await near.send_all(b"anyone there?")
        with trio.fail_after(10):
            await until(near.peer_has_left)
