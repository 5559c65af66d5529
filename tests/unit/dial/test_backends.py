"""Client certificates and tokens for a backend, against the scripted apiserver."""

import contextlib
import json
import logging
import math
import os
import re
import ssl
import sys
import threading
from functools import partial
from pathlib import Path

import httpx
import pytest
import trio

import forward
from forward import Target, Tls
from forward.config.load import parse_config
from forward.credentials import backend
from forward.daemon.source import Source
from forward.dial import credentials
from forward.explain import explain
from forward.model.spec import ClusterSpec
from tests.support.apiserver import Apiserver
from tests.support.backends import Issuer, secret
from tests.support.credentials import replace_file
from tests.support.exchange import web
from tests.support.scripted import cluster_of
from tests.support.styles import leaving_nothing
from tests.support.waiting import wait_until

ISSUER = Issuer()
ALICE, BOB = ISSUER.issue("alice"), ISSUER.issue("bob")
AS_ALICE = Tls(ISSUER.pem, cert=ALICE["tls.crt"], key=ALICE["tls.key"])


def rest(tls=None, **options):
    return Target.service("rest", port=443, scheme="https", tls=tls, **options)


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(credentials, "RECHECK", 0.05)
    api = Apiserver()
    ports = {
        443: ISSUER.scripted_pod("rest.default.svc"),
        444: ISSUER.scripted_pod("rest.default.svc", ssl.CERT_NONE),
        80: web(lambda head, _: {"authorization": dict(head.headers).get(b"authorization", b"").decode()}),
    }
    api.add_pod("rest-0", ports, {"app": "rest"})
    api.add_service("rest", {"app": "rest"}, {(f"p{port}", port): port for port in ports}, labels={"a": "b"})
    with api.in_thread():
        yield api


@pytest.fixture
def cluster(api):
    with leaving_nothing(), forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
        yield cluster


@pytest.fixture
def seen(cluster):
    """What the backend saw of a request."""
    return lambda target, what="caller", **options: cluster.request("GET", target, **options).json()[what]


@pytest.fixture
def token(tmp_path):
    return replace_file(tmp_path / "token", "sesame\r\n")


def test_a_certificate_comes_from_pem_files_a_pipe_or_a_secret(api, seen, tmp_path):
    api.call(api.put, secret("bob", BOB, "default"))
    files = {key: replace_file(tmp_path / key, text) for key, text in ALICE.items()}
    reader, writer = os.pipe()
    with open(writer, "w") as pipe:
        pipe.write(ALICE["tls.key"])
    for tls in [
        AS_ALICE,
        Tls(ISSUER.pem.encode(), cert=(ALICE["tls.key"] + ALICE["tls.crt"]).encode()),
        Tls(ca_file=files["ca.crt"], cert_file=files["tls.crt"], key_file=str(files["tls.key"])),
        Tls(verify=False, cert=ALICE["tls.crt"], key_file=f"/dev/fd/{reader}"),
        Tls(secret="bob", cert=ALICE["tls.crt"], key=ALICE["tls.key"]),
    ]:
        assert seen(rest(tls)) == "alice"
    os.close(reader)
    assert seen(rest(Tls(secret="bob"))) == "bob"
    with pytest.raises(forward.TlsError, match="not trusted"):
        seen(rest(Tls(Issuer().pem, secret="bob")))


def test_files_rotate_under_a_busy_connection_and_a_half_done_change_loses_nothing(
    seen, tmp_path, token, caplog
):
    cert, key = (replace_file(tmp_path / name, ALICE[name]) for name in ("tls.crt", "tls.key"))
    target = rest(Tls(ISSUER.pem, cert_file=cert, key_file=key), token_file=token)
    assert seen(target) == "alice"
    replace_file(cert, BOB["tls.crt"])
    replace_file(token, "fresh")
    wait_until(lambda: seen(target, "authorization") == "Bearer fresh")
    assert seen(target) == "alice"
    token.write_text("")
    replace_file(key, BOB["tls.key"])
    wait_until(lambda: seen(target) == "bob")
    assert seen(target, "authorization") == "Bearer fresh"
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == [
        "keeping the last good certificates for service/rest: "
        f"the client key does not belong to the client certificate; check {cert} and {key}",
        f"keeping the last good token for service/rest: {token} is empty",
    ]


