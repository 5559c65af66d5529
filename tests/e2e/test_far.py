"""Clients of which the kernel tells nothing, so that their close and their half-close are the same FIN."""

import socket
import time

import pytest

from tests.support import network
from tests.support.clients import connect, fetch, read_exactly, read_to_end
from tests.support.cluster import unique
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def _far():
    with network.at("far"):
        yield


@pytest.fixture(scope="module")
def arguments(module_namespace):
    [name] = module_namespace.deploy("app", replicas=1)
    return ["tcp", "-n", module_namespace.name, name, ":script", ":http"]


def test_a_listener_sees_a_far_client_at_another_address():
    with network.at("near"):
        listener = socket.create_server(("127.0.0.1", 0))
    with listener, connect(listener.getsockname()[1]), listener.accept()[0] as accepted:
        assert accepted.getpeername()[0] == "10.245.0.2"


def test_answer_that_pauses_after_a_half_close_arrives_whole(forward, arguments):
    with connect(forward(*arguments).port, b"twice 1000 2\n") as connection:
        read_exactly(connection, 1000)
        connection.shutdown(socket.SHUT_WR)
        assert len(read_to_end(connection)) == 1000


def test_half_close_timeout_sets_how_long_that_pause_may_be(forward, arguments):
    port = forward(*arguments, "--half-close-timeout", "1s").port
    with connect(port, b"twice 1000 7\n") as connection:
        read_exactly(connection, 1000)
        connection.shutdown(socket.SHUT_WR)
        with pytest.raises(ConnectionResetError):
            connection.recv(1)


@pytest.mark.disruptive  # it needs the machine to keep that rate up
def test_1400_clients_that_send_a_line_and_close_all_arrive_with_no_warning(forward, arguments):
    process, key = forward(*arguments), unique("line")
    script, http = process.ports
    start = time.monotonic()
    for number in range(1400):
        time.sleep(max(start + number / 100 - time.monotonic(), 0))  # the rate under test
        connect(script, f"note {key} {number}\n".encode()).close()
    wait_until(lambda: len(fetch(http, f"/records/{key}").json()) >= 1400, what="every line")
    assert sorted(fetch(http, f"/records/{key}").json()) == [*range(1400)]
    assert process.stop() == 0
    assert "warn" not in process.stderr.lower()
