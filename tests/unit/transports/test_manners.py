"""How a connection ends, and what moves it to another pod, behind each runtime and middlebox.

The clock skips waits, so every limit here is in the product's own seconds.
"""

import contextlib
import os
from functools import partial

import pytest
import trio

import forward
from forward import Target
from tests.support.exchange import echo, greet, web
from tests.support.runtime import MANNERS, RuntimeFailure
from tests.support.scripted import WEB, cluster_of
from tests.support.streams import read_all, read_exactly

FORWARDING = [name for name in MANNERS if name != "kata"]
forwarding = pytest.mark.parametrize("manner", FORWARDING)
LOUD = (forward.ForwardError, trio.BrokenResourceError)
PROMPTLY = 3


@pytest.fixture(params=["stream", "listener"])
def way(request):
    """Gives `connect()`: to the library's stream, or to a local port that is forwarded."""

    @contextlib.asynccontextmanager
    async def way(cluster):
        if request.param == "stream":
            yield lambda: cluster.open_stream(WEB)
        else:
            async with cluster.forward_tcp(WEB) as local:
                yield partial(trio.open_tcp_stream, local.host, local.port)

    return way


async def assert_echoes(connect, size=5):
    data = os.urandom(size)
    with trio.fail_after(PROMPTLY):
        async with await connect() as stream, trio.open_nursery() as nursery:
            nursery.start_soon(stream.send_all, data)
            assert await read_exactly(stream, size) == data


def says_then(ending=None):
    async def handler(stream):
        await stream.receive_some()
        await stream.send_all(b"part")
        if ending:
            raise ending

    return handler


@forwarding
@pytest.mark.parametrize("size", [5, 300_000])
async def test_a_refused_connection_moves_with_its_bytes(manner, way, size, mock_clock):
    async with cluster_of(None, echo, None, manner=manner) as (_, cluster), way(cluster) as connect:
        for _ in range(4):
            await assert_echoes(connect, size)
            await trio.sleep(3)  # until the pods that refused are tried again


@forwarding
async def test_a_refused_connection_that_waits_for_a_greeting_moves(manner, way, mock_clock):
    async with cluster_of(None, greet("b"), None, manner=manner) as (_, cluster), way(cluster) as connect:
        with trio.fail_after(PROMPTLY):
            for _ in range(3):
                async with await connect() as stream:
                    assert await read_exactly(stream, 2) == b"b\n"


@forwarding
async def test_last_words_that_are_refused_move(manner, way, mock_clock):
    heard = []

    async def note(stream):
        heard.append(await read_all(stream))

    async with cluster_of(None, note, None, manner=manner) as (_, cluster), way(cluster) as connect:
        for _ in range(3):
            async with await connect() as stream:
                await stream.send_all(b"bye")
            await trio.sleep(PROMPTLY)
    assert heard == [b"bye"] * 3


@forwarding
async def test_a_refused_post_moves(manner, mock_clock):
    async with cluster_of(None, web(lambda _, body: body), None, manner=manner) as (_, cluster):
        target = Target.service("web", port=80, transport="portforward")
        for _ in range(3):
            assert (await cluster.request("POST", target, content=b"x", timeout=PROMPTLY)).content == b"x"


@forwarding
async def test_a_port_that_every_pod_refuses_is_named_as_refused(manner, mock_clock):
    async with cluster_of(None, manner=manner) as (_, cluster), await cluster.open_stream(WEB) as stream:
        with trio.fail_after(PROMPTLY), pytest.raises(forward.Refused, match=r"(?i)connection refused"):
            await stream.receive_some()


@pytest.mark.parametrize(
    ("manner", "wording"),
    [
        (name, n)
        for name, kind in MANNERS.items()
        for n, _ in enumerate(getattr(kind, "GONE", "x"))
        if name != "kata"
    ],
)
@pytest.mark.parametrize("balance", ["spread", "auto"])
async def test_a_connection_moves_from_a_pod_that_only_its_runtime_knows_is_gone(
    manner, wording, balance, mock_clock
):
    target = Target.service("web", port=80, balance=balance)
    async with cluster_of(echo, echo, manner=manner) as (api, cluster), cluster.forward_tcp(target) as local:
        await trio.sleep(1)
        pods = [request.name for request in api.seen("create")]
        doomed = [tunnel for tunnel, pod in zip(api.tunnels, pods, strict=True) if pod == "web-0"]
        api.lose_sandbox("web-0", wording)
        for _ in range(3):
            await assert_echoes(partial(trio.open_tcp_stream, local.host, local.port))
        assert any(tunnel.connections for tunnel in doomed), "none was sent to the pod that is gone"


