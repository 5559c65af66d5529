"""Which address families a listener answers in."""

import socket

import pytest

from forward.model.spec import Listen
from forward.net import pod
from forward.net.listen import Listener
from forward.net.sockets import SocketStream
from tests.support.environment import set_environment

LOCAL_ONLY = f"{1:032x} 01 80 10 80       lo\nfe80{1:028x} 02 40 20 80     eth0\n"
ROUTABLE = f"{LOCAL_ONLY}fd00{5:028x} 02 40 00 80     eth0\n"
POD = {"KUBERNETES_SERVICE_HOST": "fd00::1", "KUBERNETES_SERVICE_PORT": 443}


@pytest.mark.parametrize(
    ("variables", "table", "hosts", "bound"),
    [
        (POD, ROUTABLE, ("0.0.0.0",), ("0.0.0.0", "::")),
        (POD, ROUTABLE, ("0.0.0.0", "localhost"), ("0.0.0.0", "::")),
        (POD, ROUTABLE, ("0.0.0.0", "::1"), ("0.0.0.0", "::1")),
        (POD, ROUTABLE, ("127.0.0.1",), ("127.0.0.1",)),
        (POD, LOCAL_ONLY, ("0.0.0.0",), ("0.0.0.0",)),
        (POD, None, ("0.0.0.0",), ("0.0.0.0",)),
        ({}, ROUTABLE, ("0.0.0.0",), ("0.0.0.0",)),
    ],
    ids=["pod", "with localhost", "with IPv6", "loopback", "IPv4 pod", "IPv4 kernel", "laptop"],
)
async def test_all_addresses_includes_ipv6_only_in_a_pod_that_has_it(
    nursery, monkeypatch, tmp_path, variables, table, hosts, bound
):
    set_environment(monkeypatch, **variables)
    monkeypatch.setattr(pod, "IPV6_ADDRESSES", tmp_path / "if_inet6")
    if table:
        pod.IPV6_ADDRESSES.write_text(table)
    listener = Listener(Listen(0, hosts), nursery, SocketStream.abort)
    assert listener.hosts == bound
    with socket.socket(socket.AF_INET6) as client:
        assert (client.connect_ex(("::1", listener.port)) == 0) == (len(bound) == 2)
    listener.close()