def test_a_secret_is_waited_for_followed_and_briefly_outlived_with_one_watch(api, seen, caplog):
    one, other = rest(Tls(secret="client")), rest(Tls(secret="client"), transport="portforward")
    with pytest.raises(forward.NotFound, match="no Secret is named client in namespace default"):
        seen(one)
    api.call(api.put, secret("client", ALICE, "default"))
    wait_until(lambda: seen(one) == "alice", ignore=forward.NotFound)
    assert seen(other) == "alice"
    api.call(api.put, secret("client", BOB, "default"))
    wait_until(lambda: seen(one) == seen(other) == "bob")
    api.call(api.delete, "secrets", "client")
    wait_until(lambda: "for 30 s at most: no Secret is named client" in caplog.text)
    assert seen(one) == "bob"
    assert [each.query["fieldSelector"] for each in api.seen("list", "secrets")] == ["metadata.name=client"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"password": "hunter2"}, "has none of ca.crt, tls.crt, tls.key"),
        ({"tls.key": ALICE["tls.key"]}, "has tls.key, but no tls.crt"),
        ({"tls.crt": ALICE["tls.crt"], "tls.key": ""}, "has tls.crt, but no tls.key"),
        (ALICE | {"tls.key": BOB["tls.key"]}, "does not belong .*; check the Secret client$"),
        (ALICE | {"tls.key": "hunter2"}, "not valid PEM; check the Secret client$"),
        (ALICE | {"ca.crt": "hunter2"}, "holds no PEM certificate; check the Secret client$"),
    ],
)
def test_a_secret_that_cannot_serve_says_why(api, seen, content, message):
    api.call(api.put, secret("client", content, "default"))
    with pytest.raises(forward.ForwardError, match=message) as caught:
        seen(rest(Tls(secret="client")))
    assert "hunter2" not in str(caught.value)


def test_pem_that_cannot_serve_is_named(seen, token):
    for tls, kind, message in [
        (Tls("ca.crt"), forward.TlsError, "a path goes in ca_file"),
        (Tls(ca_file=token), forward.TlsError, f"holds no PEM certificate; check {token}$"),
        (Tls(cert=ALICE["tls.crt"], key=BOB["tls.key"]), forward.ConfigError, "; check cert and key$"),
        (Tls(cert=ALICE["tls.crt"]), forward.ConfigError, "needs its key"),
    ]:
        with pytest.raises(kind, match=message):
            seen(rest(tls))


def test_explain_does_without_details_where_python_cannot_read_a_certificate(api, monkeypatch):
    def examine():
        report = trio.run(explain, ClusterSpec(api.kubeconfig()), rest(AS_ALICE), "http", 30)
        return report.choice, [each.names for each in report.certificates]

    assert examine() == ("portforward", [["alice"], ["rest.default.svc"]])
    monkeypatch.delattr("_ssl._test_decode_cert")
    assert examine() == ("portforward", [])


def test_a_backend_that_refuses_the_caller_says_so(api, seen):
    async def refuse(stream):
        """Unlike trio's TLS, this sends the alert."""
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = ISSUER.server_context("rest.default.svc").wrap_bio(incoming, outgoing, server_side=True)
        async for data in stream:
            incoming.write(data)
            with contextlib.suppress(ssl.SSLError):
                tls.do_handshake()
            await stream.send_all(outgoing.read())

    api.call(api.add_pod, "rest-0", {443: refuse}, {"app": "rest"})
    stranger = Issuer().issue("eve")
    with pytest.raises(forward.ForwardError, match="demands a client certificate"):
        seen(rest(Tls(ISSUER.pem)))
    with pytest.raises(forward.ForwardError, match="does not accept the client certificate"):
        seen(rest(Tls(ISSUER.pem, cert=stranger["tls.crt"], key=stranger["tls.key"])))


