"""`forward discover` against the scripted apiserver."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from forward.cli.root import group
from forward.config.load import parse_config
from forward.model.errors import ConfigError, NotFound
from forward.model.names import host_aliases
from tests.support.apiserver import Apiserver
from tests.support.inject import Inject, pod


@pytest.fixture
def api():
    with Apiserver().in_thread() as api:
        yield api


@pytest.fixture
def discover(api, tmp_path):
    kubeconfig = api.write_kubeconfig(tmp_path / "kubeconfig")

    def run(*flags):
        words = ["discover", "--kubeconfig", str(kubeconfig), *flags]
        return parse_config(CliRunner().invoke(group, words, catch_exceptions=False).stdout, "", Path())

    return run


def test_discover_writes_a_valid_config_whatever_the_names(api, discover):
    names = ["s3157", "s6858", "a" * 63, "a" * 62 + "b", "null", "1e", "no", "localhost", "123"]
    api.page_size = 2
    for name in [*names, "$(x)"]:
        api.call(api.add_service, name, {"a": "b"}, {("a", 5): 1, ("b", 65535): 1}, namespace="data")
    found = discover("-n", "data").forwards
    assert [(each.target.name, each.target.port, each.listen.port) for each in found] == [
        (name, port, port) for name in sorted(names) for port in (5, 65535)
    ]
    assert len(host_aliases(found)) == len(names)


def test_discover_says_so_when_it_finds_nothing(api, discover):
    api.call(api.add_service, "kubernetes", {"a": "b"}, {443: 6443}, {"tier": "api"})
    with pytest.raises(NotFound, match="namespace default has no service"):
        discover()
    with pytest.raises(NotFound, match=r"no service has the labels tier=apj.*tier=api"):
        discover("-l", "tier=apj")
    for flags in (["-l", "a b c"], ["-n", "../x"]):
        with pytest.raises(ConfigError):
            discover(*flags)


def add_alias(api, name, host, *ports):
    spec = {"type": "ExternalName", "externalName": host, "ports": [{"port": port} for port in ports]}
    api.call(api.put, {"kind": "Service", "metadata": {"name": name, "namespace": "default"}, "spec": spec})


def add_members(api, service, *hostnames, namespace="default"):
    metadata = {"name": "members", "namespace": namespace, "labels": {"kubernetes.io/service-name": service}}
    endpoints = [{"addresses": ["10.0.0.1"], "hostname": each} for each in hostnames]
    api.call(api.put, {"kind": "EndpointSlice", "metadata": metadata, "endpoints": endpoints})


def listed(config):
    return [(*each.hostnames, each.listen.port) for each in config.forwards]


def test_bare_names_are_listed_for_one_namespace_only(api, discover, caplog):
    for namespace in ("a", "b", "c"):
        api.call(api.add_service, "web", {"a": "b"}, {80: 80}, namespace=namespace)
    assert listed(discover("-n", "a", "-n", "a")) == [("web.a.svc", "web", 80)]
    assert listed(discover("-n", "b,typo", "-n", "a")) == [("web.a.svc", 80), ("web.b.svc", 80)]
    assert "namespace typo has no service to forward to" in caplog.text
    assert listed(discover("-A")) == [("web.a.svc", 80), ("web.b.svc", 80), ("web.c.svc", 80)]


def test_a_member_answers_on_its_pods_port_too(api, discover):
    api.call(api.add_service, "db", {"a": "b"}, {80: 8080})
    add_members(api, "db", "db-0", "$(x)")
    config = discover()
    member = "db-0.db.default.svc", "db-0.db"
    assert listed(config) == [("db.default.svc", "db", 80), (*member, 80), (*member, 8080)]
    assert {each.target.port for each in config.forwards} == {80}


def test_a_members_bare_name_gives_way_to_a_service_of_that_name(api, discover):
    for name in ("db", "db-0"):
        api.call(api.add_service, name, {"a": "b"}, {80: 80}, namespace="db")
    add_members(api, "db", "db-0", namespace="db")
    assert ("db-0.db.db.svc", 80) in listed(discover("-n", "db"))


def test_an_alias_is_listed_if_it_can_be_reached(api, discover, caplog):
    api.call(api.add_service, "db", {"a": "b"}, {5432: 5432}, namespace="data")
    add_alias(api, "portless", "db.data.svc.cluster.local.")
    add_alias(api, "corp", "db.data.svc.corp.internal", 5432)
    add_alias(api, "outside", "db.example.com", 443)
    add_alias(api, "via", "outside.default.svc")
    add_alias(api, "loop", "loop.default.svc", 1)

    def names(config):
        return [each.name for each in config.forwards]

    assert names(discover()) == ["portless-5432"]
    assert len(caplog.messages) == 4 and caplog.text.count("--cluster-domain") == 1
    config = discover("--cluster-domain", "corp.internal")
    assert (names(config), config.cluster_domain) == (["corp-5432"], "corp.internal")
    config = discover("--relay", "tools")
    assert (names(config), config.clusters["scripted"].relay) == (
        ["corp-5432", "outside-443", "portless-5432", "via-443"],
        "tools",
    )


def output_of(*flags, **env):
    return CliRunner().invoke(group, ["discover", *flags], env=env, catch_exceptions=False).stdout


@pytest.mark.parametrize("is_current", [False, True])
@pytest.mark.parametrize(
    ("context", "name"),
    [
        ("prod", "prod"),
        ("no", "no"),
        ("arn:aws:eks:eu-west-1:1:cluster/prod", "arn-aws-eks-eu-west-1-1-cluster-prod"),
        ('_a"}, b: {\n# \x85\N{ROCKET}' + "c" * 200, "a-b-" + "c" * 59),
        ("本番", "cluster"),
    ],
    ids=["plain", "boolean", "arn", "syntax", "not ASCII"],
)
def test_the_config_names_the_context_that_it_came_from(api, tmp_path, context, name, is_current):
    api.call(api.add_service, "web", {"a": "b"}, {80: 80})
    document = api.kubeconfig()
    document["contexts"].append(document["contexts"][0] | {"name": context})
    document["current-context"] = context if is_current else "scripted"
    (path := tmp_path / "kubeconfig").write_text(
        json.dumps(document, ensure_ascii=False).replace("\x85", "\\u0085")
    )
    config = parse_config(
        output_of(*["--context", context] * (not is_current), KUBECONFIG=str(path)), "", Path()
    )
    assert {key: (each.context, each.kubeconfig) for key, each in config.clusters.items()} == {
        name: (context, None)
    }
    assert [each.target.cluster for each in config.forwards] == [name]


def test_the_config_names_a_kubeconfig_that_was_given_as_a_flag(api, discover, tmp_path):
    api.call(api.add_service, "web", {"a": "b"}, {80: 80})
    [cluster] = discover().clusters.values()
    assert (cluster.kubeconfig, cluster.trusted) == (str(tmp_path / "kubeconfig"), True)


def test_a_context_whose_server_was_overridden_is_not_named(api, discover, caplog):
    api.call(api.add_service, "web", {"a": "b"}, {80: 80})
    config = discover("--server", api.url, "--relay", "tools")
    assert (dict(config.clusters), config.relay) == ({}, "tools")
    assert "give forward run the same --server" in caplog.text


@pytest.mark.parametrize("by_flag", [False, True])
def test_inject_says_what_to_change_in_such_a_config(api, tmp_path, by_flag):
    api.call(api.add_service, "web", {"a": "b"}, {80: 80})
    kubeconfig = str(api.write_kubeconfig(tmp_path / "mine"))
    config = output_of(*["--kubeconfig", kubeconfig] * by_flag, KUBECONFIG=kubeconfig)
    with pytest.raises(ConfigError, match=r"--secret .* delete clusters.scripted .*`cluster: scripted`"):
        Inject(tmp_path)(pod(), config=config)
