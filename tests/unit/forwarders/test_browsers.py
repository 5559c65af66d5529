"""An http forward that adds credentials lends them to no web page that was not named."""

import contextlib
import socket
import ssl
from functools import partial
from types import SimpleNamespace

import pytest
import trio

from forward import Tls, connect
from forward.engine import open_engine
from forward.forwarders.http import HttpForwarder, browsers
from forward.model.errors import ConfigError
from forward.model.spec import ClusterSpec, ForwardSpec, Listen, Route
from forward.model.target import Target
from tests.support.apiserver import Apiserver
from tests.support.backends import Issuer, secret
from tests.support.clients import fetch
from tests.support.exchange import web

PLAIN = Target.pod("web", port=80)
FRONT_END = "http://localhost:3000"
FROM_PAGES = [
    {"Origin": "https://page.test"},
    {"Origin": FRONT_END},
    {"Origin": "null"},
    {"Referer": "https://page.test/a"},
    {"Sec-Fetch-Site": "cross-site"},
    {"Sec-Fetch-Site": "same-site"},
    {"Host": "rebound.test:8080"},
    {"Host": "localhost.rebound.test", "Origin": "http://localhost.rebound.test"},
]


@pytest.fixture
def lending(tmp_path):
    (tmp_path / "token").write_text("sesame")
    return Target.pod("web", port=80, token_file=tmp_path / "token")


@contextlib.asynccontextmanager
async def running(**fields):
    """Gives a function from a request's headers to the whole response."""

    async def ask(headers, path="/"):
        headers = {"Host": "localhost:8080", "Connection": "close", **headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        async with await trio.open_tcp_stream("127.0.0.1", forward.listener.port) as stream:
            await stream.send_all(f"GET {path} HTTP/1.1\r\n{head}\r\n".encode())
            return b"".join([chunk async for chunk in stream]).decode()

    async with Apiserver().running() as api:
        api.add_pod("web", {80: web(b"served")})
        async with open_engine({None: ClusterSpec(api.kubeconfig())}) as engine:
            forward = await engine.add(ForwardSpec("any", protocol="http", **fields))
            yield ask


def is_served(response):
    assert response.startswith(("HTTP/1.1 200", "HTTP/1.1 403"))
    return response.endswith("served")


async def test_a_page_is_refused_only_by_the_route_that_adds_credentials(lending):
    async with running(target=PLAIN, routes=(Route(path="/api", target=lending),)) as ask:
        for headers in FROM_PAGES:
            refusal = await ask(headers, "/api")
            assert not is_served(refusal) and "allowOrigins" in refusal
            assert is_served(await ask(headers))


async def test_programs_the_apps_own_pages_and_the_forwards_names_are_served(lending):
    routes = (Route(host="shop.test", target=lending), Route(host="*.apps.test", target=lending))
    async with running(target=lending, routes=routes, hostnames=("api.data.svc",)) as ask:
        hosts = ["127.0.0.1:1", "[::1]:1", "app.localhost", "Shop.test.", "a.apps.test"]
        for host in [*hosts, "api.data", "api.data.svc", "api.data.svc.cluster.local"]:
            assert is_served(await ask({"Host": host}))
            own_page = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
            assert is_served(await ask(own_page))
        assert not is_served(await ask({"Host": "a.b.apps.test"}))


async def test_a_named_origin_is_served_and_no_other(lending):
    origins = ["HTTP://LocalHost:3000/", "https://ui.test:443"]
    async with running(target=lending, options={"allowOrigins": origins}) as ask:
        assert is_served(await ask({"Origin": FRONT_END, "Sec-Fetch-Site": "same-site"}))
        assert is_served(await ask({"Referer": f"{FRONT_END}/page", "Sec-Fetch-Site": "same-site"}))
        assert is_served(await ask({"Origin": "https://ui.test", "Sec-Fetch-Site": "cross-site"}))
        assert is_served(await ask({"Host": "ui.test"}))
        for origin in ("http://localhost:30000", "http://ui.test", "https://ui.test.page.test", "null"):
            assert not is_served(await ask({"Origin": origin, "Referer": FRONT_END}))
        assert "http://localhost:3001" in await ask({"Origin": "http://localhost:3001"})


async def test_the_librarys_port_is_guarded_too(lending):
    async with Apiserver().running() as api:
        api.add_pod("web", {80: web(b"served")})
        async with (
            connect(kubeconfig=api.kubeconfig()) as cluster,
            cluster.forward_http(lending, allow_origins=[FRONT_END]) as local,
        ):
            for origin, status in {FRONT_END: 200, "https://page.test": 403}.items():
                request = partial(fetch, local.port, headers={"Origin": origin})
                assert (await trio.to_thread.run_sync(request)).status == status


@pytest.mark.parametrize(("keys", "status"), [(["ca.crt"], 200), (["ca.crt", "tls.crt", "tls.key"], 403)])
async def test_a_secret_counts_as_credentials_only_if_it_holds_a_client_certificate(keys, status):
    issuer = Issuer()
    content = issuer.issue("alice")
    target = Target.pod("web", port=443, scheme="https", tls=Tls(secret="client"))
    async with Apiserver().running() as api:
        api.add_pod("web", {443: issuer.scripted_pod("web", ssl.CERT_OPTIONAL)})
        api.put(secret("client", {key: content[key] for key in keys}, "default"))
        async with connect(kubeconfig=api.kubeconfig()) as cluster, cluster.forward_http(target) as local:
            for headers in ({"Origin": "https://page.test"}, {"Host": "rebound.test"}):
                request = partial(fetch, local.port, headers=headers)
                assert (await trio.to_thread.run_sync(request)).status == status


async def test_off_loopback_a_public_name_is_refused_only_on_a_connection_to_loopback(lending, monkeypatch):
    async with running(target=lending, listen=Listen(hosts=("0.0.0.0",))) as ask:
        assert not is_served(await ask({"Host": "rebound.test"}))
        for host in (
            "0.0.0.0:8080",
            "edge",
            "edge.shop.svc",
        ):  # the last two as a service mesh passes them on
            assert is_served(await ask({"Host": host}))
        in_a_pod = SimpleNamespace(family=socket.AF_INET, getsockname=lambda: ("10.0.0.7", 8080))
        monkeypatch.setattr(browsers, "socket_under", lambda _: SimpleNamespace(socket=in_a_pod))
        assert is_served(await ask({"Host": "edge.shop"}))
        assert not is_served(await ask({"Host": "edge.shop", "Origin": "https://page.test"}))


@pytest.mark.parametrize("origins", [FRONT_END, ["localhost:3000"], ["*"], ["null"], [f"{FRONT_END}/a"], [1]])
def test_what_is_not_a_list_of_origins_is_refused(origins):
    with pytest.raises(ConfigError, match=r"like .?http://localhost:3000"):
        HttpForwarder(ForwardSpec("any", protocol="http", target=PLAIN, options={"allowOrigins": origins}))
