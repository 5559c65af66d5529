"""The chart as Helm renders it, and that it agrees with the Python that makes the same objects."""

import itertools
import json
import os
import re
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from forward.config.load import parse_config
from forward.forwarders.registry import make_forwarder
from forward.manifests.bundle import load_bundle
from forward.manifests.ingress import build_ingress
from forward.manifests.inject import Injection, inject_sidecar
from forward.manifests.rbac import forward_rights, role_rules
from forward.model.config import IngressSpec
from forward.model.errors import ConfigError
from forward.model.spec import ForwardSpec, Listen, Shutdown
from forward.model.target import KINDS, Target
from tests.support.chart import CHART, example_chart, helm, load_objects, needs_helm, of_kind, only, render
from tests.support.cluster import ROOT, CommandFailed

pytestmark = needs_helm

FROZEN = yaml.safe_load((Path(__file__).parents[1] / "data/values-v1.yaml").read_text())
DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
TENANTS = {"allowNamespaces": ["a"], "allowClusters": ["c"]}


def forward(**keys):
    return {"forwards": [{"name": "a", "listen": "0.0.0.0:8080", "target": {"name": "a"}, **keys}]}


def routes(*matches):
    return forward(protocol="http", routes=[{"target": {"name": "a"}, **each} for each in matches])


def gateway(**options):
    entry = {"name": "a", "listen": 8001, "protocol": "gateway", "options": options}
    return {"forwards": [entry], "sidecar": {"enabled": True}, "rbac": {"create": False}}


def config_of(objects):
    text = only(objects, "ConfigMap")["data"]["forward.yaml"]
    return parse_config(text, "forward.yaml", Path("/etc/forward"), read_ca=lambda _: "ca")


def pod_of(objects, kind="Deployment"):
    return only(objects, kind)["spec"]["template"]["spec"]


@pytest.mark.parametrize("values", [forward(), FROZEN], ids=["least", "most"])
def test_lint_and_the_kubernetes_schemas_are_clean(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values={"image": FROZEN["image"], **values})
    for each in render(values | {"test": {"enabled": True}}):
        if each["kind"] != "ServiceMonitor":  # a custom resource
            kubernetes_validate.validate(each, "1.34", strict=True)


def test_forwards_and_an_image_are_enough():
    objects = render(forward())
    kinds = ["ConfigMap", "Deployment", "NetworkPolicy", "Role", "RoleBinding", "Service"]
    assert sorted(each["kind"] for each in objects) == [*kinds, "ServiceAccount"]
    assert config_of(objects).shutdown == Shutdown(delay=5, drain=25)
    assert pod_of(objects)["terminationGracePeriodSeconds"] == 35
    assert only(objects, "Service")["spec"]["ports"] == [{"name": "a", "port": 8080, "targetPort": 8080}]


