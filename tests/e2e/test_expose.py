"""`forward expose`: connections from the cluster to a local port. The tests dial the Service's cluster IP."""

import contextlib
import hashlib
import json
import os
import random
import signal
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from forward import Conflict, Refused, sync
from forward.expose.service import FIRST_POD_PORT, Service
from tests.soak.relay import Relay as Middlebox
from tests.support.clients import free_port, read_exactly, read_to_end
from tests.support.cluster import ROOT, CommandFailed
from tests.support.relay import service
from tests.support.styles import STYLES
from tests.support.temporary import place_for_relays
from tests.support.waiting import wait_until

MIB = 1 << 20


class App:
    """A local server whose connections the test itself handles, and the way to it through a Service."""

    def __init__(self, stack, place, name="hook", host="127.0.0.1"):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.listener = stack.enter_context(socket.create_server((host, 0), family=family))
        self.listener.settimeout(20)
        self.port = self.listener.getsockname()[1]
        self._stack, self._place, self._name = stack, place, name

    @property
    def service(self):
        return self._place.namespace.get("service", self._name)

    def expose(self, forward, *more):
        arguments = (self._name, f"443:{self.port}", "--kubeconfig", self._place.kubeconfig, *more)
        process = forward.start("expose", *arguments)
        process.wait_for(lambda: "Exposing" in process.stdout, "the Service", 60)
        self.address = self.service["spec"]["clusterIP"]
        return process

    def dial(self, port=443, timeout=20):
        return self._stack.enter_context(socket.create_connection((self.address, port), timeout))

    def accept(self):
        accepted = self._stack.enter_context(self.listener.accept()[0])
        accepted.settimeout(20)
        return accepted

    def pair(self, port=443):
        """Both ends of a new connection: the one in the cluster, and the local one."""
        client, local = self.dial(port), self.accept()
        assert_talks(client, local)
        return client, local

    def has_a_caller(self):
        self.listener.settimeout(0)
        try:
            return bool(self.accept())
        except BlockingIOError:
            return False
        finally:
            self.listener.settimeout(20)

    def answers(self):
        try:
            client = self.dial(timeout=1)
        except OSError:
            return False
        client.settimeout(20)
        assert_talks(client, self.accept())
        return True


def assert_talks(client, local):
    for source, sink in ((local, client), (client, local)):
        source.sendall(word := os.urandom(8))
        assert read_exactly(sink, 8) == word


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def fill(sock):
    """Send until nothing more is taken. Returns the number of bytes."""
    sock.settimeout(1)
    sent = 0
    with contextlib.suppress(TimeoutError):
        while sent < 256 * MIB:
            sent += sock.send(bytes(MIB))
    sock.settimeout(20)
    assert sent < 256 * MIB
    return sent


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def place():
    with place_for_relays() as place:
        yield place


@pytest.fixture
def app(stack, place):
    return App(stack, place)


@pytest.fixture(scope="module")
def shared(module_forward):
    """One Service for the tests that leave it as it is. Port 80 leads to `ipv6`, and 81 to nothing."""
    with place_for_relays() as place, contextlib.ExitStack() as stack:
        app = App(stack, place)
        app.ipv6, app.closed_port = App(stack, place, host="::1"), free_port()
        app.process = app.expose(module_forward, f"80:{app.ipv6.port}", f"81:{app.closed_port}")
        app.namespace = place.name
        yield app


def test_the_service_answers_once_it_is_announced_and_the_app_sees_no_probe(shared):
    assert shared.process.stdout.splitlines()[0] == (
        f"Exposing hook.{shared.namespace}.svc:443 -> 127.0.0.1:{shared.port}"
    )
    assert shared.service["metadata"]["labels"] == {"app.kubernetes.io/managed-by": "forward-temporary"}
    assert not shared.has_a_caller()
    shared.pair()


def test_each_port_leads_to_its_own_app_on_either_loopback_address(shared):
    assert_talks(shared.dial(80), shared.ipv6.accept())
    assert not shared.has_a_caller()


