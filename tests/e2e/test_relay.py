"""The relay, installed by its chart: what it reaches, what it carries and what it refuses."""

import asyncio
import contextlib
import hashlib
import json
import os
import random
import re
import signal
import socket
import struct
import subprocess
import time

import psycopg
import pytest
import trio
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import forward as library
from forward import Target, aio, sync
from forward.transports.relay import client as relay_client
from forward.wire.relay import frames
from forward.wire.relay.frames import Destination, frame
from forward.wire.relay.greeting import Greeting
from tests.soak.relay import Relay as Middlebox
from tests.support import network
from tests.support.clients import connect, fetch, free_port, read_exactly, read_to_end, read_until
from tests.support.cluster import NODE_IP, CommandFailed
from tests.support.postgres import address, node_postgres, psql
from tests.support.process import FORWARD
from tests.support.relay import DB_NAME, alias, installed_relay, selectorless, service
from tests.support.waiting import wait_until

MB = 1_000_000


@pytest.fixture(scope="module")
def relay():
    with installed_relay() as relay:
        yield relay


@pytest.fixture(scope="module")
def database():
    with node_postgres() as port:
        yield port


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("transport", ["auto", "relay"])
def test_psql_reaches_a_database_that_is_no_pod(forward, relay, database, namespace, transport):
    with pytest.raises(socket.gaierror):
        socket.getaddrinfo(DB_NAME, database)
    namespace.apply(*selectorless("managed", database), alias("named", DB_NAME))
    flags = ("-n", namespace.name, "--relay", relay.name, "--transport", transport)
    targets = {f"host/{DB_NAME}": database, "svc/managed": 5432, "svc/named": database}
    processes = [forward.start("tcp", target, f":{port}", *flags) for target, port in targets.items()]
    for process in processes:
        for _ in range(2):
            seen_from = psql(process.wait_for_ports().port, "select inet_client_addr()")
            assert seen_from == relay.pods[0]["status"]["podIP"]
        assert " warning " not in process.stderr and "forward-relay" not in process.stderr
    wait_until(lambda: re.search(rf"to {DB_NAME}:{database}: sent \d+ bytes and received \d+ in", relay.log))


def test_a_child_process_uses_the_relay(relay, database):
    with sync.connect(relay=relay.name) as cluster:
        local = cluster.forward_tcp(Target.host(DB_NAME, port=database), process=True)
        assert psql(local.port, "select inet_client_addr()") == relay.pods[0]["status"]["podIP"]


def test_with_no_relay_the_error_says_how_to_get_one_and_an_alias_of_a_service_needs_none(forward, namespace):
    inner = alias("inner", "web.default.svc.cluster.local", ports=[{"name": "www", "port": 80}])
    namespace.apply(*selectorless("managed", 5432), alias("named", DB_NAME), inner)
    targets = (f"host/{DB_NAME}", "svc/managed", "svc/named")
    for process in [forward.start("tcp", target, ":5432", "-n", namespace.name) for target in targets]:
        assert process.wait() == 2
        assert re.search("; add --temporary-relay .* or install the chart forward-relay", process.stderr)
    assert fetch(forward("tcp", "svc/inner", ":www", "-n", namespace.name).port).text.startswith("web-")


def test_a_server_that_waits_for_the_end_answers_a_half_close(forward, relay):
    data = os.urandom(3 * MB)
    with connect(forward("tcp", "svc/tcp", ":digest", *relay.flags).port, data) as connection:
        connection.shutdown(socket.SHUT_WR)
        assert read_to_end(connection).split()[0].decode() == hashlib.sha256(data).hexdigest()


def test_far_clients_that_have_left_make_way_for_new_ones(forward, relay, stack):
    process = forward("tcp", "svc/app", ":script", "--max-connections=20", *relay.flags)
    with network.at("far"):
        talking = stack.enter_context(connect(process.port, b"echo\n"))
        half_closed = stack.enter_context(connect(process.port, b"late 30\n"))
        half_closed.shutdown(socket.SHUT_WR)
        for _ in range(300):
            connect(process.port, b"late 30\n").close()  # the pod does not notice its end
            talking.sendall(b"!")
            assert talking.recv(1) == b"!"
        assert read_exactly(stack.enter_context(connect(process.port, b"send 1\n")), 33)
    with pytest.raises(ConnectionResetError):
        half_closed.recv(1)
    assert "the limit of" not in process.stderr


