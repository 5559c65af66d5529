"""Connections through the relay while the control plane, the link or the relay itself fails."""

import contextlib
import hashlib
import json
import os
import re
import resource
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.soak.relay import Relay as Middlebox
from tests.support.clients import HttpClient, connect, fetch, free_port, greeting, read_until
from tests.support.cluster import NODE_IP, part_pid
from tests.support.postgres import address, node_postgres, program, psql
from tests.support.relay import DB_NAME, installed_relay, selectorless
from tests.support.waiting import wait_until

HOLDING_SERVER = """
import socket, sys
server, held = socket.create_server((sys.argv[1], 0), backlog=1000), []
print(server.getsockname()[1])
while True:
    held.append(server.accept()[0])
    held[-1].sendall(held[-1].recv(1))
"""


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def test_a_transaction_and_a_dump_outlive_each_restart_and_a_silent_link(
    restart, forward, namespace, stack, tmp_path
):
    def dump(*where):
        argv = [program("pg_dump"), "--table=big", address(*where)]
        return stack.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE))

    def digest(text):
        return hashlib.sha256(re.sub(rb"(?m)^\\(un)?restrict .*", b"", text)).digest()  # that key is random

    def link():
        [cluster] = fetch(admin, "/status").json()["clusters"]
        return cluster["relay"]

    relay, database = stack.enter_context(installed_relay()), stack.enter_context(node_postgres())
    middlebox, admin, ports = stack.enter_context(Middlebox()), free_port(), (free_port(), free_port())
    rows = "select n, repeat(md5(n::text), 30) from generate_series(1, 100000) n"
    psql(database, f"create table steps (name text); create table big as {rows}", NODE_IP)
    namespace.apply(*selectorless("managed", database))
    targets = [
        {"kind": "host", "name": DB_NAME, "port": database},
        {"name": "managed", "namespace": namespace.name, "transport": "relay"},
    ]
    forwards = [
        {"name": f"db{port}", "listen": port, "target": each}
        for port, each in zip(ports, targets, strict=True)
    ]
    config = tmp_path / "forward.yaml"
    config.write_text(json.dumps({"relay": relay.name, "admin": {"listen": admin}, "forwards": forwards}))
    process = forward.start("run", "-f", config, "--kubeconfig", middlebox.kubeconfig(tmp_path))
    process.wait_for(lambda: link()["pod"], "a link", ignore=(OSError, TypeError, ValueError))

    dumping, dumped = dump(ports[1]), []
    stack.callback(dumping.kill)
    session = stack.enter_context(psycopg.connect(address(ports[0])))
    faults = ["apiserver", "kubelet", "containerd", "silence"]
    for count, fault in enumerate(faults, 1):
        dumped.append(dumping.stdout.read(10_000_000))
        session.execute("insert into steps values (%s)", [fault])
        assert psql(database, "select count(*) from pg_stat_progress_copy", NODE_IP) == "1"
        middlebox.swallow() if fault == "silence" else restart(fault, wait=False)
        session.execute("select 1")
        wait_until(lambda count=count: link()["resumptions"] >= count and link()["pod"], 60)
    assert psql(database, "select count(*) from steps", NODE_IP) == "0"
    session.commit()

    assert psql(database, "select name from steps", NODE_IP).split() == faults
    assert digest(b"".join([*dumped, dumping.stdout.read()])) == digest(dump(database, NODE_IP).stdout.read())
    assert dumping.wait() == 0
    metrics = fetch(admin, "/metrics").text
    assert 'forward_relay_link_up{cluster=""} 1.0' in metrics
    assert f'forward_relay_link_resumptions_total{{cluster=""}} {link()["resumptions"]}.0' in metrics


