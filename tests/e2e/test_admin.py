"""The admin server, its metrics, and `forward status`, `wait` and `quit`."""

import json
import re
import subprocess
from http.client import HTTPConnection

import pytest

from tests.support import cluster
from tests.support.clients import connect, fetch, free_port, read_until
from tests.support.running import Running
from tests.support.waiting import wait_until

PAGE = (cluster.ROOT / "docs/monitoring.md").read_text()
ECHO = {"name": "echo", "listen": 0, "target": {"name": "app", "port": "echo"}}
ISTIO = "127.0.0.6"  # where its proxy connects from, on behalf of any pod
METRICS = {
    "forward_bytes_total": {"forward", "direction"},
    "forward_cluster_last_success_timestamp_seconds": {"cluster"},
    "forward_cluster_up": {"cluster"},
    "forward_config_last_reload_successful": set(),
    "forward_config_reloads_total": {"result"},
    "forward_connect_duration_seconds": {"forward"},
    "forward_connections_active": {"forward"},
    "forward_connections_total": {"forward"},
    "forward_endpoints_ready": {"forward"},
    "forward_errors_total": {"forward", "reason"},
    "forward_http_request_duration_seconds": {"forward"},
    "forward_http_requests_total": {"forward", "method", "code"},
    "forward_ingress_in_sync": set(),
    "forward_ready": set(),
    "forward_tunnels": {"cluster", "state"},
}


@pytest.fixture(scope="module")
def used(module_forward, tmp_path_factory):
    """A process that has carried one connection and two requests, and met one refusal."""
    forwards = [
        ECHO,
        {"name": "web", "listen": 0, "protocol": "http", "target": {"name": "app", "port": 80}},
        {"name": "closed", "listen": 0, "target": {"name": "app", "port": 7009}, "timeouts": {"connect": 1}},
        {"name": "nginx", "listen": 0, "target": {"name": "web", "port": 80}},
    ]
    config = {"forwards": forwards, "ingress": {"name": cluster.unique("none"), "service": "none"}}
    running = Running(module_forward, tmp_path_factory.mktemp("admin"), config)
    with connect(running.port("echo"), b"ping\n") as connection:
        read_until(connection)
    fetch(running.port("web"), "/status/418")
    fetch(running.port("web"), "/", "PURGE")
    with connect(running.port("closed")) as connection, pytest.raises(ConnectionResetError):
        connection.recv(1)
    running.wait_for(lambda status: status["ingress"]["result"], "a look at the Ingress")
    wait_until(lambda: running.forward("echo")["connections"]["active"] == 0)
    return running


