"""Which pod a connection reaches: affinity, `--balance`, readiness and ownership."""

import http.client
import json
import socket
import time

import pytest

from forward import Target, sync
from tests.support.clients import fetch, free_port, greeting, read_to_end
from tests.support.waiting import wait_until

# Each pod says its name on port 8080, and as a page on 8000, and on 9000 of its pod IP alone.
SERVE = """
    /busybox mkdir /www && /busybox hostname >/www/index.html &&
    /busybox httpd -h /www -p 8000 && /busybox httpd -h /www -p $POD_IP:9000 &&
    exec /busybox nc -ll -p 8080 -e /busybox hostname
"""
NEVER_READY = {"readinessProbe": {"tcpSocket": {"port": 1}}}
KUBECTLS_RIGHTS = {"services": "get", "pods": "get list", "pods/portforward": "create"}


def pod_spec(grace=0, **container):
    container |= {
        "name": "main",
        "image": "localhost/host:1",
        "command": ["/busybox", "sh", "-c", SERVE],
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "ports": [{"containerPort": 53, "protocol": "UDP"}],
    }
    return {"containers": [container], "terminationGracePeriodSeconds": grace}


def pod(name, app, **options):
    metadata = {"name": name, "labels": {"app": app}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec(**options)}


def workload(kind, name, labels, spec=(), **container):
    template = {"metadata": {"labels": labels}, "spec": pod_spec(**container)}
    spec = {"selector": {"matchLabels": labels}, "template": template, **dict(spec)}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def service(name, app, **spec):
    numbers = {"greet": (80, 8080), "http": (8000, 8000), "podip": (9000, 9000)}
    ports = [{"name": key, "port": port, "targetPort": target} for key, (port, target) in numbers.items()]
    spec |= {"selector": {"app": app}, "ports": ports}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


@pytest.fixture(scope="module")
def shop(module_namespace):
    module_namespace.apply(
        workload("StatefulSet", "pair", {"app": "pair"}, {"replicas": 2, "podManagementPolicy": "Parallel"}),
        service("sticky", "pair", sessionAffinity="ClientIP"),
        service("plain", "pair"),
        service("headless", "pair", clusterIP="None"),
        workload("Deployment", "front", {"app": "shop"}),
        workload("Deployment", "worker", {"app": "shop", "part": "worker"}),
        pod("sealed", "sealed", **NEVER_READY),
        service("sealed", "sealed"),
        service("published", "sealed", publishNotReadyAddresses=True),
    )
    wait_until(lambda: len(module_namespace.pods("app")) == 4, 90, what="the ready pods")
    module_namespace("wait", "pod/sealed", "--for=jsonpath={.status.phase}=Running")
    for name, count in {"sticky": 2, "plain": 2, "headless": 2, "published": 1}.items():
        wait_until(lambda name=name, count=count: len(module_namespace.endpoints(name)) == count, what=name)
    return module_namespace


def greetings(port, source="127.0.0.1"):
    def greet():
        with socket.create_connection(("127.0.0.1", port), 30, (source, 0)) as client:
            return client.recv(100).decode().strip()

    return {greet() for _ in range(6)}


def pages(port, source="127.0.0.1", url="/"):
    def page():
        client = http.client.HTTPConnection("127.0.0.1", port, 30, (source, 0))
        client.request("GET", url)
        return client.getresponse().read().decode().strip()

    return {page() for _ in range(6)}


def assert_each_client_keeps_its_own_pod(reach):
    first, second = reach("127.0.0.1"), reach("127.0.0.2")
    assert sorted([*first, *second]) == ["pair-0", "pair-1"]
    assert (reach("127.0.0.2"), reach("127.0.0.1")) == (second, first)


@pytest.mark.parametrize(
    "arguments", ["tcp :80", "http :http", "http :podip", "http :http --transport proxy"], ids=str
)
def test_services_affinity_is_obeyed(forward, shop, arguments):
    protocol, *rest = arguments.split()
    process = forward(protocol, "-n", shop.name, "svc/sticky", *rest)
    reach = greetings if protocol == "tcp" else pages
    assert_each_client_keeps_its_own_pod(lambda source: reach(process.port, source))
    assert "--balance" not in process.stderr


