"""A pod's host names: `inject` writes them, and the chart's templates come to the same."""

import json
from pathlib import Path

import pytest

from forward.config.load import parse_config
from forward.manifests.rbac import forward_rights, role_rules
from forward.model.errors import ConfigError
from forward.model.names import host_aliases
from tests.support.chart import needs_helm, of_kind, only, render
from tests.support.cluster import CommandFailed
from tests.support.inject import pod, pod_spec, with_config

DB = with_config("listen: 5432, hostnames: [postgres.data.svc, postgres]")
NAMES = ["postgres.data.svc", "postgres.data", "postgres.data.svc.cluster.local", "postgres"]
OURS, THEIRS = {"ip": "127.145.160.147", "hostnames": NAMES}, {"ip": "10.0.0.1", "hostnames": ["own"]}


def test_inject_adds_its_names_to_the_pods_own_and_takes_them_back(inject):
    once = inject(pod(hostAliases=[THEIRS], serviceAccountName="own"), "-n", "a", config=DB)
    assert pod_spec(once)["hostAliases"] == [THEIRS, OURS]
    [warning] = inject.warnings
    assert "a new name needs a new pod" in warning
    assert "on all addresses cannot have port 5432" in warning
    assert inject(once, config=DB) == once
    assert pod_spec(inject(once))["hostAliases"] == [THEIRS]
    assert "hostAliases" not in pod_spec(inject(inject(pod(), "-n", "a", config=DB)))


def test_an_address_has_one_entry_whoever_wrote_it(inject):
    def config(names):
        return with_config(f'listen: "127.0.0.1:80", hostnames: [{names}], target: {{name: a}}')

    shared = inject(pod(hostAliases=[{"ip": "127.0.0.1", "hostnames": ["own"]}]), config=config("a"))
    assert pod_spec(shared)["hostAliases"] == [{"ip": "127.0.0.1", "hostnames": ["own", "a"]}]
    assert inject(shared, config=config("a")) == shared
    grown = inject(inject(pod(), config=config("a")), config=config("a, b"))
    assert pod_spec(grown)["hostAliases"] == [{"ip": "127.0.0.1", "hostnames": ["a", "b"]}]


@pytest.mark.parametrize(
    ("app", "message"),
    [
        (pod(hostAliases=[THEIRS | {"hostnames": ["Postgres.data"]}]), "give Postgres.data another address"),
        (
            pod(containers=[{"name": "app", "ports": [{"containerPort": 5432}]}]),
            "app uses port 5432.*drop that containerPort",
        ),
    ],
)
def test_inject_refuses_a_name_or_a_port_that_the_app_has(inject, app, message):
    with pytest.raises(ConfigError, match=message):
        inject(app, "-n", "a", config=DB)


def forwards(*entries):
    """Each entry is `listen`, the names, and any other keys."""
    named = [
        {"name": f"f{index}", "listen": listen, "hostnames": names.split(), **keys}
        for index, (listen, names, keys) in enumerate(entries)
    ]
    return [{"name": "open", "listen": "0.0.0.0:8080", "target": {"url": "http://a"}}, *named]


@needs_helm
def test_helm_and_python_come_to_the_same_addresses_names_and_rights():
    url = {"target": {"url": "http://b"}}
    by_proxy = {"protocol": "http", "target": {"transport": "proxy"}}
    entries = forwards(
        *((5432, f"host-{index}.example.com", url) for index in range(100)),
        (443, "API.a.svc.cluster.local. api", {}),
        ("444", "api.a.svc", {}),
        (443, "www.example.com web.b.svc other.c.svc", by_proxy),
        (443, "web-0.web.d.svc", by_proxy),
        (443, "web-0.web.e.svc", {"target": {"kind": "po"}}),
        (443, "web.f.svc", {"target": {"name": "own", "namespace": "g", "port": 1}}),
        (443, "web.h.svc", {"target": {"kind": "deploy", "selector": "a=b"}}),
        (443, "web.i.svc", url),
        ("127.0.1.1:443", "fixed.j.svc", {}),
        (":7000", "one", url),
        ("0.0.0.0:7001", "two", url),
        ("[::]:7002", "three", url),
    )
    objects = render({"forwards": entries})
    config = parse_config(only(objects, "ConfigMap")["data"]["forward.yaml"], "", Path())
    spec = only(objects, "Deployment")["spec"]["template"]["spec"]
    aliases = [{"ip": ip, "hostnames": names} for ip, names in host_aliases(config.forwards).items()]
    assert spec["hostAliases"] == aliases
    assert spec["securityContext"]["sysctls"] == [
        {"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}
    ]
    rights = [right for each in config.forwards for right in forward_rights(each)]
    assert {role["metadata"]["namespace"]: role["rules"] for role in of_kind(objects, "Role")} == {
        namespace: role_rules(each for each in rights if each.namespace == namespace)
        for namespace in "abdeghj"
    }


@needs_helm
@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([(1, "s3157.data.svc", {}), (2, "s6858.data.svc", {})], "both come to"),
        ([(1, "a.data.svc", {}), (2, "b.data.svc a.data", {})], "two addresses"),
        ([(1, "a.data.svc", {}), (1, "a.data.svc", {})], "is taken"),
        ([(8080, "a.data.svc", {})], "is taken"),
        ([("unix:/a", "a.data.svc", {})], "IP address"),
        ([(1, "a.data.svc *.example.com", {})], "is not a host name"),
        ([(1, "a.data.svc 10.0.0.1", {})], "is not a host name"),
        ([(1, "api", {"target": {"url": "http://API:81/"}})], "lead back"),
    ],
)
def test_helm_refuses_the_names_that_python_does(entries, message):
    values = {"forwards": forwards(*entries)}
    with pytest.raises(ConfigError, match=message):
        parse_config(json.dumps(values), "", Path())
    with pytest.raises(CommandFailed, match=message):
        render(values)
