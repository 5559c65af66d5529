"""The gateway's parsers and guards, and its limits against the scripted apiserver."""

import base64
import contextlib
from dataclasses import replace

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from forward.dial import dialers as dialers_module
from forward.engine import open_engine
from forward.forwarders.gateway import GatewayForwarder, addresses, socks
from forward.forwarders.gateway import token as token_module
from forward.forwarders.gateway.policy import Policy
from forward.forwarders.gateway.router import GatewayRouter
from forward.forwarders.gateway.token import Token
from forward.forwarders.http.failures import Rejection
from forward.forwarders.http.handler import access_log
from forward.forwarders.registry import read_options
from forward.http.messages import Request
from forward.kube.endpoint import Endpoint
from forward.model.errors import ConfigError
from forward.model.filter import needs_pods
from forward.model.spec import ClusterSpec, ForwardSpec, Listen
from forward.model.target import Target
from forward.transports.apiproxy import proxy_prefix
from tests.support.apiserver import Apiserver
from tests.support.exchange import echo, web

PATH = "/api/v1/namespaces/default/services/web:80/proxy"
SECRET = "open:sesame"
BASIC = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
APP = "web.default.localhost:8001"
# Each way to ask for the same Service: the request line, and its Host.
MODES = {
    "path": (f"GET {PATH}/", "localhost:8001"),
    "proxy": ("GET http://web.default.svc/", "web.default.svc"),
    "connect": ("CONNECT web.default.svc:80", "web.default.svc:80"),
    "browser": ("GET /", APP),
}
every_mode = pytest.mark.parametrize(("line", "host"), MODES.values(), ids=MODES)
labels = st.from_regex(r"[a-z]([-a-z0-9]{0,10}[a-z0-9])?", fullmatch=True)


def route(line, host="localhost:8001", *headers, token=None, listen="8001", **policy):
    method, _, target = line.encode().partition(b" ")
    pairs = [tuple(header.encode().split(b": ", 1)) for header in (f"Host: {host}", *headers)]
    request = Request(method, target, pairs)
    spec = ForwardSpec("any", listen=Listen.parse(listen))
    return GatewayRouter(Policy(**policy), token, spec)(request, None), request


def status(*arguments, **options):
    try:
        route(*arguments, **options)
    except Rejection as rejection:
        return rejection.status
    return 200


@pytest.fixture
def token(tmp_path):
    (tmp_path / "token").write_text(SECRET)
    return Token(tmp_path / "token")


@given(
    st.sampled_from(["service", "pod", "node"]),
    labels,
    labels,
    st.none() | st.integers(1, 65535),
    st.sampled_from(["http", "https"]),
    st.from_regex(rb"/[!-~]{0,30}", fullmatch=True),
)
def test_a_proxy_path_gives_back_its_parts_whatever_follows(kind, name, namespace, port, scheme, rest):
    namespace = None if kind == "node" else namespace
    prefix = proxy_prefix(Endpoint(kind, name, port, namespace or ""), scheme)
    target = Target(kind, name, namespace=namespace, port=port, scheme=scheme)
    assert addresses.proxy_path(prefix + rest) == (target, prefix, rest)


PIECES = [b"/api/v1", b"/namespaces/a", b"/pods", b"/nodes", b"/x", b"/proxy", b":", b"https:", b"80", b"%2F"]
noise = st.lists(st.sampled_from([*PIECES, b"/..", b".", b"?", b".svc"]) | st.binary(max_size=3)).map(
    b"".join
)


@given(st.sampled_from([b"", b"/api/v1/nodes/", b"/api/v1/namespaces/a/pods/"]), noise, st.booleans())
def test_the_parsers_give_a_checked_value_or_a_rejection(start, text, ends_well):
    with contextlib.suppress(Rejection):
        target = addresses.proxy_path(start + text + b"/proxy/" * ends_well).target
        assert target.kind in ("service", "pod", "node")
        assert not set(f"{target.name}{target.namespace}{target.port}") & set("/?%:")
    with contextlib.suppress(Rejection):
        host, port = addresses.parse_authority(text)
        assert host == host.lower() and 0 < (1 if port is None else port) < 65536
    with contextlib.suppress(Rejection):
        assert addresses.browser_host(text.decode("latin-1") + ".localhost").kind == "service"