def test_account_that_may_proxy_only_to_the_service_must_choose_to_give_up_the_affinity(
    forward, shop, account
):
    rights = {"services": "get", "pods": "get list", "services/proxy": "get"}
    words = ("http", "svc/sticky", ":http", "--kubeconfig", account(rights, shop.name))
    response = fetch(forward(*words).port)
    assert response.status == 502 and "sessionAffinity" in response.text and "pods/proxy" in response.text
    assert pages(forward(*words, "--balance", "spread").port) <= {"pair-0", "pair-1"}
    process = forward(*words, "--transport", "proxy")
    assert pages(process.port) <= {"pair-0", "pair-1"}
    assert process.wait_for_log("sessionAffinity is not obeyed .* pods/proxy")


def test_gateway_obeys_it(forward, shop):
    port = free_port()
    gateway = forward.start("gateway", "--listen", f"127.0.0.1:{port}")
    gateway.wait_for(lambda: gateway.stdout, "its first line")
    host = f"sticky.{shop.name}.svc"
    assert_each_client_keeps_its_own_pod(lambda source: pages(port, source, f"http://{host}:8000/"))

    def by_connect(source):
        with socket.create_connection(("127.0.0.1", port), 30, (source, 0)) as client:
            client.sendall(f"CONNECT {host}:80 HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
            return {read_to_end(client).split()[-1].decode()}

    assert_each_client_keeps_its_own_pod(by_connect)


def test_library_obeys_it_unless_told_to_spread(shop):
    def reached(**options):
        target = Target.service("sticky", namespace=shop.name, port=8000, **options)
        return {cluster.request("GET", target).text for _ in range(6)}

    with sync.connect() as cluster:
        assert (len(reached()), len(reached(balance="spread"))) == (1, 2)


def test_spreading_is_said_once(forward, shop):
    process = forward("http", "-n", shop.name, "svc/plain", ":http", ":podip")
    assert pages(process.port) == {"pair-0", "pair-1"}
    process.stop()
    [line] = [line for line in process.stderr.splitlines() if "--balance one" in line]
    assert "2 pods" in line


def test_tcp_spreads_if_told_to_and_a_headless_services_target_port_is_mapped(forward, shop):
    process = forward("tcp", "-n", shop.name, "svc/headless", ":80", "--balance=spread")
    assert greetings(process.port) == {"pair-0", "pair-1"}


@pytest.mark.parametrize("target", ["svc/plain :80 :8000", "sts/pair :8080 :8000"])
def test_tcp_keeps_every_port_and_client_of_a_named_target_to_one_pod(forward, shop, target):
    process = forward("tcp", "-n", shop.name, *target.split())
    greet, http = process.ports
    assert len(greetings(greet) | greetings(greet, "127.0.0.2") | pages(http)) == 1
    assert "spreading" not in process.stderr


def test_the_librarys_tcp_forward_keeps_to_one_pod_and_its_http_forward_spreads(shop):
    target = Target.service("plain", namespace=shop.name, port=8000)
    with sync.connect() as cluster, cluster.forward_tcp(target) as tcp, cluster.forward_http(target) as http:
        assert (len(pages(tcp.port)), len(pages(http.port))) == (1, 2)


def test_one_keeps_to_a_pod_by_proxy_too(forward, shop):
    process = forward("http", "-n", shop.name, "svc/plain", ":podip", ":http", "--balance", "one")
    by_proxy, by_tunnel = map(pages, process.ports)
    assert len(by_proxy) == 1 and by_proxy == by_tunnel


def test_one_and_auto_pick_kubectls_pod_and_move_on_only_when_it_goes(forward, namespace, spawn):
    def start(name):
        namespace.apply(pod(name, "x"))
        wait_until(lambda: name in namespace.endpoints("x"), 60, what=name)

    def ready_since(name):
        conditions = namespace.get("pod", name)["status"]["conditions"]
        return next(each["lastTransitionTime"] for each in conditions if each["type"] == "Ready")

    namespace.apply(service("x", "x"))
    start("z")
    # Kubernetes counts whole seconds, and a tie would go by name.
    wait_until(lambda: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()) > ready_since("z"))
    start("m")
    theirs = spawn("kubectl", "port-forward", "-n", namespace.name, "svc/x", ":80").wait_for_ports()
    ours = [forward("tcp", "-n", namespace.name, "svc/x", ":80", "--balance", how) for how in ("one", "auto")]

    def reached():
        return set().union(*(greetings(process.port) for process in ours))

    assert reached() == {greeting(theirs.port)} == {"z"}
    namespace("label", "--overwrite", "pod/z", "app=away")
    wait_until(lambda: reached() == {"m"}, what="the next pod")
    namespace("label", "--overwrite", "pod/z", "app=x")
    wait_until(
        lambda: all("has 2 ready" in process.stderr for process in ours), what="the first pod's return"
    )
    assert reached() == {"m"}


