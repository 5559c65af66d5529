import contextlib
import random
import socket
import sys

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from forward import Cut, pump
from forward.concurrency.nurseries import open_background, ungrouped
from forward.net.poller import Poller
from forward.net.pump import SMALL
from tests.support.streams import read_all, read_exactly, tcp_pair, unix_pair

sizes = st.lists(st.sampled_from([1, 100, 16384, 70_000, 600_000]), max_size=5)


def new_poller():
    return Poller() if sys.platform == "linux" else None


@pytest.fixture(params=["tasks", "poller"])
def poller(request):
    return new_poller() if request.param == "poller" else None


@contextlib.asynccontextmanager
async def pumped(near_pair=tcp_pair, far_pair=tcp_pair, poller=None):
    """Yields the client's end, the server's, and a list that gets the pump's error."""
    (client, near), (far, server), errors = near_pair(), far_pair(), []

    async def run():
        try:
            await pump(near, far)
        except Cut as error:
            errors.append(error)

    async with open_background() as background:
        if poller:
            near.poller = poller
            background.start_soon(poller.run)
        with ungrouped():
            async with trio.open_nursery() as nursery, client, server:
                nursery.start_soon(run)
                yield client, server, errors
        assert not (poller and poller._steps)


@given(
    up=sizes,
    down=sizes,
    pair=st.sampled_from([tcp_pair, unix_pair, trio.testing.lockstep_stream_pair]),
    polled=st.booleans(),
)
async def test_any_traffic_arrives_whole_both_ways_at_once(up, down, pair, polled):
    async def talk(stream, sizes, heard):
        async with trio.open_nursery() as both:

            async def listen():
                heard.append(await read_all(stream))

            both.start_soon(listen)
            for size in sizes:
                await stream.send_all(random.Random(size).randbytes(size))
            await stream.send_eof()

    by_client, by_server = [], []
    running = pumped(tcp_pair, pair, new_poller()) if polled else pumped(pair)
    async with running as (client, server, errors), trio.open_nursery() as nursery:
        nursery.start_soon(talk, client, up, by_client)
        nursery.start_soon(talk, server, down, by_server)
    assert by_server == [b"".join(random.Random(size).randbytes(size) for size in up)]
    assert by_client == [b"".join(random.Random(size).randbytes(size) for size in down)]
    assert errors == []


async def test_an_answer_follows_a_half_close(poller):
    async with pumped(poller=poller) as (client, server, _):
        await client.send_all(b"question")
        await client.send_eof()
        assert await read_all(server) == b"question"
        await server.send_all(b"answer")
        await server.aclose()
        assert await read_all(client) == b"answer"


@pytest.mark.parametrize("victim", [0, 1])
async def test_a_reset_on_one_side_is_a_reset_on_the_other(victim, poller):
    async with pumped(poller=poller) as (*ends, errors):
        await ends[victim].send_all(b"part")
        assert await read_exactly(ends[1 - victim], 4) == b"part"
        ends[victim].abort()
        with pytest.raises(Cut, match="reset"):
            await read_all(ends[1 - victim])
    assert len(errors) == 1


async def test_a_reader_that_stops_holds_the_writer_back(poller):
    async with pumped(poller=poller) as (client, server, _):
        with trio.move_on_after(0.5):
            while True:
                await server.send_all(bytes(1 << 20))
                assert server.bytes_sent < 64 << 20
        await client.send_all(b"the other way")
        assert await read_exactly(server, 13) == b"the other way"


async def test_cancelling_resets_both_sides(poller):
    (client, near), (far, server) = tcp_pair(), tcp_pair()
    near.poller = poller
    with trio.move_on_after(0):
        await pump(near, far)
    for end in (client, server):
        with pytest.raises(Cut):
            await end.receive()
        end.close()


async def test_trios_own_sockets_are_reset_too():
    def trio_pair():
        ours, theirs = tcp_pair()
        return ours, trio.SocketStream(trio.socket.from_stdlib_socket(theirs.socket))

    async with pumped(trio_pair) as (client, server, _):
        server.abort()
        with pytest.raises(Cut):
            await read_all(client)


async def say(speaker, listener, size):
    data = random.Random(size).randbytes(size)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(speaker.send_all, data)
        assert await read_exactly(listener, size) == data


