"""Pods come and go, and Services change, under a forward that is never restarted."""

import contextlib
import json
import re
import secrets
import select
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.soak.crowd import KUBECTL_RIGHTS, Crowd
from tests.support.clients import HttpClient, connect, fetch, greeting, read_until
from tests.support.cluster import unique
from tests.support.waiting import wait_until


@pytest.fixture
def forwards(forward, account):
    """Starts a forward twice: as the administrator, who watches, and with kubectl's rights, which poll."""

    def start(namespace, protocol, *arguments):
        logins = [[], ["--kubeconfig", account(KUBECTL_RIGHTS, namespace.name)]]
        started = [forward.start(protocol, "-n", namespace.name, *arguments, *login) for login in logins]
        ports = sum(argument.startswith(":") for argument in arguments)
        return [process.wait_for_ports(ports) for process in started]

    return start


@pytest.fixture(scope="module")
def pods(module_namespace):
    """Two pods that outlive the file's tests, labelled `which=0` and `which=1`."""
    names = sorted(module_namespace.deploy("app", replicas=2))
    for number, name in enumerate(names):
        module_namespace("label", "pod", name, f"which={number}")
    return names


def greetings(port):
    return {greeting(port) for _ in range(4)}


def echoes(connection):
    connection.sendall(b"ping\n")
    return read_until(connection) == b"ping\n"


def service(name, which, target_port):
    spec = {"selector": {"which": str(which)}, "ports": [{"port": 80, "targetPort": target_port}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def test_rolling_restart_under_load_loses_nothing_and_sends_no_post_twice(forwards, namespace, spawn):
    old = namespace.deploy("app", replicas=2)
    logs = [spawn("kubectl", "logs", "-n", namespace.name, "--follow", pod) for pod in old]
    tcp, http = (
        forwards(namespace, "tcp", "svc/app", ":7001", ":80", "--balance=spread"),
        forwards(namespace, "http", "svc/app", ":80"),
    )
    sticky = forwards(namespace, "tcp", "svc/app", ":7001", ":80")
    posted = []

    def get(send):
        return send("/").json()["pod"]

    def post(send):
        response = send(f"/record/{(key := 'post-' + secrets.token_hex(8))}", "POST", b"once")
        assert response.status == 200, response.text
        posted.append(key)
        return response.text

    with contextlib.ExitStack() as stack:
        clients = [partial(greeting, process.ports[0]) for process in tcp + sticky]  # the server speaks first
        clients += [partial(post, partial(fetch, process.ports[1])) for process in tcp + sticky]
        for process in http:
            clients.append(partial(post, partial(fetch, process.port)))
            clients += [
                partial(ask, stack.enter_context(HttpClient(process.port)).fetch) for ask in (get, post)
            ]
        held = [stack.enter_context(connect(process.port)) for process in tcp]
        assert {read_until(connection).decode().strip() for connection in held} <= old
        crowd = stack.enter_context(Crowd(*clients))
        crowd.wait_for(*old)

        namespace("rollout", "restart", "deployment/app")
        wait_until(lambda: len(now := namespace.pods("app=app")) == 2 and not now & old, 90, what="new pods")
        new = namespace.pods("app=app")
        for process in tcp:
            wait_until(lambda port=process.port: greetings(port) == new, what="the old pods to be left")
        for process in sticky:
            wait_until(lambda port=process.port: greetings(port) < new, what="one new pod")
        for connection in held:
            assert echoes(connection), "a terminating pod's connection was cut"
            connection.close()
        for log in logs:
            assert log.wait() == 0
        crowd.wait_for(*new)

    assert not crowd.failures
    noted = "".join([log.stdout for log in logs] + [namespace("logs", pod) for pod in new])
    assert Counter(re.findall(r"post-[0-9a-f]{16}", noted)) == Counter(posted)


def test_client_that_comes_while_scaled_to_zero_waits_and_is_served(forwards, namespace):
    namespace.deploy("app")
    tcp, http = forwards(namespace, "tcp", "svc/app", ":7001"), forwards(namespace, "http", "svc/app", ":80")
    namespace("scale", "deployment/app", "--replicas=0")
    for process in tcp + http:
        process.wait_for_log("has no ready pod")
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(process.port, b"early\n", timeout=40)) for process in tcp]
        clients = [stack.enter_context(HttpClient(process.port, timeout=40)) for process in http]
        posts = [pool.submit(client.fetch, "/", "POST", b"early") for client in clients]
        wait_until(lambda: not namespace.get("pods")["items"], what="the pod's end")
        assert not select.select(connections, [], [], 0)[0]
        assert not any(post.done() for post in posts)

        namespace("scale", "deployment/app", "--replicas=1")
        [pod] = wait_until(lambda: namespace.endpoints("app"), 60, what="a new pod")
        for connection in connections:
            assert read_until(connection, b"early\n") == f"{pod}\nearly\n".encode()
        for post in posts:
            assert post.result().json().items() >= {"pod": pod, "size": 5}.items()


