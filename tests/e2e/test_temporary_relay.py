"""Connections through a temporary relay: what they reach, what they survive, and who may make them."""

import contextlib
import hashlib
import json
import os
import re
import signal
import socket
import time

import psycopg
import pytest

from forward import Target
from forward.transports.relay.temporary.code import pack_code
from forward.transports.relay.temporary.manifest import LOADER_PORT, RELAY_PORT
from forward.wire.relay.greeting import NOT_OWNER, Greeting, parse_greeting
from tests.support.backends import host_pod
from tests.support.clients import connect, fetch, free_port, greeting, read_to_end, read_until
from tests.support.cluster import NODE_IP, ROOT, outside, uv
from tests.support.image import stock_image
from tests.support.postgres import address, node_postgres, program, psql
from tests.support.relay import alias, selectorless
from tests.support.styles import STYLES
from tests.support.temporary import place_for_relays
from tests.support.waiting import wait_until

# Says the address that it sees its client come from.
WITNESS = """
import socket, sys
server = socket.create_server((sys.argv[1], 7000))
while True:
    client, (host, _) = server.accept()
    with client:
        client.recv(65536)
        client.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n%b" % (len(host), host.encode()))
"""
# What a network plug-in does for a NetworkPolicy that admits nobody. The test cluster's has no policies.
DROP_ALL = (
    "table inet wall { chain inward { type filter hook input priority 0; iif != lo tcp dport 7000 drop; }; }"
)
READ_PORTS = 'while read line; do echo "$line"; done </proc/net/tcp'


@pytest.fixture
def place():
    with place_for_relays() as place:
        yield place


@pytest.fixture(scope="module")
def database():
    with node_postgres() as port:
        yield port


def is_a_pods(text):
    return re.fullmatch(r"10\.244\.0\.\d+", text.strip()) and text.strip() != NODE_IP


def test_one_command_reaches_a_database_that_is_no_pod_and_leaves_nothing(forward, place, database):
    ask = f'{program("psql")} -XqtA -c "select inet_client_addr()" "{address("$FORWARD_LOCAL_PORT")}"'
    arguments = ("tcp", f"host/{NODE_IP}", f":{database}", *place.flags, "--", "sh", "-c", ask)
    process = forward.run(*arguments, deadline=60)
    assert process.status == 0 and is_a_pods(process.stdout)
    assert "is waiting for its pod" in process.stderr and " warning " not in process.stderr
    assert not place.namespace.get("jobs")["items"]
    place.wait_until_empty()


def test_a_wheel_on_a_newer_python_sends_its_code_to_the_oldest_python(spawn, database, tmp_path):
    newest, oldest = tmp_path / "newest", tmp_path / "oldest"
    for folder, python in ((newest, "python>3.13"), (oldest, "python=3.11")):
        outside("micromamba", "create", "-y", "-q", "-p", folder, "-c", "conda-forge", python)
    uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
    wheel = next(tmp_path.glob("*.whl"))
    uv("pip", "install", "--python", newest / "bin/python", "--constraint", ROOT / "constraints.txt", wheel)
    patch = tmp_path / "patch.yaml"
    patch.write_text(f"""
        spec:
          volumes: [{{name: python, hostPath: {{path: {oldest}}}}}]
          containers:
            - name: relay
              env: [{{name: PATH, value: /python/bin}}]
              volumeMounts: [{{name: python, mountPath: /python, readOnly: true}}]
    """)
    with place_for_relays(restricted=False) as place:
        flags = (*place.flags, "--relay-pod", patch)
        arguments = ("tcp", f"host/{NODE_IP}", f":{database}", *flags)
        process = spawn(newest / "bin/forward", *arguments, cwd=tmp_path, env={"PYTHONPATH": None})
        [pod] = process.wait_for_ports(deadline=60) and place.pods
        assert psql(process.port, "select inet_client_addr()") == pod["status"]["podIP"]
        version = place.namespace("exec", pod["metadata"]["name"], "--", "/proc/1/exe", "--version")
        assert version.startswith("Python 3.11.")


def test_a_transaction_outlives_a_restart_of_the_apiserver(restart, forward, place, database):
    place.namespace.apply(*selectorless("db", database))
    process = forward("tcp", "svc/db", ":5432", *place.flags)
    [pod] = place.pods
    with psycopg.connect(address(process.port)) as session:
        session.execute("create table kept as select 'before' as step")
        restart("apiserver")
        session.execute("insert into kept values ('after')")
    assert psql(database, "select string_agg(step, ' ') from kept", NODE_IP) == "before after"
    assert [each["metadata"]["uid"] for each in place.pods] == [pod["metadata"]["uid"]]


