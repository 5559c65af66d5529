"""The way to the apiserver goes silent, or has no patience with idle connections."""

import contextlib
import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.soak.crowd import KUBECTL_RIGHTS
from tests.soak.relay import Relay
from tests.support.clients import HttpClient, connect, fetch, greeting, read_exactly, read_to_end, read_until
from tests.support.waiting import wait_until

MIB = 1 << 20
FOUND_WITHIN = 15
IDLE_LIMIT = 20
# A full socket may drop packets during a stall, and each hop then waits for TCP's next resend.
RESUMED_WITHIN = 200


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def side_by_side(*checks):
    """The checks mostly wait, so they do it together."""
    with ThreadPoolExecutor(len(checks)) as pool:
        for future in [pool.submit(*check) for check in checks]:
            future.result()


def test_silent_links_are_found_and_replaced_within_15_s(forward, namespace, account, stack, tmp_path):
    [pod] = namespace.deploy("app")
    spec = {"selector": {"app": "app"}, "ports": [{"port": 7, "targetPort": 7000}]}
    namespace.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "moving"}, "spec": spec})
    polling = account(KUBECTL_RIGHTS, namespace.name)
    dropping, swallowing = relays = [stack.enter_context(Relay()) for _ in range(2)]

    def start(relay, *arguments, login=None):
        return forward.start(
            *arguments, "-n", namespace.name, "--kubeconfig", relay.kubeconfig(tmp_path, login)
        )

    tcp = [start(relay, "tcp", "svc/moving", ":7") for relay in relays]
    tcp += [start(relay, "tcp", "svc/moving", ":7", login=polling) for relay in relays]
    http = [start(relay, "http", "svc/app", ":80") for relay in relays]
    http.append(start(dropping, "http", "svc/app", ":80", "--transport=proxy"))
    for process in tcp + http:
        process.wait_for_ports(deadline=60)
    idle, talking, uploading = [
        [stack.enter_context(connect(p.port, b"hi\n")) for p in tcp] for _ in range(3)
    ]
    assert {read_until(connection) for connection in idle + talking + uploading} == {b"hi\n"}
    assert {fetch(process.port).status for process in http} == {200}

    def is_reset(connection, data):
        with pytest.raises((ConnectionResetError, BrokenPipeError)):
            connection.sendall(data)
            read_to_end(connection)

    def is_served(process):
        assert fetch(process.port).json()["pod"] == pod

    def hears_of_the_change(process):
        def greets():
            with connect(process.port, b"echoed\n", timeout=1) as connection:
                return read_until(connection) == f"{pod}\n".encode()

        wait_until(greets, FOUND_WITHIN, ignore=OSError)

    def in_time(check, *arguments):
        check(*arguments)
        assert time.monotonic() - silenced < FOUND_WITHIN, (check.__name__, arguments[0])

    dropping.drop()
    swallowing.swallow()
    silenced = time.monotonic()
    ports = [{"port": 7, "targetPort": 7001}]
    side_by_side(
        (namespace, "patch", "service/moving", "-p", json.dumps({"spec": {"ports": ports}})),
        *[(in_time, is_reset, connection, b"") for connection in idle],
        *[(in_time, is_reset, connection, b"anyone?\n") for connection in talking],
        *[(in_time, is_reset, connection, bytes(32 * MIB)) for connection in uploading],
        *[(in_time, is_served, process) for process in http],
        *[(in_time, hears_of_the_change, process) for process in tcp],
    )


def test_quiet_and_stalled_connections_outlast_an_idle_limit_and_a_forward_outlasts_a_vpn(
    forward, kubectl, account, stack, tmp_path
):
    balancer, vpn = stack.enter_context(Relay(IDLE_LIMIT)), stack.enter_context(Relay())
    # This balancer ignores TCP keep-alives, and would end a quiet watch. With none, it must end no link.
    login = ("--kubeconfig", balancer.kubeconfig(tmp_path, account(KUBECTL_RIGHTS)))
    echo, script = forward("tcp", "svc/app", ":7000", ":7002", *login).ports
    http = forward("http", "svc/app", ":80", *login).port
    roaming = forward("tcp", "svc/app", ":7001", "--kubeconfig", vpn.kubeconfig(tmp_path)).port
    pause, block = IDLE_LIMIT + 3, os.urandom(MIB)

    def idle():
        with connect(echo, b"before\n") as connection:
            assert read_until(connection) == b"before\n"
            time.sleep(pause)
            connection.sendall(b"after\n")
            assert read_until(connection) == b"after\n"

    def long_poll():
        with HttpClient(http, timeout=60) as client:
            assert client.fetch(f"/slow/{pause}", "POST").status == 200

    def client_reads_nothing():
        with connect(script, b"send %d\n" % (64 * MIB), timeout=RESUMED_WITHIN) as connection:
            time.sleep(pause)
            body = read_exactly(connection, 64 * MIB)
            assert read_to_end(connection) == hashlib.sha256(body).digest()

    def pod_reads_nothing():
        with connect(script, b"late %d\n" % pause, timeout=RESUMED_WITHIN) as connection:
            started = time.monotonic()
            connection.sendall(block * 64)
            assert time.monotonic() - started > IDLE_LIMIT, "nothing held the upload back"
            assert read_until(connection) == b"late\n"

    def vpn_goes_and_returns():
        with connect(roaming) as held:
            read_until(held)
            vpn.drop(new_links_too=True)
            with pytest.raises(ConnectionResetError):
                read_to_end(held)
        with connect(roaming, b"waiting\n", timeout=40) as waiting:
            time.sleep(5)
            vpn.restore()
            restored = time.monotonic()
            read_until(waiting, b"waiting\n")
        assert time.monotonic() - restored < 5
        assert greeting(roaming) in kubectl.pods("app=app")

    checks = [idle, long_poll, client_reads_nothing, pod_reads_nothing, vpn_goes_and_returns]
    side_by_side(*[(check,) for check in checks])
    assert balancer.timed_out == 0


# This runs alone. If the sockets fill on a busy machine, the kernel can drop packets in both directions of
# the pod's own connection, which then never resumes.
@pytest.mark.disruptive
def test_a_connection_on_which_neither_side_reads_is_not_taken_for_dead(forward):
    block, sent = os.urandom(MIB), 0
    with connect(forward("tcp", "svc/app", ":7000").port, timeout=FOUND_WITHIN) as connection:
        with pytest.raises(TimeoutError):
            while sent < 1024 * MIB:
                sent += connection.send(memoryview(block)[sent % MIB :])
        connection.settimeout(RESUMED_WITHIN)
        for start in range(0, sent, MIB):
            assert read_exactly(connection, min(sent - start, MIB)) == block[: sent - start]