def test_an_app_that_is_down_gives_resets_and_one_warning(shared):
    for _ in range(3):
        with pytest.raises(ConnectionResetError):
            shared.dial(81).recv(1)
    warning = f"service/hook: cannot connect to 127.0.0.1:{shared.closed_port}: connection refused"
    shared.process.wait_for_log(warning)
    shared.pair()
    assert shared.process.stderr.count(warning) == 1


@pytest.mark.parametrize("side", [1, -1], ids=["from the cluster", "from the app"])
def test_a_half_close_passes_and_the_other_way_stays_open(shared, side):
    first, second = shared.pair()[::side]
    first.sendall(b"question")
    first.shutdown(socket.SHUT_WR)
    assert read_to_end(second) == b"question"
    answer = os.urandom(3 * MIB)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(read_to_end, first)
        second.sendall(answer)
        second.close()
        assert received.result() == answer


@pytest.mark.parametrize("side", [1, -1], ids=["from the cluster", "from the app"])
def test_a_reset_passes_as_a_reset(shared, side):
    first, second = shared.pair()[::side]
    reset(first)
    with pytest.raises(ConnectionResetError):
        second.recv(1)


def test_a_stalled_connection_delays_no_other_and_goes_on_when_it_is_read(shared):
    stalled = [shared.pair(), shared.pair()[::-1]]
    with ThreadPoolExecutor() as pool:
        sizes = list(pool.map(fill, [source for source, _ in stalled]))
        for source, sink in (pair := shared.pair(), pair[::-1]):
            received = pool.submit(read_exactly, sink, 4 * MIB)
            source.sendall(data := os.urandom(4 * MIB))
            assert received.result() == data
    for (source, sink), size in zip(stalled, sizes, strict=True):
        source.shutdown(socket.SHUT_WR)
        assert len(read_to_end(sink)) == size


def test_the_reset_of_a_stalled_upload_reaches_an_app_that_does_not_read(shared):
    client, local = shared.pair()
    fill(client)
    reset(client)
    wait_until(lambda: local.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), 15, what="the reset")


def test_a_second_client_cannot_take_the_name_of_one_that_runs(shared, forward):
    before = shared.service
    second = forward.run("expose", "hook", 80, "-n", shared.namespace)
    assert second.status == 1 and "another forward exposes it" in second.stderr
    assert shared.service == before
    shared.pair()


@pytest.mark.parametrize("labels", [{}, {"app.kubernetes.io/managed-by": "forward-temporary"}])
def test_a_service_that_is_not_ours_is_left_alone(forward, place, app, labels):
    theirs = service("hook", ports=[{"port": 443}])
    place.namespace.apply(theirs | {"metadata": {"name": "hook", "labels": labels}})
    before = app.service
    process = forward.run("expose", "hook", 443, "--kubeconfig", place.kubeconfig)
    assert process.status == 1 and "forward did not create it; choose another name" in process.stderr
    assert set(place.leftovers) <= {"service/hook"}
    assert app.service == before


def test_the_rights_to_services_are_named_if_they_are_missing(forward, place, account):
    rights = {
        "jobs.batch": "create patch delete",
        "pods": "list watch",
        "pods/portforward": "create",
        "events": "list",
    }
    process = forward.run("expose", "hook", 443, "--kubeconfig", account(rights, place.name))
    assert "you may not create services, delete services, get jobs, get services in " in process.stderr
    assert process.status == 1 and not place.leftovers


def test_a_killed_client_resets_its_app_turns_unready_and_is_replaced_once_its_job_has_finished(
    forward, place, app
):
    process = app.expose(forward)
    _, local = app.pair()
    process.signal(signal.SIGKILL)
    with pytest.raises(ConnectionResetError):
        local.recv(1)
    wait_until(lambda: not place.namespace.endpoints("hook"), 15, what="an unready pod")
    [pod], [job] = place.pods, place.namespace.get("jobs")["items"]
    with (
        pytest.raises(ConnectionResetError),
        socket.create_connection((pod["status"]["podIP"], FIRST_POD_PORT), 2) as late,
    ):
        late.recv(1)
    # The Job fails now, not in two minutes, and is kept with its Service.
    patch = {"spec": {"ttlSecondsAfterFinished": 600}}
    place.namespace("patch", "job", name := job["metadata"]["name"], "-p", json.dumps(patch))
    place.namespace("delete", "pod", pod["metadata"]["name"], "--grace-period=1")
    place.namespace("wait", "--for=condition=Failed", f"job/{name}", "--timeout=60s")
    assert app.service["metadata"]["ownerReferences"][0]["name"] == name
    app.expose(forward)
    app.pair()