def test_both_ends_are_reset_when_the_relay_dies_or_no_link_returns_and_new_connections_go_on(
    forward, stack, tmp_path
):
    def pair():
        near = stack.enter_context(connect(process.port, b"hi\n", timeout=40))
        far = stack.enter_context(server.accept()[0])
        far.settimeout(40)
        assert read_until(far) == b"hi\n"
        [pod] = [each for each in relay.pods if each["status"]["podIP"] == far.getpeername()[0]]
        return near, far, pod

    def assert_reset(*connections):
        for connection in connections:
            with pytest.raises(ConnectionResetError):
                connection.recv(1)

    relay = stack.enter_context(installed_relay(replicaCount=2, resumeTimeout="3s"))
    server, middlebox = (
        stack.enter_context(socket.create_server((NODE_IP, 0))),
        stack.enter_context(Middlebox()),
    )
    server.settimeout(40)
    flags = ("--relay", relay.name, "--kubeconfig", middlebox.kubeconfig(tmp_path))
    process = forward("tcp", f"host/{NODE_IP}", f":{server.getsockname()[1]}", *flags)

    near, far, first = pair()
    relay.kill(first)
    assert_reset(near, far)
    near, far, second = pair()
    assert second["metadata"]["name"] != first["metadata"]["name"]

    middlebox.drop(new_links_too=True)
    assert_reset(near, far)
    process.wait_for_log("no link to the relay .* returned within 3 s")
    middlebox.restore()
    pair()


def test_a_rollout_of_the_relay_under_load_loses_no_new_connection_or_request(forward, stack):
    def connect_again_and_again():
        while not stop.wait(0.01):
            assert greeting(tcp.port).startswith("app-")

    def post_again_and_again():
        with HttpClient(http.port) as client:
            while not stop.wait(0.005):
                assert client.fetch("/", "POST", b"once").json()["size"] == 4

    relay, stop = stack.enter_context(installed_relay(drainSeconds=300)), threading.Event()
    tcp, http = (
        forward("tcp", "svc/app", ":greet", *relay.flags),
        forward("http", "svc/app", ":80", *relay.flags),
    )
    [old] = relay.pods
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stopping:
        stopping.callback(stop.set)
        loads = [pool.submit(load) for load in (connect_again_and_again, post_again_and_again) * 2]
        with connect(tcp.port) as lasting:
            read_until(lasting)
            relay.apply(drainSeconds=301)
            [new] = [pod for pod in relay.pods if pod["metadata"]["uid"] != old["metadata"]["uid"]]
            wait_until(lambda: relay.metric("forward_relay_connections_total", new) > 20)
            lasting.sendall(b"still here\n")
            assert read_until(lasting) == b"still here\n"
        wait_until(lambda: len(relay.pods) == 1, 60, what="the old pod to leave, long before its time is up")
    for load in loads:
        load.result()
    assert " warning " not in tcp.stderr + http.stderr


@pytest.mark.disruptive
def test_ten_thousand_connections_add_no_thread_or_descriptor_to_containerd(forward, spawn, stack):
    def held():
        return [len(os.listdir(f"/proc/{containerd}/{what}")) for what in ("task", "fd")]

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 11_000), limits[1]))
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    relay, containerd = stack.enter_context(installed_relay()), part_pid("containerd")
    server = spawn(sys.executable, "-u", "-c", HOLDING_SERVER, NODE_IP)
    remote = server.wait_for(lambda: server.stdout.strip(), "its port")
    port = forward(
        "tcp", f"host/{NODE_IP}", f":{remote}", "--relay", relay.name, "--max-connections=10000"
    ).port
    before = held()
    for _ in range(20):
        batch = [stack.enter_context(connect(port, b"?")) for _ in range(500)]
        assert {connection.recv(1) for connection in batch} == {b"?"}
    assert relay.metric("forward_relay_connections_active") == 10_000
    # Probes and pods that are leaving move these by a few. By port-forward, each connection adds 1 and 4.
    assert all(now <= then + 5 for now, then in zip(held(), before, strict=True)), (before, held())
