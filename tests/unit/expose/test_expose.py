"""What `expose` refuses before it asks the cluster, and its local end with a session in memory."""

import socket

import pytest
import trio
from click.testing import CliRunner

import forward
from forward.cli.main import group
from forward.concurrency.nurseries import open_background
from forward.expose import local
from forward.expose.local import LocalAddress, LocalPorts
from forward.net.sockets import SocketStream
from forward.transports.relay.carrier import Carrier
from forward.wire.relay.frames import Destination
from forward.wire.relay.windows import Budget
from tests.support.apiserver import Apiserver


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


async def test_the_relay_chooses_no_host_and_gets_only_so_many_connections(monkeypatch, caplog, request):
    monkeypatch.setattr(local, "MAX_CONNECTIONS", 2)
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener, open_background() as nursery:
        ports = LocalPorts("hook", {443: LocalAddress(*listener.socket.getsockname())}, nursery, None)
        ports.is_open = True
        client = Carrier(Budget(0), "the relay", exposed=[443], on_open=ports.on_open)
        relay = Carrier(Budget(0), "the client", is_relay=True, exposed=[443])
        client.session.resume(relay.greeting())
        relay.session.resume(client.greeting())
        for carrier, sock in zip((client, relay), socket.socketpair(), strict=True):
            link = SocketStream(sock)
            request.addfinalizer(sock.close)
            nursery.start_soon(carrier.carry, link)
        *taken, extra = (relay.open(Destination("127.0.0.2", 443, 0), "hook") for _ in range(3))
        with trio.fail_after(20):
            with pytest.raises(forward.Overloaded):
                await extra.receive()
            for _ in taken:
                async with await listener.accept() as accepted:
                    await accepted.send_all(b"hello")
            assert [await stream.receive() for stream in taken] == [b"hello"] * 2
        assert "2 connections are open" in caplog.text
