"""The transports of `forward http`, and how `auto` chooses among them."""

import json

import pytest

from tests.support.clients import HttpClient, connect, fetch, read_to_end
from tests.support.cluster import unique

METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
MAY_ONLY_PROXY = {"services/proxy": "get create"}
MAY_ONLY_PORT_FORWARD = {"services": "get", "pods": "get list", "pods/portforward": "create"}


def came_by_proxy_path(seen):
    return "x-forwarded-uri" in seen["headers"]


def assert_refuses_to_drop_authorization(port, kubectl):
    key = unique("authorized")
    response = fetch(port, f"/record/{key}", headers={"Authorization": "Bearer the-callers"})
    assert response.status == 502
    assert "Proxy-Status" in response.headers
    assert "Authorization" in response.text
    assert key not in kubectl("logs", "-l", "app=app", "--tail=-1")


@pytest.fixture(scope="module")
def proxied(module_forward):
    return module_forward("http", "svc/app", ":80", "--transport", "proxy")


@pytest.mark.parametrize(
    ("transport", "target", "port", "scheme"),
    [
        ("portforward", "svc/app", ":https", "https"),
        ("proxy", "svc/app", ":https", "https"),
        ("proxy", "POD", ":8000", "http"),
        ("direct", "svc/app", ":podip", "http"),
        ("direct", "svc/app", ":https", "https"),
    ],
)
def test_transport_carries_every_method(forward, kubectl, transport, target, port, scheme):
    pods = kubectl.pods("app=app")
    process = forward(
        "http", target.replace("POD", min(pods)), port, "--transport", transport, "--scheme", scheme
    )
    with HttpClient(process.port) as client:
        for method in METHODS:
            body = b"body" if method in ("POST", "PUT", "PATCH") else b""
            response = client.fetch("/path?a=1", method, body or None)
            assert (response.status, response.headers["X-Method"]) == (200, method), response
            if method != "HEAD":
                seen = response.json()
                assert (seen["target"], seen["size"]) == ("/path?a=1", len(body))
                assert seen["pod"] in pods
                assert came_by_proxy_path(seen) == (transport == "proxy")


def test_auto_reaches_an_app_bound_only_to_its_pod_ip(forward, kubectl):
    pod_ip_only, ordinary = forward("http", "svc/app", ":podip", ":http").ports
    for _ in range(4):
        seen = fetch(pod_ip_only, "/", "POST", b"body").json()
        assert seen["size"] == 4
        assert came_by_proxy_path(seen)
    assert_refuses_to_drop_authorization(pod_ip_only, kubectl)
    assert not came_by_proxy_path(fetch(ordinary).json())


CHANGED = [
    *(
        ("DELETE", path, {})
        for path in ["/queues/%2F/jobs", "/a//b", "/a/../b", "/a/%2e/b", "/a%3Bb", "/a%2bb"]
    ),
    ("GET", "/100%", {}),
    ("OPTIONS", "*", {}),
    *(("GET", f"/?{query}", {}) for query in ["dryRun=All", "a=1&dryRun", "dry%52un=1"]),
    ("GET", "/ws?a=1", {"Connection": "Upgrade", "Upgrade": "websocket"}),
    ("GET", "/", {"X-Remote-User": "alice"}),
    ("GET", "/", {"Impersonate-User": "alice"}),
    ("POST", "/", {"Trailer": "X-Sum"}),
]
KEPT = [
    "/a%20b/caf%C3%A9",
    "/a%252Fb",
    "/a%3Fb",
    "/.well-known/a..b/...",
    "/a;b=c/",
    "/a?dryRuns=1&b=dryRun&c=%26dryRun",
    "/a?next=//b/../%2F&c;d",
]


def test_auto_delivers_no_request_that_proxy_would_change(forward, account):
    port = forward("http", "svc/app", ":80", "--kubeconfig", account(MAY_ONLY_PROXY)).port
    for method, target, headers in CHANGED:
        response = fetch(port, target, method, headers=headers)
        assert (response.status, "/proxy would" in response.text) == (502, True), target
    assert [fetch(port, target).json()["target"] for target in KEPT] == KEPT


def test_proxy_that_was_asked_for_delivers_it_and_warns_once_of_each_change(forward):
    process = forward("http", "svc/app", ":80", "--transport", "proxy")
    for _ in range(2):
        assert fetch(process.port, "/queues/%2F/jobs", "DELETE").json()["target"] == "/queues/jobs"
        assert fetch(process.port, headers={"Authorization": "Bearer the-callers"}).status == 200
    process.stop()
    path, authorization = [line for line in process.stderr.splitlines() if " warning " in line]
    assert "rewrite the path" in path and "drop the Authorization header" in authorization
    assert "the-callers" not in process.stderr