@forwarding
@pytest.mark.parametrize("ending", [ConnectionResetError, RuntimeFailure("the moon is in the way")], ids=repr)
async def test_a_reset_or_a_failure_in_unknown_words_is_loud(manner, way, ending, mock_clock):
    async with (
        cluster_of(says_then(ending), manner=manner) as (_, cluster),
        way(cluster) as connect,
        await connect() as stream,
    ):
        await stream.send_all(b"?")
        with trio.fail_after(PROMPTLY):
            assert await read_exactly(stream, 4) == b"part"
            with pytest.raises(LOUD):
                await stream.receive_some()


@forwarding
async def test_unknown_words_are_quoted_and_nothing_is_sent_again(manner, mock_clock):
    heard = []

    async def fail(stream):
        heard.append(await stream.receive_some())
        raise RuntimeFailure("the moon is in the way")

    async with (
        cluster_of(fail, fail, manner=manner) as (_, cluster),
        await cluster.open_stream(WEB) as stream,
    ):
        await stream.send_all(b"pay")
        with trio.fail_after(PROMPTLY), pytest.raises(forward.Cut, match="the moon is in the way"):
            await stream.receive_some()
    assert heard == [b"pay"]


@forwarding
async def test_a_pods_close_is_a_prompt_clean_end(manner, way, mock_clock):
    async with cluster_of(says_then(), manner=manner) as (_, cluster), way(cluster) as connect:
        for _ in range(3):
            with trio.fail_after(1.5):
                async with await connect() as stream:
                    await stream.send_all(b"?")
                    assert await read_all(stream) == b"part"


@forwarding
async def test_a_late_answer_reaches_a_client_that_has_half_closed(manner, way, mock_clock):
    async def late(stream):
        await trio.sleep(3)
        await says_then()(stream)

    async with (
        cluster_of(late, manner=manner) as (_, cluster),
        way(cluster) as connect,
        await connect() as stream,
    ):
        await stream.send_all(b"?")
        await stream.send_eof()
        with trio.fail_after(3 + PROMPTLY):
            assert await read_all(stream) == b"part"


async def test_a_client_that_has_half_closed_may_be_slow_to_read_a_long_answer(way, mock_clock):
    async def download(stream):
        await stream.send_all(bytes(20_000_000))

    async with cluster_of(download) as (_, cluster), way(cluster) as connect, await connect() as stream:
        await stream.send_eof()
        await trio.sleep(60)
        assert len(await read_all(stream)) == 20_000_000


async def test_an_upload_that_teleport_still_holds_is_not_cut_by_the_next_connection(mock_clock):
    sizes = []

    async def slow_or_broken(stream):
        if await stream.receive_some(1) == b"!":
            raise ConnectionResetError
        await trio.sleep(10)
        sizes.append(1 + len(await read_all(stream)))

    async with cluster_of(slow_or_broken, manner="teleport") as (_, cluster):
        async with await cluster.open_stream(WEB) as stream:
            await stream.send_all(bytes(1_000_000))
        async with await cluster.open_stream(WEB) as stream:
            await stream.send_all(b"!")
            with trio.fail_after(PROMPTLY), pytest.raises(forward.Cut):
                await stream.receive_some()
        await trio.sleep(15)
    assert sizes == [1_000_000]


@forwarding
async def test_an_upload_reaches_a_slow_pod_after_its_client_has_closed(manner, way, mock_clock):
    data, heard, done = os.urandom(2_000_000), bytearray(), trio.Event()

    async def slow(stream):
        while chunk := await stream.receive_some(100_000):
            heard.extend(chunk)
            await trio.sleep(0.5)
        done.set()

    async with cluster_of(slow, manner=manner) as (_, cluster), way(cluster) as connect:
        async with await connect() as stream:
            await stream.send_all(data)
        with trio.fail_after(60):
            await done.wait()
    assert len(heard) == len(data)
    assert heard == data


