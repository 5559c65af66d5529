"""The contract of a stream, by trio's own checks and ours, on what `open_stream` gives by each transport."""

import contextlib
from functools import partial

import pytest
import trio
import trio.testing

from forward import Target
from tests.support.scripted import WEB, cluster_of


@contextlib.asynccontextmanager
async def direct_streams():
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    target = Target.pod("here", port=listener.socket.getsockname()[1], transport="direct")
    async with listener, cluster_of() as (api, cluster):
        pod = api.add_pod("here", {})
        api.put(pod | {"status": pod["status"] | {"podIP": "127.0.0.1"}})

        async def make():
            return await cluster.open_stream(target), await listener.accept()

        yield make


@contextlib.asynccontextmanager
async def forwarded_streams(websocket):
    """The pod's side is joined to a socket, so that only the product's stream is on trial."""
    arrive, arrivals = trio.open_memory_channel(1)

    async def pod(stream):
        ours, theirs = (trio.SocketStream(sock) for sock in trio.socket.socketpair())
        await stream.send_all(b"!")
        await arrive.send(theirs)

        async def copy(source, sink):
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    await sink.send_all(data)
            nursery.cancel_scope.cancel()

        async with ours, trio.open_nursery() as nursery:
            nursery.start_soon(copy, stream, ours)
            nursery.start_soon(copy, ours, stream)

    async with cluster_of(pod, second=0.05) as (api, cluster):
        if websocket:
            api.swallow_spdy(400)

        async def make():
            stream = await cluster.open_stream(WEB)
            await stream.receive_some(1)  # port-forward connects on first use
            return stream, await arrivals.receive()

        yield make


async def test_direct_is_a_half_closeable_stream():
    async with direct_streams() as make:
        await trio.testing.check_half_closeable_stream(make, None)


@pytest.mark.parametrize("websocket", [False, True])
async def test_port_forward_is_a_two_way_stream(websocket):
    """It cannot pass a half-close on."""
    async with forwarded_streams(websocket) as make:
        await trio.testing.check_two_way_stream(make, None)


@pytest.mark.parametrize(
    "streams", [direct_streams, partial(forwarded_streams, False)], ids=["direct", "tunnel"]
)
@pytest.mark.parametrize("ending", ["close", "abort"])
async def test_a_stream_that_has_ended_wakes_its_reader_and_may_be_ended_again(streams, ending):
    async def read(stream):
        with pytest.raises(trio.ClosedResourceError):
            await stream.receive()

    async with streams() as make:
        stream, peer = await make()
        async with peer, trio.open_nursery() as nursery:
            nursery.start_soon(read, stream)
            await trio.testing.wait_all_tasks_blocked()
            getattr(stream, ending)()
        stream.close()
        stream.abort()
        await stream.aclose()
        with pytest.raises(trio.ClosedResourceError):
            await stream.send_all(b"x")
