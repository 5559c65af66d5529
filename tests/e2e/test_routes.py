"""HTTP routes, from the example of docs/http.md."""

import re
import shutil
from urllib.parse import urlsplit

import pytest
import trustme
import yaml

from tests.support import cluster
from tests.support.clients import fetch, free_port
from tests.support.running import Running, examples

APP = {"name": "app", "port": 80}
TABLE = re.findall(
    r"^\| `(http:\S+)` \| `(\w+)` \| `(\S+)` \|$", (cluster.ROOT / "docs/http.md").read_text(), re.M
)


def secure(**tls):
    return {"name": "app", "port": 443, "scheme": "https", "tls": tls}


@pytest.fixture(scope="module")
def running(module_forward, kubectl, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("routes"), free_port()
    shutil.copy(cluster.state("ca.crt"), folder)
    trustme.CA().cert_pem.write_to_path(folder / "other.crt")
    address = kubectl.get("service", "app")["spec"]["clusterIP"]
    routes = [
        {"path": "/a", "stripPrefix": True, "target": APP},
        {"path": "/a/b", "stripPrefix": True, "target": APP},
        {"host": "*.example.com", "path": "/a/b/c", "stripPrefix": True, "target": APP},
        {"host": "www.example.com", "target": APP},
        {"path": "/url", "stripPrefix": True, "target": {"url": f"http://{address}/base"}},
        {
            "path": "/tls",
            "target": {
                "url": f"https://{address}",
                "tls": secure(caFile="ca.crt", serverName="app.test")["tls"],
            },
        },
        {"path": "/unknown-ca", "target": {"url": f"https://{address}"}},
        {"path": "/other-ca", "target": secure(caFile="other.crt", serverName="app.test")},
        {"path": "/other-name", "target": secure(caFile="ca.crt", serverName="other.test")},
    ]
    [site] = yaml.safe_load(examples("http.md", "yaml")[0])["forwards"]
    forwards = [
        site | {"listen": port},
        {"name": "routes", "listen": 0, "protocol": "http", "routes": routes},
        {
            "name": "told",
            "listen": 0,
            "protocol": "http",
            "target": APP,
            "options": {"forwardedHeaders": True},
        },
    ]
    running = Running(module_forward, folder, {"forwards": forwards})
    running.address = address
    return running


def headers_seen(response):
    return response.json()["headers"]


def test_the_examples_requests_go_where_its_table_says(running, kubectl):
    assert len(TABLE) == 3
    for url, service, target in TABLE:
        parts = urlsplit(url)
        response = fetch(running.port("site"), url.partition(":8080")[2], headers={"Host": parts.netloc})
        if service == "app":
            assert response.json()["target"] == target
        else:
            assert response.text.strip() in kubectl.endpoints(service)


@pytest.mark.parametrize(
    ("host", "path", "seen"),
    [
        ("x", "/a", "/"),
        ("x", "/a?q=/a/b", "/?q=/a/b"),
        ("x", "/a/bc", "/bc"),
        ("x", "/a/b/c/d%2Fe", "/c/d%2Fe"),
        ("shop.example.com", "/a/b/c/d", "/d"),
        ("shop.example.com", "/a/x", "/x"),
        ("deep.shop.example.com", "/a/b/c/d", "/c/d"),
        ("WWW.Example.com.:80", "/a/b/c/d", "/a/b/c/d"),
    ],
)
def test_the_host_comes_first_then_the_longest_path_on_whole_segments(running, host, path, seen):
    assert fetch(running.port("routes"), path, headers={"Host": host}).json()["target"] == seen


def test_what_no_route_takes_gets_our_own_404(running):
    response = fetch(running.port("routes"), "/ab")
    assert (response.status, response.text) == (404, "forward: no route has this host and path\n")
    assert response.headers["Proxy-Status"].startswith("forward;")


def test_a_url_gets_its_own_host_and_its_path_in_front(running):
    response = fetch(running.port("routes"), "/url/x?y=1")
    assert (response.json()["target"], headers_seen(response)["host"]) == ("/base/x?y=1", running.address)
    assert fetch(running.port("routes"), "/tls").json()["target"] == "/tls"


@pytest.mark.parametrize("path", ["/other-ca", "/other-name", "/unknown-ca"])
def test_a_backend_that_fails_verification_gets_no_request(running, path):
    response = fetch(running.port("routes"), path)
    assert response.status == 502
    assert "error=tls_protocol_error" in response.headers["Proxy-Status"]
    assert "certificate" in response.text


def test_the_access_log_has_one_line_a_request_and_no_secret(running):
    fetch(running.port("routes"), "/a/unlogged")
    fetch(running.port("site"), "/api/logged?key=hunter2", headers={"Authorization": "Bearer hunter2"})
    running.process.wait_for_log(r"info site: GET /api/logged 200 \d+B [\d.]+s service/app\n")
    assert running.process.stderr.count("logged") == 1
    assert "hunter2" not in running.process.stderr


def test_x_forwarded_is_added_only_on_request_and_respects_an_ingress(running):
    def forwarded(name, **sent):
        sent = {f"X-Forwarded-{key}": value for key, value in sent.items()}
        seen = headers_seen(fetch(running.port(name), "/a", headers={"Host": "shop", **sent}))
        return {key.removeprefix("x-forwarded-"): seen[key] for key in seen if key.startswith("x-forwarded-")}

    assert forwarded("routes") == {}
    assert forwarded("told") == {"for": "127.0.0.1", "host": "shop", "proto": "http"}
    behind = forwarded("told", For="192.0.2.1", Proto="https")
    assert behind == {"for": "192.0.2.1, 127.0.0.1", "host": "shop", "proto": "https"}


def test_a_new_ca_file_comes_into_force_by_itself(forward, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.crt")
    target = secure(caFile="ca.crt", serverName="app.test")
    running = Running(
        forward, tmp_path, {"forwards": [{"name": "a", "listen": 0, "protocol": "http", "target": target}]}
    )
    port = running.port("a")
    assert fetch(port).status == 502
    shutil.copy(cluster.state("ca.crt"), tmp_path)
    running.process.wait_for_log("new certificates are in use")
    assert fetch(port).status == 200 and "reloaded" not in running.process.stderr