@pytest.mark.parametrize(
    ("name", "port", "scheme"),
    [
        ("web", None, "http"),
        ("web:", None, "http"),
        ("web:www", "www", "http"),
        ("web%3A80", 80, "http"),
        (":web:80", 80, "http"),
        ("http:web:80", 80, "http"),
        ("https:web:", None, "https"),
    ],
)
def test_a_proxy_path_names_its_port_as_kubectl_proxy_does(name, port, scheme):
    target, request = route(f"GET /api/v1/namespaces/default/services/{name}/proxy?a=b")
    assert (target.name, target.port, target.scheme, request.target) == ("web", port, scheme, b"/?a=b")


@pytest.mark.parametrize(
    "path",
    [
        *("/", "/version", "/api/v1/namespaces/default/secrets", "/api/v1/namespaces/default/pods/x/exec"),
        *("/api/v1/namespaces/default/secrets/x/proxy/", "/api/v1/namespaces/default/pods/x/proxying"),
        *("/api/v1/namespaces/../nodes/x/proxy/", "/api/v1/namespaces/../pods/x/proxy/", f"/x/..{PATH}/"),
        *("/api/v1/nodes/../proxy/", "/api/v1/nodes/x%2Fexec%3F/proxy/", "/api/v1/nodes/x?/proxy/"),
        *("/api/v1/nodes/ftp:x:1/proxy/", "/api/v1/nodes/x:0/proxy/", f"/{PATH}/"),
    ],
)
def test_no_other_path_is_served(path):
    assert status(f"GET {path}", nodes=True) in (400, 403)


@pytest.mark.parametrize(
    "line", ["GET http://outside.test/", "CONNECT outside.test:443", f"GET http://localhost:8001{PATH}/"]
)
def test_no_other_host_is_reached_whatever_the_host_header_says(line):
    assert status(line, "web.default.svc") == 403


@every_mode
def test_the_policy_holds_in_every_mode(line, host):
    target, request = route(line, host, "X-Cluster-ID: prod", clusters=("prod",), namespaces=("default",))
    assert (str(target), target.cluster, needs_pods(target)) == ("service/web", "prod", True)
    assert [name for name, _ in request.headers] == [b"Host"]
    assert status(line, host, namespaces=("other",)) == 403
    assert status(line, host, "X-Cluster-ID: prod") == 403
    assert status(line, host, "X-Cluster-ID: a", "x-cluster-id: b", clusters=("a", "b")) == 400


@pytest.mark.parametrize("host", ["rebound.test:8001", "localhost.rebound.test", "127.0.0.1.test", "0.0.0.0"])
def test_a_foreign_host_is_refused_on_loopback_and_needs_the_token_off_it(host, token):
    line = f"GET {PATH}/"
    assert status(line, host) == 403
    assert status(line, host, f"Authorization: {BASIC}", token=token) == 403
    assert status(line, host, token=token, listen="0.0.0.0:8001") == 401
    assert status(line, host, f"Authorization: {BASIC}", token=token, listen="0.0.0.0:8001") == 200


@every_mode
@pytest.mark.parametrize(
    "header",
    [
        *("Sec-Fetch-Site: cross-site", "Sec-Fetch-Site: same-site", "Origin: null"),
        *("Origin: http://other.default.localhost:8001", "Origin: http://localhost:3000"),
        *("Referer: http://page.test/", f"Origin: http://{APP}.page.test"),
    ],
)
def test_a_request_from_another_origin_is_refused(line, host, header):
    assert status(line, host, header) == 403


