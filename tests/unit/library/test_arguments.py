"""What the library takes besides plain values, and what it says to a value of the wrong type."""

import base64
import json
import ssl
from datetime import UTC, datetime

import pytest
from kubernetes import client

import forward
from forward import Target, Tls
from forward.calls.call import encode_json
from tests.support.apiserver import Apiserver
from tests.support.exchange import echo, web

WEB = Target.pod("web-0", port=80)
PEM = "-----BEGIN CERTIFICATE-----"


@pytest.fixture(scope="module")
def cluster():
    api = Apiserver()
    api.add_pod("web-0", {80: web(lambda _, body: body), 7: echo})
    with api.in_thread(), forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
        yield cluster


def test_models_are_taken_wherever_an_object_is(cluster):
    def config_map(value):
        return client.V1ConfigMap(metadata=client.V1ObjectMeta(name="a"), binary_data={"n": value})

    maps = cluster.api("configmaps")
    assert maps.create(config_map("MQ=="))["binaryData"] == {"n": "MQ=="}
    assert maps.update(config_map("Mg=="))["binaryData"] == {"n": "Mg=="}
    assert maps.apply(config_map("Mw=="))["binaryData"] == {"n": "Mw=="}
    assert maps.patch("a", config_map("NA=="))["binaryData"] == {"n": "NA=="}
    assert maps.create({"metadata": client.V1ObjectMeta(name="b")})["metadata"]["name"] == "b"
    echoed = cluster.request("POST", WEB, json=[config_map("NQ==")]).json()
    assert echoed == [{"metadata": {"name": "a"}, "binaryData": {"n": "NQ=="}}]


def test_a_model_is_written_as_the_official_client_writes_it():
    peer = client.V1NetworkPolicyPeer(pod_selector=client.V1LabelSelector(match_labels={"a_b": "c"}))
    rule = client.V1NetworkPolicyIngressRule(_from=[peer], ports=[client.V1NetworkPolicyPort(port=80)])
    policy = client.V1NetworkPolicy(
        metadata=client.V1ObjectMeta(creation_timestamp=datetime(2020, 1, 2, tzinfo=UTC), generation=0),
        spec=client.V1NetworkPolicySpec(ingress=[rule], pod_selector=client.V1LabelSelector()),
    )
    assert json.loads(encode_json(policy)) == client.ApiClient().sanitize_for_serialization(policy)


def test_a_webhooks_client_config_may_be_a_model():
    service = client.AdmissionregistrationV1ServiceReference(name="hook", namespace="ops", port=8443)
    bundle = base64.b64encode(PEM.encode()).decode()
    config = client.AdmissionregistrationV1WebhookClientConfig(service=service, ca_bundle=bundle)
    expected = Target.service("hook", namespace="ops", port=8443, scheme="https", tls=Tls(PEM))
    assert Target.from_client_config(config) == expected


def test_pem_may_be_bytes():
    assert Tls(ca=PEM.encode()) == Tls(ca=PEM)


def test_a_wrong_type_is_a_config_error_that_names_the_argument(cluster):
    maps, stream = cluster.api("configmaps"), cluster.open_stream(Target.pod("web-0", port=7))
    calls = [
        (Tls, {}, "ca server_name cert key ca_file cert_file key_file secret verify"),
        (Target, {"kind": "svc", "name": "a"}, "kind name namespace port scheme transport tls path cluster"),
        (Target.service, {"name": "a"}, "selector token_file"),
        (Target.parse, {}, "text"),
        (Target.url, {"url": "https://a"}, "url tls"),
        (Target.from_client_config, {}, "client_config"),
        (forward.sync.connect, {}, "kubeconfig context namespace"),
        (cluster.request, {"method": "GET", "target": WEB}, "method target path content params headers"),
        (cluster.request, {"method": "GET", "target": WEB}, "max_size timeout body_timeout"),
        (cluster.api, {"resource": "pods"}, "resource namespace api_version timeout"),
        (lambda **options: cluster.forward_tcp(WEB, **options).__enter__(), {}, "host port"),
        (maps.list, {}, "field_selector page_size"),
        (maps.create, {}, "body"),
        (maps.apply, {"body": {"metadata": {"name": "a"}}}, "body field_manager subresource"),
        (maps.patch, {"name": "a", "patch": {}}, "name patch"),
        (maps.delete, {"name": "a"}, "propagation grace_period"),
        (stream.send_all, {}, "data"),
        (stream.receive_some, {}, "max_bytes"),
        (forward.httpx.Transport, {"cluster": cluster}, "tls token_file"),
    ]
    with stream:
        for function, good, names in calls:
            for name in names.split():
                with pytest.raises(forward.ConfigError, match=name):
                    function(**good | {name: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)})


def test_a_lone_surrogate_is_a_config_error_that_names_the_argument(cluster):
    service = {"name": "a", "namespace": "b", "path": "/\ud800"}
    for name, call in [
        ("url", lambda: Target.url("https://a/\ud800")),
        ("url", lambda: Target.from_client_config({"url": "https://\udc80/"})),
        ("path", lambda: Target.from_client_config({"service": service})),
        ("path", lambda: cluster.request("GET", WEB, "/\ud800")),
        ("params", lambda: cluster.request("GET", WEB, params={"\ud800": 1})),
        ("server_name", lambda: Tls(server_name="\ud800")),
        ("field_selector", lambda: cluster.api("pods").list(field_selector="\ud800")),
    ]:
        with pytest.raises(forward.ConfigError, match=f"{name} is not valid Unicode"):
            call()


def test_a_subresource_that_is_no_object_says_what_to_use(cluster):
    with pytest.raises(forward.ConfigError, match=r"pods/log is a stream of bytes.*kubectl logs"):
        cluster.api("pods").get("web-0", subresource="log")


def test_a_target_that_names_another_cluster_is_refused(cluster):
    elsewhere = Target("pod", "web-0", port=80, cluster="prod")
    for use in (
        lambda: cluster.request("GET", elsewhere),
        lambda: cluster.stream("GET", elsewhere).__enter__(),
        lambda: cluster.open_stream(elsewhere),
        lambda: cluster.forward_tcp(elsewhere).__enter__(),
        lambda: cluster.forward_http(elsewhere).__enter__(),
    ):
        with pytest.raises(forward.ConfigError, match=r"cluster 'prod'.*connect\(context="):
            use()
