"""`forward gateway` with real clients: curl in every mode, Chromium and Prometheus."""

import json
import os
import re
import socket

import pytest

from tests.support import cluster
from tests.support.clients import HttpClient, connect, fetch, free_port, is_listening, read_until
from tests.support.waiting import wait_until

PREFIX = "/api/v1/namespaces/default"
SECRET = "correct-horse"
MODES = ["path", "proxy", "connect", "socks", "browser"]


def start(forward, *flags, host="127.0.0.1", **options):
    process = forward.start("gateway", "--listen", f"{host}:0", *flags, **options)
    return int(process.wait_for(lambda: re.search(r"serve on \S+:(\d+)\n", process.stdout), "a port")[1])


def curl(port, mode, path="/", *flags, service="app", namespace="default", number=80, login=None):
    """Return the last status, or 0, and the body."""
    name = f"{service}.{namespace}"
    through = ["--noproxy", "", *(["-U", login] if login else []), f"http://{name}.svc:{number}{path}"]
    plain = ["--noproxy", "*", *(["-u", login] if login else [])]
    proxy_path = f"/api/v1/namespaces/{namespace}/services/{service}:{number}/proxy"
    arguments = {
        "path": [*plain, f"http://127.0.0.1:{port}{proxy_path}{path}"],
        "proxy": ["-x", f"127.0.0.1:{port}", *through],
        "connect": ["-p", "-x", f"127.0.0.1:{port}", *through],
        "socks": ["-x", f"socks5h://127.0.0.1:{port}", *through],
        "browser": [*plain, f"http://{number}.{name}.localhost:{port}{path}"],
    }[mode]
    output = cluster.run("curl", "-qs", "-m20", "-w", "\n%{http_code}", *flags, *arguments, check=False)
    body, _, status = output.rpartition("\n")
    return int(status), body


@pytest.fixture(scope="module")
def port(module_forward):
    return start(module_forward)


@pytest.fixture(scope="module")
def proxying(module_forward):
    return start(module_forward, "--transport", "proxy")


@pytest.fixture(scope="module")
def token_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gateway") / "token"
    path.write_text(f"{SECRET}\r\n", encoding="utf-16")
    return path


@pytest.fixture(scope="module")
def guarded(module_forward, token_file):
    flags = ["--token-file", token_file, "--allow-namespace", "default", "--access-log"]
    return start(module_forward, *flags, host="0.0.0.0"), module_forward.started[-1]


@pytest.fixture(scope="module")
def extras(module_namespace):
    """A headless Service whose pod has a hostname, and an app on the node's network."""
    number = free_port()
    for name, spec in {"db": {"hostname": "db-0", "subdomain": "db"}, "agent": {"hostNetwork": True}}.items():
        script = f"echo {name} > /tmp/index.html; exec /busybox httpd -f -p {number} -h /tmp"
        container = {
            "name": name,
            "image": "localhost/host:1",
            "command": ["/busybox", "sh", "-c", script],
            "readinessProbe": {"tcpSocket": {"port": number}, "periodSeconds": 1},
        }
        metadata = {"name": name, "labels": {"app": name}}
        pod = {**spec, "containers": [container], "terminationGracePeriodSeconds": 0}
        service = {"clusterIP": "None", "selector": {"app": name}, "ports": [{"port": number}]}
        module_namespace.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod},
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
        )
    wait_until(lambda: all(map(module_namespace.endpoints, ["db", "agent"])), 90, what="two pods")
    return {"namespace": module_namespace.name, "number": number}


