"""Which transports serve a target, and that a new one needs only its class and its row."""

import json
import sys

import pytest
import trio

import forward
from forward import Target, Tls
from forward.model.plan import plan
from tests.support.apiserver import Apiserver
from tests.support.clients import fetch
from tests.support.cluster import ROOT
from tests.support.exchange import web
from tests.support.process import Process


@pytest.mark.parametrize(
    ("target", "for_streams", "for_requests"),
    [
        (Target.service("a"), "portforward", "portforward proxy"),
        (Target.parse("deploy/a"), "portforward", "portforward proxy"),
        (Target.service("a", scheme="https", tls=Tls()), "portforward", "portforward"),
        (Target.service("a", transport="proxy"), "", "proxy"),
        (Target.pod("a", transport="direct"), "direct", "direct"),
        (Target.node("a"), "", "proxy"),
        (Target.url("https://a"), "direct", "direct"),
    ],
)
def test_the_plan_orders_a_targets_transports(target, for_streams, for_requests):
    found = [" ".join(spec.name for spec in plan(target, http=http).transports) for http in (False, True)]
    assert found == [for_streams, for_requests]


def test_auto_falls_back_to_the_relay_only_where_one_is_named_and_a_host_always_takes_it():
    def names(target, **options):
        return " ".join(spec.name for spec in plan(target, **options).transports)

    assert names(Target.service("a"), http=True, relay=True) == "portforward relay proxy"
    assert names(Target.service("a"), http=False, relay=True) == "portforward relay"
    assert names(Target.service("a", token_file="t"), http=True, relay=True) == "portforward"
    assert names(Target.node("a"), http=True, relay=True) == "proxy"
    assert names(Target.host("a"), http=True) == "relay"


async def test_direct_reuses_a_kept_connection_for_posts(nursery):
    connections = []

    async def serve(stream):
        connections.append(stream)
        await web(b"ok")(stream)

    async with Apiserver().running() as api:
        host = api.add_pod("web", {})["status"]["podIP"]
        listeners = await trio.open_tcp_listeners(0, host=host)
        nursery.start_soon(trio.serve_listeners, serve, listeners)
        target = Target.pod("web", port=listeners[0].socket.getsockname()[1], transport="direct")
        async with forward.connect(kubeconfig=api.kubeconfig()) as cluster:
            for size in (1, 1, 1_000_000, 1):
                assert (await cluster.request("POST", target, content=bytes(size))).status == 200
    assert len(connections) == 1


@pytest.fixture
def with_toy(tmp_path):
    with Apiserver().in_thread() as api:
        api.call(api.add_pod, "web-0", {}, labels={"app": "web"})
        api.call(api.add_service, "web", {"app": "web"}, {80: 8080})
        env = {"KUBECONFIG": str(api.write_kubeconfig(tmp_path / "kubeconfig"))}
        yield lambda *args: Process(sys.executable, "-m", "tests.support.toy", *args, env=env, cwd=ROOT)
        assert api.tunnels == []


@pytest.mark.parametrize("protocol", ["tcp", "http"])
def test_a_new_transport_carries_a_forward(with_toy, protocol):
    with with_toy(protocol, "svc/web", ":80", "--transport", "toy") as process:
        process.wait_for(lambda: process.ports, "its port")
        assert fetch(process.port).text == "toy pod web-0:8080"


def test_a_new_transport_is_explained_with_its_rights(with_toy):
    with with_toy("explain", "svc/web", "80", "--protocol=http", "--transport=toy", "-ojson") as process:
        assert process.wait() == 0
        report = json.loads(process.stdout)
    assert report["choice"] == "toy"
    assert {"apiGroups": [""], "resources": ["pods/toy"], "verbs": ["get"]} in report["role"]["rules"]


@pytest.mark.parametrize(("kind", "status"), [("service", 0), ("node", 2)])
def test_a_new_transport_is_checked_in_a_config(with_toy, tmp_path, kind, status):
    target = {"kind": kind, "name": "web", "port": 80, "transport": "toy"}
    config = {"version": 1, "forwards": [{"name": "web", "listen": 8080, "target": target}]}
    (file := tmp_path / "forward.json").write_text(json.dumps(config))
    with with_toy("run", "-f", file, "--check") as process:
        assert process.wait() == status
        assert ("the toy cannot reach a node" in process.stderr) == bool(status)
