"""The scripted apiserver is only of use if a real kubectl takes it for a real one."""

import json
import os
import re

import pytest

from tests.support.apiserver import Apiserver
from tests.support.clients import connect, greeting, read_exactly
from tests.support.cluster import CommandFailed, run
from tests.support.exchange import echo, greet, web
from tests.support.waiting import wait_until


async def reset(stream):
    raise ConnectionResetError


@pytest.fixture
def api():
    api = Apiserver(tls=True)
    describe = web(lambda head, body: [head.method.decode(), head.target.decode(), body.decode()])
    api.add_pod("a", {1: echo, 2: greet("a"), 3: reset, 8080: describe}, {"app": "x"}, {"http": 8080})
    api.add_service("x", {"app": "x"}, {("www", 80): "http", ("echo", 81): 1, ("greet", 82): 2})
    with api.in_thread():
        yield api


@pytest.fixture
def kubectl(api, tmp_path):
    return ["kubectl", "--kubeconfig", api.write_kubeconfig(tmp_path / "config"), "--cache-dir", tmp_path]


def test_port_forward_carries_bytes_both_ways(kubectl, spawn):
    echo_port, greet_port = spawn(*kubectl, "port-forward", "svc/x", ":81", ":82").wait_for_ports(2).ports
    data = os.urandom(200_000)
    with connect(echo_port, data) as connection:
        assert read_exactly(connection, len(data)) == data
    assert greeting(greet_port) == "a"


@pytest.mark.parametrize(
    ("port", "reason"), [(9, "failed to connect to localhost:9"), (3, "connection reset by peer")]
)
def test_port_forward_gives_the_runtimes_reason(kubectl, spawn, port, reason):
    process = spawn(*kubectl, "port-forward", "a", f":{port}").wait_for_ports()
    with connect(process.port):
        assert process.wait_for_log(f"error forwarding port {port} to pod .*{reason}")


def test_proxy_path_reaches_the_pod(kubectl):
    path = "/api/v1/namespaces/default/services/x:www/proxy/hook?a=1"
    answer = run(*kubectl, "create", "--raw", path, "-f", "-", input="body")
    assert json.loads(answer) == ["POST", "/hook?a=1", "body"]


def test_lists_are_selected_and_paged(api, kubectl):
    for number in range(1000):
        api.call(api.add_pod, f"p{number}", {1: echo}, {"app": "x", "odd": str(number % 2)})
    selectors = ["-l", "odd in (1), app!=y, !none", "--field-selector", "metadata.name!=p1"]
    assert len(set(run(*kubectl, "get", "po", *selectors, "--chunk-size=100", "-oname").split())) == 499
    assert len(api.seen("list", "pods")) == 5
    slices = json.loads(run(*kubectl, "get", "endpointslices", "-ojson"))["items"]
    assert sum(len(each["endpoints"]) for each in slices) == 1001


@pytest.mark.parametrize(("fault", "last"), [("end_watches", []), ("expire_watches", ["ERROR"])])
def test_watch_follows_changes_until_it_is_ended(api, kubectl, spawn, fault, last):
    watcher = spawn(*kubectl, "get", "--raw", "/api/v1/pods?watch=true")
    watcher.wait_for(lambda: "ADDED" in watcher.stdout, "the first event")
    api.call(api.set_ready, "a", False)
    api.call(api.delete, "pods", "a")
    watcher.wait_for(lambda: "DELETED" in watcher.stdout, "the deletion")
    api.call(getattr(api, fault))
    assert watcher.wait() == 0
    assert re.findall(r'^{"type": "(\w+)"', watcher.stdout, re.M) == ["ADDED", "MODIFIED", "DELETED", *last]
    wait_until(lambda: not api.watches, what="the watch to be forgotten")


def test_faults_look_like_the_real_ones(api, kubectl):
    api.fail(429, "list", "pods", retry_after=0)
    assert run(*kubectl, "get", "pods", "-oname") == "pod/a\n"
    assert len(api.seen("list", "pods")) == 2
    api.forbid("list", "services")
    with pytest.raises(CommandFailed, match=r'\(Forbidden\).*cannot list resource "services"'):
        run(*kubectl, "get", "services")
    api.hang("get", "pods")
    with pytest.raises(CommandFailed, match=r"deadline|Timeout"):
        run(*kubectl, "get", "pod/a", "--request-timeout=500ms")
    api.token = "rotated"
    with pytest.raises(CommandFailed, match="Unauthorized"):
        run(*kubectl, "get", "pods")