@pytest.fixture(scope="module")
def sidecar(module_namespace):
    """A pod whose sidecar declares an admin port, and answers any path on it."""
    script = "cd /tmp; for p in metrics status; do echo $p > $p; done; exec /busybox httpd -f -p 9091"
    common = {"image": "localhost/host:1"}
    container = common | {
        "name": "forward",
        "restartPolicy": "Always",
        "command": ["/busybox", "sh", "-c", script],
        "ports": [{"name": "forward-admin", "containerPort": 9091}],
        "startupProbe": {"tcpSocket": {"port": 9091}, "periodSeconds": 1, "failureThreshold": 60},
    }
    app = common | {"name": "app", "command": ["/busybox", "sleep", "3600"]}
    metadata = {"name": "sidecar", "labels": {"app": "sidecar"}}
    pod = {"initContainers": [container], "containers": [app], "terminationGracePeriodSeconds": 0}
    service = {"selector": {"app": "sidecar"}, "ports": [{"port": 80, "targetPort": 9091}]}
    module_namespace.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    )
    wait_until(lambda: module_namespace.endpoints("sidecar"), 90, what="the pod")
    return {"service": "sidecar", "namespace": module_namespace.name}


@pytest.mark.parametrize("flags", [[], ["--allow-nodes"]], ids=["by pods", "by slices"])
def test_a_sidecars_admin_port_gives_its_metrics_and_no_more(forward, sidecar, flags):
    port = start(forward, *flags)
    for mode in ("path", "proxy", "browser"):
        assert curl(port, mode, "/metrics", **sidecar) == (200, "metrics\n")
        status, body = curl(port, mode, "/status", **sidecar)
        assert (status, "is named forward-admin" in body) == (403, True)
    for mode in ("connect", "socks"):
        assert curl(port, mode, "/metrics", **sidecar) == (0, "")
        assert curl(port, mode)[0] == 200


def test_an_undeclared_port_is_served_only_if_it_listens_off_loopback(port, namespace):
    script = (
        "cd /tmp; echo served > index.html; /busybox httpd -p 127.0.0.1:9000; exec /busybox httpd -f -p 9001"
    )
    namespace("run", "lender", "--image=localhost/host:1", "--", "/busybox", "sh", "-c", script)
    namespace("expose", "pod", "lender", "--cluster-ip=None")
    where = {"service": "lender", "namespace": namespace.name}
    wait_until(lambda: curl(port, "path", number=9001, **where) == (200, "served\n"), 90, what="the pod")
    for mode in ("path", "proxy", "browser"):
        status, body = curl(port, mode, number=9000, **where)
        assert (status, "port 9000 of pod/lender is not declared" in body) == (403, True)
    assert fetch(port, f"/api/v1/namespaces/{namespace.name}/pods/lender:9000/proxy/").status == 403
    for mode in ("connect", "socks"):
        assert curl(port, mode, number=9000, **where) == (0, "")


@pytest.mark.parametrize("mode", MODES)
def test_curl_reaches_a_service(port, mode, kubectl):
    status, body = curl(port, mode, "/a%2Fb?c=d", "-d", "hello")
    seen = json.loads(body)
    assert (status, seen["method"], seen["target"], seen["size"]) == (200, "POST", "/a%2Fb?c=d", 5)
    assert seen["pod"] in kubectl.pods("app=app")


@pytest.mark.parametrize("mode", MODES)
def test_a_pods_own_name_reaches_it(port, mode, extras):
    if mode in ("path", "browser"):
        assert curl(port, mode, service="db", **extras) == (200, "db\n")
    else:
        assert curl(port, mode, service="db-0.db", **extras) == (200, "db\n")


def test_connect_carries_a_server_that_speaks_first(port, kubectl):
    authority = b"App.Default.svc.cluster.local.:7001"
    with connect(port, b"CONNECT %s HTTP/1.1\r\nHost: %s\r\n\r\n" % (authority, authority)) as connection:
        assert read_until(connection, b"\r\n\r\n").startswith(b"HTTP/1.1 200")
        assert read_until(connection).decode().strip() in kubectl.pods("app=app")


@pytest.mark.parametrize("gateway", ["port", "proxying"])
def test_proxy_paths_take_named_and_omitted_ports(gateway, request, kubectl):
    port = request.getfixturevalue(gateway)
    pod = min(kubectl.pods("app=app"))
    for name in (f"pods/{pod}", f"pods/{pod}:8000", f"pods/{pod}:http", f"pods/https:{pod}:8443"):
        assert fetch(port, f"{PREFIX}/{name}/proxy/x").json()["pod"] == pod
    for name in ("app", "app:http", "app:podip", "https:app:443", "https:app:"):
        assert fetch(port, f"{PREFIX}/services/{name}/proxy/x").json()["target"] == "/x"
    assert json.loads(curl(port, "path", "/moved", "-L")[1])["target"] == "/next"


