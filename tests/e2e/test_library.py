"""The library on the real cluster."""

import asyncio
import base64
import hashlib
import os
import sys

import httpx
import kubernetes
import kubernetes_asyncio
import pytest
import trustme

import forward
from forward import Target
from tests.support.apiserver import Apiserver
from tests.support.clients import fetch
from tests.support.cluster import kubeconfig, run, state, unique
from tests.support.exchange import web
from tests.support.styles import STYLES, leaving_nothing
from tests.support.temporary import place_for_relays
from tests.support.waiting import wait_until

APP = Target.service("app", port=80)


@pytest.fixture
def cluster():
    with leaving_nothing(), forward.sync.connect() as cluster:
        yield cluster


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
def test_each_style_requests_streams_and_forwards(style, kubectl):
    pods, body = kubectl.endpoints("web"), os.urandom(1 << 20)

    async def parts():
        for _ in range(24):  # more than the buffers hold, so the upload and the download must overlap
            yield body

    async def main():
        async with style.connect() as cluster:
            frontend = Target.service(selector="role=frontend", port=80)
            assert {(await cluster.request("GET", frontend)).text.strip() for _ in range(4)} == pods
            digest = hashlib.sha256()
            async with cluster.stream("POST", APP, "/mirror", content=parts()) as response:
                async for chunk in response:
                    digest.update(chunk)
            assert digest.digest() == hashlib.sha256(body * 24).digest()
            async with await cluster.open_stream(Target.service("tcp", port="echo")) as stream:
                await stream.send_all(b"x")
                assert await stream.receive_some() == b"x"
            # It answers after a half-close, which only this transport passes on.
            digester = Target.service("tcp", port="digest", transport="direct")
            async with await cluster.open_stream(digester) as stream:
                await stream.send_all(body)
                await stream.send_eof()
                answer = b"".join([chunk async for chunk in stream])
            assert answer.decode().startswith(hashlib.sha256(body).hexdigest())
            for listen in (cluster.forward_tcp, cluster.forward_http):
                async with listen(frontend) as local:
                    assert (await cluster.request("GET", Target.url(local.url))).text.strip() in pods
            with pytest.raises(forward.Cut):
                await cluster.request("GET", APP, "/bytes/100000?cut=1&framing=chunked")

    with leaving_nothing():
        style.run(main)


@pytest.mark.parametrize("transport", ["portforward", "proxy"])
def test_every_method_arrives_with_its_body(cluster, transport):
    app = Target.service("app", port="http", transport=transport)
    for method in ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"):
        seen = cluster.request(method, app, "/x", params={"a": "b c"}, content=iter([b"12", b"3"])).json()
        assert (seen["method"], seen["target"], seen["size"]) == (method, "/x?a=b%20c", 3)
    head = cluster.request("HEAD", app, max_size=1)
    assert (head.headers["x-method"], head.content) == ("HEAD", b"")
    assert cluster.request("GET", app, "/status/404").text == "from the app\n"


def test_pod_and_node_are_reached(cluster, kubectl):
    pod = min(kubectl.endpoints("app"))
    assert cluster.request("GET", Target.pod(pod, port="http")).json()["pod"] == pod
    [node] = cluster.api("no").list()
    assert cluster.request("GET", Target.node(node["metadata"]["name"]), "/healthz").text == "ok"


def test_proxy_right_alone_is_enough_and_a_missing_right_is_typed(account):
    with forward.sync.connect(kubeconfig=account({"services/proxy": "get"})) as cluster:
        app = Target.service("app", port=80, transport="proxy")
        assert cluster.request("GET", app).status == 200
        with pytest.raises(forward.Forbidden, match="services/proxy"):
            cluster.request("POST", app)
        with pytest.raises(forward.Forbidden, match="cannot list"):
            cluster.api("secrets").list()
    stranger = kubeconfig({"token": "wrong"})
    with (
        forward.sync.connect(kubeconfig=stranger, trusted=True) as cluster,
        pytest.raises(forward.Unauthorized),
    ):
        cluster.api("pods").list()


def test_webhook_service_is_verified_against_its_bundle(cluster):
    def hook(ca, **options):
        service = {"name": "app", "namespace": "default", "path": "/validate"}
        return Target.from_client_config(
            {"service": service, "caBundle": base64.b64encode(ca).decode()}, **options
        )

    assert (
        cluster.request("POST", hook(state("ca.crt").read_bytes()), json={}).json()["target"] == "/validate"
    )
    other = trustme.CA().cert_pem.bytes()
    with pytest.raises(forward.TlsError, match="not trusted"):
        cluster.request("POST", hook(other))
    with pytest.raises(forward.ConfigError, match="/proxy would not verify"):
        hook(other, transport="proxy")


def test_webhook_url_is_called_directly_and_verified(cluster):
    with Apiserver(tls=True).in_thread() as server:
        config = {"url": f"{server.url}/version", "caBundle": server.ca.cert_pem.bytes()}
        headers = {"Authorization": f"Bearer {server.token}"}
        assert (
            cluster.request("GET", Target.from_client_config(config), headers=headers).json()["major"] == "1"
        )
        with pytest.raises(forward.TlsError):
            cluster.request("GET", Target.from_client_config({"url": server.url}))