def test_version_1_values_keep_their_meaning():
    objects = render(FROZEN)
    config, deployment, pod = config_of(objects), only(objects, "Deployment"), pod_of(objects)
    [container], (service, metrics) = pod["containers"], of_kind(objects, "Service")
    assert [str(each.listen) for each in config.forwards] == ["0.0.0.0:5432", "localhost:6379", "0.0.0.0:80"]
    assert (config.admin, config.shutdown, config.ingress) == (
        Listen(9191, ("0.0.0.0",)),
        Shutdown(10, 90),
        None,
    )
    prod = config.clusters["prod"]
    assert (prod.kubeconfig, prod.context, prod.trusted) == (
        "/etc/forward-clusters/prod/config",
        "admin",
        False,
    )
    assert only(objects, "ConfigMap")["data"]["ca.crt"] == "a certificate\n"

    assert deployment["metadata"]["name"] == "edge"
    assert "replicas" not in deployment["spec"]
    selector = {"app.kubernetes.io/name": "bridge", "app.kubernetes.io/instance": "x"}
    assert deployment["spec"]["selector"]["matchLabels"] == service["spec"]["selector"] == selector
    metadata = deployment["spec"]["template"]["metadata"]
    assert metadata["labels"]["a"] == metadata["annotations"]["a"] == "pod"
    assert all(each["metadata"]["labels"]["team"] == "edge" for each in objects)
    for key in ("imagePullSecrets", "nodeSelector", "tolerations", "affinity", "topologySpreadConstraints"):
        assert pod[key] == FROZEN[key]
    assert (pod["priorityClassName"], pod["serviceAccountName"]) == ("high", "bridge")
    assert pod["terminationGracePeriodSeconds"] == 105
    low_ports = {"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}
    assert pod["securityContext"] == {"fsGroup": 1000, "sysctls": [low_ports]}
    assert pod["volumes"][-2:] == [
        {"name": "forward-secret-0", "secret": {"secretName": "prod-kubeconfig", "optional": True}},
        *FROZEN["extraVolumes"],
    ]

    assert (container["image"], container["imagePullPolicy"]) == (
        "registry.example/forward:7",
        "IfNotPresent",
    )
    assert container["args"][3:] == FROZEN["extraArgs"]
    assert container["resources"] == FROZEN["resources"]
    assert container["securityContext"] == DEFAULTS["securityContext"] | {"runAsUser": 1000}
    assert container["volumeMounts"][-1:] == FROZEN["extraVolumeMounts"]
    assert {each["name"]: each["value"] for each in container["env"]} == {
        **dict.fromkeys(["HTTP_PROXY", "http_proxy"], "http://proxy:3128"),
        **dict.fromkeys(["HTTPS_PROXY", "https_proxy"], "http://proxy:3129"),
        **dict.fromkeys(["NO_PROXY", "no_proxy"], "10.0.0.0/8"),
        "TZ": "UTC",
    }

    assert [(each["name"], each["port"]) for each in service["spec"]["ports"]] == [
        ("db", 5432),
        ("port-80", 80),
    ]
    assert (service["spec"]["type"], service["metadata"]["annotations"]) == ("NodePort", {"a": "service"})
    assert only(objects, "ServiceAccount")["metadata"]["annotations"] == {"a": "account"}
    assert only(objects, "ClusterRole")["rules"][0]["resourceNames"] == ["worker:9100"]
    scaler = only(objects, "HorizontalPodAutoscaler")["spec"]
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (3, 6)
    assert scaler["metrics"][0]["resource"]["target"]["averageUtilization"] == 70
    assert only(objects, "PodDisruptionBudget")["spec"]["maxUnavailable"] == "50%"
    ingress = only(objects, "Ingress")["spec"]
    assert (ingress["ingressClassName"], ingress["tls"][0]["secretName"]) == ("traefik", "shop-tls")
    clients, scrapers = only(objects, "NetworkPolicy")["spec"]["ingress"]
    assert (clients["from"][1:], clients["ports"]) == (
        FROZEN["networkPolicy"]["from"],
        [{"port": 5432}, {"port": 80}],
    )
    assert scrapers == {"from": FROZEN["networkPolicy"]["metricsFrom"], "ports": [{"port": 9191}]}
    monitor = only(objects, "ServiceMonitor")
    assert monitor["spec"]["selector"]["matchLabels"].items() <= metrics["metadata"]["labels"].items()
    assert (monitor["spec"]["endpoints"][0]["interval"], monitor["metadata"]["labels"]["release"]) == (
        "10s",
        "prometheus",
    )
    tested = render(FROZEN | {"test": FROZEN["test"] | {"enabled": True}})
    assert only(tested, "Pod")["spec"]["containers"][0]["args"][1] == "/health"


def admitted(values):
    """Each port that the NetworkPolicy opens, and to whom. None is everyone."""
    rules = only(render(values), "NetworkPolicy")["spec"]["ingress"]
    assert all(rule["ports"] and rule.get("from") != [] for rule in rules)  # an empty list means all
    return {port["port"]: rule.get("from") for rule in rules for port in rule["ports"]}


def test_the_network_policy_keeps_other_namespaces_off_ports_that_are_neither_guarded_nor_published():
    guarded = {"allowNamespaces": ["a"], "tokenFile": "/token"}
    lending = {"protocol": "http", "target": {"name": "a", "tokenFile": "/token"}}
    forwards = {
        "plain": {"listen": "0.0.0.0:1", "target": {"name": "a"}},
        "lending": {"listen": "0.0.0.0:2", **lending},
        "guarded": {"listen": "0.0.0.0:3", "protocol": "gateway", "options": guarded},
        "published": {"listen": "0.0.0.0:4", **PUBLISHED},
        "local": {"listen": 5, "target": {"name": "a"}},
        "encrypted": {"listen": "0.0.0.0:6", "tls": {"secret": "s"}, "target": {"name": "a"}},
        "mutual": {"listen": "0.0.0.0:7", "tls": {"secret": "s", "clientCaFile": "/ca"}, **lending},
    }
    values, namespace = {"forwards": forwards}, [{"podSelector": {}}]
    for policy in ({}, {"networkPolicy": {"enabled": True}}):
        assert admitted(values | policy) == dict.fromkeys([1, 2, 6], namespace) | dict.fromkeys(
            [3, 4, 7, 9091]
        )
    for kind in ("NodePort", "LoadBalancer"):
        assert admitted(values | {"service": {"type": kind}}) == dict.fromkeys([1, 2, 3, 4, 6, 7, 9091])
    test_pod = [{"podSelector": {"matchLabels": {"kube-forward/test": "x-forward"}}}]
    nobody = {"networkPolicy": {"from": [], "metricsFrom": []}}
    assert admitted(values | nobody) == dict.fromkeys([1, 2, 3, 4, 6, 7], test_pod)
    for off in ({"networkPolicy": {"enabled": False}}, {"sidecar": {"enabled": True}}):
        assert not of_kind(render(forward() | off), "NetworkPolicy")


def test_a_digest_pins_the_image():
    objects = render(forward() | {"image": {"repository": "image", "tag": "1", "digest": "sha256:ab"}})
    assert pod_of(objects)["containers"][0]["image"] == "image@sha256:ab"


def test_the_service_offers_just_the_listeners_that_are_off_loopback():
    hosts = ["", ":", "localhost:", "LocalHost:", "127.0.0.2:", "[::1]:", "unix:/a:", "0.0.0.0:", "[::]:"]
    listens = [f"{host}{port}" for port, host in enumerate(hosts, 2000)]
    forwards = [{"name": f"f{i}", "listen": each, "target": {"name": "a"}} for i, each in enumerate(listens)]
    objects = render({"forwards": forwards})
    open_ports = [each.listen.port for each in config_of(objects).forwards if not each.listen.is_local]
    assert [each["port"] for each in only(objects, "Service")["spec"]["ports"]] == open_ports == [2007, 2008]


def test_rights_are_those_that_inject_and_explain_derive():
    kinds = [*KINDS, *(short for _, short in KINDS.values()), "Services", "deployments.v1.apps"]
    identities = [{"name": "a"}, {"selector": "a=b"}]
    details = [
        {},
        {"port": 80},
        {"port": "80", "scheme": "https"},
        {"scheme": "https", "tls": {}},
        {"port": "www"},
        {"port": 80, "balance": "one"},
        {"port": 80, "includeUnready": True},
    ]
    ways = [("tcp", "auto"), ("HTTP", "auto"), ("http", "proxy"), ("http", "portforward"), ("tcp", "direct")]
    forwards = []
    for kind, identity, detail, (protocol, transport) in itertools.product(kinds, identities, details, ways):
        is_possible = "name" in identity and transport != "portforward" and detail.get("port") != "www"
        if "tls" in detail and (protocol == "tcp" or transport == "proxy"):
            continue
        is_possible &= (protocol, transport) != ("tcp", "auto")
        if (kind not in ("node", "no") or is_possible) and (kind in ("service", "pod", "node") or not detail):
            place = {"namespace": f"n{len(forwards)}"}
            target = {"kind": kind, "transport": transport, **identity, **detail, **place}
            forwards.append({"protocol": protocol, "target": target})
    for transport in ("auto", "proxy", "portforward"):
        forwards.append(
            {
                "protocol": "gateway",
                "options": {"allowNamespaces": [transport], "transport": transport, "tokenFile": "/token"},
            }
        )
    targets = [
        {"name": "b"},
        {"name": "a", "namespace": "home"},
        {"url": "http://a"},
        {"name": "c", "cluster": "c"},
    ]
    forwards.append(
        {"protocol": "http", "routes": [{"path": f"/{i}", "target": t} for i, t in enumerate(targets)]}
    )
    secure = {"name": "a", "port": 443, "scheme": "https"}
    for target in [
        secure | {"tls": {"secret": "s"}},
        secure | {"tls": {"secret": "s"}, "kind": "node", "transport": "direct"},
        secure | {"tls": {"secret": "s"}, "cluster": "c"},
        secure | {"tls": {"verify": False}},
        secure | {"tls": {"verify": False, "certFile": os.devnull}},
        secure | {"tokenFile": os.devnull},
    ]:
        forwards.append({"protocol": "http", "target": target | {"namespace": f"n{len(forwards)}"}})
    forwards.append({"protocol": "http", "target": {"url": "https://a", "tls": {"secret": "for-url"}}})
    forwards.append({"tls": {"secret": "for-listener"}, "target": {"name": "c", "cluster": "c"}})
    forwards = [{"name": f"f{i}", "listen": f"0.0.0.0:{2000 + i}", **each} for i, each in enumerate(forwards)]

    objects = render(
        {"forwards": forwards, "rbac": {"allowNodes": True}, "clusters": {"c": {"secretName": "c"}}}
    )
    rights = {}
    for each in config_of(objects).forwards:
        for right in forward_rights(each):
            rights.setdefault(right.namespace or "home", []).append(right)
    roles = of_kind(objects, "Role") + of_kind(objects, "ClusterRole")
    rendered = {role["metadata"].get("namespace", "*"): role["rules"] for role in roles}
    assert rendered == {namespace: role_rules(some) for namespace, some in rights.items()}
    assert len(rendered) > 200


@pytest.mark.parametrize(
    ("keys", "takes_relay"),
    [
        ({"target": {"kind": "Host", "name": "db.test", "port": 5432}}, True),
        (
            {
                "protocol": "http",
                "target": {"kind": "host", "name": "a", "scheme": "https", "tokenFile": os.devnull},
            },
            True,
        ),
        ({"protocol": "http", "target": {"kind": "deploy", "name": "a", "transport": "relay"}}, True),
        ({"protocol": "http", "target": {"name": "a", "namespace": "other"}}, True),
        ({"protocol": "http", "target": {"name": "a", "tokenFile": os.devnull}}, False),
        ({"target": {"name": "a", "transport": "portforward"}}, False),
        ({"target": {"kind": "host", "name": "db.test", "port": 5432, "cluster": "c"}}, False),
        ({"protocol": "gateway", "options": {"allowNamespaces": ["a"]}}, True),
        ({"protocol": "gateway", "options": TENANTS}, False),
        ({"protocol": "gateway", "options": TENANTS | {"allowDefaultCluster": True}}, True),
        ({"protocol": "gateway", "options": {"allowNamespaces": ["a"], "transport": "relay"}}, True),
    ],
)
def test_the_relays_rights_are_those_that_inject_derives(keys, takes_relay):
    clusters = {"c": {"secretName": "c", "relay": "far"}}
    values = {"forwards": [{"name": "a", "listen": 8080, **keys}], "sidecar": {"enabled": True}}
    objects = render(values | {"relay": "door", "clusters": clusters})
    config, rights = config_of(objects), {}
    assert (config.relay, config.clusters["c"].relay) == ("door", "far")
    for right in forward_rights(config.forwards[0], config.relay):
        rights.setdefault(right.namespace or "home", []).append(right)
    rendered = {role["metadata"]["namespace"]: role["rules"] for role in of_kind(objects, "Role")}
    assert rendered == {namespace: role_rules(some) for namespace, some in rights.items()}
    assert ("door" in rendered) == takes_relay


def test_a_host_with_no_relay_fails_the_chart():
    with pytest.raises(CommandFailed, match="forward a needs a relay"):
        render(forward(target={"kind": "host", "name": "db.test", "port": 5432}))


@pytest.mark.parametrize(
    "keys",
    [
        {"target": {"name": "a", "cluster": "c"}},
        {"protocol": "gateway", "options": TENANTS | {"tokenFile": "/token"}},
        {
            "protocol": "gateway",
            "options": {"allowClusters": ["c"], "allowNodes": True, "tokenFile": "/token"},
        },
    ],
)
def test_a_remote_cluster_gets_no_rights_and_no_token_and_is_untrusted(keys):
    forwards = [{"name": "a", "listen": "0.0.0.0:8080", **keys}]
    objects = render({"forwards": forwards, "clusters": {"c": {"secretName": "c"}}})
    assert not [each for each in objects if "Role" in each["kind"]]
    assert pod_of(objects)["automountServiceAccountToken"] is False
    assert [each["name"] for each in pod_of(objects)["volumes"]] == ["forward-config", "forward-secret-0"]
    cluster = config_of(objects).clusters["c"]
    assert (cluster.kubeconfig, cluster.trusted) == ("/etc/forward-clusters/c/value", False)


@pytest.mark.parametrize(
    "named", [{}, {"className": "traefik", "secretName": "tls", "annotations": {"a": "1"}}]
)
def test_the_ingress_is_the_one_that_the_reconciler_builds_and_the_pod_has_no_right_to_it(named):
    def publishing(name, port, *routes):
        routes = [{"target": {"name": "a"}, **route} for route in routes]
        return {"name": name, "listen": f"0.0.0.0:{port}", "protocol": "http", "routes": routes}

    urls = ["https://B.example:8443/z/", "http://b.example", "https://*.c.example", "http://a.example/"]
    forwards = [
        publishing("a", 8080, {"host": "private"}, *({"externalUrl": url} for url in urls)),
        publishing("b", 8081, {"externalUrl": "https://b.example", "path": "/api"}),
    ]
    objects = render({"forwards": forwards, "ingress": named})
    ingress = only(objects, "Ingress")
    del ingress["metadata"]["labels"]
    spec = IngressSpec(
        name="x-forward",
        service="x-forward",
        namespace="home",
        class_name=named.get("className"),
        secret_name=named.get("secretName"),
        annotations=named.get("annotations", {}),
    )
    assert ingress == build_ingress(spec, config_of(objects).forwards)
    assert ingress["spec"]["tls"][0]["hosts"] == ["*.c.example", "b.example"]
    paths = ingress["spec"]["rules"][2]["http"]["paths"]
    ports = {each["path"]: each["backend"]["service"]["port"]["number"] for each in paths}
    assert ports == {"/": 8080, "/api": 8081, "/z": 8080}
    assert "ingress" not in json.dumps(only(objects, "Role"))
    assert build_ingress(spec, config_of(render(forward())).forwards) is None


def test_the_chart_and_inject_make_the_same_container_and_volumes(tmp_path):
    values = {
        "image": {"repository": "image", "tag": "1"},
        "fullnameOverride": "app-pod-forward",
        "clusters": {"prod": {"secretName": "keys"}},
        "proxy": {"http": "http://a", "https": "http://me:$(X)@b", "noProxy": "c"},
    }
    named = {"forwards": {"api": {"listen": 443, "hostnames": ["api.data.svc"]}}}
    objects = render({"forward": values | named}, example_chart(tmp_path))
    assert not of_kind(objects, "Deployment") + of_kind(objects, "Service")
    assert config_of(objects).shutdown.delay == 0
    (tmp_path / "forward.yaml").write_text(only(objects, "ConfigMap")["data"]["forward.yaml"])
    variables = zip(("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"), values["proxy"].values(), strict=True)
    injection = Injection(
        bundle=load_bundle(tmp_path / "forward.yaml"),
        image="image:1",
        default_namespace=lambda: "home",
        env=[{"name": each, "value": value} for name, value in variables for each in (name, name.lower())],
        secrets=[("keys", "/etc/forward-clusters/prod")],
    )
    bare = "{apiVersion: v1, kind: Pod, metadata: {name: app}, spec: {containers: [{name: app}]}}"
    injected = only(load_objects(inject_sidecar(bare, "", injection)), "Pod")["spec"]
    for key in ("initContainers", "volumes", "serviceAccountName", "hostAliases", "securityContext"):
        assert pod_of(objects, "Job")[key] == injected[key]
    [standalone] = pod_of(render(values | forward()))["containers"]
    assert [standalone | {"restartPolicy": "Always"}] == injected["initContainers"]


@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
def test_a_sidecar_waits_for_a_kubeconfig_only_if_it_is_the_only_one(tmp_path, names):
    values = {
        "image": {"repository": "image", "tag": "1"},
        "clusters": {name: {"secretName": name} for name in names},
        "forwards": {"web": {"listen": 8080, "target": {"name": "web", "cluster": "a"}}},
    }
    objects = render({"forward": values}, example_chart(tmp_path))
    (tmp_path / "forward.yaml").write_text(only(objects, "ConfigMap")["data"]["forward.yaml"])
    injection = Injection(
        bundle=load_bundle(tmp_path / "forward.yaml"),
        image="image:1",
        default_namespace=lambda: "home",
        secrets=[*((name, f"/etc/forward-clusters/{name}") for name in names), ("other", "/etc/other")],
    )
    bare = "{apiVersion: v1, kind: Pod, metadata: {name: app}, spec: {containers: [{name: app}]}}"
    injected = only(load_objects(inject_sidecar(bare, "", injection)), "Pod")["spec"]
    for pod in (pod_of(objects, "Job"), injected):
        secrets = [each["secret"] for each in pod["volumes"] if "secret" in each]
        optional = [each["secretName"] for each in secrets if each.get("optional")]
        assert optional == ([] if names == ["a"] else names)


PUBLISHED = {"protocol": "http", "routes": [{"externalUrl": "https://a.example", "target": {"name": "a"}}]}
GATEWAY = {"forwards": [{"name": "a", "listen": "0.0.0.0:8001", "protocol": "gateway"}]}
WITH_TOKEN = {"forwards": [GATEWAY["forwards"][0] | {"options": {"tokenFile": "/token"}}]}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "set forwards"),
        (forward() | {"image": {}}, "set image.repository"),
        (forward(listen=8080), "every forward listens on loopback"),
        (forward(listen="0.0.0.0:9091"), "the port 9091 is taken by the admin server"),
        ({"forwards": forward()["forwards"] * 2}, "the name a is taken"),
        ({"forwards": {"b": forward()["forwards"][0]}}, "its key is its name"),
        ({"forwards": {"a": {"listen": 80, "targt": {}}}}, "targt"),
        ({"forwards": [{"listen": 80, "target": {"name": "a"}}]}, "missing property 'name'"),
        (forward() | {"replicas": 2}, "replicas"),
        (forward() | {"shutdown": {"drian": "1s"}}, "drian"),
        (forward(target={"name": "a", "prot": 80}), "prot"),
        (forward(protocol="http", options={"accesLog": True}), "accesLog"),
        (forward(target={}), "give it a target"),
        (forward(target={"port": 80}), "one of name, selector and url"),
        (forward(target={"kind": "servce", "name": "a"}), "cannot forward to the kind"),
        (forward(target={"name": "a", "cluster": "c"}), "there is no cluster c"),
        (forward(protocol="http", target={"kind": "node", "name": "a"}), "set rbac.allowNodes"),
        (
            forward(protocol="http", target={"kind": "node", "selector": "a"})
            | {"rbac": {"allowNodes": True}},
            "name its node",
        ),
        (GATEWAY | {"rbac": {"create": False}}, "needs options.tokenFile"),
        (WITH_TOKEN, "set allowNamespaces"),
        (forward(target={"selector": "a=b", "allNamespaces": True}), "services in the whole cluster"),
        (forward(routes=[{"target": {"name": "a"}}]), "routes need protocol: http"),
        (forward(target={"name": "a", "scheme": "https", "tls": {"caFile": "ca.crt"}}), "add it under files"),
        (forward(target={"name": "a", "transport": "proxy"}), "carries only HTTP"),
        (forward(protocol="http", target={"name": "a", "tls": {}}), "tls needs"),
        (forward(target={"url": "http://a", "port": 80}), "goes with tls and tokenFile alone"),
        (forward(protocol="http", target={"name": "a", "tokenFile": "token"}), "stay out of the ConfigMap"),
        (forward(target={"name": "a", "tokenFile": "/token"}), "credentials need protocol: http"),
        (forward(protocol="http", target={"url": "http://a", "tokenFile": "/token"}), "or verified TLS"),
        (forward(tls={"clientCaFile": "/ca"}), "tls takes either secret"),
        (forward(tls={"secret": "s", "certFile": "/a"}), "or certFile and keyFile"),
        (forward(tls={"certFile": "tls.crt"}), "use tls.secret"),
        (forward(tls={"secret": "s", "clientCaFile": "clients.crt"}), "there is no file clients.crt"),
        (forward() | {"service": {"loadBalancerSourceRanges": ["10.0.0.0/8"]}}, "needs service.type"),
        (routes({"path": "/api/*"}), "not a plain prefix"),
        (routes({"host": "a:80"}), "is not a host"),
        (routes({"externalUrl": "a.example"}), "write externalUrl like"),
        (routes({"path": "/a"}, {"path": "/a/"}), "two routes take /a"),
        (gateway(allowNamespaces=[]), "allowNamespaces is empty"),
        (gateway(allowDefaultCluster=False), "would reach no cluster"),
        (gateway(allowClusters=["c"]), "there is no cluster c"),
        (forward() | {"serviceAccount": {"create": False}}, "the account default"),
        (forward(**PUBLISHED) | {"sidecar": {"enabled": True}}, "set ingress.service"),
        (forward(listen=8080, **PUBLISHED) | {"sidecar": {"enabled": True}}, "so it needs listen"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_that_could_not_work_are_refused_with_the_reason(values, message):
    with pytest.raises(CommandFailed, match=message):
        render(values)


@pytest.mark.parametrize("protocol", ["tcp", "http", "gateway"])
def test_the_schema_knows_the_options_of_each_built_in_protocol(protocol):
    checks = json.loads((CHART / "values.schema.json").read_text())["$defs"]["KnownForward"]["allOf"]
    [known] = [
        each["then"]["properties"]["options"]["properties"]
        for each in checks[1:]
        if re.match(each["if"]["properties"]["protocol"]["pattern"], protocol)
    ]
    with pytest.raises(ConfigError) as caught:
        make_forwarder(ForwardSpec("a", protocol=protocol, target=Target.pod("a"), options={"?": 1}))
    assert str(caught.value).endswith(": " + ", ".join(sorted(known)) if known else "it takes none")


def test_the_readme_describes_every_value_and_the_schema_knows_it():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    assert FROZEN.keys() <= DEFAULTS.keys() == schema.keys() - {"enabled", "global"}
    described = set(re.findall(r"`([\w.]+)`", (CHART / "README.md").read_text()))
    for key, default in DEFAULTS.items():
        keys = schema[key].get("properties") if key != "resources" and isinstance(default, dict) else None
        assert keys is None or keys.keys() == default.keys()
        assert ({f"{key}.{each}" for each in keys} if keys else {key}) <= described


def test_the_chart_has_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