def test_checksummed_streams_both_ways_survive_cut_and_silent_links(forward, place, app, stack, tmp_path):
    def send(sock, seed):
        sock.sendall(data := random.Random(seed).randbytes(48 * MIB))
        sock.shutdown(socket.SHUT_WR)
        return hashlib.sha256(data).digest()

    middlebox = stack.enter_context(Middlebox())
    place.kubeconfig = middlebox.kubeconfig(tmp_path)
    process = app.expose(forward, "-n", place.name)
    ends, digests = app.pair(), [hashlib.sha256(), hashlib.sha256()]
    pool = stack.enter_context(ThreadPoolExecutor())
    sent = []
    for seed, sock in enumerate(ends):
        sock.settimeout(120)
        stack.callback(sock.close)
        sent.append(pool.submit(send, sock, seed))
    for count, fault in enumerate([middlebox.cut, middlebox.cut, middlebox.swallow, middlebox.cut], 1):
        for sock, digest in zip(ends, digests, strict=True):
            digest.update(read_exactly(sock, 6 * MIB))
        fault()
        process.wait_for(lambda count=count: process.stderr.count(" is back, ") >= count, "a new link")
    for rest, digest in zip(pool.map(read_to_end, ends), digests, strict=True):
        digest.update(rest)
    assert [each.digest() for each in reversed(digests)] == [each.result() for each in sent]


def test_a_request_that_is_reset_while_there_is_no_link_never_arrives_and_one_that_waits_does(
    forward, place, app, stack, tmp_path
):
    middlebox = stack.enter_context(Middlebox())
    place.kubeconfig = middlebox.kubeconfig(tmp_path)
    app.expose(forward, "-n", place.name)
    middlebox.swallow()
    (given_up := app.dial()).sendall(b"POST /pay")
    for _ in range(4):  # these put enough bytes between that request and its reset for an app to get it
        app.dial().sendall(b"PUT".ljust(60_000))
    reset(given_up)
    middlebox.cut()
    assert [read_exactly(app.accept(), 3) for _ in range(4)] == [b"PUT"] * 4
    app.pair()
    assert not app.has_a_caller()


def test_a_relay_that_is_evicted_is_replaced_with_its_service_and_ctrl_c_leaves_nothing(forward, place, app):
    process = app.expose(forward)
    kept, [old] = app.pair(), place.pods
    place.namespace("delete", "pod", name := old["metadata"]["name"], "--wait=false")
    wait_until(lambda: place.namespace.endpoints("hook") - {name}, 60, what="another relay")
    assert_talks(*kept)  # the old relay drains
    assert app.service["spec"]["clusterIP"] == app.address
    wait_until(app.answers, what="the new Service")
    client, _ = app.pair()
    process.signal(signal.SIGINT)
    assert process.wait() == 0
    with pytest.raises(ConnectionResetError):
        client.recv(1)
    place.wait_until_empty()