@pytest.mark.parametrize(
    "headers",
    [
        ["Sec-Fetch-Site: none"],
        ["Sec-Fetch-Site: same-origin", f"Origin: http://{APP}"],
        ["Sec-Fetch-Site: same-origin", "Origin: null"],
        [f"Origin: http://{APP}", "User-Agent: Mozilla/5.0"],
    ],
)
def test_a_page_may_call_its_own_app_and_a_proxy_path_there_is_the_apps(headers):
    path = "/api/v1/namespaces/data/services/db/proxy/"
    target, request = route(f"POST {path}", APP, *headers)
    assert (target.name, request.target) == ("web", path.encode())


def test_a_page_under_a_proxy_path_cannot_use_the_others():
    line, host = MODES["path"]
    assert status(line, host, "Sec-Fetch-Site: none") == 200
    assert status(line, host, f"Origin: http://{host}") == 200
    assert status(line, host, "Sec-Fetch-Site: same-origin") == 403
    assert status(line, host, f"Origin: http://{host}", "User-Agent: Mozilla/5.0") == 403


@every_mode
@pytest.mark.parametrize("name", ["Authorization", "Proxy-Authorization"])
@pytest.mark.parametrize("value", [BASIC, f"Bearer {SECRET}", f"bearer  {SECRET}"])
def test_the_token_is_taken_and_never_passed_on(line, host, name, value, token):
    _, request = route(line, host, f"{name}: {value}", f"Authorization: {value}", token=token)
    assert [name for name, _ in request.headers] == [b"Host"]
    refusal = 407 if "svc" in host else 401
    assert (
        status(line, host, token=token) == status(line, host, f"{name}: {value[:-2]}", token=token) == refusal
    )


def test_an_apps_login_passes_except_on_a_path_that_looks_like_the_apiservers(token):
    def logins(mode):
        _, request = route(*MODES[mode], f"Proxy-Authorization: {BASIC}", "Authorization: mine", token=token)
        return request.headers[1:]

    assert logins("proxy") == logins("browser") == [(b"Authorization", b"mine")]
    assert logins("path") == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["", "\n", " \r\n\r\n"])
def test_a_token_file_is_read_however_it_was_saved(tmp_path, encoding, end):
    (tmp_path / "token").write_bytes((SECRET + end).encode(encoding))
    assert Token(tmp_path / "token").is_login(b"", SECRET.encode())


async def test_without_its_file_the_token_admits_nobody(token, tmp_path, monkeypatch):
    monkeypatch.setattr(token_module, "RECHECK_SECONDS", 0)
    (tmp_path / "token").write_text("")
    await token.refresh()
    assert not token.is_login(b"", SECRET.encode()) and not token.is_in(b"")


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("/next?a=/", f"{PATH}/next?a=/"),
        ("http://localhost:8001/next", f"{PATH}/next"),
        *((same, same) for same in ("next", "//other.test/", "http://localhost:80012/")),
    ],
)
def test_a_redirect_stays_under_its_proxy_path(location, expected):
    _, request = route(f"GET {PATH}/")
    assert request.edit_response([(b"location", location.encode())]) == [(b"location", expected.encode())]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"listen": Listen.parse("0.0.0.0:1")}, "--token-file"),
        ({"options": {"allowNamespace": ["a"]}}, "did you mean allowNamespaces"),
        ({"options": {"allowNamespaces": "default"}}, "is a list"),
        ({"options": {"allowNamespaces": []}}, "is empty"),
        ({"options": {"allowNamespaces": [""]}}, "not a valid namespace"),
        ({"options": {"allowDefaultCluster": False}}, "would reach no cluster"),
        ({"options": {"allowDefaultCluster": "maybe"}}, "true or false"),
        ({"options": {"transport": "direct"}}, "auto, portforward, relay, proxy"),
        ({"options": {"tokenFile": "absent"}}, "cannot read"),
        ({"options": {"tokenFile": "empty"}}, "must hold one token"),
    ],
)
def test_wrong_settings_are_refused_with_their_cure(fields, words, tmp_path):
    (tmp_path / "empty").write_text("\n")
    with pytest.raises(ConfigError, match=words):
        GatewayForwarder(replace(ForwardSpec("any", protocol="gateway", folder=tmp_path), **fields))


