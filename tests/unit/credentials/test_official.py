"""What the official client brings: its `Configuration`, and the oidc and gcp auth-providers."""

import asyncio
import base64
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs

import kubernetes_asyncio
import pytest
from kubernetes.client import ApiClient, Configuration
from kubernetes.config import load_kube_config_from_dict

import forward
from forward.credentials import cache, official
from forward.credentials.cache import Credentials
from forward.model.errors import ConfigError, CredentialsError
from forward.model.spec import ClusterSpec
from tests.support.apiserver import Apiserver
from tests.support.clients import fetch
from tests.support.credentials import Authority, Plugin, authorization, document, inline, replace_file
from tests.support.environment import set_environment
from tests.support.exchange import web

AUTHORITY = Authority()
CA = inline(certificate_authority=AUTHORITY.pem)


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    set_environment(monkeypatch)


async def load(configuration):
    return await Credentials(ClusterSpec(configuration=configuration)).current()


async def test_an_api_client_gives_its_token_certificates_and_impersonation(tmp_path):
    certificate, key = AUTHORITY.issue("alice")
    user = {"token": "abc\n", **inline(client_certificate=certificate, client_key=key)}
    config = Configuration()
    kubeconfig = document(user, server="https://one.test/k8s", **CA, **{"tls-server-name": "other"})
    load_kube_config_from_dict(kubeconfig, client_configuration=config, temp_file_path=str(tmp_path))
    access = await load(ApiClient(config, "Impersonate-User", "bob"))
    assert access.headers == ((b"Authorization", b"Bearer abc"), (b"Impersonate-User", b"bob"))
    name = "other" if hasattr(config, "tls_server_name") else None  # old releases drop it on loading
    assert (access.prefix, access.server_name, await AUTHORITY.identify(access)) == ("/k8s", name, "alice")


async def test_the_refresh_hook_runs_off_the_event_loop_and_again_after_a_401(mock_clock):
    threads = []

    def hook(config):
        threads.append(threading.current_thread())
        config.api_key["authorization"] = str(len(threads))

    config = Configuration("https://one.test", api_key_prefix={"authorization": "Bearer"})
    config.refresh_api_key_hook, config.ca_cert_data = hook, AUTHORITY.pem
    credentials = Credentials(ClusterSpec(configuration=config))
    first = await credentials.current()
    mock_clock.jump(2)
    assert (await credentials.current(), await AUTHORITY.identify(first)) == (first, None)
    credentials.rejected(first)
    assert (authorization(first), authorization(await credentials.current())) == ("Bearer 1", "Bearer 2")
    assert threading.current_thread() not in threads


async def test_only_a_proxy_set_on_purpose_is_taken(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "http://all:1")
    monkeypatch.setenv("http_proxy", "http://not-for-https:1")
    config = Configuration("https://one.test")
    config.verify_ssl = False
    access = await load(config)
    assert (access.proxy_url, access.tls.verify_mode) == (None, ssl.CERT_NONE)
    config.proxy, config.proxy_headers = "http://own:1", {"proxy-authorization": "Basic bWU6cEBzcw=="}
    assert (await load(config)).proxy_url == "http://me:p%40ss@own:1"
    config.no_proxy = ".test"
    assert (await load(config)).proxy_url is None


async def test_a_configuration_that_cannot_serve_says_why():
    with pytest.raises(ConfigError, match="has no host"):
        await load(Configuration())
    with pytest.raises(ConfigError, match="Configuration or ApiClient"):
        await load("config")
    config = Configuration("https://one.test")
    config.refresh_api_key_hook = lambda _: 1 / 0
    with pytest.raises(CredentialsError, match=r"refresh hook .* division by zero"):
        await load(config)


def jwt(expiry):
    return f"e30.{base64.urlsafe_b64encode(json.dumps({'exp': expiry}).encode()).decode().rstrip('=')}.x"


FRESH = jwt(int(time.time()) + 86400)