@pytest.mark.parametrize("gateway", ["port", "proxying"])
@pytest.mark.parametrize("up", ["../", "%2e%2e/", "..%2f"])
def test_dot_segments_never_leave_the_app(gateway, up, request):
    response = fetch(request.getfixturevalue(gateway), f"{PREFIX}/services/app/proxy/{up * 3}secrets")
    assert response.json()["target"].endswith("secrets")


def test_the_rest_of_the_api_and_a_foreign_host_are_refused(port):
    assert fetch(port, f"{PREFIX}/secrets").status == 403
    assert fetch(port, f"{PREFIX}/services/app/proxy/", headers={"Host": "rebound.test"}).status == 403


def test_a_host_outside_the_cluster_is_never_dialled(port, module_namespace):
    with socket.create_server(("127.0.0.1", 0)) as server:
        number = server.getsockname()[1]
        for proxy in (["-x", "http://"], ["-px", "http://"], ["-x", "socks5h://"], ["-x", "socks5://"]):
            for host in ("127.0.0.1", "localhost"):
                through = ["--noproxy", "", proxy[0], f"{proxy[1]}127.0.0.1:{port}"]
                with pytest.raises(cluster.CommandFailed, match=r"403|\(2\)"):
                    cluster.run("curl", "-qsSf", "-m20", *through, f"http://{host}:{number}/")
        module_namespace("create", "service", "externalname", "alias", "--external-name=localhost")
        status, body = curl(port, "proxy", service="alias", namespace=module_namespace.name, number=number)
        assert status == 502 and "ExternalName" in body
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_nodes_and_pods_on_their_network_need_allow_nodes(port, proxying, forward, extras, kubectl):
    node = f"/api/v1/nodes/{kubectl.get('nodes')['items'][0]['metadata']['name']}/proxy/healthz"
    pod = f"/api/v1/namespaces/{extras['namespace']}/pods/agent:{extras['number']}/proxy/"
    for gateway in (port, proxying):
        for path in (node, pod, pod.replace("/pods/", "/services/")):
            response = fetch(gateway, path)
            assert response.status == 403 and "--allow-nodes" in response.text
    assert [curl(port, mode, service="agent", **extras)[0] for mode in MODES] == [403, 403, 0, 0, 403]
    allowed = start(forward, "--allow-nodes")
    assert (fetch(allowed, node).text, fetch(allowed, pod).text) == ("ok", "agent\n")
    assert {curl(allowed, mode, service="agent", **extras) for mode in MODES} == {(200, "agent\n")}


@pytest.mark.parametrize("mode", MODES)
def test_off_loopback_the_token_is_needed_and_reaches_neither_pod_nor_log(guarded, mode, extras):
    port, process = guarded
    refusal = {"path": 401, "browser": 401, "proxy": 407}.get(mode, 0)
    assert curl(port, mode)[0] == curl(port, mode, login="me:wrong")[0] == refusal
    status, body = curl(port, mode, login=f"me:{SECRET}")
    assert status == 200 and "authorization" not in body.lower()
    assert curl(port, mode, login=f"me:{SECRET}", service="db", **extras)[0] == (403 if refusal else 0)
    process.wait_for_log({"socks": "SOCKS", "connect": "CONNECT"}.get(mode, "GET") + r" .* service/app")
    assert SECRET not in process.stderr


def test_off_loopback_it_does_not_start_without_a_token(forward):
    process = forward.run("gateway", "--listen", "0.0.0.0:0")
    assert process.status == 2 and "--token-file" in process.stderr


