"""Choosing endpoints and retrying, on the scripted apiserver."""

import contextlib
import os
from collections import Counter

import pytest
import trio
import trio.testing

import forward
from forward import Target
from forward.kube.mirrors import MAX_NARROW_WATCHES
from tests.support.exchange import Peer, echo, greet, web
from tests.support.scripted import WEB, cluster_of
from tests.support.streams import read_exactly


async def test_connections_go_to_the_pod_with_the_fewest():
    async with cluster_of(greet("a"), greet("b"), greet("c")) as (_, cluster):
        streams = [await cluster.open_stream(WEB) for _ in range(6)]
        names = [await read_exactly(stream, 2) for stream in streams]
        assert set(Counter(names).values()) == {2}
        for stream, name in zip(streams, names, strict=True):
            if name == b"b\n":
                await stream.aclose()
        assert [await read_exactly(await cluster.open_stream(WEB), 2) for _ in range(2)] == [b"b\n"] * 2


async def test_connections_in_turn_share_one_tunnel_and_make_no_api_call():
    async with cluster_of(echo) as (api, cluster):
        for _ in range(20):
            async with await cluster.open_stream(WEB) as stream:
                await stream.send_all(b"x")
                assert await stream.receive_some() == b"x"
        assert [tunnel.connections for tunnel in api.tunnels] == [20]
        assert len(api.seen("list", "services")) == 1


@pytest.mark.parametrize("size", [1, 100_000, 3_000_000])
async def test_bytes_sent_to_a_pod_that_refuses_reach_another_once_and_in_order(size):
    data = os.urandom(size)
    async with cluster_of(None, None, echo, None) as (_, cluster):
        for _ in range(3):
            async with await cluster.open_stream(WEB) as stream, trio.open_nursery() as nursery:
                nursery.start_soon(stream.send_all, data)
                assert await read_exactly(stream, size) == data


async def test_last_words_to_a_pod_that_refuses_reach_another():
    send, receive = trio.open_memory_channel(9)

    async def note(stream):
        await send.send(await stream.receive_some())

    async with cluster_of(note, None) as (_, cluster):
        for _ in range(2):
            async with await cluster.open_stream(WEB) as stream:
                await stream.send_all(b"bye")
            with trio.fail_after(10):
                assert await receive.receive() == b"bye"


async def test_a_stream_that_is_first_used_after_its_connect_timeout_still_moves(mock_clock):
    mock_clock.rate = 1
    async with cluster_of(None, echo) as (_, cluster):
        streams = [await cluster.open_stream(WEB, timeout=5) for _ in range(2)]
        mock_clock.jump(6)
        for stream in streams:
            await stream.send_all(b"x")
            assert await stream.receive_some() == b"x"


async def test_a_stream_that_hands_the_pump_16_mib_at_once_gets_them_through():
    data, (near, far) = os.urandom(16 << 20), trio.testing.memory_stream_pair()
    receive_all = far.receive_some
    far.receive_some = lambda max_bytes=None: receive_all()
    async with cluster_of(echo) as (_, cluster), trio.open_nursery() as nursery, near:
        await near.send_all(data)
        nursery.start_soon(forward.pump, far, await cluster.open_stream(WEB))
        with trio.fail_after(60):
            assert await read_exactly(near, len(data)) == data
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("by_listener", [False, True])
async def test_an_upload_survives_a_half_close_and_a_close_while_the_pod_talks_as_it_reads(by_listener):
    sizes, done = [], trio.Event()

    async def read_slowly(stream):
        with contextlib.suppress(trio.BrokenResourceError):
            while sum(sizes) < 300_000 and (data := await stream.receive_some(12_000)):
                sizes.append(len(data))
                await stream.send_all(b".")
                await trio.sleep(0.3)
        done.set()

    async with cluster_of(read_slowly) as (_, cluster), cluster.forward_tcp(WEB) as local:
        if by_listener:
            stream = await trio.open_tcp_stream("127.0.0.1", local.port)
        else:
            stream = await cluster.open_stream(WEB)
        async with stream:
            await stream.send_all(bytes(300_000))
            await stream.send_eof()
            await read_exactly(stream, 4)
        await done.wait()
    assert sum(sizes) == 300_000


async def test_when_every_pod_refuses_each_is_tried_twice_and_the_cause_is_raised():
    async with cluster_of(None, None) as (api, cluster):
        async with await cluster.open_stream(WEB) as stream:
            with pytest.raises(forward.Refused, match="connection refused"):
                await stream.receive_some()
        assert sum(tunnel.connections for tunnel in api.tunnels) == 4


async def test_bytes_that_may_have_arrived_are_never_sent_again():
    heard = []

    async def reset(stream):
        heard.append(await stream.receive_some())
        raise ConnectionResetError

    async with cluster_of(reset, reset) as (_, cluster), await cluster.open_stream(WEB) as stream:
        await stream.send_all(b"pay")
        with pytest.raises(forward.Cut, match="reset by peer"):
            await stream.receive_some()
    assert heard == [b"pay"]


