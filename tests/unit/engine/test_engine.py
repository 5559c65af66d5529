"""Forwards added, replaced and removed while the engine runs."""

import contextlib
import socket
from dataclasses import replace

import pytest
import trio

from forward import ConfigError, ListenError, Target
from forward.engine import open_engine
from forward.model.spec import ClusterSpec, ForwardSpec, Listen, Timeouts
from forward.net.listen import Listener
from tests.support.apiserver import Apiserver
from tests.support.clients import free_port
from tests.support.exchange import greet
from tests.support.streams import read_all, read_exactly


@contextlib.asynccontextmanager
async def running(**handlers):
    async with Apiserver().running() as api:
        for name, handler in {"a": greet("a"), "b": greet("b"), **handlers}.items():
            api.add_pod(name, {7: handler})
        async with open_engine({None: ClusterSpec(api.kubeconfig())}) as engine:
            yield engine


def spec(name, pod, listen=None, **fields):
    return ForwardSpec(name, listen=listen or Listen(free_port()), target=Target.pod(pod, port=7), **fields)


async def greeted(forward_spec, pod):
    client = await trio.open_tcp_stream("127.0.0.1", forward_spec.listen.port)
    assert await read_exactly(client, 2) == f"{pod}\n".encode()
    return client


async def still_echoes(client):
    await client.send_all(b"!")
    return await client.receive_some() == b"!"


async def test_a_changed_forward_keeps_its_port_and_counters_while_its_old_connections_drain():
    kept, changed = spec("kept", "a"), spec("changed", "a")
    async with running() as engine:
        await engine.apply([kept, changed])
        async with await greeted(kept, "a") as first, await greeted(changed, "a") as second:
            await engine.apply([kept, spec("changed", "b", changed.listen)])
            await (await greeted(changed, "b")).aclose()
            assert await still_echoes(first)
            assert await still_echoes(second)
        assert [forward.spec for forward in engine.draining] == [changed]
        assert engine.forwards["changed"].stats.connections == 2


async def test_a_removed_forward_stops_listening_and_resets_what_outlasts_its_drain():
    gone = spec("gone", "a")
    async with running() as engine:
        await engine.add(gone)
        async with await greeted(gone, "a") as client:
            engine.remove("gone", drain=0.1)
            with pytest.raises(OSError):
                await greeted(gone, "a")
            with pytest.raises(trio.BrokenResourceError):
                await read_all(client)


@pytest.mark.parametrize("fault", ["port", "protocol"])
async def test_a_change_that_fails_in_part_changes_nothing(fault):
    old = spec("old", "a")
    moved = replace(old, listen=Listen(old.listen.port, ("127.0.0.2",)))
    [squatter] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    bad = (
        spec("bad", "b", Listen(squatter.socket.getsockname()[1]))
        if fault == "port"
        else spec("bad", "b", protocol="tpc")
    )
    async with running() as engine, squatter:
        await engine.apply([old])
        with pytest.raises((ListenError, ConfigError), match=r"in use|did you mean tcp"):
            await engine.apply([moved, bad])
        assert list(engine.forwards) == ["old"]
        await (await greeted(old, "a")).aclose()


async def test_an_address_that_is_lost_in_a_failed_change_is_bound_by_the_next(monkeypatch, caplog):
    old = spec("old", "a")
    squatter = socket.socket()

    def squat_then_listen(*arguments):
        if not squatter.getsockname()[1]:
            squatter.bind(("127.0.0.1", old.listen.port))
            squatter.listen()
        return Listener(*arguments)

    async with running() as engine:
        await engine.apply([old])
        with squatter, monkeypatch.context() as patch, pytest.raises(ListenError):
            patch.setattr("forward.engine.binding.Listener", squat_then_listen)
            await engine.apply([replace(old, listen=Listen(old.listen.port, ("127.0.0.1",)))])
        assert "old: another program took its address" in caplog.text
        await engine.apply([old])
        await (await greeted(old, "a")).aclose()


async def test_an_idle_connection_is_reset_after_its_timeout():
    brief = spec("brief", "a", timeouts=Timeouts(idle=1))
    async with running() as engine:
        forward = await engine.add(brief)
        async with await greeted(brief, "a") as client:
            with pytest.raises(trio.BrokenResourceError), trio.fail_after(20):
                await read_all(client)
        assert forward.stats.errors == {"timeout": 1}


async def test_a_response_that_moves_outlasts_a_remote_clients_half_close(monkeypatch):
    monkeypatch.setattr("forward.net.sockets.peer_has_closed", lambda _: None)  # as for another machine's

    async def drip(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\n")
        for _ in range(10):
            await trio.sleep(0.25)
            await stream.send_all(b".")

    async with running(c=drip) as engine:
        one = spec("one", "c", protocol="http", timeouts=Timeouts(half_close=1))
        await engine.add(one)
        async with await trio.open_tcp_stream("127.0.0.1", one.listen.port) as client:
            await client.send_all(b"GET / HTTP/1.0\r\n\r\n")
            await client.send_eof()
            assert (await read_all(client)).endswith(b"." * 10)


async def test_a_unix_socket_is_private_replaces_a_stale_one_and_is_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with trio.socket.socket(trio.socket.AF_UNIX) as stale:
        await stale.bind("s")
    async with running() as engine:
        await engine.add(spec("unix", "a", Listen(path="s")))
        assert (tmp_path / "s").stat().st_mode & 0o777 == 0o600
        async with await trio.open_unix_socket("s") as client:
            assert await read_exactly(client, 2) == b"a\n"
    assert not (tmp_path / "s").exists()


async def test_a_far_client_that_has_sent_fin_frees_its_place_whoever_has_asked_about_it(monkeypatch):
    monkeypatch.setattr("forward.net.sockets.peer_has_closed", lambda _: None)  # as for another machine's
    ended = []

    async def handle(_forwarder, client, _context):
        await client.send_all(b"a\n")
        ended.append(await read_all(client))
        await trio.sleep_forever()

    monkeypatch.setattr("forward.forwarders.tcp.TcpForwarder.handle", handle)
    async with running() as engine:
        await engine.add(one := spec("one", "a", max_connections=1))
        async with await greeted(one, "a") as first:
            with pytest.raises((trio.BrokenResourceError, OSError)):
                async with await trio.open_tcp_stream("127.0.0.1", one.listen.port) as refused:
                    await refused.receive_some()
            await first.send_eof()
            while not ended:  # noqa: ASYNC110
                await trio.sleep(0.01)
            await (await greeted(one, "a")).aclose()