def test_custom_resource_goes_through_every_verb(cluster, module_namespace, request):
    group, short = unique("g") + ".example.com", unique("w")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [
        {
            "name": name,
            "served": True,
            "storage": name == "v1",
            "schema": schema,
            "subresources": {"status": {}},
        }
        for name in ("v1beta1", "v1")
    ]
    names = {"plural": "widgets", "kind": "Widget", "shortNames": [short]}
    spec = {"group": group, "scope": "Namespaced", "names": names, "versions": versions}
    cluster.api("crd").create({"metadata": {"name": f"widgets.{group}"}, "spec": spec})
    request.addfinalizer(lambda: module_namespace("delete", "crd", f"widgets.{group}", "--wait=false"))
    # The apiserver announces a new group's versions one by one, and prefers the best of those so far.
    wait_until(lambda: f"{group}/v1" in module_namespace("api-versions").split(), what="the CRD's v1")
    widgets = cluster.api(short, namespace=module_namespace.name)
    wait_until(lambda: widgets.list() == [], ignore=forward.NotFound, what="the CRD")

    with widgets.watch(field_selector="metadata.name=a", timeout=20) as events:
        made = widgets.apply({"metadata": {"name": "a"}, "spec": {"n": 1}})
        assert (made["apiVersion"], made["kind"]) == (f"{group}/v1", "Widget")
        rival = {"metadata": {"name": "a"}, "spec": {"n": 2}}
        with pytest.raises(forward.Conflict):
            widgets.apply(rival, field_manager="rival")
        widgets.apply(rival, field_manager="rival", force=True)
        with pytest.raises(forward.Conflict):
            widgets.update(made)
        widgets.patch("a", [{"op": "replace", "path": "/spec/n", "value": 3}])
        assert widgets.patch("a", {"status": {"ok": 1}}, subresource="status")["status"] == {"ok": 1}
        widgets.delete("a")
        seen = [(event.type[0], event.object["spec"]["n"]) for event in (next(events) for _ in range(5))]
    assert seen == [("A", 1), ("M", 2), ("M", 3), ("M", 3), ("D", 3)]

    for name in "bcd":
        old = widgets.create({"apiVersion": f"{group}/v1beta1", "metadata": {"name": name}})
        assert old["apiVersion"] == f"{group}/v1beta1"
    fallback = cluster.api("Widget", all_namespaces=True, api_version=[f"{group}/v2", f"{group}/v1beta1"])
    assert [each["apiVersion"] for each in fallback.list(page_size=2)] == [f"{group}/v1beta1"] * 3
    with pytest.raises(forward.NotFound):
        widgets.get("a")
    with pytest.raises(forward.Invalid):
        widgets.create({"metadata": {"name": "Not Valid"}})


def test_strategic_patch_merges_lists_and_odd_names_work(cluster, module_namespace):
    services = cluster.api("Service", namespace=module_namespace.name)
    services.create({"metadata": {"name": "s"}, "spec": {"ports": [{"name": "a", "port": 1}]}})
    patched = services.patch("s", {"spec": {"ports": [{"name": "b", "port": 2}]}}, strategic=True)
    assert {port["name"] for port in patched["spec"]["ports"]} == {"a", "b"}
    roles = cluster.api("roles.rbac.authorization.k8s.io", namespace=module_namespace.name)
    assert roles.apply({"metadata": {"name": "system:a b?#"}}) == roles.get("system:a b?#")


def test_two_clusters_work_side_by_side(cluster):
    api = Apiserver(tls=True)
    api.add_pod("far", {80: web({"pod": "far"})}, {"app": "app"})
    api.add_service("app", {"app": "app"}, {80: 80})
    with api.in_thread(), forward.sync.connect(kubeconfig=api.kubeconfig()) as other:
        for _ in range(2):
            assert other.request("GET", APP).json()["pod"] == "far"
            assert cluster.request("GET", APP).json()["pod"].startswith("app-")
            assert cluster.api("clusterroles").get("admin")["kind"] == "ClusterRole"
            with pytest.raises(forward.NotFound):
                other.api("clusterroles").list()


def test_official_clients_configuration_and_api_client_both_connect():
    with kubernetes.config.new_client_from_config() as client:
        for configuration in (client, client.configuration):
            with forward.sync.connect(configuration=configuration) as cluster:
                assert cluster.request("GET", APP).status == 200


def test_httpx_reaches_services_by_their_cluster_names(cluster):
    transport = forward.httpx.Transport(cluster, tls=forward.Tls(state("ca.crt").read_text()))
    with httpx.Client(mounts={"all://*.svc": transport}, trust_env=False) as client:
        seen = client.post("https://app.default.svc/x", files={"f": b"data"}, auth=("a", "b")).json()
        assert (seen["headers"]["host"], seen["headers"]["authorization"]) == (
            "app.default.svc",
            "Basic YTpi",
        )
        assert client.get("http://app.default.svc/moved", follow_redirects=True).json()["target"] == "/next"
        with client.stream("GET", "http://app.default.svc/events/2?every=60") as response:
            assert next(response.iter_lines()) == "data: 0"
        with pytest.raises(httpx.ReadTimeout):
            client.get("http://app.default.svc/slow/5", timeout=httpx.Timeout(30, read=0.2))