def test_a_token_yields_to_the_requests_own_header(seen, token):
    target = Target.service("rest", port=80, token_file=token)
    assert seen(target, "authorization") == "Bearer sesame"
    assert seen(target, "authorization", headers={"authorization": "Basic x"}) == "Basic x"


def test_a_token_file_with_more_than_a_token_adds_no_header(seen, token):
    token.write_text("hunter2\nX-Admin: yes")
    with pytest.raises(forward.ConfigError, match="a token and nothing else") as caught:
        seen(Target.service("rest", port=80, token_file=token))
    assert "hunter2" not in str(caught.value)


def test_credentials_never_go_by_proxy(api, seen, token):
    api.call(api.forbid, None, "pods/portforward")
    assert seen(Target.service("rest", port=80), "authorization") == ""
    proxied = len(api.seen("get", "services/proxy"))
    for target in (rest(AS_ALICE), Target.service("rest", port=80, token_file=token)):
        with pytest.raises(forward.Forbidden, match="/proxy would"):
            seen(target)
    assert len(api.seen("get", "services/proxy")) == proxied == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(rest, AS_ALICE, transport="proxy"), "/proxy"),
        (partial(rest, Tls(ISSUER.pem), transport="proxy"), "/proxy would not verify"),
        (partial(rest, Tls(), transport="proxy"), "/proxy would not verify"),
        (partial(rest, Tls(secret="a"), transport="proxy"), "/proxy"),
        (partial(rest, token_file="t", transport="proxy"), "/proxy"),
        (partial(Target.node, "a", scheme="https", tls=AS_ALICE), "direct"),
        (partial(rest, token_file="t", transport="direct"), "verified TLS"),
        (partial(rest, Tls(verify=False), token_file="t", transport="direct"), "verified TLS"),
        (partial(Target.url, "http://a", token_file="t"), "verified TLS"),
        (partial(Tls, key=ALICE["tls.key"]), "needs its certificate"),
        (partial(Tls, cert="tls.crt"), "a path goes in cert_file"),
        (partial(Tls, cert_file="a", key_file=ALICE["tls.key"]), "key_file takes a file's path"),
        (partial(Tls, secret="other/name"), "in the target's namespace"),
        (partial(Tls, ISSUER.pem, verify=False), "drop one"),
    ],
)
def test_settings_that_cannot_work_or_would_leak_are_refused_at_once(make, message):
    with pytest.raises(forward.ConfigError, match=message) as caught:
        make()
    assert "PRIVATE" not in str(caught.value)


def test_no_key_or_token_reaches_a_file_a_log_or_a_repr(api, seen, token, caplog):
    caplog.set_level(logging.DEBUG)
    api.call(api.put, secret("client", ALICE, "default"))
    targets = [rest(AS_ALICE, token_file=token), rest(Tls(secret="client"))]
    written, is_on = [], True

    def audit(event, arguments):
        if is_on and event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            written.append(arguments[0])

    sys.addaudithook(audit)
    assert [seen(target) for target in targets] == ["alice"] * 2
    is_on = False
    assert [path for path in written if not isinstance(path, int) and "__pycache__" not in str(path)] == []
    for private in ("sesame", ALICE["tls.key"].splitlines()[1]):
        assert private not in caplog.text + repr(targets)


def test_each_service_found_by_label_is_verified_for_its_own_name(api, seen):
    api.call(api.add_pod, "second-0", {443: ISSUER.scripted_pod("second.default.svc")}, {"app": "second"})
    api.call(api.add_service, "second", {"app": "second"}, {443: 443}, labels={"a": "b"})
    for may_list_slices in (True, False):
        if not may_list_slices:
            api.call(api.forbid, "list", "endpointslices")
        with forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
            pooled = Target.service(selector="a=b", port=443, scheme="https", tls=AS_ALICE)
            names = {cluster.request("GET", pooled).json()["server"] for _ in range(4)}
        assert names == {"rest.default.svc", "second.default.svc"}


