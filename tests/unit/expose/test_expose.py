"""What `expose` refuses before it asks the cluster, and its local end with a session in memory."""

import os
import socket
from contextlib import asynccontextmanager, nullcontext

import pytest
import trio
from click.testing import CliRunner

import forward
from forward.cli.root import group
from forward.concurrency.nurseries import open_background
from forward.expose import local
from forward.expose.local import LocalAddress, LocalPorts
from forward.model.spec import Shutdown
from forward.net.sockets import SocketStream
from forward.transports.relay.carrier import Carrier
from forward.wire.relay.frames import Destination
from forward.wire.relay.windows import WindowBudget
from tests.support.apiserver import Apiserver
from tests.support.relay_scene import far_clients


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("hook 0", "0 is not a port"),
        ("hook 443:https", "'https' is not a port"),
        ("hook :9443", "'' is not a port"),
        ("hook 443:db:9443", "give the host with --to"),
        ("hook 443 --to db:9443", "'db:9443' is not a host"),
        ("hook 443:1 443:2", "port 443 cannot lead to both 127.0.0.1:1 and 127.0.0.1:2"),
        ("svc/hook 443", "'svc/hook' cannot be the name of a new Service"),
    ],
)
def test_the_command_refuses_bad_arguments(arguments, complaint):
    error = CliRunner().invoke(group, ["expose", *arguments.split(), "--kubeconfig", "missing"]).exception
    assert isinstance(error, forward.ConfigError) and complaint in str(error)


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("hook", {}, "needs a port"),
        ("hook", {"port": True}, "True is not a port"),
        ("hook", {"to": "localhost:9443"}, "'localhost:9443' is not a port"),
        ("hook", {"to": (9443, "localhost")}, "9443 is not a host"),
        ("../pods", {"port": 443}, "cannot be the name"),
    ],
)
async def test_the_library_refuses_bad_arguments(name, options, complaint):
    async with Apiserver().running() as api, forward.connect(kubeconfig=api.kubeconfig()) as cluster:
        with pytest.raises(forward.ConfigError, match=complaint):
            async with cluster.expose(name, **options):
                pass
        assert not api.requests


async def answer_and_close(app):
    """With more than the connection's credit, so that the rest waits in the kernel."""
    app.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 1 << 20)
    async with app:
        await app.send_all(answer := os.urandom(300_000))
    return answer


@asynccontextmanager
async def exposed():
    """Yields the local ports, the relay's end of their session, and the app's listener."""
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    near, far = socket.socketpair()
    with near, far, trio.fail_after(20):
        async with listener, open_background() as nursery:
            ports = LocalPorts("hook", {443: LocalAddress(*listener.socket.getsockname())}, nursery, None)
            ports.is_open = True
            client = Carrier(WindowBudget(0), "the relay", exposed=[443], on_open=ports.on_open)
            relay = Carrier(WindowBudget(0), "the client", is_relay=True, exposed=[443])
            for carrier, peer, sock in ((client, relay, near), (relay, client, far)):
                carrier.session.resume(peer.greeting())
                nursery.start_soon(carrier.carry, SocketStream(sock))
            yield ports, relay, listener


async def test_the_relay_chooses_no_host_and_gets_only_so_many_connections(monkeypatch, caplog):
    monkeypatch.setattr(local, "MAX_CONNECTIONS", 2)
    async with exposed() as (_, relay, listener):
        *taken, extra = (relay.open(Destination("127.0.0.2", 443, 0), "hook") for _ in range(3))
        with pytest.raises(forward.Overloaded):
            await extra.receive()
        for _ in taken:
            async with await listener.accept() as app:
                await app.send_all(b"hello")
        assert [await stream.receive() for stream in taken] == [b"hello"] * 2
        assert "2 connections are open" in caplog.text


@pytest.mark.parametrize("sight", [nullcontext, far_clients], ids=["a local app", "an app elsewhere"])
async def test_a_stop_resets_what_the_app_has_open_and_delivers_what_it_has_closed(sight):
    async def stop():
        assert await ports.stop(0)

    async def connect():
        stream = relay.open(Destination("", 443, 1), "hook")
        app = await listener.accept()
        await app.send_all(b"hello")
        assert await stream.receive() == b"hello"
        return stream, app

    with sight():
        async with exposed() as (ports, relay, listener), trio.open_nursery() as nursery:
            (idle, idle_app), (finished, app) = await connect(), await connect()
            answer = await answer_and_close(app)
            nursery.start_soon(stop)
            async with idle_app:
                with pytest.raises(forward.Cut):
                    await idle.receive()
            assert b"".join([chunk async for chunk in finished]) == answer


async def test_a_stop_reports_an_answer_that_nobody_reads(monkeypatch, caplog):
    monkeypatch.setattr(Shutdown, "drain", 0.1)
    async with exposed() as (ports, relay, listener):
        stream = relay.open(Destination("", 443, 1), "hook")
        await answer_and_close(await listener.accept())
        await stream.receive()
        assert not await ports.stop(0)
        assert "1 answer(s) are given up" in caplog.text


async def test_a_connection_to_the_app_keeps_its_short_keep_alive_times():
    async with exposed() as (ports, relay, listener):
        stream = relay.open(Destination("", 443, 1), "hook")
        async with await listener.accept() as app:
            await app.send_all(b"hello")
            await stream.receive()
            ports.tick()
            [bridge] = ports._bridges
            assert bridge.destination.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 2