def test_a_new_token_replaces_the_old_on_open_connections_too(forward, tmp_path):
    (tmp_path / "token").write_text("old")
    port = start(forward, "--token-file", "token", cwd=tmp_path)

    def status(client, token):
        return client.fetch(
            f"{PREFIX}/services/web/proxy/", headers={"Authorization": f"Bearer {token}"}
        ).status

    with HttpClient(port) as client:
        assert status(client, "old") == 200
        (tmp_path / "token").write_text("new")
        wait_until(lambda: status(client, "old") == 401, what="the old token's end")
        wait_until(lambda: status(client, "new") == 200, what="the new token")
    assert forward.started[0].stop() == 0


def test_a_header_picks_among_the_allowed_contexts(forward, account, tmp_path):
    config = json.loads(account({"services": "get"}).read_text())
    admin = {
        "client-certificate": str(cluster.state("admin.crt")),
        "client-key": str(cluster.state("admin.key")),
    }
    config["users"].append({"name": "admin", "user": admin})
    config["contexts"] += [{"name": n, "context": {"cluster": "test", "user": "admin"}} for n in ("a", "b")]
    (tmp_path / "config").write_text(json.dumps(config))
    port = start(forward, "--kubeconfig", tmp_path / "config", "--allow-context", "a")
    assert curl(port, "path")[0] == 502
    assert curl(port, "path", "/", "-H", "X-Cluster-ID: b")[0] == 403
    for mode in ("path", "proxy", "browser", "connect"):
        flag = "--proxy-header" if mode == "connect" else "-H"
        status, body = curl(port, mode, "/", flag, "X-Cluster-ID: a")
        assert status == 200 and "cluster-id" not in body.lower()
    typo = forward.run("gateway", "--kubeconfig", tmp_path / "config", "--allow-context", "tset")
    assert typo.status == 2 and "did you mean test?" in typo.stderr


def test_the_apiservers_own_service_is_no_way_to_the_api(port, proxying):
    for gateway in (port, proxying):
        response = fetch(gateway, f"{PREFIX}/services/https:kubernetes:443/proxy/version")
        assert response.status == 502 and "has no selector" in response.text


def test_a_config_file_runs_a_gateway_over_its_clusters(forward, tmp_path):
    port = free_port()
    (tmp_path / "token").write_text(SECRET)
    options = {"allowNamespaces": ["default"], "allowClusters": ["prod"], "tokenFile": "token"}
    config = {
        "version": 1,
        "clusters": {"prod": {}, "other": {}},
        "forwards": [{"name": "any", "listen": port, "protocol": "gateway", "options": options}],
    }
    (tmp_path / "forward.yaml").write_text(json.dumps(config))
    forward.start("run", "-f", tmp_path / "forward.yaml").wait_for(lambda: is_listening(port), "its port")
    for name, status in {"prod": 200, "other": 403}.items():
        assert curl(port, "proxy", "/", "-H", f"X-Cluster-ID: {name}", login=f"me:{SECRET}")[0] == status
    assert curl(port, "proxy")[0] == 407


@pytest.fixture
def browser(spawn, tmp_path):
    """Open a page in Chromium, and return a function that runs a script in it."""
    from websockets.sync.client import connect as connect_websocket

    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --no-proxy-server --remote-debugging-port=0"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    nowhere = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE *localhost, EXCLUDE 127.0.0.1"
    process = spawn("chromium", *flags.split(), nowhere, f"--user-data-dir={tmp_path}", "about:blank")
    debugger = int(process.wait_for_log(r"listening on ws://127.0.0.1:(\d+)", 90)[1])
    tab = fetch(debugger, "/json/new", "PUT").json()["webSocketDebuggerUrl"]
    with connect_websocket(tab, proxy=None) as websocket:

        def call(method, **params):
            websocket.send(json.dumps({"id": 1, "method": method, "params": params}))
            return json.loads(websocket.recv(60)).get("result", {})

        def run(script):
            return (
                call("Runtime.evaluate", expression=script, awaitPromise=True).get("result", {}).get("value")
            )

        def visit(url):
            assert "errorText" not in call("Page.navigate", url=url)
            wait_until(lambda: run("document.readyState == 'complete' && location.href") == url, what=url)
            return run

        yield visit