async def test_a_burst_of_first_requests_makes_one_context_in_one_thread(api, monkeypatch):
    threads, make = [], backend.client_context

    def client_context(*arguments, **options):
        threads.append(threading.current_thread())
        return make(*arguments, **options)

    monkeypatch.setattr(backend, "client_context", client_context)
    async with forward.connect(kubeconfig=api.kubeconfig()) as cluster, trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(cluster.request, "GET", rest(AS_ALICE))
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_a_file_that_hangs_is_a_timeout(seen, tmp_path):
    os.mkfifo(fifo := tmp_path / "token")
    with pytest.raises(forward.Timeout, match="credentials for service/rest could not be read"):
        seen(Target.service("rest", port=80, token_file=fifo), timeout=0.2)
    fifo.write_text("late")
    wait_until(
        lambda: seen(Target.service("rest", port=80, token_file=fifo), "authorization") == "Bearer late"
    )


def test_httpx_sends_credentials_and_verifies_unless_told_not_to(cluster, token, caplog):
    def get(port, **options):
        with httpx.Client(transport=forward.httpx.Transport(cluster, **options)) as client:
            return [client.get(f"https://rest.default.svc:{port}/").json() for _ in range(2)][1]

    answer = get(443, tls=AS_ALICE, token_file=token)
    assert (answer["caller"], answer["authorization"]) == ("alice", "Bearer sesame")
    assert (get(444, tls=Tls(verify=False))["caller"], caplog.messages) == (None, [])
    with pytest.raises(httpx.ConnectError, match=r"not trusted.*tls=forward.Tls\(ca_file=.*verify=False"):
        get(444)


@pytest.mark.parametrize(("kind", "name"), [("alias", "localhost"), ("by-hand", "by-hand.default.svc")])
async def test_https_to_what_is_not_a_pod_is_verified(kind, name, monkeypatch, tmp_path, nursery):
    serve = partial(trio.serve_tcp, ISSUER.scripted_pod(name, ssl.CERT_NONE), 0, host="127.0.0.1")
    port = (await nursery.start(serve))[0].socket.getsockname()[1]

    async def get(tls=None):
        async with cluster_of() as (api, cluster):
            spec = {"type": "ExternalName", "externalName": name} if kind == "alias" else {}
            api.put(
                {"kind": "Service", "metadata": {"name": kind}, "spec": spec | {"ports": [{"port": port}]}}
            )
            metadata = {"name": "own", "labels": {"kubernetes.io/service-name": kind}}
            where = {"ports": [{"port": port}], "endpoints": [{"addresses": ["127.0.0.1"]}]}
            api.put({"kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4"} | where)
            try:
                target = Target.service(kind, scheme="https", transport="direct", tls=tls)
                return (await cluster.request("GET", target)).json()["server"]
            except forward.TlsError as error:
                return str(error)

    assert re.match(f"TLS to {name} failed: .*not trusted.*--backend-ca.*--backend-insecure", await get())
    assert "--backend-name" in await get(Tls(ISSUER.pem, "other.example.com"))
    assert await get(Tls(verify=False)) == name
    monkeypatch.setenv("SSL_CERT_FILE", str(replace_file(tmp_path / "system.pem", ISSUER.pem)))
    assert await get() == name


@contextlib.asynccontextmanager
async def guarded(tls, **options):
    """A listener for a backend that asks for a certificate but does not insist, and its open connections."""
    pod, connections = ISSUER.scripted_pod("web.default.svc", ssl.CERT_OPTIONAL), []

    async def handler(stream):
        connections.append(stream)
        await pod(stream)
        connections.remove(stream)

    async with cluster_of(handler) as (api, cluster):
        api.put(secret("client", ALICE, "default"))
        target = Target.service("web", port=80, scheme="https", tls=tls, **options)

        async def caller():
            try:
                return (await cluster.request("GET", target)).json()["caller"]
            except forward.ForwardError as error:
                return str(error)

        async with cluster.forward_http(target):
            assert await caller() == "alice"
            yield api, caller, connections


