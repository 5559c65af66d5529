"""`forward tcp` on the real cluster."""

import contextlib
import hashlib
import os
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.clients import (
    connect,
    fetch,
    greeting,
    is_listening,
    read_exactly,
    read_to_end,
    read_until,
)
from tests.support.cluster import unique
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("near_and_far")
MIB = 1 << 20


@pytest.fixture(scope="module")
def app(module_forward, kubectl):
    """One pod of the app, so that what `script` records can be read over `http`."""
    pod = min(kubectl.pods("app=app"))
    process = module_forward("tcp", pod, ":echo", ":greet", ":script", ":http", ":7009")
    ports = dict(zip(["echo", "greet", "script", "http", "closed"], process.ports, strict=True))
    return SimpleNamespace(process=process, pod=pod, **ports)


def upload_until_blocked(connection, most=256 * MIB):
    connection.settimeout(1)
    sent, block = 0, bytes(MIB)
    with contextlib.suppress(TimeoutError):
        while sent < most:
            sent += connection.send(block)
    assert sent < most, "nothing held the upload back"


def test_connections_spread_over_the_pods_of_a_service_found_by_its_own_label(forward, kubectl):
    port = forward("tcp", "service", "-l", "role=frontend", ":80").port
    answers = Counter(fetch(port).text.strip() for _ in range(100))
    assert answers.keys() == kubectl.pods("app=web")
    assert len(answers) == 2
    assert min(answers.values()) >= 20


def test_server_may_speak_first(app):
    assert greeting(app.greet) == app.pod


def test_64_mib_echoed_both_ways_at_once_come_back_equal(app):
    data = os.urandom(64 * MIB)
    with connect(app.echo, timeout=60) as connection, ThreadPoolExecutor() as pool:
        sending = pool.submit(connection.sendall, data)
        echoed = read_exactly(connection, len(data))
        sending.result()
    assert hashlib.sha256(echoed).digest() == hashlib.sha256(data).digest()


def test_reader_that_starts_late_gets_the_last_byte(app):
    # The small one has left the pod long before it is read; the large one is held back all the way.
    sizes = [MIB, 48 * MIB]
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(app.script, b"send %d\n" % size)) for size in sizes]
        time.sleep(3)  # the lateness under test
        for size, connection in zip(sizes, connections, strict=True):
            digest = hashlib.sha256(read_exactly(connection, size)).digest()
            assert read_to_end(connection) == digest


def test_answer_that_pauses_for_8_s_after_a_half_close_arrives_whole_and_ends_cleanly(app):
    with connect(app.script, b"twice 1000 8\n") as connection:
        connection.shutdown(socket.SHUT_WR)
        assert len(read_to_end(connection)) == 2000


def test_half_closed_client_gets_the_answer_and_then_a_reset_if_the_pod_never_closes(forward):
    process = forward("tcp", "svc/app", ":script", "--half-close-timeout", "2s")
    with connect(process.port, b"late 0.5\n", timeout=10) as connection:
        connection.shutdown(socket.SHUT_WR)
        assert read_until(connection) == b"late\n"
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
    process.wait_for_log("--transport relay")


def test_half_closed_client_is_reset_if_the_pod_never_answers(forward):
    port = forward("tcp", "svc/app", ":script", "--half-close-timeout", "1s").port
    with connect(port, b"discard\n", timeout=10) as connection:
        connection.shutdown(socket.SHUT_WR)
        with pytest.raises(ConnectionResetError):
            connection.recv(1)


def test_upload_to_a_slow_pod_survives_an_immediate_close(app):
    key, data = unique("upload"), os.urandom(8 * MIB)
    with connect(app.script, f"sink {key} {3 * MIB}\n".encode()) as connection:
        connection.sendall(data)
    received = wait_until(lambda: fetch(app.http, f"/records/{key}").json(), what="the pod's record")
    assert received == [{"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}]


def test_reset_by_the_pod_resets_that_client_alone(app):
    with connect(app.echo) as bystander:
        with connect(app.script, b"reset 10\n") as connection, pytest.raises(ConnectionResetError):
            read_to_end(connection)
        app.process.wait_for_log("connection reset by peer")
        bystander.sendall(b"still here\n")
        assert read_until(bystander) == b"still here\n"
    with connect(app.script, b"late 0\n") as connection:
        assert read_until(connection) == b"late\n"


@pytest.mark.parametrize("first_bytes", [b"", b"hello"])
def test_closed_port_resets_the_client_and_the_listener_goes_on(app, first_bytes):
    for _ in range(2):
        with pytest.raises(ConnectionResetError), connect(app.closed, first_bytes, timeout=10) as connection:
            connection.recv(1)
    app.process.wait_for_log("(?i)connection refused")
    assert greeting(app.greet) == app.pod


def test_stalled_download_and_upload_hold_up_nobody_and_fill_no_memory(app):
    before = app.process.memory()
    with connect(app.script, b"send %d\n" % (1 << 30)) as download, connect(app.script, b"stall\n") as upload:
        read_exactly(download, MIB)
        upload_until_blocked(upload)  # by its end, the download has backed up too
        for _ in range(20):
            with connect(app.script, b"late 0\n", timeout=5) as connection:
                assert read_until(connection) == b"late\n"
        assert app.process.memory() - before < 32 * MIB
        read_exactly(download, 32 * MIB)


def test_thirty_aborted_downloads_leave_the_next_one_working(app):
    for _ in range(30):
        with connect(app.script, b"send %d\n" % (1 << 30)) as connection:
            read_exactly(connection, MIB)
    with connect(app.script, b"send %d\n" % (8 * MIB)) as connection:
        digest = hashlib.sha256(read_exactly(connection, 8 * MIB)).digest()
        assert read_exactly(connection, 32) == digest


def test_direct_transport_needs_no_right_to_port_forward(forward, account, kubectl):
    rights = {"services": "get list watch", "pods": "get list watch"}
    process = forward("tcp", "svc/app", ":podip", "--transport", "direct", "--kubeconfig", account(rights))
    assert fetch(process.port).json()["pod"] in kubectl.pods("app=app")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_signal_ends_an_idle_forward_with_status_0(forward, number):
    process = forward("tcp", "svc/app", ":greet")
    assert greeting(process.port).startswith("app-")
    process.signal(number)
    assert process.wait(10) == 0
    assert all(line.startswith("Forwarding from ") for line in process.stdout.splitlines())


def test_sigterm_stops_accepting_and_lets_open_connections_finish(forward):
    process = forward("tcp", "svc/app", ":greet")
    with connect(process.port) as connection:
        read_until(connection)
        process.signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(process.port), 10, what="the listener to close")
        connection.sendall(b"still here\n")
        assert read_until(connection) == b"still here\n"
        assert process.status is None
    assert process.wait(15) == 0
