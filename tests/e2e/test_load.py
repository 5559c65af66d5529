"""More connections than a forward is allowed, or has descriptors for; and the soak's short form."""

import contextlib
import resource
import select
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.soak.relay import Relay
from tests.support import cluster
from tests.support.clients import HttpClient, connect, fetch, greeting, read_to_end, read_until
from tests.support.waiting import wait_until


def echoes(connection):
    connection.sendall(b"ping\n")
    return read_until(connection, b"ping\n")


def test_tcp_client_past_the_limit_is_reset_until_another_leaves(forward):
    process = forward("tcp", "svc/app", ":7001", "--max-connections=3")
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(connect(process.port)) for _ in range(3)]
        assert all(map(echoes, held))
        for _ in range(50):
            with pytest.raises(ConnectionResetError), connect(process.port, timeout=5) as connection:
                read_to_end(connection)
        process.wait_for_log("limit of 3 connections")
        held.pop().close()
        wait_until(lambda: greeting(process.port), ignore=ConnectionResetError, what="a free place")
        assert all(map(echoes, held))


def test_http_client_past_the_limit_gets_503_until_another_leaves(forward):
    port = forward("http", "svc/app", ":80", "--max-connections=2").port
    with HttpClient(port) as staying:
        with HttpClient(port) as leaving:
            assert [staying.fetch().status, leaving.fetch().status] == [200, 200]
            for body in (None, bytes(100_000)):
                response = fetch(port, "/", "POST", body)
                assert response.status == 503
                assert "connection_limit_reached" in response.headers["Proxy-Status"]
                assert "limit of 2 connections" in response.text
        wait_until(lambda: fetch(port).status == 200, what="a free place")
        assert staying.fetch().status == 200


@pytest.mark.parametrize(
    ("protocol", "port", "question", "end"),
    [
        ("tcp", ":echo", b"ping\n", b"ping\n"),
        ("http", ":http", b"GET /events/1 HTTP/1.1\r\nHost: app\r\n\r\n", b"\r\n0\r\n\r\n"),
    ],
    ids=["tcp", "http"],
)
def test_short_of_descriptors_clients_wait_their_turn(forward, kubectl, protocol, port, question, end):
    process = forward(protocol, min(kubectl.pods("app=app")), port)
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (48, 48))

    def take_turn(connection):
        with connection:
            read_until(connection, end)

    with contextlib.ExitStack() as stack:
        process.signal(signal.SIGSTOP)  # so that the whole crowd is there before any tunnel opens
        crowd = [stack.enter_context(connect(process.port, question, timeout=40)) for _ in range(60)]
        process.signal(signal.SIGCONT)
        process.wait_for_log("too many open files; see ulimit -n")
        wait_until(lambda: len(select.select(crowd, [], [], 0)[0]) >= 6, what="more tunnels than the spares")
        list(stack.enter_context(ThreadPoolExecutor(len(crowd))).map(take_turn, crowd))
    take_turn(connect(process.port, question))
    assert process.stop() == 0


def test_with_no_descriptor_at_all_the_process_lives_and_recovers(forward, tmp_path):
    with Relay() as relay:
        process = forward("tcp", "svc/app", ":7001", "--kubeconfig", relay.kubeconfig(tmp_path))
        _, most = usual = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (3, most))
        relay.cut()  # its watches and tunnels must all be opened again
        with connect(process.port) as waiting:
            process.wait_for_log("clients must wait")
            process.wait_for_log("cannot read .* too many open files")
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, usual)
            assert echoes(waiting)


@pytest.mark.disruptive
def test_short_soak_leaves_nothing_behind_and_no_response_is_silently_wrong(spawn):
    soak = spawn(sys.executable, "-m", "tests.soak", "--short", cwd=cluster.ROOT)
    assert soak.wait(280) == 0
    assert "wrong or cut without an error: 0\n" in soak.stdout


@pytest.mark.disruptive
def test_short_soak_over_the_relay_loses_no_request_to_a_restart_either(spawn):
    soak = spawn(sys.executable, "-m", "tests.soak", "--short", "--relay", cwd=cluster.ROOT)
    assert soak.wait(280) == 0
    assert "wrong or cut without an error: 0\nfailed where no pod was killed: 0\n" in soak.stdout