@pytest.mark.parametrize(("transport", "seen"), [("auto", "/café?é"), ("proxy", "/caf%C3%A9?é")])
def test_raw_utf8_in_a_target_reaches_the_app(forward, transport, seen):
    process = forward("http", "svc/app", ":80", "--transport", transport, "--access-log")
    with connect(
        process.port, "GET /café?é HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n".encode()
    ) as client:
        assert json.dumps(seen.encode().decode("latin-1")).encode() in read_to_end(client)
    assert process.wait_for_log("GET /café 200")


def test_upload_to_a_service_with_an_affinity_needs_no_right_to_its_pods(forward, kubectl, account):
    name, body = unique("sticky"), bytes(8 * 1024 * 1024)
    [port] = [each for each in kubectl.get("service", "app")["spec"]["ports"] if each["port"] == 80]
    spec = {"selector": {"app": "app"}, "ports": [port], "sessionAffinity": "ClientIP"}
    rights = account({"services": "get", "pods": "get list", "services/proxy": "create"})
    kubectl.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
    try:
        process = forward("http", f"svc/{name}", ":80", "--transport", "proxy", "--kubeconfig", rights)
        response = fetch(process.port, "/", "POST", body)
        assert (response.status, response.json()["size"]) == (200, len(body))
        assert process.wait_for_log("sessionAffinity is not obeyed")
    finally:
        kubectl("delete", "service", name)


def test_auto_reaches_a_node(forward):
    response = fetch(forward("http", "node/node", ":10250", "--scheme", "https").port, "/healthz")
    assert (response.status, response.text) == (200, "ok")


def test_auto_serves_an_account_that_may_only_proxy(forward, account, kubectl):
    port = forward("http", "svc/app", ":80", "--kubeconfig", account(MAY_ONLY_PROXY)).port
    assert came_by_proxy_path(fetch(port).json())
    assert fetch(port, "/", "POST", b"body").json()["size"] == 4
    assert_refuses_to_drop_authorization(port, kubectl)


def test_auto_serves_an_account_that_may_only_port_forward(forward, account):
    port = forward("http", "svc/app", ":80", "--kubeconfig", account(MAY_ONLY_PORT_FORWARD)).port
    seen = fetch(port, headers={"Authorization": "Bearer the-callers"}).json()
    assert seen["headers"]["authorization"] == "Bearer the-callers"
    assert "authorization" not in fetch(port).json()["headers"]


@pytest.mark.parametrize(
    "headers",
    [{"Impersonate-User": "nobody"}, {"iMpErSoNaTe-GrOuP": "nobody"}, {"Impersonate-Extra-Scopes": "x"}],
    ids=lambda headers: next(iter(headers)),
)
def test_callers_impersonation_does_not_steer_the_apiserver(proxied, headers):
    # Obeyed, each of these would make the apiserver refuse the request.
    seen = fetch(proxied.port, headers=headers).json()
    assert not [name for name in seen["headers"] if name.startswith("impersonate")]


@pytest.mark.parametrize("up", ["../", "%2e%2e/", ".%2E/", "..%2f"])
def test_dot_segments_do_not_leave_the_target(proxied, up):
    response = fetch(proxied.port, f"/{up * 3}configmaps")
    refused_by_us = response.status == 400 and "Audit-Id" not in response.headers
    assert refused_by_us or response.json()["pod"].startswith("app-")


def test_apiservers_refusal_is_marked_as_ours_but_the_apps_is_not(proxied, forward):
    assert "Proxy-Status" not in fetch(proxied.port, "/status/503").headers
    response = fetch(forward("http", "svc/app", ":closed", "--transport", "proxy").port)
    assert response.status in (502, 503)
    assert "Proxy-Status" in response.headers
    assert "refused" in response.text
    assert len(response.text.splitlines()) == 1


def test_http_2_is_refused_with_a_reason_where_there_is_no_stream(proxied):
    with connect(proxied.port, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"):
        assert proxied.wait_for_log("HTTP/2", 10)
    assert fetch(proxied.port).status == 200


def test_links_lead_where_the_app_meant_after_a_fallback_to_the_proxy_path(forward):
    pod_ip_only, ordinary = forward("http", "svc/app", ":podip", ":http").ports
    assert came_by_proxy_path(fetch(pod_ip_only).json())
    assert fetch(pod_ip_only, "/html").text == fetch(ordinary, "/html").text