def test_an_option_with_no_value_counts_as_left_out():
    spec = ForwardSpec("any", options={"allowNodes": None})
    assert read_options(spec, {"allowNodes": False}) == {"allowNodes": False}


@contextlib.asynccontextmanager
async def running(domains=None, **options):
    async with Apiserver().running() as api:
        api.add_pod("web-0", {8080: web(b"hello"), 7: echo}, labels={"app": "web"})
        api.add_service("web", {"app": "web"}, {("echo", 7): 7, ("www", 80): 8080})
        clusters = dict.fromkeys([None, *options.get("allowClusters", ())], ClusterSpec(api.kubeconfig()))
        async with open_engine(clusters) as engine:
            spec = ForwardSpec("any", protocol="gateway", options=options)
            forward = await engine.add(replace(spec, domains=domains or spec.domains))
            yield api, forward.listener.port


async def talk(port, data, until=None):
    answer = b""
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        await stream.send_all(data)
        with trio.fail_after(20):
            while not (until and answer.endswith(until)) and (more := await stream.receive_some()):
                answer += more
    return answer


@pytest.mark.parametrize(
    ("asked", "logged"),
    [
        ("GET http://web.default.svc/@vite/client?a=b", "http://web.default.svc/@vite/client"),
        ("GET http://me:hunter2@web.default.svc/a@b", "http://web.default.svc/a@b"),
        ("GET http://me:hunter2?@web.default.svc/", "http://web.default.svc/"),
        ("CONNECT me:hunter2@web.default.svc:7", "web.default.svc:7"),
    ],
)
async def test_the_access_log_has_the_whole_path_and_no_password(asked, logged, monkeypatch):
    paths = []
    monkeypatch.setattr(access_log, "info", lambda *_, extra: paths.append(extra["path"]))
    async with running(accessLog=True) as (_, port):
        await talk(port, f"{asked} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n".encode())
    assert paths == [logged]


def socks_request(host, port):
    return b"\5\1\0" + b"\5\1\0\3" + bytes([len(host)]) + host + port.to_bytes(2)


async def test_a_socks_client_may_send_everything_in_one_flight():
    async with running() as (_, port):
        answer = await talk(port, socks_request(b"web.default.svc", 7) + b"ping", b"ping")
    assert answer == b"\5\0" + b"\5\0\0\1" + bytes(6) + b"ping"


@pytest.mark.parametrize(
    ("host", "number", "reply"),
    [(b"outside.test", 7, 2), (b"web.default.svc", 0, 2), (b"x.default.svc", 7, 4)],
)
async def test_a_socks_client_is_told_why_it_is_refused(host, number, reply):
    async with running() as (_, port):
        assert (await talk(port, socks_request(host, number)))[2:4] == bytes([5, reply])


def add_sidecar(api):
    """Returns the paths that its admin port has been asked for."""
    asked = []
    admin = web(lambda head, _: asked.append(head.target) or b"admin")
    api.add_pod("side", {9091: admin, 9092: admin, 80: web(b"app")}, {"app": "side"}, {"forward-admin": 9091})
    ports = {("named", 1): "forward-admin", ("number", 2): 9091, ("forward-admin", 3): 9092, ("app", 4): 80}
    api.add_service("side", {"app": "side"}, ports)
    api.add_service("only", {"app": "side"}, {80: 9091})
    headless = api.add_service("headless", {"app": "side"}, {80: 80})
    headless["spec"]["clusterIP"] = "None"
    api.put(headless)
    return asked