def test_promtool_finds_nothing_wrong_with_the_metrics(used):
    done = subprocess.run(
        ["promtool", "check", "metrics"], input=used.ask("/metrics")[1], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_the_metrics_names_and_labels_are_the_promised_ones(used):
    samples = re.findall(
        r"^(forward_\w+?)(?:_bucket|_count|_sum)?(\{.*\})? \S+$", used.ask("/metrics")[1], re.M
    )
    assert {name: set(re.findall(r'(\w+)="', labels)) - {"le"} for name, labels in samples} == METRICS
    rows = re.findall(r"^\| `(forward_\w+)` \|(.*?)\|", PAGE, re.M)
    assert {name: set(re.findall(r"\w+", labels)) for name, labels in rows} == METRICS


def test_the_metrics_count_what_happened(used):
    expected = {
        'forward_connections_total{forward="echo"}': 1,
        'forward_connections_active{forward="echo"}': 0,
        'forward_bytes_total{direction="received",forward="echo"}': 5,
        'forward_bytes_total{direction="sent",forward="echo"}': 5,
        'forward_connect_duration_seconds_bucket{forward="echo",le="+Inf"}': 1,
        'forward_endpoints_ready{forward="echo"}': 2,
        'forward_errors_total{forward="closed",reason="refused"}': 1,
        'forward_http_requests_total{code="418",forward="web",method="GET"}': 1,
        'forward_http_requests_total{code="200",forward="web",method="other"}': 1,
        'forward_http_request_duration_seconds_count{forward="web"}': 2,
        'forward_errors_total{forward="echo",reason="refused"}': 0,
        'forward_cluster_up{cluster=""}': 1,
        "forward_ready": 1,
    }
    assert {series: used.metric(series) for series in expected} == expected
    assert used.metric('forward_tunnels{cluster="",state="idle"}') > 0
    assert used.metric('forward_connect_duration_seconds_count{forward="web"}') > 0


def test_status_has_the_promised_keys_and_tells_the_truth(used, module_forward, kubectl):
    status = json.loads(module_forward.run("status", "-o=json", "--admin", f"unix:{used.socket}").stdout)
    echo, _, closed, _ = status["forwards"]
    parts = status, status["config"], *status["clusters"], status["ingress"], echo, echo["targets"][0]
    keys = [" ".join(each) for each in parts]
    assert keys == [
        "ready reasons config clusters forwards ingress",
        "file loadedAt reloads error",
        "name up problem downSince lastSuccessAt relay",
        "name result error",
        "name protocol address addresses hostnames state required endpoints transport why targets"
        " connections bytes errors lastError lastErrorAt",
        "target cluster endpoints transport why problem",
    ]
    assert [key for key in " ".join(keys).split() if f"`{key}`" not in PAGE] == []
    assert set(echo["endpoints"]) == {f"pod {pod}:7000" for pod in kubectl.endpoints("app")}
    assert (echo["state"], echo["transport"], echo["lastError"]) == ("ready", "portforward", None)
    assert (echo["connections"], echo["bytes"]) == ({"active": 0, "total": 1}, {"received": 5, "sent": 5})
    assert "refused" in closed["lastError"]


def test_wait_follows_readyz_and_a_stranger_learns_little(forward, namespace, tmp_path):
    port = free_port()
    patient = forward.start("wait", "--admin", port)
    late = {"name": "late", "listen": 0, "required": True, "target": {"name": "late", "port": 80}}
    config = {"admin": {"listen": f"0.0.0.0:{port}"}, "forwards": [late]}
    process = Running(forward, tmp_path, config, "-n", namespace.name).process
    process.wait_for_log("no service is named late")
    assert [fetch(port, path).status for path in ("/startup", "/livez", "/readyz")] == [200, 200, 503]

    def from_afar(method, path, source=cluster.NODE_IP):
        connection = HTTPConnection(cluster.NODE_IP, port, timeout=20, source_address=(source, 0))
        connection.request(method, path, headers={"Host": "localhost"})
        with connection.getresponse() as response:
            return response.status, response.read().decode()

    assert from_afar("GET", "/readyz") == (503, "late has no endpoint: not_found\n")
    by_gateway = fetch(port, "/readyz", headers={"Via": "1.1 forward"})
    assert by_gateway.body == b"late has no endpoint: not_found\n"
    asked = [("GET", "/livez"), ("GET", "/metrics"), ("GET", "/status"), ("POST", "/quit")]
    assert [from_afar(*each)[0] for each in asked] == [200, 200, 403, 403]
    assert [from_afar(*each, source=ISTIO)[0] for each in asked] == [200, 200, 403, 403]

    hasty = forward.run("wait", "--timeout", "0.1s", "--admin", f"0.0.0.0:{port}")
    assert hasty.status == 1
    assert "late has no endpoint: no service is named late" in hasty.stderr
    assert patient.status is None
    config["forwards"][0]["target"] = {"name": "web", "port": 80, "namespace": "default"}
    (tmp_path / "forward.yaml").write_text(json.dumps(config))
    assert patient.wait() == 0


def test_quit_drains_and_exits_0(forward, tmp_path):
    running = Running(forward, tmp_path, {"shutdown": {"delay": "1h"}, "forwards": [ECHO]})
    with connect(running.port("echo"), b"one\n") as connection:
        assert forward.run("quit", "--admin", f"unix:{running.socket}").status == 0
        running.process.wait_for_log("draining 1 connection")
        connection.sendall(b"two\n")
        assert read_until(connection, b"two\n") == b"one\ntwo\n"
    assert running.process.wait() == 0


def test_the_commands_say_what_is_wrong_with_the_address(used, forward):
    nobody, app, nonsense = (
        forward.start("status", "--admin", address) for address in (free_port(), used.port("nginx"), "a b")
    )
    assert [nobody.wait(), app.wait(), nonsense.wait()] == [1, 1, 2]
    assert "no admin server answers" in nobody.stderr
    assert "check --admin" in app.stderr
    assert "HOST:PORT" in nonsense.stderr
