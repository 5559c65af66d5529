"""The relay's chart as Helm renders it."""

import re
import tomllib

import click
import kubernetes_validate
import pytest
import yaml

from forward.cli.relay import relay
from forward.model.plan import RELAY_LABEL, RELAY_PORT
from forward.relay.policy import Rule
from tests.support.chart import helm, needs_helm, of_kind, only, render
from tests.support.cluster import ROOT, CommandFailed
from tests.support.relay import RELAY_CHART

pytestmark = needs_helm

LEAST = {"image": {"repository": "image"}, "allow": ["10.20.30.0/24:5432"]}
MOST = yaml.safe_load((ROOT / "tests/unit/data/relay-values-v1.yaml").read_text())
ADDED = yaml.safe_load((ROOT / "tests/unit/data/relay-values-v1-monitored.yaml").read_text())
DEFAULTS = yaml.safe_load((RELAY_CHART / "values.yaml").read_text())
OPTIONAL_KINDS = ("PodDisruptionBudget", "Service", "ServiceMonitor")


def template_of(values):
    return only(render(values, RELAY_CHART), "Deployment")["spec"]["template"]


@pytest.mark.parametrize("values", [LEAST, MOST | ADDED], ids=["least", "most"])
def test_lint_and_the_kubernetes_schemas_are_clean(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", RELAY_CHART, values=values)
    for each in render(values, RELAY_CHART):
        if each["kind"] != "ServiceMonitor":  # a custom resource
            kubernetes_validate.validate(each, "1.34", strict=True)


def test_every_value_is_in_the_readme_and_in_the_frozen_sample_and_the_version_is_the_packages():
    named = re.findall(r"`(\w+)[.\w]*`", (RELAY_CHART / "README.md").read_text().partition("## Values")[2])
    assert set(DEFAULTS) == set(MOST | ADDED) <= set(named)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((RELAY_CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_the_command_takes_the_arguments_that_the_chart_gives_it():
    pod = template_of(MOST)["spec"]
    name, *arguments = pod["containers"][0]["args"]
    given = click.Command.make_context(relay, name, arguments).params
    assert list(given["rules"]) == MOST["allow"] and all(map(Rule.parse, given["rules"]))
    assert (given["resume_timeout"], given["drain_timeout"], given["log_format"]) == (90, 600, "json")
    assert pod["terminationGracePeriodSeconds"] == 605
    assert {"name": RELAY_PORT, "containerPort": given["port"]} in pod["containers"][0]["ports"]


def test_no_value_hides_the_pod_from_clients_or_puts_it_in_a_mesh_and_it_has_no_token():
    labels = {RELAY_LABEL[0]: "other", "sidecar.istio.io/inject": "true"}
    template = template_of(LEAST | {"podLabels": labels, "commonLabels": labels})
    assert {RELAY_LABEL, ("sidecar.istio.io/inject", "false")} <= template["metadata"]["labels"].items()
    assert template["spec"]["automountServiceAccountToken"] is False


def test_the_disruption_budget_and_the_monitor_find_the_pods_and_only_the_admin_port_gets_a_service():
    objects = render(MOST | ADDED, RELAY_CHART)
    pod = only(objects, "Deployment")["spec"]["template"]
    budget, service, monitor = (only(objects, kind) for kind in OPTIONAL_KINDS)
    assert budget["spec"]["maxUnavailable"] == 0
    assert budget["spec"]["selector"]["matchLabels"] == service["spec"]["selector"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert service["spec"]["ports"] == [{"name": "metrics", "port": 9100, "targetPort": "relay-admin"}]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"] == [{"port": "metrics", "path": "/metrics", "interval": "10s"}]
    assert {("release", "prometheus"), ("team", "data")} <= monitor["metadata"]["labels"].items()


@pytest.mark.parametrize("values", [{}, dict.fromkeys(ADDED)], ids=["defaults", "reused from 0.1.0"])
def test_the_disruption_budget_and_the_monitor_are_off_unless_asked_for(values):
    assert not {each["kind"] for each in render(MOST | values, RELAY_CHART)} & set(OPTIONAL_KINDS)


def test_only_the_users_and_the_tests_own_account_are_bound_to_the_role():
    def subjects(values):
        bindings = of_kind(render(values, RELAY_CHART), "RoleBinding")
        return [
            each["subjects"]
            for each in bindings
            if "helm.sh/hook" not in each["metadata"].get("annotations", {})
        ]

    assert (subjects(LEAST), subjects(MOST)) == ([], [MOST["users"]])


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"allow": []}, "set allow to"),
        ({"allow": ["*"]}, "allow"),
        ({"allow": ["$(POD_IP)"]}, "allow"),
        ({"users": ["alice"]}, "users"),
        ({"alow": []}, "alow"),
        ({"image": {"repository": ""}}, "set image.repository"),
    ],
)
def test_a_wrong_value_fails_before_anything_is_installed(values, complaint):
    with pytest.raises(CommandFailed, match=rf"(?s)Error: .*{complaint}"):
        render(LEAST | values, RELAY_CHART)