ADMIN_IDS = [
    *("pods/side", "pods/side:9091", "pods/side:forward-admin", "pods/http:side:09091"),
    *("services/only", "services/side:1", "services/side:named", "services/side:2", "services/side:3"),
]
ADMIN_HOSTS = [("side", 1), ("side", 2), ("side", 3), ("side.side", 2), ("headless", 9091)]


async def status_of(port, line, *headers, host="localhost"):
    head = "\r\n".join([f"{line} HTTP/1.1", f"Host: {host}", "Connection: close", *headers, "\r\n"])
    return int((await talk(port, head.encode())).split()[1])


@pytest.mark.parametrize("transport", ["auto", "proxy"])
@pytest.mark.parametrize("nodes", [False, True])
async def test_no_name_of_an_admin_port_leads_to_its_own_paths(nodes, transport):
    async with running(allowNodes=nodes, transport=transport) as (api, port):
        asked = add_sidecar(api)
        ways = [(f"/api/v1/namespaces/default/{each}/proxy", "localhost") for each in ADMIN_IDS]
        ways += [(f"http://{name}.default.svc:{number}", "any") for name, number in ADMIN_HOSTS[:-1]]
        ways += [("", f"{each}.default.localhost") for each in ("only", "named.side", "forward-admin.side")]
        for prefix, host in ways:
            for path in ("/quit", "/status?a", "//quit", "/metrics/../quit", "/%71uit"):
                assert await status_of(port, f"POST {prefix}{path}", host=host) == 403, (prefix, host, path)
            upgrade = "Connection: upgrade", "Upgrade: any"
            assert await status_of(port, f"GET {prefix}/metrics", *upgrade, host=host) == 403
            assert await status_of(port, f"GET {prefix}/metrics", host=host) == 200
        assert set(asked) == {b"/metrics"}
        assert await status_of(port, "POST http://side.default.svc:4/quit") == 200


@pytest.mark.parametrize("nodes", [False, True])
async def test_no_raw_stream_reaches_an_admin_port(nodes):
    async with running(allowNodes=nodes) as (api, port):
        add_sidecar(api)
        for name, number in ADMIN_HOSTS:
            assert await status_of(port, f"CONNECT {name}.default.svc:{number}") == 403
            assert (await talk(port, socks_request(f"{name}.default.svc".encode(), number)))[2:4] == b"\5\2"
        assert not any(tunnel.connections for tunnel in api.tunnels)


def add_undeclared_port(api):
    """A pod that serves on 9000 without declaring it, and Services that do and do not target that port."""
    pod = api.add_pod("lender", {80: web(b"app")}, {"app": "lender"})
    api.handlers[pod["metadata"]["uid"]][9000] = web(b"undeclared")
    api.add_service("targeting", {"app": "lender"}, {80: 9000})
    headless = api.add_service("headless", {"app": "lender"}, {80: 80})
    headless["spec"]["clusterIP"] = "None"
    api.put(headless)


UNDECLARED = [
    "/api/v1/namespaces/default/pods/lender:9000/proxy/",
    "http://lender.headless.default.svc:9000/",
]


@pytest.mark.parametrize("nodes", [False, True])
async def test_an_undeclared_port_is_reached_by_proxy_and_never_by_port_forward(nodes):
    async with running(allowNodes=nodes) as (api, port):
        add_undeclared_port(api)
        for url in UNDECLARED:
            assert await status_of(port, f"GET {url}") == 200
        answer = await talk(
            port, b"CONNECT headless.default.svc:9000 HTTP/1.1\r\nHost: a\r\n\r\n", b"Service\n"
        )
        assert answer.startswith(b"HTTP/1.1 403") and b"port 9000 of pod/lender is not declared" in answer
        assert (await talk(port, socks_request(b"headless.default.svc", 9000)))[2:4] == b"\5\2"
        assert not any(tunnel.connections for tunnel in api.tunnels)