@pytest.mark.parametrize("source", ["secret", "emptied secret", "key file", "ca file", "token file"])
async def test_what_is_deleted_serves_for_30_seconds_more_and_again_once_it_is_back(
    mock_clock, source, tmp_path, token
):
    key, ca = (replace_file(tmp_path / name, ALICE[name]) for name in ("tls.key", "ca.crt"))
    file = {"key file": key, "ca file": ca, "token file": token}.get(source)
    tls = Tls(ca_file=ca, cert=ALICE["tls.crt"], key_file=key) if file else Tls(secret="client")
    async with guarded(tls, token_file=token) as (api, caller, connections):
        if file:
            file.rename(tmp_path / "away")
        elif source == "secret":
            api.delete("secrets", "client")
        else:
            api.put(secret("client", {}, "default"))
        await trio.sleep(29)  # with no request, which must not be what starts the clock
        assert await caller() == "alice" and connections
        await trio.sleep(6)
        assert not connections
        assert (str(file) if file else "Secret") in await caller()
        if file:
            (tmp_path / "away").rename(file)
        else:
            api.put(secret("client", ALICE, "default"))
        await trio.sleep(2)
        assert await caller() == "alice"


async def test_a_secret_that_is_created_again_in_time_is_never_missed_unless_it_is_broken(mock_clock):
    async with guarded(Tls(secret="client")) as (api, caller, _):
        for content, expected in [(BOB, "bob"), (BOB | {"tls.key": "junk"}, "no Secret is named client")]:
            api.delete("secrets", "client")
            await trio.sleep(20)
            api.put(secret("client", content, "default"))
            await trio.sleep(20)
            assert expected in await caller()


@pytest.mark.parametrize(("status", "expected"), [(403, 'resource "secrets"'), (503, "alice")])
async def test_a_lost_right_revokes_a_secret_and_an_outage_does_not(mock_clock, status, expected):
    async with guarded(Tls(secret="client")) as (api, caller, _):
        api.fail(status, None, "secrets", times=math.inf)
        await trio.sleep(50)
        assert expected in await caller()


def test_a_secret_that_may_only_be_got_is_polled(api, seen):
    api.call(api.forbid, "list", "secrets")
    api.call(api.put, secret("client", ALICE, "default"))
    assert seen(rest(Tls(secret="client"))) == "alice"
    api.call(api.put, secret("client", BOB, "default"))
    wait_until(lambda: seen(rest(Tls(secret="client"))) == "bob")


SAMPLE = (Path(__file__).parents[1] / "data/config-v1-backends.yaml").read_text()


def test_a_config_names_its_files_and_holds_no_key(tmp_path):
    with pytest.raises(
        forward.ConfigError, match=r"f:5: forwards\[0\].target.tokenFile: there is no readable file"
    ):
        parse_config(SAMPLE, "f", tmp_path)
    token, cert, key = (replace_file(tmp_path / name, "x") for name in ("token", "tls.crt", "tls.key"))
    [spec] = parse_config(SAMPLE, "f", tmp_path).forwards
    assert spec.target == Target.service(
        "api-rest", scheme="https", tls=Tls(secret="api-rest-client"), token_file=token
    )
    assert spec.routes[0].target.tls == Tls(cert_file=cert, key_file=key, verify=False)
    with pytest.raises(forward.ConfigError, match=r"tls.keyFile: this takes a file's path, not its content$"):
        parse_config(SAMPLE.replace("tls.key", json.dumps(ALICE["tls.key"])), "f", tmp_path)
    with pytest.raises(
        forward.ConfigError, match="a tcp forward passes bytes as they are, and adds no token"
    ):
        parse_config("forwards: [{name: a, listen: 1, target: {name: a, tokenFile: token}}]", "f", tmp_path)


def test_a_file_that_was_missing_reloads_the_config_when_it_comes_and_a_new_token_does_not(tmp_path):
    config = {
        "forwards": [
            {"name": "a", "listen": 1, "protocol": "http", "target": {"name": "a", "tokenFile": "token"}}
        ]
    }
    source = Source(str(replace_file(tmp_path / "forward.yaml", config)))
    with pytest.raises(forward.ConfigError):
        source.load()
    replace_file(tmp_path / "token", "one")
    assert source.look() != source.loaded
    source.load()
    replace_file(tmp_path / "token", "two")
    assert source.look() == source.loaded