def test_a_half_close_is_passed_on(forward, place):
    data = os.urandom(3_000_000)
    with connect(forward("tcp", "tcp.default.svc", ":digest", *place.flags).port, data) as connection:
        connection.shutdown(socket.SHUT_WR)
        assert read_to_end(connection).split()[0].decode() == hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize(
    ("host", "rules", "cause"),
    [("127.0.0.1", "", "connection refused"), ("", DROP_ALL, "no answer within 1.5 s")],
    ids=["localhost", "policy"],
)
def test_a_pod_that_the_relay_cannot_reach_gets_port_forward(forward, namespace, host, rules, cause):
    def seen_from(port):
        started = time.monotonic()
        return fetch(port).text, time.monotonic() - started

    script = '/usr/sbin/nft "$1" && exec /usr/bin/python3 -c "$2" "$3"'
    for name in ("one", "two", "three"):
        command = ["/bin/sh", "-c", script, "sh", rules or "list ruleset", WITNESS, host]
        pod = host_pod(name, command, 7000, labels={"app": "witness"})
        [container] = pod["spec"]["containers"]
        container["securityContext"] = {"capabilities": {"add": ["NET_ADMIN"]}}
        listens = ["/bin/sh", "-c", "/busybox grep -q :1B58 /proc/net/tcp"]
        container["readinessProbe"] = {"exec": {"command": listens}, "periodSeconds": 1}
        namespace.apply(pod)
    wait_until(lambda: len(namespace.pods("app=witness")) == 3, 90, what="the pods")
    stock_image()
    arguments = ("pod", "-l", "app=witness", ":7000", "--temporary-relay", "-n", namespace.name)
    for process in [forward.start(command, *arguments) for command in ("tcp", "http")]:
        port = process.wait_for_ports(deadline=60).port
        first, *later = [seen_from(port) for _ in range(5)]
        assert {host for host, _ in (first, *later)} == {"127.0.0.1"}
        assert first[1] < 4.5  # not a wait for each of the three pods
        assert max(seconds for _, seconds in later) < 1.5
        warnings = re.findall(f"warning .*using port-forward, as the relay failed: .*{cause}", process.stderr)
        assert len(warnings) == 1


def test_another_user_can_neither_give_it_code_nor_use_it(forward, place, account):
    def answer(port, data):
        with contextlib.suppress(ConnectionError), connect(port, data) as connection:
            return connection.recv(4096)
        return b""

    owner = forward.start("tcp", "app.default.svc", ":greet", *place.flags)
    owner.wait_for_log("starting a temporary relay")
    owner.signal(signal.SIGSTOP)  # so that the pod is still waiting for its code
    [name] = wait_until(lambda: place.namespace.pods("app.kubernetes.io/name=forward-temporary-relay"), 60)
    rights = {"pods": "get list watch", "pods/portforward": "create"}
    as_stranger = ("--kubeconfig", account(rights, place.name))
    stranger = forward("tcp", f"pod/{name}", f":{LOADER_PORT}", f":{RELAY_PORT}", *as_stranger)
    loader, relay = stranger.ports
    wait_until(lambda: f":{LOADER_PORT:04X}" in place.namespace("exec", name, "--", "dash", "-c", READ_PORTS))
    # The pod's spec is open to that user, and the very code that it expects is public.
    digest = json.loads(place.pods[0]["spec"]["containers"][0]["command"][-1])["loader"]["secret_digest"]
    assert answer(loader, digest.encode() + pack_code().archive) == b""

    owner.signal(signal.SIGCONT)
    assert greeting(owner.wait_for_ports().port).startswith("app-")
    for secret in ("", digest):
        assert parse_greeting(answer(relay, Greeting(secret=secret).encode()))[0].refusal == NOT_OWNER
    by_namespace = forward.run("tcp", f"host/{NODE_IP}", ":80", "--relay", place.name, *as_stranger)
    assert by_namespace.status == 1 and "no relay runs in namespace" in by_namespace.stderr
    assert greeting(owner.port).startswith("app-") and " warning " not in owner.stderr


def test_two_clients_in_one_namespace_do_not_disturb_each_other(forward, place):
    first, second = [forward.start("tcp", "app.default.svc", ":echo", *place.flags) for _ in range(2)]
    with connect(second.wait_for_ports(deadline=60).port, b"one\n") as connection:
        assert read_until(connection) == b"one\n"
        assert first.wait_for_ports() and len(place.pods) == 2
        assert first.stop() == 0
        wait_until(lambda: len(place.pods) == 1, what="one relay")
        connection.sendall(b"two\n")
        assert read_until(connection) == b"two\n"
    assert " warning " not in second.stderr