@pytest.mark.parametrize("nodes", [False, True])
async def test_port_forward_alone_reaches_what_is_declared_or_targeted_and_no_other_port(nodes):
    async with running(allowNodes=nodes, transport="portforward") as (api, port):
        add_undeclared_port(api)
        for url in UNDECLARED:
            assert await status_of(port, f"GET {url}") == 403
        for url in ("http://targeting.default.svc/", "/api/v1/namespaces/default/pods/lender:80/proxy/"):
            assert await status_of(port, f"GET {url}") == 200


@pytest.mark.parametrize("clusters", [["north"], []])
async def test_a_gateway_that_lists_its_clusters_serves_nothing_from_the_default_one(clusters):
    async with running(allowClusters=clusters) as (api, port):
        for line, host in MODES.values():
            assert await status_of(port, line, host=host) == 400
        assert (await talk(port, socks_request(b"web.default.svc", 7)))[2:4] == b"\5\2"
        assert not api.requests
        assert await status_of(port, f"GET {PATH}/", "X-Cluster-ID: north") == (200 if clusters else 403)
    async with running(allowClusters=clusters, allowDefaultCluster=True) as (_, port):
        assert await status_of(port, f"GET {PATH}/") == 200


async def test_a_full_name_must_be_in_the_domain_of_the_cluster_that_is_asked_for():
    domains = {None: "corp.internal", "north": "k8s"}
    async with running(domains, allowClusters=["north", "south"], allowDefaultCluster=True) as (_, port):
        for cluster, own in (domains | {"south": "corp.internal"}).items():
            headers = [f"X-Cluster-ID: {cluster}"] if cluster else []
            for domain in ("corp.internal", "k8s", "cluster.local"):
                found = await status_of(port, f"GET http://web.default.svc.{domain}/", *headers)
                assert found == (200 if domain == own else 403)
        assert (await talk(port, socks_request(b"web.default.svc.k8s", 7)))[2:4] == b"\5\2"
        echoed = await talk(port, socks_request(b"web.default.svc.corp.internal", 7) + b"hi", until=b"hi")
        assert echoed.endswith(b"hi")


async def test_readyz_arrives_marked_as_passed_on_and_no_other_path_does():
    async with running() as (api, port):
        vias = []
        admin = web(lambda head, _: vias.append(dict(head.headers).get(b"via")) or b"admin")
        api.add_pod("side", {9091: admin}, {}, {"forward-admin": 9091})
        for path in ("/readyz", "/readyz?a", "/metrics"):
            await status_of(port, f"GET /api/v1/namespaces/default/pods/side/proxy{path}", "Connection: via")
        assert vias == [b"1.1 forward", b"1.1 forward", None]


async def test_a_port_that_cannot_be_checked_gets_no_raw_stream_but_proxy_needs_no_new_right():
    async with running(allowNodes=True) as (api, port):
        api.forbid(resource="pods")
        assert await status_of(port, "CONNECT web.default.svc:7") == 502
    async with running(allowNodes=True, transport="proxy") as (api, port):
        for resource in ("pods", "services", "endpointslices"):
            api.forbid(resource=resource)
        assert await status_of(port, f"GET {PATH}/status") == 200


async def test_a_socks_handshake_that_stalls_is_ended(monkeypatch):
    monkeypatch.setattr(socks, "HANDSHAKE_SECONDS", 0.05)
    async with running() as (_, port):
        assert await talk(port, b"\5\2") == b""


async def test_watches_open_for_a_target_in_use_and_close_when_it_is_idle(monkeypatch):
    monkeypatch.setattr(dialers_module, "IDLE_TICKS", 0)
    async with running() as (api, port):
        assert not api.requests
        answer = await talk(port, b"GET / HTTP/1.1\r\nHost: web.default.localhost\r\n\r\n", b"hello")
        assert answer.startswith(b"HTTP/1.1 200") and api.seen("watch", "services")
        with trio.fail_after(20):
            while api.watches:  # noqa: ASYNC110
                await trio.sleep(0.05)
