"""`clusterSecrets` in the chart, and that `inject` grants the same."""

import json
from pathlib import Path

import pytest
import yaml

from forward.config.load import parse_config
from forward.model.secrets import ClusterSecret
from tests.support.chart import load_objects, needs_helm, of_kind, only, render
from tests.support.cluster import CommandFailed
from tests.support.inject import Inject, pod

pytestmark = needs_helm

FROZEN = yaml.safe_load((Path(__file__).parents[1] / "data/values-v1-tenants.yaml").read_text())
SIDECAR = {"sidecar": {"enabled": True}}


def gateway(*clusters, **options):
    options = {"allowClusters": clusters, "allowNamespaces": ["shop"]} | options
    return {
        "name": "any",
        "listen": 8001,
        "protocol": "gateway",
        "options": {k: v for k, v in options.items() if v},
    }


def database(cluster, **keys):
    return {"name": "db", "listen": 5432, "target": {"name": "db", "cluster": cluster, **keys}}


def secrets_rule(*names):
    rule = {"apiGroups": [""], "resources": ["secrets"], "verbs": ["list", "watch"]}
    return [rule | {"resourceNames": list(names)} if names else rule]


def rules(objects):
    assert not of_kind(objects, "ClusterRole")
    return {role["metadata"]["namespace"]: role["rules"] for role in of_kind(objects, "Role")}


def test_version_1_values_keep_their_meaning():
    objects = render(FROZEN)
    config = parse_config(only(objects, "ConfigMap")["data"]["forward.yaml"], "forward.yaml", Path())
    assert config.cluster_secrets == ClusterSecret("tenants", "{cluster}-admin", "config")
    assert rules(objects) == {"tenants": secrets_rule()}


@pytest.mark.parametrize(
    ("secrets", "forwards", "expected"),
    [
        ({"namespace": "fleet"}, [gateway("*"), database("north")], {"fleet": secrets_rule()}),
        ({"key": "config"}, [gateway("*")], {"home": secrets_rule()}),
        (
            {"namespace": "fleet", "name": "of-{cluster}"},
            [gateway("south"), database("north")],
            {"fleet": secrets_rule("of-north", "of-south")},
        ),
        ({"namespace": "team-{cluster}"}, [gateway("*"), database("north")], {}),
    ],
)
def test_the_chart_and_inject_grant_the_same_rights_and_mount_a_token(tmp_path, secrets, forwards, expected):
    config = {"clusterSecrets": secrets, "forwards": forwards}
    assert rules(render(config | SIDECAR)) == expected
    exposed = {"name": "url", "listen": "0.0.0.0:80", "protocol": "http", "target": {"url": "http://a.test"}}
    deployment = only(render(config | {"forwards": [*forwards, exposed]}), "Deployment")
    assert "serviceAccountToken" in json.dumps(deployment)

    inject = Inject(tmp_path)
    injected = inject(pod(), "--namespace", "home", config=json.dumps(config))
    assert rules(load_objects(injected)) == expected
    assert "serviceAccountToken" in injected
    assert any("no right to those Secrets" in line for line in inject.warnings) == (not expected)


@pytest.mark.parametrize(
    ("secrets", "forward", "words"),
    [
        ({}, gateway("*"), r"no cluster for \* to stand for"),
        ({}, gateway("north"), "there is no cluster north; add it"),
        ({"namespace": "a"}, gateway("*", allowNamespaces=None), "set allowNamespaces"),
        ({"namespace": "a"}, database("North"), "no Secret can be named"),
        ({"namespace": "a"}, database("north", transport="direct"), "not trusted"),
        ({"name": "kubeconfig"}, database("north"), "the same Secret"),
        ({"name": "{tenant}"}, database("north"), "clusterSecrets.name"),
    ],
)
def test_values_that_the_pod_would_refuse_fail_the_chart(secrets, forward, words):
    with pytest.raises(CommandFailed, match=words):
        render({"clusterSecrets": secrets, "forwards": [forward]} | SIDECAR)
