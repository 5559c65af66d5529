"""Targets and ports, as kubectl spells them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.clients import fetch, free_port, greeting
from tests.support.waiting import wait_until


def template(name, port, **spec):
    """A pod that says its name on `port`, which is called `greet`."""
    container = {
        "name": "main",
        "image": "localhost/host:1",
        "command": ["/busybox", "nc", "-ll", "-p", str(port), "-e", "/busybox", "hostname"],
        "ports": [{"name": "greet", "containerPort": port}],
    }
    return {
        "metadata": {"labels": {"app": name}},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 0, **spec},
    }


def pod(name, port, **labels):
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", **template(name, port), "metadata": metadata}


def service(name, selector, **labels):
    spec = {"selector": selector, "ports": [{"name": "hello", "port": 80, "targetPort": "greet"}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, "labels": labels}, "spec": spec}


def workload(kind):
    name = kind.lower()
    if kind == "Job":
        version, spec = "batch/v1", {"template": template(name, 7001, restartPolicy="Never")}
    else:
        version, spec = (
            "apps/v1",
            {"selector": {"matchLabels": {"app": name}}, "template": template(name, 7001)},
        )
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}


@pytest.fixture(scope="module")
def zoo(module_namespace):
    module_namespace.apply(
        *map(workload, ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job"]),
        pod("old", 7001, app="mixed", age="old"),
        pod("new", 7002, app="mixed", age="new"),
        service("mixed", {"app": "mixed"}),
        service("old", {"age": "old"}, pool="yes"),
        service("set", {"app": "statefulset"}, pool="yes"),
    )
    wait_until(lambda: len(module_namespace.pods("app")) == 7, 90, what="every pod")
    wait_until(lambda: len(module_namespace.endpoints("mixed")) == 2, what="the endpoints")
    return module_namespace


def greetings(port):
    return {greeting(port) for _ in range(8)}


@pytest.mark.parametrize(
    ("target", "port", "pods"),
    [
        ("old", ":7001", "age=old"),
        ("po/new", ":greet", "age=new"),
        ("pods -l app=mixed,age!=old", ":greet", "age=new"),
        ("deployments.apps/deployment", ":greet", "app=deployment"),
        ("sts/statefulset", ":7001", "app=statefulset"),
        ("DaemonSet/daemonset", ":greet", "app=daemonset"),
        ("replicasets.v1.apps/replicaset", ":greet", "app=replicaset"),
        ("job/job", ":greet", "app=job"),
        pytest.param("services/mixed", ":hello", "app=mixed", id="targetPort differs by pod"),
        pytest.param("svc -l pool=yes", ":80", "app in (mixed,statefulset),age!=new", id="pooled Services"),
    ],
)
def test_target_reaches_its_pods_and_no_others(forward, zoo, target, port, pods):
    process = forward("tcp", "-n", zoo.name, *target.split(), port, "--balance=spread")
    assert greetings(process.port) == zoo.pods(pods)


def test_it_announces_what_kubectl_announces(forward, spawn):
    arguments = ["svc/web", f"{free_port()}:www"]
    ours = forward("tcp", *arguments)
    assert fetch(ours.port).status == 200
    ours.stop()
    theirs = spawn("kubectl", "port-forward", *arguments)
    theirs.wait_for(lambda: "[::1]" in theirs.stdout, "both addresses")
    assert ours.stdout == theirs.stdout


def test_forward_follows_its_services_endpoints(forward, namespace, account):
    namespace.apply(pod("a", 7001, app="x"), pod("b", 7002, app="spare"), service("x", {"app": "x"}))
    wait_until(lambda: len(namespace.pods("app")) == 2 and namespace.endpoints("x"), what="both pods")
    watch = "get list watch"
    rights = {"services": watch, "endpointslices.discovery.k8s.io": watch, "pods/portforward": "create"}
    kubeconfig = account(rights | {"pods": watch}, namespace.name)  # whose context names the namespace
    port = forward("tcp", "svc/x", ":80", "--balance=spread", env={"KUBECONFIG": kubeconfig}).port
    assert greetings(port) == {"a"}
    namespace("label", "--overwrite", "pod/b", "app=x")
    wait_until(lambda: greetings(port) == {"a", "b"}, 10, what="the new pod")
    namespace("label", "--overwrite", "pod/a", "app=spare")
    wait_until(lambda: greetings(port) == {"b"}, 10, what="the old pod to be left")


def test_without_a_ready_pod_a_client_waits_a_bounded_time(forward, namespace):
    namespace.deploy("app")
    process = forward("http", "-n", namespace.name, "svc/app", ":80", "--connect-timeout", "2s")
    assert fetch(process.port).status == 200

    def select(app):
        namespace("patch", "service/app", "-p", json.dumps({"spec": {"selector": {"app": app}}}))

    select("nothing")
    response = wait_until(lambda: (r := fetch(process.port)).status != 200 and r, 10, what="a refusal")
    assert response.status in (503, 504)
    assert "Proxy-Status" in response.headers
    assert "ready" in response.text
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(fetch, process.port)
        select("app")
        assert waiting.result().status == 200


def test_the_port_may_be_left_out_when_the_target_has_only_one(forward, zoo):
    assert forward.run("stdio", "-n", zoo.name, "svc/old", input="").stdout == "old\n"
    assert forward.run("explain", "-n", zoo.name, "svc/old").status == 0
    assert forward.run("request", "svc/web", "/").stdout.startswith("web-")
    several = forward.run("tcp", "svc/app")
    assert several.status == 1 and "name a port of service/app: its ports are 80 (http)" in several.stderr


def test_a_forward_without_a_port_waits_for_its_pod_and_listens_on_the_same_number(forward, namespace):
    port = free_port()
    namespace.apply(pod("late", port))
    command = "bash", "-c", f"cat </dev/tcp/127.0.0.1/{port}"
    assert forward.run("tcp", "-n", namespace.name, "late", "--", *command).stdout == "late\n"