@forwarding
async def test_data_after_a_pods_close_harms_no_later_connection(manner, way, mock_clock):
    async with cluster_of(says_then(), manner=manner) as (api, cluster), way(cluster) as connect:
        with contextlib.suppress(*LOUD), trio.fail_after(10):
            async with await connect() as stream:
                for _ in range(12):
                    await stream.send_all(b"?")
                    await trio.sleep(0.01)
                await read_all(stream)
        await trio.sleep(2)
        for handlers in api.handlers.values():
            handlers[8080] = echo
        for _ in range(12):
            await assert_echoes(connect)


@forwarding
async def test_a_link_that_dies_silently_ends_its_connection(manner, way, mock_clock):
    async with (
        cluster_of(greet("a"), manner=manner) as (api, cluster),
        way(cluster) as connect,
        await connect() as stream,
    ):
        await read_exactly(stream, 2)
        api.freeze_tunnels()
        with trio.fail_after(15), pytest.raises(LOUD):
            await stream.receive_some()


async def test_a_runtime_that_never_says_how_the_data_ended_fails_loudly(way, monkeypatch, mock_clock):
    class Mute(MANNERS["containerd-1.6"]):
        async def _report(self, text, data, errors):
            data.stop_input()

    monkeypatch.setitem(MANNERS, "mute", Mute)
    async with (
        cluster_of(says_then(), manner="mute") as (_, cluster),
        way(cluster) as connect,
        await connect() as stream,
    ):
        await stream.send_all(b"?")
        with trio.fail_after(15), pytest.raises(LOUD):
            await read_all(stream)


async def test_a_runtime_that_forwards_nothing_fails_each_connection_promptly(way, mock_clock):
    async with cluster_of(echo, manner="kata") as (_, cluster), way(cluster) as connect:
        with trio.fail_after(PROMPTLY), pytest.raises(LOUD):
            async with await connect() as stream:
                await stream.send_all(b"?")
                await stream.receive_some()


async def test_a_request_to_a_runtime_that_forwards_nothing_fails_promptly_and_proxy_serves_it(mock_clock):
    async with cluster_of(web(b"hello"), manner="kata") as (_, cluster):
        with trio.fail_after(PROMPTLY), pytest.raises(forward.ForwardError):
            await cluster.request("GET", Target.service("web", port=80, transport="portforward"))
        response = await cluster.request("GET", Target.service("web", port=80, transport="proxy"))
        assert response.content == b"hello"


@pytest.mark.parametrize("status", [None, 400, 404, 500, 502, 503, 504])
async def test_websocket_is_used_and_remembered_behind_a_proxy_that_swallows_spdy(status, mock_clock):
    async with cluster_of(echo) as (api, cluster):
        api.swallow_spdy(status)
        with trio.fail_after(10 if status is None else 1):
            held = await cluster.open_stream(WEB)
        asked = len(api.seen("create", "pods/portforward"))
        await assert_echoes(lambda: cluster.open_stream(WEB), 300_000)
        assert len(api.seen("create", "pods/portforward")) == asked
        await held.aclose()


@pytest.mark.parametrize("status", [None, 404, 502])
async def test_requests_take_proxy_when_no_upgrade_gets_through(status, mock_clock):
    async with cluster_of(web(b"hello")) as (api, cluster):
        api.swallow_spdy(status, websocket_too=True)
        assert (await cluster.request("GET", WEB)).content == b"hello"
        assert (await cluster.request("GET", WEB, timeout=1)).content == b"hello"


@pytest.mark.parametrize("konnectivity", [False, True])
async def test_a_post_that_is_refused_over_proxy_moves(konnectivity, mock_clock):
    async with cluster_of(None, web(b"hello"), None) as (api, cluster):
        api.konnectivity = konnectivity
        target = Target.pod(selector="app=web", port=8080, transport="proxy")
        for _ in range(3):
            assert (await cluster.request("POST", target, content=b"x")).content == b"hello"