@pytest.fixture
def issuer():
    """An OpenID provider that rotates refresh tokens."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.heard.append(self.path)
            self.answer(token_endpoint=f"{server.url}/token")

        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            server.heard += form["refresh_token"]
            self.answer(access_token="x", id_token=FRESH, refresh_token=form["refresh_token"][0] + "+")

        def answer(self, **body):
            self.send_response(200)
            self.send_header("Content-Length", len(json.dumps(body)))
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = AUTHORITY.server.wrap_socket(server.socket, server_side=True)
        server.url, server.heard = f"https://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def oidc(issuer, token, **more):
    config = {"idp-issuer-url": issuer.url, "client-id": "me", "refresh-token": "hunter2", "id-token": token}
    return document({"auth-provider": {"name": "oidc", "config": config | more}}, **CA)


async def test_oidc_uses_a_valid_token_as_it_is(issuer):
    access = await Credentials(ClusterSpec(oidc(issuer, FRESH))).current()
    assert (authorization(access), issuer.heard) == (f"Bearer {FRESH}", [])


async def test_oidc_renews_once_and_saves_the_rotated_refresh_token(issuer, tmp_path, mock_clock):
    config = oidc(issuer, jwt(1), **inline(idp_certificate_authority=AUTHORITY.pem))
    path = replace_file(tmp_path / "config", config)
    credentials = Credentials(ClusterSpec(str(path)))
    for _ in range(2):
        assert authorization(await credentials.current()) == f"Bearer {FRESH}"
        mock_clock.jump(2)
    assert issuer.heard == ["/.well-known/openid-configuration", "hunter2"]
    assert path.read_text() == json.dumps(config).replace("hunter2", "hunter2+")


async def test_oidc_never_talks_to_an_unverified_issuer(issuer):
    with pytest.raises(CredentialsError, match=r"auth-provider oidc .*CERTIFICATE_VERIFY_FAILED"):
        await Credentials(ClusterSpec(oidc(issuer, jwt(1)))).current()
    assert issuer.heard == []


async def test_gcp_runs_its_command_for_an_expired_token(tmp_path):
    gcloud = Plugin(tmp_path)
    answer = {"credential": {"access_token": "new", "token_expiry": "2999-01-01T00:00:00Z"}}
    gcloud.does(f"echo '{json.dumps(answer)}'")
    config = {"cmd-path": str(gcloud.path), "access-token": "old", "expiry": "2020-01-01T00:00:00Z"}
    user = {"auth-provider": {"name": "gcp", "config": config}}
    assert authorization(await Credentials(ClusterSpec(document(user, **CA))).current()) == "Bearer new"


def test_an_asyncio_clients_hook_runs_in_its_own_loop_and_a_blocked_loop_holds_nothing_up(monkeypatch):
    monkeypatch.setattr(official, "HOOK_INTERVAL", 0)
    monkeypatch.setattr(cache, "RECHECK", 0)
    loops = []

    async def hook(config):
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())
        config.api_key["BearerToken"] = f"Bearer {api.token}"

    async def main():
        config = kubernetes_asyncio.client.Configuration(host=api.url, ssl_ca_cert=ca_file)
        config.refresh_api_key_hook = hook
        async with (
            kubernetes_asyncio.client.ApiClient(config) as client,
            forward.aio.connect(configuration=client) as cluster,
        ):
            api.token = "renewed"
            assert await cluster.api("pods").get("web-0")
            assert set(loops) == {asyncio.get_running_loop()}
            local = await cluster.forward_http(forward.Target.pod("web-0", port=80, transport="proxy"))
            assert fetch(local.port).text == "hello"  # this blocks the loop
        with pytest.raises(ConfigError, match=r"only with forward\.aio"):
            forward.sync.connect(configuration=config)

    api = Apiserver(tls=True)
    api.add_pod("web-0", {80: web(b"hello")})
    with api.in_thread(), api.ca.cert_pem.tempfile() as ca_file:
        asyncio.run(main())