def test_stdio_exits_when_a_server_that_has_closed_refuses_a_write(relay):
    argv = [FORWARD, "stdio", "svc/app", "script", *relay.flags]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"send 10\n")
        assert len(process.stdout.read()) == 42
        process.stdin.write(b"anyone there?\n")
        assert process.wait(15) == 0


@settings(max_examples=3, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(seed=st.integers())
def test_checksummed_streams_both_ways_survive_hundreds_of_cuts_at_random_points(
    relay, tmp_path, monkeypatch, seed
):
    def cut_again_and_again():
        chance = random.Random(seed)
        for _ in range(80):
            middlebox.cut_after(chance.randrange(400_000))

    async def check_echo(stream, chance, enough):
        async def send():
            while not enough.is_set():
                sent.update(data := chance.randbytes(round(2 ** chance.uniform(0, 17))))
                await stream.send_all(data)
            await stream.send_eof()

        sent, received = hashlib.sha256(), hashlib.sha256()
        async with stream, trio.open_nursery() as nursery:
            nursery.start_soon(send)
            async for data in stream:
                received.update(data)
        assert received.digest() == sent.digest()

    async def main():
        echo, enough = Target.service("app", port="echo", transport="relay"), trio.Event()
        async with (
            library.connect(kubeconfig=middlebox.kubeconfig(tmp_path), relay=relay.name) as cluster,
            trio.open_nursery() as nursery,
        ):
            for number in range(3):
                stream = await cluster.open_stream(echo)
                nursery.start_soon(check_echo, stream, random.Random(seed + number), enough)
            await trio.to_thread.run_sync(cut_again_and_again)
            enough.set()

    monkeypatch.setattr(relay_client, "STEADY_SECONDS", 0)  # or it would pause for a second after each cut
    before = relay.metric("forward_relay_resumptions_total")
    with Middlebox() as middlebox:
        trio.run(main)
    assert (
        relay.metric("forward_relay_resumptions_total") > before + 60
    )  # a few cuts hit a handshake or a watch


def test_a_reset_reaches_the_pod_as_a_reset_and_the_client_too(forward, relay, kubectl, spawn):
    pod = min(kubectl.pods("app=app"))
    script = (
        "import socket; server = socket.create_server(('', 0)); print(server.getsockname()[1], flush=True)\n"
        "server.settimeout(60); peer = server.accept()[0]; peer.send(b'hi\\n'); print(peer.recv(1))"
    )
    server = spawn("kubectl", "exec", pod, "--", "/usr/bin/python3", "-c", script)
    port = server.wait_for(lambda: server.stdout.strip(), "its port")
    process = forward("tcp", pod, f":{port}", ":7002", *relay.flags)
    with connect(process.ports[0]) as connection:
        read_until(connection)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert server.wait() == 1 and "ConnectionResetError" in server.stderr
    with connect(process.ports[1], b"reset\n") as connection, pytest.raises(ConnectionResetError):
        connection.recv(1)


@pytest.mark.parametrize("transport", ["auto", "relay"])
def test_an_app_on_its_pod_ip_is_reached_by_tcp_and_by_intact_http(forward, relay, transport):
    flags = ("svc/app", ":podip", "--relay", relay.name, "--transport", transport)
    for process in [forward.start(protocol, *flags) for protocol in ("tcp", "http")]:
        for _ in range(3):
            answer = fetch(
                process.wait_for_ports().port, "/a//b", "POST", b"x", {"Authorization": "kept"}
            ).json()
            assert (answer["target"], answer["size"], "kept" in str(answer["headers"])) == ("/a//b", 1, True)
        assert process.stderr.count("using the relay") == (transport == "auto")


def test_auto_prefers_port_forward_and_never_takes_the_relay_to_go_round_a_403(forward, relay, account):
    sessions = relay.log.count("has begun")
    assert fetch(forward("tcp", "svc/web", ":80", "--relay", relay.name).port).status == 200
    kubeconfig = account({"services": "list watch", "endpointslices.discovery.k8s.io": "list watch"})
    user = f"--serviceaccount=default:{kubeconfig.name}"
    relay.namespace("create", "rolebinding", kubeconfig.name, "--role=relay-users", user)
    flags = ("svc/web", ":80", "--relay", relay.name, "--kubeconfig", kubeconfig)
    refused = forward.run("tcp", *flags)
    assert refused.status == 1 and "pods/portforward" in refused.stderr
    assert relay.log.count("has begun") == sessions
    assert fetch(forward("tcp", *flags, "--transport=relay").port).status == 200  # with the users' Role alone


def test_the_gateway_relays_to_pods_alone_and_tells_of_a_closed_port(
    forward, relay, namespace, kubectl, stack
):
    def status(port, where):
        with connect(port, f"CONNECT {where} HTTP/1.1\r\nHost: {where}\r\n\r\n".encode()) as connection:
            return int(read_until(connection).split()[1])

    bait = stack.enter_context(socket.create_server((NODE_IP, 0)))
    posing = {"targetRef": {"kind": "Pod", "name": "web"}}
    namespace.apply(
        *selectorless("managed", bait.getsockname()[1]),
        *selectorless("posing", bait.getsockname()[1], **posing),
        alias("named", DB_NAME, ports=[{"port": 5432}]),
        alias("inner", "web.default.svc", ports=[{"port": 5432}]),
    )
    relay.namespace.apply(
        service("door", selector={"app.kubernetes.io/name": "forward-relay"}, ports=[{"port": 9099}])
    )
    script = "/busybox httpd -p 127.0.0.1:9000; exec /busybox httpd -f -p 9001"  # it declares neither port
    namespace("run", "lender", "--image=localhost/host:1", "--", "/busybox", "sh", "-c", script)
    namespace("expose", "pod", "lender", "--cluster-ip=None")
    for transport in ("relay", "auto"):
        port = free_port()
        flags = ("--listen", port, "--relay", relay.name, "--transport", transport, "--allow-nodes")
        gateway = forward.start("gateway", *flags)
        gateway.wait_for(lambda gateway=gateway: gateway.stdout, "its first line")
        assert status(port, "app.default.svc:7000") == 200
        assert transport == "auto" or status(port, "app.default.svc:7009") == 502
        for name in ("managed", "named", "inner", *["posing"] * (transport == "relay")):
            assert status(port, f"{name}.{namespace.name}.svc:5432") == 502
        lender = f"lender.{namespace.name}.svc"
        wait_until(lambda port=port, lender=lender: status(port, f"{lender}:9001") == 200, 60, what="the pod")
        assert status(port, f"{lender}:9000") == (403 if transport == "auto" else 502)
        assert status(port, f"door.{relay.name}.svc:9099") == 403
        assert status(port, f"{DB_NAME}:{bait.getsockname()[1]}") in (400, 403)
    bait.setblocking(False)
    with pytest.raises(BlockingIOError):
        bait.accept()


@pytest.mark.parametrize(
    ("target", "port", "words"),
    [
        ("svc/app", "closed", "connection refused"),
        (
            "host/10.96.0.1",
            443,
            "no rule of the relay allows it; add one to the `allow` of the relay's chart",
        ),
        ("host/absent.example.internal", 80, "the relay cannot look that name up"),
        ("host/OWN", 9091, "the relay never connects to an address of its own"),
    ],
)
def test_a_destination_that_fails_says_why_at_once(forward, relay, target, port, words):
    target = target.replace("OWN", relay.pods[0]["status"]["podIP"])
    for command in (("request", target, port, "/"), ("explain", target, port)):
        process = forward.run(*command, *relay.flags)
        assert process.status == 1 and words in process.stdout + process.stderr


def test_a_destination_that_no_rule_allows_is_not_announced(forward, relay):
    process = forward.run("tcp", "host/10.96.0.1", ":443", env={"FORWARD_RELAY": relay.name})
    assert (process.status, process.stdout) == (1, "") and "no rule of the relay allows it" in process.stderr


def test_explain_tries_the_relay_and_names_a_missing_right(forward, relay, database, account):
    def explain(*arguments):
        return json.loads(forward.run("explain", *arguments, "--relay", relay.name, "-o", "json").stdout)

    assert explain(f"host/{DB_NAME}", database)["choice"] == "relay"
    assert explain("svc/web", 80)["choice"] == "portforward"
    report = explain("svc/app", "podip")
    assert (report["choice"], "pod IP only" in report["why"]) == ("relay", True)
    report = explain(f"host/{DB_NAME}", database, "--kubeconfig", account({"pods": "list watch"}, relay.name))
    assert report["choice"] is None and "the `users` of the relay's chart" in report["why"]
    assert [right["resource"] for right in report["rights"] if right["missing"]] == ["pods/portforward"]
    assert report["role"]["metadata"]["namespace"] == relay.name
    absent = forward.run("tcp", f"host/{DB_NAME}", ":80", "--relay", "default")
    assert absent.status == 1 and "no relay runs in namespace default" in absent.stderr


def test_another_pod_cannot_connect_to_the_relays_port(relay, kubectl):
    def connect_from_a_pod(port):
        dial = f"import socket; socket.create_connection(({relay.pods[0]['status']['podIP']!r}, {port}), 10)"
        kubectl("exec", "deploy/app", "--", "/usr/bin/python3", "-c", dial)

    connect_from_a_pod(9091)
    with pytest.raises(CommandFailed, match="ConnectionRefusedError"):
        connect_from_a_pod(9099)


def test_garbage_or_ignored_credit_ends_that_session_alone(forward, relay, stack):
    kept = stack.enter_context(connect(forward("tcp", "svc/app", ":echo", *relay.flags).port, b"1\n"))
    assert read_until(kept) == b"1\n"
    deaf = stack.enter_context(socket.create_server((NODE_IP, 0)))
    opening = frame(frames.OPEN, 1, Destination(*deaf.getsockname(), 5).encode())
    port = forward("tcp", "-n", relay.name, "deploy/relay", ":relay").port
    for sent, words in (
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak the relay's protocol"),
        (Greeting().encode() + b"\xff" * 100, "a frame is too long"),
        (Greeting().encode() + opening + frame(frames.DATA, 1, bytes(15 * MB)), "it ignored its credit"),
    ):
        with contextlib.suppress(ConnectionError), connect(port) as connection:
            connection.sendall(sent)
            read_to_end(connection)
        wait_until(lambda words=words: words in relay.log)
    kept.sendall(b"2\n")
    assert read_until(kept) == b"2\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_when_the_client_exits_the_database_frees_its_locks_at_once(forward, relay, database, number):
    process = forward(
        "tcp", f"host/{DB_NAME}", f":{database}", "--relay", relay.name, "--drain-timeout=100ms"
    )
    is_free = f"select pg_try_advisory_lock({number})"
    with contextlib.closing(psycopg.connect(address(process.port))) as session:
        session.execute(f"select pg_advisory_lock({number})")
        assert psql(database, is_free, NODE_IP) == "f"
        process.signal(number)
        assert process.wait() == 0
        wait_until(lambda: psql(database, is_free, NODE_IP) == "t", 5)


def test_a_hundred_stalled_downloads_delay_nothing_and_add_under_48_mb_at_either_end(forward, relay, stack):
    def memory():
        return process.memory(), relay.metric("process_resident_memory_bytes")

    def has_stalled():
        seen.append(relay.metric("forward_relay_bytes_total"))
        return seen[-5:] == [seen[-1]] * 5

    process, seen = forward("tcp", "svc/tcp", ":source", ":echo", *relay.flags), []
    source, echo = process.ports
    before = memory()
    for _ in range(100):
        read_exactly(stack.enter_context(connect(source)), 1)
    wait_until(has_stalled, 90)
    assert seen[-1] - seen[0] > 0 and all(
        now - then < 48 * MB for now, then in zip(memory(), before, strict=True)
    )
    with connect(echo) as talk, connect(source) as download:
        times = []
        for _ in range(21):
            started = time.monotonic()
            talk.sendall(b"x\n")
            read_until(talk)
            times.append(time.monotonic() - started)
        assert sorted(times)[10] < 0.1
        read_exactly(download, 50 * MB)


def test_the_library_reaches_a_host_in_its_three_styles(relay, kubectl):
    pod = kubectl.get("pod", min(kubectl.pods("app=app")))
    target, ended = Target.host(pod["status"]["podIP"], port=8000), relay.log.count("its client has left")

    async def ask(connect):
        async with connect(relay=relay.name) as cluster:
            return (await cluster.request("GET", target)).json()["pod"]

    with sync.connect(relay=relay.name) as blocking:
        texts = [blocking.request("GET", target).json()["pod"]]
        with pytest.raises(library.NotAllowed):
            blocking.request("GET", Target.host("10.96.0.1", port=443))
    texts += [trio.run(ask, library.connect), asyncio.run(ask(aio.connect))]
    assert set(texts) == {pod["metadata"]["name"]}
    wait_until(lambda: relay.log.count("its client has left") >= ended + 3, 5)


def test_helm_test_goes_through_the_relay_as_a_user_does(database):
    with installed_relay(test={"destinations": [f"{DB_NAME}:{database}"]}) as relay:
        relay.helm("test")
        assert f"to {DB_NAME}:{database}: sent 0 bytes" in relay.log
        relay.apply(test={"destinations": ["10.96.0.1:443"]})
        with pytest.raises(CommandFailed):
            relay.helm("test")
        assert "FAILED: host 10.96.0.1:443: no rule" in relay.namespace("logs", "relay-test")