def test_deployment_means_its_own_pods(forward, shop):
    assert greetings(
        forward("tcp", "-n", shop.name, "deploy/front", ":8080", "--balance=spread").port
    ) == shop.pods("app=shop,!part")
    report = json.loads(forward.run("explain", "-n", shop.name, "deploy/front", "8080", "-ojson").stdout)
    assert {pod["name"] for pod in report["path"]["matches"][0]["pods"]} == shop.pods("app=shop,!part")


@pytest.mark.parametrize("rights", [None, KUBECTLS_RIGHTS], ids=["by slices", "by pods"])
def test_unready_pod_is_reached_if_published_or_asked_for(forward, shop, account, rights):
    flags = ["-n", shop.name, *(["--kubeconfig", account(rights, shop.name)] if rights else [])]
    assert greeting(forward(*flags, "tcp", "svc/published", ":80").port) == "sealed"
    assert greeting(forward(*flags, "tcp", "svc/sealed", ":80", "--include-unready").port) == "sealed"
    refused = forward.run(*flags, "tcp", "svc/sealed", ":80", "--pod-running-timeout=2s")
    assert refused.status == 1
    assert "1 pod runs but is not ready; --include-unready" in refused.stderr


def test_terminating_pod_is_reached_by_name_or_if_asked_for(forward, namespace):
    lingering = {"grace": 30, "lifecycle": {"preStop": {"sleep": {"seconds": 30}}}}
    namespace.apply(pod("leaving", "leaving", **lingering), service("leaving", "leaving"))
    wait_until(lambda: namespace.endpoints("leaving"), 60, what="the pod")
    namespace("delete", "pod/leaving", "--wait=false")
    wait_until(lambda: not namespace.endpoints("leaving"), what="its termination")
    for arguments in (["pod/leaving", ":8080"], ["svc/leaving", ":80", "--include-unready"]):
        assert greeting(forward("tcp", "-n", namespace.name, *arguments).port) == "leaving"


def test_pods_udp_port_is_called_that(forward, shop):
    process = forward.run("tcp", "-n", shop.name, "pair-0", ":53")
    assert (process.status, "port 53 of pod/pair-0 is UDP only" in process.stderr) == (1, True)


def test_a_lone_pod_that_drains_is_served_until_another_is_ready(forward, namespace):
    namespace.apply(pod("old", "lone", grace=60), service("lone", "lone"))
    wait_until(lambda: namespace.endpoints("lone"))
    process = forward("tcp", "-n", namespace.name, "svc/lone", ":80")
    namespace("delete", "pod", "old", "--wait=false")  # as PID 1, its server ignores SIGTERM
    process.wait_for_log("has 0 ready endpoint")
    assert greeting(process.port) == "old"
    assert greeting(forward("tcp", "-n", namespace.name, "svc/lone", ":80").port) == "old"
    namespace.apply(pod("new", "lone"))
    wait_until(lambda: greeting(process.port) == "new")
    namespace("delete", "pod", "old", "--wait=false", "--grace-period=1")