def test_chromium_runs_an_app_and_its_page_reaches_no_other(browser, forward):
    port = start(forward, "--access-log")
    log = forward.started[0]
    path = f"{PREFIX}/services/app/proxy"

    def try_from_page(run, url, key):
        """Return the statuses that the gateway gave a GET, a POST and a WebSocket."""
        run(f"fetch('http://{url}/{key}', {{mode: 'no-cors', referrerPolicy: 'no-referrer'}})")
        run(f"fetch('http://{url}/{key}', {{mode: 'no-cors', method: 'POST'}})")
        run(f"new Promise(done => new WebSocket('ws://{url}/{key}').onclose = done)")
        log.wait_for(lambda: log.stderr.count(f"/{key} ") >= 3, "three requests")
        return re.findall(rf"/{key} (\d+)", log.stderr)

    run = browser(f"http://app.default.localhost:{port}/html")
    wait_until(lambda: run("said.textContent") == "/ws?from=browser", what="the WebSocket's greeting")
    assert try_from_page(run, f"app.default.localhost:{port}", "itself") == ["200"] * 3
    assert try_from_page(run, f"web.default.localhost:{port}", "neighbour") == ["403"] * 3
    assert try_from_page(run, f"127.0.0.1:{port}{path}", "by-path") == ["403"] * 3
    run = browser(f"http://127.0.0.1:{port}{path}/html")
    assert run("said.textContent") == "nothing"
    assert try_from_page(run, f"127.0.0.1:{port}{PREFIX}/services/web/proxy", "sibling") == ["403"] * 3


def test_chromium_borrows_an_http_forwards_token_only_for_the_origin_that_is_named(
    browser, forward, token_file
):
    pages = forward("http", "svc/app", ":80").port
    flags = ["--backend-token-file", token_file, "--allow-origin", f"http://localhost:{pages}"]
    lender = forward("http", "svc/app", ":80", "--access-log", *flags)
    for host, status in {"localhost": "200", "127.0.0.1": "403"}.items():
        run, url = browser(f"http://{host}:{pages}/html"), f"localhost:{lender.port}/from-{host}"
        run(f"fetch('http://{url}', {{mode: 'no-cors'}})")
        run(f"fetch('http://{url}', {{mode: 'no-cors', method: 'POST'}})")
        run(f"new Promise(done => new WebSocket('ws://{url}').onclose = done)")
        lender.wait_for(lambda host=host: lender.stderr.count(f"/from-{host} ") >= 3, "three requests")
        assert re.findall(rf"/from-{host} (\d+)", lender.stderr) == [status] * 3


def test_prometheus_scrapes_pods_as_the_docs_show(namespace, forward, spawn, tmp_path):
    for name in ("one", "two"):
        script = f"echo 'who{{name=\"{name}\"}} 1' > /tmp/metrics; exec /busybox httpd -f -p 9100 -h /tmp"
        namespace(
            "run", name, "--image=localhost/host:1", "--port=9100", "--", "/busybox", "sh", "-c", script
        )
    namespace("expose", "pod", "one")
    (tmp_path / "token").write_text(SECRET)
    port, own = start(forward, "--token-file", tmp_path / "token"), free_port()
    config = re.search(
        r"```yaml\n(scrape_configs:.*?)```", (cluster.ROOT / "docs/gateway.md").read_text(), re.S
    )[1]
    for example, real in {
        "8001": str(port),
        "web.shop": f"one.{namespace.name}",
        "/shop/": f"/{namespace.name}/",
        "web-0": "one",
        "web-1": "two",
        "TOKEN": SECRET,
    }.items():
        assert example in config
        config = config.replace(example, real)
    (tmp_path / "prometheus.yml").write_text("global: {scrape_interval: 1s}\n" + config)
    flags = f"--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:{own}"
    spawn("prometheus", *flags.split(), cwd=tmp_path).wait_for_log("ready to receive")

    def scraped():
        series = fetch(own, "/api/v1/query?query=who").json()["data"]["result"]
        return {(each["metric"]["job"], each["metric"]["name"]) for each in series}

    expected = {("pods", "one"), ("pods", "two"), ("services", "one")}
    wait_until(lambda: scraped() == expected, 90, ignore=(OSError, AssertionError), what="three series")