def test_an_evicted_relay_drains_while_another_takes_its_place(forward, place, database):
    def another_than(known):
        return wait_until(lambda: {psql(process.port, "select inet_client_addr()")} - {known}, 60).pop()

    process = forward("tcp", f"host/{NODE_IP}", f":{database}", *place.flags)
    [first] = place.pods
    with psycopg.connect(address(process.port)) as session:
        place.namespace("delete", "pod", first["metadata"]["name"], "--wait=false")
        second = another_than(first["status"]["podIP"])
        [(kept,)] = session.execute("select host(inet_client_addr())")
    assert kept == first["status"]["podIP"] and is_a_pods(second)
    wait_until(lambda: len(place.leftovers) == 2, what="one Job and its pod")

    place.namespace("delete", "jobs", "--all", "--wait=false")
    assert is_a_pods(another_than(second))
    assert process.stderr.count("another is started") == 2


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
def test_the_library_starts_one_for_its_block(style, place, kubectl):
    pod = kubectl.get("pod", min(kubectl.pods("app=app")))
    patch = {"metadata": {"labels": {"team": "data"}}}

    @style.run
    async def _():
        async with style.connect(
            kubeconfig=place.kubeconfig, temporary_relay=True, relay_pod=patch
        ) as cluster:
            assert [each["metadata"]["labels"]["team"] for each in place.pods] == ["data"]
            response = await cluster.request("GET", Target.host(pod["status"]["podIP"], port=8000))
            assert response.json()["pod"] == pod["metadata"]["name"]

    place.wait_until_empty()


@pytest.mark.parametrize("command", ["http", "request", "stdio", "gateway", "run"])
def test_every_command_that_connects_takes_the_flag(forward, place, command, tmp_path):
    """Port-forward cannot reach this port of the app."""
    curl = ("--", "sh", "-c", "curl -s localhost:$FORWARD_LOCAL_PORT")
    config = tmp_path / "forward.yaml"
    target = {"cluster": "other", "name": "app", "namespace": "default", "port": "podip"}
    forwards = [{"name": "app", "listen": free_port(), "target": target}]
    config.write_text(json.dumps({"clusters": {"other": {"context": "test"}}, "forwards": forwards}))
    through_gateway = "curl -sp -x localhost:$FORWARD_LOCAL_PORT app.default.svc:81"
    arguments = {
        "http": ("app.default.svc", ":podip", *curl),
        "request": ("app.default.svc", "podip", "/"),
        "stdio": ("app.default.svc", "podip"),
        "gateway": ("--listen", "0", "--", "sh", "-c", through_gateway),
        "run": ("-f", config, *curl),
    }[command]
    request = "GET / HTTP/1.1\r\nHost: app\r\nConnection: close\r\n\r\n"
    process = forward.run(command, *place.flags, *arguments, input=request, deadline=60)
    assert process.status == 0 and '"pod": "app-' in process.stdout
    assert " warning " not in process.stderr  # so it was not by a fallback
    place.wait_until_empty()


def test_what_no_relay_connects_to_fails_at_the_start(forward, place):
    place.namespace.apply(alias("inward", "localhost"))
    for target in ("host/127.0.0.1", "svc/inward"):
        process = forward.run("tcp", target, ":80", *place.flags, deadline=60)
        assert (process.status, process.stdout) == (1, "")
        assert "the relay never connects to a loopback address" in process.stderr


def test_explain_shows_the_rights_that_the_flag_needs_and_tries_it(forward, place, account, database):
    def explain(*flags):
        report = json.loads(forward.run("explain", f"host/{NODE_IP}", database, "-o", "json", *flags).stdout)
        rights = [each for each in report["rights"] if "--temporary-relay" in each["transports"]]
        return report, {each["resource"]: each["missing"] for each in rights}

    narrow = account({"pods": "list watch", "pods/portforward": "create"}, place.name)
    report, missing = explain("--kubeconfig", narrow)
    assert report["choice"] is None and "add --temporary-relay" in report["why"]
    jobs = ["create", "patch", "delete"]
    assert missing == {"jobs.batch": jobs, "pods": [], "pods/portforward": [], "events": ["list"]}

    place.namespace.apply(role := report["role"])
    user = f"--group=system:serviceaccounts:{place.name}"
    place.namespace("create", "rolebinding", "explained", f"--role={role['metadata']['name']}", user)
    report, missing = explain("--kubeconfig", narrow, "--temporary-relay")
    assert report["choice"] == "relay" and missing and not any(missing.values())
    place.wait_until_empty()


def test_explain_grants_no_jobs_for_a_port_that_only_refuses(forward):
    report = json.loads(forward.run("explain", "svc/app", "closed", "-o", "json").stdout)
    assert "jobs.batch" in [each["resource"] for each in report["rights"]]
    assert "jobs" not in json.dumps(report["role"])