@given(
    opening=st.sampled_from([[], [SMALL] + [1] * 8]),
    sizes=st.lists(st.sampled_from([1, 1, 1, 500, 20_000, 900_000]), max_size=8),
    settles=st.booleans(),
    ending=st.integers(0, 3),
)
async def test_a_dialogue_survives_any_turn_and_any_ending(opening, sizes, settles, ending):
    """The openings leave the pump in either mode. The endings: either side, closing or breaking."""
    poller = new_poller()
    async with pumped(poller=poller) as (*ends, errors):
        for size in opening + sizes + [1] * 8 * settles:
            await say(*ends, size)
            await say(*reversed(ends), size)
        if poller and settles:
            await trio.testing.wait_all_tasks_blocked()
            assert len(poller._steps) == (2 if max(opening + sizes, default=0) < SMALL else 0)
        leaver, other = ends[ending % 2], ends[1 - ending % 2]
        if ending < 2:
            await leaver.send_all(b"bye")
            leaver.close()
            assert await read_all(other) == b"bye"
        else:
            leaver.abort()
            with pytest.raises(Cut):
                await read_all(other)
    assert len(errors) == (ending >= 2)


@pytest.mark.skipif(sys.platform != "linux", reason="the poller needs epoll")
async def test_small_messages_need_one_task():
    async with pumped(poller=Poller()) as (client, server, _):
        await say(client, server, 10)
        await say(server, client, 10)
        [pumping] = trio.lowlevel.current_task().child_nurseries[-1].child_tasks
        assert not pumping.child_nurseries
        await say(server, client, 100_000)
        assert pumping.child_nurseries


@pytest.mark.parametrize("size", [1, 900_000])
@pytest.mark.parametrize("is_cut", [False, True])
async def test_an_upload_follows_the_servers_half_close(size, is_cut, poller):
    async with pumped(poller=poller) as (client, server, errors):
        await say(client, server, 10)
        server.write(b"that is all")
        await server.send_eof()
        assert await read_all(client) == b"that is all"
        await say(client, server, size)
        if is_cut:
            client.abort()
            with pytest.raises(Cut):
                await read_all(server)
        else:
            await client.send_eof()
            assert await read_all(server) == b""
    assert len(errors) == is_cut


async def test_a_server_that_half_closes_and_then_breaks_ends_a_silent_clients_connection(poller):
    async with pumped(poller=poller) as (client, server, _):
        await say(client, server, 10)
        await server.send_eof()
        assert await read_all(client) == b""
        server.abort()
        [pumping] = trio.lowlevel.current_task().child_nurseries[-1].child_tasks
        with trio.fail_after(30):
            while pumping.parent_nursery.child_tasks:  # noqa: ASYNC110
                await trio.sleep(0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="the poller needs epoll")
async def test_a_short_connection_that_the_server_closes_needs_one_task(monkeypatch):
    monkeypatch.setattr("forward.net.poller.SOON_SECONDS", 60)
    monkeypatch.delattr("forward.net.pump._Pump._bulk")
    async with pumped(poller=Poller()) as (client, server, errors):
        await say(client, server, 10)
        server.write(b"answer")
        await server.send_eof()
        assert await read_all(client) == b"answer"
    assert errors == []


@pytest.mark.parametrize("slow", [0, 1])
async def test_small_messages_to_a_reader_that_stops_are_held_back_and_arrive_whole(slow, poller):
    async with pumped(unix_pair, unix_pair, poller) as (*ends, _):
        writer, reader, count = ends[1 - slow], ends[slow], 0
        while writer.is_drained():
            writer.write(b"%1000d" % count)
            count += 1
            await trio.testing.wait_all_tasks_blocked()
            assert count < 10_000
        await say(reader, writer, 10)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(writer.send_eof)
            assert await read_all(reader) == b"".join(b"%1000d" % number for number in range(count))