@pytest.mark.parametrize("style", [STYLES[0], STYLES[2]], ids=lambda style: style.name)
def test_async_httpx_works_under_both_loops(style):
    @style.run
    async def _():
        async with (
            style.connect() as cluster,
            httpx.AsyncClient(transport=forward.httpx.AsyncTransport(cluster)) as client,
        ):
            response = await client.get("http://app.default.svc.cluster.local/bytes/3000000")
        assert hashlib.sha256(response.content).hexdigest() == response.headers["x-sha256"]


def test_apply_takes_every_string_that_create_takes(cluster, namespace):
    maps = cluster.api("configmaps", namespace=namespace.name)
    data = {
        "plane": "".join(map(chr, range(0x10000))),  # it has lone surrogates, and one pair
        "astral": "\U0001f600 \U0010ffff",
        "lookalikes": r'\ud83d\ude00 \\\ud83d "a": \" \/ # ? <<',
    }
    created = maps.create({"metadata": {"name": "created"}, "data": data})
    assert maps.apply({"metadata": {"name": "applied"}, "data": data})["data"] == created["data"]
    assert created["data"]["astral"] == data["astral"]
    # A ControllerRevision's data is free in form, so its keys may be of any length.
    revision = {"metadata": {"name": "long"}, "revision": 1, "data": {"k" * 1100: 1, "\u00e9" * 200: 2}}
    applied = cluster.api("controllerrevisions", namespace=namespace.name).apply(revision)
    assert applied["data"] == revision["data"]


def test_scale_needs_no_kind_and_warnings_are_logged_once(cluster, namespace, caplog):
    deployments = cluster.api("deployments", namespace=namespace.name)
    labels, container = {"app": "idle"}, {"name": "idle", "image": "localhost/host:1"}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    spec = {"replicas": 0, "paused": True, "selector": {"matchLabels": labels}, "template": pod}
    deployments.create({"metadata": {"name": "idle"}, "spec": spec, "colour": "red"})
    deployments.create({"metadata": {"name": "also"}, "spec": spec, "colour": "red"})
    assert caplog.messages == ['the apiserver warns: unknown field "colour"']
    deployments.update({"metadata": {"name": "idle"}, "spec": {"replicas": 2}}, subresource="scale")
    assert deployments.get("idle")["spec"]["replicas"] == 2
    deployments.apply(
        {"metadata": {"name": "idle"}, "spec": {"replicas": 3}}, subresource="scale", force=True
    )
    assert deployments.get("idle")["spec"]["replicas"] == 3


def test_kubernetes_asyncio_configuration_connects_and_reaches_a_child(kubectl):
    async def main():
        config = kubernetes_asyncio.client.Configuration()
        await kubernetes_asyncio.config.load_kube_config(client_configuration=config)
        cluster = await forward.aio.connect(configuration=config)
        local = await cluster.forward_tcp(Target.service("web", port=80), process=True)
        assert fetch(local.port).text.strip() in kubectl.endpoints("web")
        await cluster.aclose()

    with leaving_nothing():
        asyncio.run(main())


UPLOAD_AND_EXIT = """
import socket, sys, forward
pod, key, way = sys.argv[1:]
cluster, target = forward.sync.connect(), forward.Target.pod(pod, port="script")
upload = f"sink {key} 4000000\\n".encode() + bytes(6_000_000)
if way == "stream":
    stream = cluster.open_stream(target)
    stream.send_all(upload)
else:
    local = cluster.forward_tcp(target, process=way == "child")
    client = socket.create_connection((local.host, local.port))
    client.sendall(upload)
"""


@pytest.mark.parametrize("way", ["port", "child", "stream"])
def test_exit_that_closes_nothing_delivers_an_upload_to_a_slow_pod(cluster, kubectl, way):
    pod, key = min(kubectl.pods("app=app")), unique("exit")
    run(sys.executable, "-c", UPLOAD_AND_EXIT, pod, key, way)
    records = Target.pod(pod, port="http")
    [record] = wait_until(
        lambda: cluster.request("GET", records, f"/records/{key}").json(), what="the record"
    )
    assert record["size"] == 6_000_000


def test_child_process_starts_a_temporary_relay_and_deletes_it(kubectl):
    pod = kubectl.get("pod", min(kubectl.pods("app=app")))
    with place_for_relays() as place:
        with forward.sync.connect(kubeconfig=place.kubeconfig, temporary_relay=True) as cluster:
            local = cluster.forward_tcp(Target.host(pod["status"]["podIP"], port=8001), process=True)
            assert fetch(local.port).json()["pod"] == pod["metadata"]["name"]
        place.wait_until_empty()