@pytest.mark.parametrize(("method", "seen", "status"), [("GET", 3, b"200"), ("POST", 2, b"502")])
async def test_only_an_idempotent_request_is_repeated_after_an_unanswered_close(method, seen, status):
    heard = []

    async def drop_the_second(stream):
        peer = Peer(stream)
        while request := await peer.next_request():
            heard.append(request)
            if len(heard) == 2:
                return
            await peer.respond(200, b"")

    async def ask(port):
        async with await trio.open_tcp_stream("127.0.0.1", port) as client:
            await client.send_all(f"{method} / HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\n\r\nx".encode())
            return (await read_exactly(client, 12))[9:]

    async with cluster_of(drop_the_second) as (_, cluster), cluster.forward_http(WEB) as local:
        assert [await ask(local.port), await ask(local.port)] == [b"200", status]
    assert len(heard) == seen


async def test_an_idle_connection_is_given_up_for_an_app_that_serves_one_at_a_time():
    turn = trio.Lock()

    async def one_at_a_time(stream):
        async with turn:
            await web(b"")(stream)

    async with cluster_of(one_at_a_time) as (_, cluster):
        with trio.fail_after(10):  # the pool alone would keep it for longer
            for method in ("GET", "POST"):
                assert (await cluster.request(method, WEB, "/")).status == 200


async def test_an_app_that_closes_after_each_response_unannounced_is_soon_given_new_connections():
    unanswered = []

    async def answer_once(stream):
        peer = Peer(stream)
        await peer.next_request()
        await peer.respond(200, b"")
        if request := await peer.next_request():  # the runtime shows a close only later
            unanswered.append(request)

    async with cluster_of(answer_once) as (_, cluster):
        for _ in range(5):
            assert (await cluster.request("GET", WEB, "/")).status == 200
    assert len(unanswered) == 1


@pytest.mark.parametrize("kind", ["service", "pod"])
async def test_many_targets_share_a_few_watches_and_each_still_follows_its_own_pods(kind):
    def target(name):
        if kind == "service":
            return Target.service(name, port=80)
        return Target.pod(selector={"tier": "a", "app": name}, port=8080)

    async def greeting(name):
        async with await cluster.open_stream(target(name)) as stream:
            return (await stream.receive_some()).decode().strip()

    names = [f"app-{number}" for number in range(30)]
    async with cluster_of() as (api, cluster):
        for name in names:
            api.add_pod(name, {8080: greet(name)}, labels={"app": name, "tier": "a"})
            api.add_service(name, {"app": name}, {80: 8080})
        assert [await greeting(name) for name in names] == names
        assert len(api.seen("list", f"{kind}s")) == MAX_NARROW_WATCHES + 1
        api.delete("pods", names[-1])
        api.add_pod("heir", {8080: greet("heir")}, labels={"app": names[-1], "tier": "a"})
        assert await greeting(names[-1]) == "heir"


@pytest.mark.parametrize("ending", ["close", "reset", "link", "bulk"])
async def test_a_long_dialogue_through_a_local_port_meets_every_ending(ending):
    async def pod(stream):
        while (data := await stream.receive_some()) not in (b"close", b"reset"):
            await stream.send_all(data)
        await stream.send_all(b"last")
        if data == b"reset":
            raise ConnectionResetError

    async with cluster_of(pod) as (api, cluster), cluster.forward_tcp(WEB) as local:
        client = await trio.open_tcp_stream("127.0.0.1", local.port)
        for _ in range(24):
            await client.send_all(b"?")
            assert await client.receive_some() == b"?"
        async with client:
            if ending == "bulk":
                data = os.urandom(6_000_000)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(client.send_all, data)
                    assert await read_exactly(client, len(data)) == data
                return
            if ending == "link":
                api.cut_connections()
            else:
                await client.send_all(ending.encode())
                assert await read_exactly(client, 4) == b"last"
            with contextlib.nullcontext() if ending == "close" else pytest.raises(trio.BrokenResourceError):
                assert await client.receive_some() == b""


@pytest.mark.parametrize(
    "place",
    [
        "transports.portforward.upgrade.Upgrader._spdy",
        "kube.watch.list_all",
        "resolve.services._sliced_endpoints",
    ],
)
async def test_a_surprise_in_a_shared_task_fails_a_connection_and_nothing_more(monkeypatch, place):
    def fail(*_, **__):
        raise OSError("a surprise")

    async with cluster_of(greet("a")) as (api, cluster):
        with monkeypatch.context() as patch, pytest.raises(forward.Unavailable, match="a surprise"):
            patch.setattr(f"forward.{place}", fail)
            await cluster.open_stream(WEB, timeout=1)
        api.add_pod("more", {8080: greet("a")}, labels={"app": "web"})
        with trio.fail_after(20):
            while True:
                with contextlib.suppress(forward.Unavailable):
                    assert await read_exactly(await cluster.open_stream(WEB), 2) == b"a\n"
                    break
                await trio.sleep(0.05)
