import contextlib
import random
import sys

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from forward import Cut, pump
from forward.errors import ungrouped
from forward.net.poller import Poller
from forward.net.pump import DIALOGUE
from tests.support.streams import read_all, read_exactly, tcp_pair, unix_pair

sizes = st.lists(st.sampled_from([1, 100, 16384, 70_000, 600_000]), max_size=5)


@contextlib.asynccontextmanager
async def pumped(near_pair=tcp_pair, far_pair=tcp_pair):
    """Yields the client's end, the server's, and a list that gets the pump's error."""
    (client, near), (far, server), errors = near_pair(), far_pair(), []

    async def run():
        try:
            await pump(near, far)
        except Cut as error:
            errors.append(error)

    with ungrouped():
        async with trio.open_nursery() as nursery, client, server:
            nursery.start_soon(run)
            yield client, server, errors


@given(up=sizes, down=sizes, pair=st.sampled_from([tcp_pair, unix_pair, trio.testing.lockstep_stream_pair]))
async def test_any_traffic_arrives_whole_both_ways_at_once(up, down, pair):
    async def talk(stream, sizes, heard):
        async with trio.open_nursery() as both:

            async def listen():
                heard.append(await read_all(stream))

            both.start_soon(listen)
            for size in sizes:
                await stream.send_all(random.Random(size).randbytes(size))
            await stream.send_eof()

    by_client, by_server = [], []
    async with pumped(pair) as (client, server, errors), trio.open_nursery() as nursery:
        nursery.start_soon(talk, client, up, by_client)
        nursery.start_soon(talk, server, down, by_server)
    assert by_server == [b"".join(random.Random(size).randbytes(size) for size in up)]
    assert by_client == [b"".join(random.Random(size).randbytes(size) for size in down)]
    assert errors == []


async def test_an_answer_follows_a_half_close():
    async with pumped() as (client, server, _):
        await client.send_all(b"question")
        await client.send_eof()
        assert await read_all(server) == b"question"
        await server.send_all(b"answer")
        await server.aclose()
        assert await read_all(client) == b"answer"


@pytest.mark.parametrize("victim", [0, 1])
async def test_a_reset_on_one_side_is_a_reset_on_the_other(victim):
    async with pumped() as (*ends, errors):
        await ends[victim].send_all(b"part")
        assert await read_exactly(ends[1 - victim], 4) == b"part"
        ends[victim].abort()
        with pytest.raises(Cut, match="reset"):
            await read_all(ends[1 - victim])
    assert len(errors) == 1


async def test_a_reader_that_stops_holds_the_writer_back():
    async with pumped() as (client, server, _):
        with trio.move_on_after(0.5):
            while True:
                await server.send_all(bytes(1 << 20))
                assert server.bytes_sent < 64 << 20
        await client.send_all(b"the other way")
        assert await read_exactly(server, 13) == b"the other way"


async def test_cancelling_resets_both_sides():
    (client, near), (far, server) = tcp_pair(), tcp_pair()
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


@given(sizes=st.lists(st.sampled_from([1, 1, 1, 500, 20_000, 900_000]), max_size=8), ending=st.integers(0, 3))
async def test_a_dialogue_survives_any_turn_once_the_poller_has_it(sizes, ending):
    """The endings: the client or the server, closing or breaking."""

    async def say(speaker, listener, size):
        data = random.Random(size).randbytes(size)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(speaker.send_all, data)
            assert await read_exactly(listener, size) == data

    def polled_pair():
        client, near = tcp_pair()
        near.poller = poller
        return client, near

    poller = Poller() if sys.platform == "linux" else None
    async with trio.open_nursery() as background:
        if poller:
            background.start_soon(poller.run)
        async with pumped(polled_pair) as (*ends, errors):
            for size in [1] * DIALOGUE + sizes + [1] * DIALOGUE:
                await say(*ends, size)
                await say(*reversed(ends), size)
            assert not poller or len(poller._watchers) == 2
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
        assert not poller or not poller._watchers
        background.cancel_scope.cancel()