@given(
    rounds=st.lists(st.lists(st.sampled_from([1, 500, 15_000, 70_000]), min_size=4, max_size=4), max_size=4)
)
async def test_connections_that_are_ready_together_get_their_own_bytes_and_one_that_breaks_harms_none(rounds):
    poller = new_poller()
    connections = [(*unix_pair(), *unix_pair()) for _ in range(4)]
    cut = []

    async def run(near, far):
        near.poller = poller
        try:
            await pump(near, far)
        except Cut:
            cut.append(near)

    async with open_background() as background:
        if poller:
            background.start_soon(poller.run)
        async with trio.open_nursery() as pumps:
            for _, near, far, _ in connections:
                pumps.start_soon(run, near, far)
            for sizes in rounds:
                await trio.testing.wait_all_tasks_blocked()
                for number, (*_, server) in enumerate(connections):
                    server.write(bytes([number]) * sizes[number])
                for number, (client, *_) in enumerate(connections):
                    assert await read_exactly(client, sizes[number]) == bytes([number]) * sizes[number]
            await trio.testing.wait_all_tasks_blocked()
            connections[0][0].socket.shutdown(socket.SHUT_RD)
            for *_, server in connections:
                server.write(b"last")
                server.close()
            for client, *_ in connections[1:]:
                assert await read_all(client) == b"last"
            for client, *_ in connections:
                client.close()
    assert cut == [connections[0][1]]


@pytest.mark.parametrize("victim", [0, 1])
async def test_a_reset_that_a_write_finds_first_is_passed_on(victim):
    for _ in range(20):  # the order in which the two tasks wake is trio's to choose
        async with pumped(poller=new_poller()) as (*ends, errors):
            await say(*ends, 40_000)
            for _ in range(9):
                await say(ends[1 - victim], ends[victim], 1)
            await trio.testing.wait_all_tasks_blocked()
            ends[1 - victim].write(b"hello")
            ends[victim].abort()
            with pytest.raises(Cut):
                await read_all(ends[1 - victim])
        assert len(errors) == 1


async def test_a_half_closed_client_that_reads_late_gets_every_byte_before_the_reset(poller):
    def roomy_pair():
        client, near = tcp_pair()
        near.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        return client, near

    size, received = 300_000, 0  # more than the client's kernel takes, so the rest waits in ours
    async with pumped(roomy_pair, poller=poller) as (client, server, errors):
        await client.send_eof()
        assert await read_all(server) == b""
        await server.send_all(bytes(size))
        while server.unsent():  # noqa: ASYNC110
            await trio.sleep(0.01)
        server.abort()
        await trio.testing.wait_all_tasks_blocked(0.02)
        with pytest.raises(Cut):
            async for chunk in client:
                received += len(chunk)
    assert (received, len(errors)) == (size, 1)


async def test_a_half_close_that_the_upstream_cannot_take_is_a_cut(poller):
    class NoHalfClose(trio.abc.Stream):
        def __init__(self, inner):
            self.inner = inner

        async def send_all(self, data):
            await self.inner.send_all(data)

        async def wait_send_all_might_not_block(self):
            await self.inner.wait_send_all_might_not_block()

        async def receive_some(self, max_bytes=None):
            return await self.inner.receive_some(max_bytes)

        async def aclose(self):
            await self.inner.aclose()

    def like_tls():
        far, server = tcp_pair()
        return NoHalfClose(far), server

    async with pumped(far_pair=like_tls, poller=poller) as (client, server, _):
        await client.send_all(b"question")
        await client.send_eof()
        assert await read_all(server) == b"question"
        with pytest.raises(Cut):
            await read_all(client)


@pytest.mark.parametrize("listens", [False, True])
async def test_a_far_peer_seems_gone_after_its_end_unless_it_takes_more_bytes(listens, monkeypatch):
    monkeypatch.setattr("forward.net.sockets.peer_has_closed", lambda _: None)
    monkeypatch.setattr("forward.net.stream.FIRST_POLL_SECONDS", 1000)
    (client, near), (far, server) = unix_pair(), unix_pair()
    with trio.fail_after(30):
        async with client, server, trio.open_nursery() as nursery:
            nursery.start_soon(pump, near, far)
            await client.send_all(b"last words")
            await client.send_eof()
            assert await read_all(server) == b"last words"
            await trio.testing.wait_all_tasks_blocked()
            if listens:
                await server.send_all(b"!")
                assert await client.receive_some() == b"!"
            assert near.seems_gone != listens
            near.presume_gone()
    assert near.closed and far.closed
