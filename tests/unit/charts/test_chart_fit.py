"""The chart in a platform team's hands: layered values, a parent chart, plug-ins and alerts."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from forward.config.load import parse_config
from forward.model.names import host_aliases
from tests.support.chart import (
    CHART,
    HELM,
    example_chart,
    helm,
    load_objects,
    needs_helm,
    of_kind,
    only,
    render,
)
from tests.support.cluster import run

pytestmark = needs_helm

DATA = Path(__file__).parents[1] / "data"
FROZEN = yaml.safe_load((DATA / "values-v1.yaml").read_text())
WEB = {"forwards": {"web": {"listen": "0.0.0.0:8080", "target": {"name": "web"}}}}
TESTED = {"test": {"enabled": True}}
DEPLOYED = yaml.safe_load((DATA / "values-v1-deployed.yaml").read_text())
SIDECAR = {"sidecar": {"enabled": True}}


def pod_of(objects, kind="Deployment"):
    return only(objects, kind)["spec"]["template"]["spec"]


def forwards_of(objects):
    return yaml.safe_load(only(objects, "ConfigMap")["data"]["forward.yaml"])["forwards"]


@pytest.mark.parametrize("where", ["alone", "in a parent"])
def test_an_environment_overrides_one_field_of_a_map_of_forwards_and_removes_another(tmp_path, where):
    def entry(name, listen):
        return {"listen": listen, "target": {"name": name, "namespace": "default", "port": 80}}

    chart, prefix = CHART, ""
    values = {"image": {"repository": "a"}, "forwards": {"web": entry("web", 8080), "db": entry("db", 5432)}}
    values |= SIDECAR
    if where == "in a parent":
        chart, prefix, values = example_chart(tmp_path), "forward.", {"forward": values}
    overrides = [f"--set={prefix}forwards.{each}" for each in ("db.target.namespace=staging", "web=null")]
    command = [HELM, "template", chart, "-f", "-", *overrides]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert done.stderr == ""
    target = {"name": "db", "namespace": "staging", "port": 80}
    assert forwards_of(load_objects(done.stdout)) == [{"name": "db", "listen": 5432, "target": target}]


def test_a_parent_can_switch_the_sidecar_off(tmp_path):
    [job] = render({"forward": {"enabled": False, "image": {"repository": "a"}}}, example_chart(tmp_path))
    assert job["spec"]["template"]["spec"].keys() == {"restartPolicy", "containers"}


@pytest.mark.parametrize("sidecar", [False, True])
def test_only_a_sidecars_config_and_rights_change_in_place(sidecar):
    def names(target):
        forwards = {"web": {"listen": "0.0.0.0:8080", "target": {"name": target}}}
        objects = render({"forwards": forwards, "sidecar": {"enabled": sidecar}})
        return {only(objects, kind)["metadata"]["name"] for kind in ("ConfigMap", "Role", "RoleBinding")}

    first, second = names("web"), names("wbe")
    assert first == second == {"x-forward"} if sidecar else first.isdisjoint(second)


def test_common_annotations_are_on_every_object_and_yield_to_its_own():
    common = {"owner": "edge", "empty": "", "a": "common", "helm.sh/hook": "pre-install"}
    objects = render(FROZEN | TESTED | {"commonAnnotations": common, "prometheusRule": {"enabled": True}})
    for each in objects:
        assert each["metadata"]["annotations"].items() >= {"owner": "edge", "empty": ""}.items()
    assert only(objects, "Ingress")["metadata"]["annotations"]["a"] == "ingress"
    assert only(objects, "Pod")["metadata"]["annotations"]["helm.sh/hook"] == "test"


def test_a_secrets_name_may_be_a_template():
    name = "{{ .Release.Name }}-secret"
    values = {
        "clusters": {"prod": {"secretName": name}},
        "ingress": {"secretName": name},
        "imagePullSecrets": [{"name": name}],
        "extraEnv": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": name, "key": "a"}}}],
        "extraVolumes": [{"name": "scratch", "secret": {"secretName": name}}],
    }
    objects = render(FROZEN | TESTED | values)
    counts = [
        json.dumps(only(objects, kind)).count('"x-secret"') for kind in ("Deployment", "Pod", "Ingress")
    ]
    assert counts == [4, 4, 1]
    route = {"path": "/", "target": {"name": "a", "scheme": "https", "tls": {"secret": name}}}
    objects = render({"forwards": {"a": {"listen": "0.0.0.0:80", "protocol": "http", "routes": [route]}}})
    assert forwards_of(objects)[0]["routes"][0]["target"]["tls"] == {"secret": "x-secret"}
    assert ["x-secret"] in [rule.get("resourceNames") for rule in only(objects, "Role")["rules"]]


@pytest.mark.parametrize(("user", "ours"), [(None, None), (1000, None), (0, 65532)])
def test_the_container_names_a_user_only_in_a_pod_that_runs_as_root(user, ours):
    [container] = pod_of(render(WEB | {"podSecurityContext": {"runAsUser": user}}))["containers"]
    assert container["securityContext"].get("runAsUser") == ours


def test_the_pods_own_sysctl_for_low_ports_is_not_given_twice():
    security = {"sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "80"}]}
    forwards = {"web": {"listen": "0.0.0.0:80", "target": {"name": "web"}}}
    assert (
        pod_of(render({"forwards": forwards, "podSecurityContext": security}))["securityContext"] == security
    )


def test_a_plug_in_that_picks_its_own_targets_gets_a_token_and_the_rules_that_it_is_given():
    plug_in = {"forwards": {"any": {"listen": "0.0.0.0:8080", "protocol": "router"}}}
    rule = {"apiGroups": [""], "resources": ["pods/portforward"], "verbs": ["create"]}
    assert "forward-token" in json.dumps(pod_of(render(plug_in)))
    objects = render(plug_in | {"rbac": {"extraRules": [rule, rule | {"namespace": "data"}]}})
    roles = {each["metadata"]["namespace"]: each["rules"] for each in of_kind(objects, "Role")}
    assert roles == {"home": [rule], "data": [rule]}
    subject = {"kind": "ServiceAccount", "name": pod_of(objects)["serviceAccountName"], "namespace": "home"}
    assert [each["subjects"] for each in of_kind(objects, "RoleBinding")] == [[subject]] * 2


def test_values_that_helm_reuses_from_version_1_need_none_of_the_new_defaults(tmp_path):
    """`--reuse-values` takes the old chart's defaults in place of the new one's."""
    chart = shutil.copytree(CHART, tmp_path / "forward")
    (chart / "values.yaml").write_text("{}")
    assert only(render(FROZEN, chart), "Deployment")


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_the_alerts_fire_when_they_should_and_only_then(tmp_path):
    objects = render(WEB | {"prometheusRule": {"enabled": True, "labels": {"release": "prometheus"}}})
    rule = only(objects, "PrometheusRule")
    assert rule["metadata"]["labels"]["release"] == "prometheus"
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rule["spec"]))
    run("promtool", "test", "rules", shutil.copy(DATA / "alerts.yaml", tmp_path))
    [test] = yaml.safe_load((DATA / "alerts.yaml").read_text())["tests"]
    fired = {each["alertname"] for each in test["alert_rule_test"] if each.get("exp_alerts")}
    assert fired == {each["alert"] for each in rule["spec"]["groups"][0]["rules"]}


def test_the_chart_and_the_program_agree_on_names_in_other_cluster_domains(tmp_path):
    values = {
        "clusterDomain": "Corp.Internal.",
        "clusters": {"same": {"secretName": "a"}, "other": {"secretName": "b", "clusterDomain": "k8s"}},
        "forwards": [
            {"name": "a", "listen": 80, "hostnames": ["a.shop.svc.corp.internal", "x.y.svc.cluster.local"]},
            {"name": "b", "listen": 80, "hostnames": ["b.x.svc"], "target": {"cluster": "same"}},
            {"name": "c", "listen": 80, "hostnames": ["c.x.svc.k8s"], "target": {"cluster": "other"}},
        ],
    }
    objects = render({"forward": values | SIDECAR | {"image": {"repository": "a"}}}, example_chart(tmp_path))
    config = parse_config(only(objects, "ConfigMap")["data"]["forward.yaml"], "", Path())
    aliases = {each["ip"]: each["hostnames"] for each in pod_of(objects, "Job")["hostAliases"]}
    assert aliases == host_aliases(config.forwards)
    assert [names[2] for names in aliases.values()] == [
        "a.shop.svc.corp.internal",
        "b.x.svc.corp.internal",
        "c.x.svc.k8s",
    ]
    assert "shop" in [role["metadata"].get("namespace") for role in of_kind(objects, "Role")]


def test_version_1_values_for_tls_and_the_gateway_api_keep_their_meaning():
    objects = render(DEPLOYED)
    assert forwards_of(objects)[0]["tls"] == {"secret": "x-tls", "clientCaFile": "clients.crt"}
    assert ["x-tls"] in [rule.get("resourceNames") for rule in only(objects, "Role")["rules"]]
    assert only(objects, "Service")["spec"]["loadBalancerSourceRanges"] == ["192.0.2.0/24"]
    rolling = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
    assert only(objects, "Deployment")["spec"]["strategy"] == rolling
    for pod in pod_of(objects), only(objects, "Pod")["spec"]:
        assert pod["initContainers"] == DEPLOYED["extraInitContainers"]

    assert not of_kind(objects, "Ingress")
    ports = {}
    for route in of_kind(objects, "HTTPRoute"):
        assert route["spec"]["parentRefs"] == DEPLOYED["httpRoute"]["parentRefs"]
        assert route["metadata"]["annotations"] == {"a": "route"}
        [host] = route["spec"]["hostnames"]
        for rule in route["spec"]["rules"]:
            [backend] = rule["backendRefs"]
            assert backend["name"] == "x-forward"
            ports |= {host + match["path"]["value"]: backend["port"] for match in rule["matches"]}
    assert ports == {"shop.example/": 8080, "shop.example/api": 8081, "*.shop.example/a%20b": 8080}
    [rule] = only(render(DEPLOYED | {"service": {}}), "NetworkPolicy")["spec"]["ingress"]
    assert rule == {"ports": [{"port": port} for port in (8443, 8080, 8081, 9091)]}


def test_extra_init_containers_run_before_a_sidecar(tmp_path):
    values = {"image": {"repository": "a"}, "extraInitContainers": DEPLOYED["extraInitContainers"]}
    pod = pod_of(render({"forward": values}, example_chart(tmp_path)), "Job")
    assert [each["name"] for each in pod["initContainers"]] == ["login", "forward"]


@pytest.mark.parametrize("chart", ["forward", "forward-relay"])
def test_helm_template_leaves_out_the_test_which_kubectl_could_not_update(chart):
    values = {"image": {"repository": "a"}} | (WEB if chart == "forward" else {"allow": ["10.0.0.1:80"]})
    assert "helm.sh/hook" not in json.dumps(render(values, CHART.with_name(chart)))
    assert only(render(values | TESTED, CHART.with_name(chart)), "Pod")


def test_an_upgrade_that_is_rendered_with_no_cluster_keeps_the_network_policy():
    """As `helm diff` renders one."""
    text = helm("template", "x", CHART, "--is-upgrade", values=WEB | {"image": {"repository": "a"}})
    assert only(load_objects(text), "NetworkPolicy")