def test_unready_pod_gets_no_new_connections_and_keeps_its_open_ones(
    forwards, forward, module_namespace, pods
):
    processes = forwards(module_namespace, "tcp", "svc/app", ":7001", "--balance=spread")
    control = forward("tcp", "-n", module_namespace.name, pods[0], ":http").port
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(connect(process.port)) for process in processes for _ in pods]
        assert sorted(read_until(each).decode().strip() for each in held) == sorted(pods * 2)
        stack.callback(fetch, control, "/ready/on")
        fetch(control, "/ready/off")
        for process in processes:
            process.wait_for_log("has 1 ready endpoint")
            assert greetings(process.port) == {pods[1]}
        assert all(map(echoes, held))
    for process in processes:
        wait_until(lambda port=process.port: greetings(port) == set(pods), what="the pod to be used again")


def test_pod_that_refuses_is_passed_over_with_the_first_bytes_intact(forward, module_namespace, pods):
    name = unique("half")
    slices = [
        {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": f"{name}-{port}", "labels": {"kubernetes.io/service-name": name}},
            "addressType": "IPv4",
            "ports": [{"name": "", "port": port}],
            "endpoints": [
                {
                    "addresses": [module_namespace.get("pod", pod)["status"]["podIP"]],
                    "targetRef": {"kind": "Pod", "name": pod},
                }
            ],
        }
        for pod, port in zip(pods, [8000, 7009], strict=True)
    ]
    module_namespace.apply(service(name, 0, 80) | {"spec": {"ports": [{"port": 80}]}}, *slices)
    # A process for each case, since a pod that has refused is avoided for a while.
    cases = {
        forward.start(protocol, "-n", module_namespace.name, f"svc/{name}", ":80", "--balance=spread"): size
        for protocol in ("tcp", "http")
        for size in (10, 1 << 20)
    }
    for process, size in cases.items():
        for _ in pods:
            answer = fetch(process.wait_for_ports().port, "/", "POST", bytes(size)).json()
            assert (answer["pod"], answer["size"]) == (pods[0], size)


def test_forward_follows_a_services_selector_its_ports_and_its_rebirth(forwards, module_namespace, pods):
    name = unique("moving")
    module_namespace.apply(service(name, 0, 7001))
    processes = forwards(module_namespace, "tcp", f"svc/{name}", ":80")

    def first_line(process):
        with connect(process.port, b"echoed\n") as connection:
            return read_until(connection).decode().strip()

    def expect(line):
        wait_until(lambda: [*map(first_line, processes)] == [line] * 2, 15, what=line)

    expect(pods[0])
    module_namespace.apply(service(name, 1, 7001))
    expect(pods[1])
    ports = [{"name": "renamed", "port": 80, "targetPort": "echo"}]
    module_namespace("patch", "service", name, "--type=merge", "-p", json.dumps({"spec": {"ports": ports}}))
    expect("echoed")

    module_namespace("delete", "service", name)
    for process in processes:
        process.wait_for_log(f"no service is named {name}")
    with ThreadPoolExecutor() as pool:
        waiting = pool.map(first_line, processes)
        module_namespace.apply(service(name, 0, "greet"))
        assert list(waiting) == [pods[0]] * 2