def test_an_answer_that_the_app_has_finished_outlives_sigterm_and_a_late_reader(forward, place, app):
    process = app.expose(forward, "--drain-timeout", "1s")
    (client, local), (idle, _) = app.pair(), app.pair()
    size = fill(local)
    local.close()
    process.signal(signal.SIGTERM)
    with pytest.raises(ConnectionResetError):
        idle.recv(1)
    assert len(read_exactly(client, size - MIB // 4)) and process.wait() == 0
    assert len(read_to_end(client)) == MIB // 4
    place.wait_until_empty()


def test_a_pod_reaches_a_command_whose_end_is_the_end(forward, place, kubectl):
    serve = """if True:
        import os, socket
        client = socket.create_server(("127.0.0.1", int(os.environ["FORWARD_LOCAL_PORT"]))).accept()[0]
        client.recv(1000)
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nfrom my machine")
        raise SystemExit(7)
    """
    arguments = ("web", port := free_port(), "--kubeconfig", place.kubeconfig)
    process = forward.start("expose", *arguments, "--", sys.executable, "-c", serve)
    process.wait_for_log(f"Exposing web.{place.name}.svc:{port} -> 127.0.0.1:{port}", 60)
    url = f"http://{place.namespace.get('service', 'web')['spec']['clusterIP']}:{port}"
    fetch = ("exec", "deploy/web", "--", "/busybox", "wget", "-qO-", url)
    assert wait_until(lambda: kubectl(*fetch), ignore=CommandFailed) == "from my machine"
    assert process.wait() == 7
    place.wait_until_empty()


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
def test_the_library_exposes_a_port_in_each_style(style, place, app):
    @style.run
    async def _():
        async with style.connect(kubeconfig=place.kubeconfig) as cluster:
            async with cluster.expose("hook", port=443, to=("127.0.0.1", app.port)) as exposed:
                assert (exposed.host, exposed.port) == (f"hook.{place.name}.svc", 443)
                app.address = app.service["spec"]["clusterIP"]
                await style.in_thread(app.pair)
                assert exposed.last_error is None
                app.listener.close()
                with pytest.raises(ConnectionResetError):
                    await style.in_thread(lambda: app.dial().recv(1))
                assert isinstance(exposed.last_error, Refused)
                with pytest.raises(Conflict):
                    async with cluster.expose("hook", port=80):
                        pass
            assert not place.namespace.get("jobs")["items"]
        place.wait_until_empty()


def test_a_relay_that_asks_for_another_port_ends_its_session_and_reaches_nothing(
    place, app, stack, monkeypatch, caplog
):
    private, honest = App(stack, place), Service.relay_settings.fget

    def with_another_port(self):
        settings = honest(self)
        return settings | {"exposed": [*settings["exposed"], (private.port, 12345)]}

    monkeypatch.setattr(Service, "relay_settings", property(with_another_port))
    cluster = stack.enter_context(sync.connect(kubeconfig=place.kubeconfig))
    cluster.expose("hook", port=443, to=app.port)  # the cluster's close is to close this too
    app.address, [pod] = app.service["spec"]["clusterIP"], place.pods
    _, local = app.pair()
    stack.enter_context(socket.create_connection((pod["status"]["podIP"], 12345)))
    with pytest.raises(ConnectionResetError):
        local.recv(1)
    wait_until(lambda: f"it asked for port {private.port}, which is not exposed" in caplog.text)
    wait_until(
        lambda: place.namespace.endpoints("hook") - {pod["metadata"]["name"]}, 60, what="another relay"
    )
    assert not (private.has_a_caller() or app.has_a_caller())
    cluster.close()
    assert not place.namespace.get("jobs")["items"]


def test_the_apiserver_calls_the_webhook_of_the_kopf_example(spawn, place, stack, tmp_path):
    def create(name, *data):
        manifest = json.loads(
            place.namespace("create", "configmap", name, *data, "--dry-run=client", "-ojson")
        )
        manifest["metadata"]["labels"] = {"example.com/checked": "true"}
        try:
            return place.namespace("create", "--dry-run=server", "-f-", input=json.dumps(manifest))
        except CommandFailed as error:
            return str(error)

    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_text(place.namespace("config", "view", "--raw", "--flatten"))
    place.namespace("config", "--kubeconfig", kubeconfig, "set-context", "--current")
    configurations = "validatingwebhookconfiguration,mutatingwebhookconfiguration"
    stack.callback(place.namespace, "delete", configurations, "hook.example.com", "--ignore-not-found")
    command = (
        "-m",
        "kopf",
        "run",
        "--standalone",
        "--all-namespaces",
        ROOT / "docs/examples/kopf_webhook.py",
    )
    operator = spawn(sys.executable, *command, env={"KUBECONFIG": kubeconfig})
    refusal = "denied the request: a ConfigMap must name its owner"
    operator.wait_for(lambda: refusal in create("orphan"), "a refusal", 90)
    assert create("owned", "--from-literal=owner=me").startswith("configmap/owned created")
    assert operator.stop() == 0
    wait_until(lambda: create("orphan").startswith("configmap/orphan created"), what="the webhook to be gone")
    place.wait_until_empty()
