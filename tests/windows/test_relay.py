"""Both kinds of relay, and `expose`, from Windows."""

import hashlib
import os
import signal
import socket

from tests.e2e.test_relay import relay, test_a_server_that_waits_for_the_end_answers_a_half_close  # noqa: F401
from tests.support.clients import connect, read_exactly, read_to_end
from tests.support.temporary import place_for_relays


def test_a_temporary_relay_carries_a_half_close_and_is_gone_after_ctrl_c(forward):
    with place_for_relays() as place:
        process = forward.start("tcp", "tcp.default.svc", ":digest", "--transport", "relay", *place.flags)
        with connect(process.wait_for_ports(deadline=90).port, data := os.urandom(3_000_000)) as connection:
            connection.shutdown(socket.SHUT_WR)
            assert read_to_end(connection).split()[0].decode() == hashlib.sha256(data).hexdigest()
        process.signal(signal.SIGINT)
        assert process.wait() == 0
        assert not place.namespace.get("jobs")["items"]


def test_expose_brings_a_connection_to_a_local_port_and_is_gone_after_ctrl_c(forward):
    with place_for_relays() as place, socket.create_server(("127.0.0.1", 0)) as app:
        app.settimeout(20)
        process = forward.start(
            "expose", "hook", f"443:{app.getsockname()[1]}", "--kubeconfig", place.kubeconfig
        )
        process.wait_for(lambda: "Exposing" in process.stdout, "the Service", 90)
        address = place.namespace.get("service", "hook")["spec"]["clusterIP"]
        with socket.create_connection((address, 443), 20) as client, app.accept()[0] as local:
            client.sendall(b"question")
            client.shutdown(socket.SHUT_WR)
            assert read_to_end(local) == b"question"
            local.sendall(b"answer")
            assert read_exactly(client, 6) == b"answer"
        process.signal(signal.SIGINT)
        assert process.wait() == 0
        place.wait_until_empty()
