"""`forward inject` takes what kubectl takes, fits the pod that it finds, and says what it does to it."""

import cProfile
import json
import pstats
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from forward.model.errors import ConfigError
from forward.model.spec import parse_quantity
from tests.support.chart import load_objects, of_kind, only
from tests.support.inject import json_stream, pod, pod_spec, with_config

DATA = Path(__file__).parents[1] / "data"
OWN = {"serviceAccountName": "own"}
ELSEWHERE = with_config("listen: 5000, target: {name: a, namespace: data}")
LOW = with_config("listen: 80, target: {name: a}")
SYSCTL = {"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}


def sample(name):
    return (DATA / "inject" / name).read_text()


def sidecar(text, kind="Pod"):
    return pod_spec(text, kind)["initContainers"][0]


def app(**resources):
    return pod(containers=[{"name": "app", "image": "app", "resources": resources}], **OWN)


@pytest.mark.parametrize("name", ["duplicate-key", "timestamp", "quota", "hostnetwork"])
def test_every_line_of_a_sample_stays(inject, name):
    text = sample(f"{name}.yaml")
    output = inject(text)
    assert sidecar(output, "Deployment")["name"] == "forward"
    lines = iter(output.splitlines())
    assert all(line in lines for line in text.splitlines())


def test_a_json_stream_stays_one_and_keeps_its_numbers_and_escapes(inject):
    odd = '"x": [1.10, 1e3, "\\ud83d\\ude00"], "kind": "Pod"'
    output = inject(sample("json-stream.json").replace('"kind": "Pod"', odd))
    assert odd in output
    assert only(json_stream(output), "Pod")["spec"]["initContainers"][0]["name"] == "forward"


@pytest.mark.parametrize("opted_out", [0, 1], ids=["the anchor", "the alias"])
def test_of_two_pods_that_share_a_spec_only_the_wanted_one_changes(inject, opted_out):
    text = sample("shared-anchor.yaml")
    if opted_out == 0:
        first, second = (line for line in text.splitlines() if "metadata" in line)
        text = text.replace(first, "SWAP").replace(second, first).replace("SWAP", second)
    pods = of_kind(yaml.safe_load(inject(text))["items"], "Pod")
    assert pods.pop(opted_out) == yaml.safe_load(text)["items"][opted_out]
    assert pods[0]["spec"]["initContainers"][0]["name"] == "forward"


def test_a_typed_lists_items_need_not_say_their_kind(inject):
    item = {key: pod()[key] for key in ("metadata", "spec")}
    output = json.loads(inject(json.dumps({"apiVersion": "v1", "kind": "PodList", "items": [item]})))
    assert only(output["items"], "Pod")["spec"]["initContainers"]


def test_what_version_1_injected_is_replaced_and_nothing_is_left_over(inject):
    old = (DATA / "injected-v1.yaml").read_text()
    config = only(load_objects(old), "ConfigMap")["data"]["forward.yaml"]
    new = inject(old, "-n", "shop", config=config)
    assert not [line for line in inject.warnings if "another config" in line]
    assert load_objects(new) == load_objects(inject(sample("quota.yaml"), "-n", "shop", config=config))


@pytest.mark.parametrize("form", ["documents", "list"])
def test_the_work_grows_with_the_input_and_no_faster(inject, form):
    def calls(count):
        items = [pod(f"app-{index}") for index in range(count)]
        whole = {"apiVersion": "v1", "kind": "List", "items": items}
        text = inject(yaml.safe_dump_all(items if form == "documents" else [whole]))
        with cProfile.Profile() as profile:
            inject(text)
        return pstats.Stats(profile).total_calls

    assert calls(40) < 4.1 * calls(10)


def test_a_namespace_goes_to_each_object_that_needs_one_and_names_none(inject):
    def thing(version, kind, **metadata):
        return {"apiVersion": version, "kind": kind, "metadata": {"name": "a", **metadata}}

    scope = {"spec": {"group": "x.test", "scope": "Cluster", "names": {"kind": "Wide"}}}
    things = [
        thing("v1", "Service"),
        thing("v1", "Secret", namespace="own"),
        thing("v1", "Endpoints", namespace=""),
        thing("v1", "Namespace"),
        thing("x.test/v1", "Node"),
        thing("x.test/v1", "Wide"),
        thing("apiextensions.k8s.io/v1", "CustomResourceDefinition") | scope,
        pod(),
    ]
    objects = load_objects(inject(yaml.safe_dump_all(things), "-n", "shop", config=ELSEWHERE))
    assert {each["kind"]: each["metadata"].get("namespace") for each in objects} == {
        **dict.fromkeys(["Service", "Endpoints", "Node", "Pod", "ConfigMap", "ServiceAccount"], "shop"),
        **dict.fromkeys(["Namespace", "Wide", "CustomResourceDefinition"]),
        **dict.fromkeys(["Role", "RoleBinding"], "data"),
        "Secret": "own",
    }


@pytest.mark.parametrize("name", ["b", "pod/b", "Pods/b", "po/b"])
def test_only_picks_workloads_and_leaves_the_others_as_they_are(inject, name):
    text = inject(yaml.safe_dump_all([pod("a"), pod("b"), pod("c")]), "--only", "a")
    objects = load_objects(inject(text, "--only", name, config=ELSEWHERE.replace(", namespace: data", "")))
    assert objects[:5] == load_objects(text)[:5]
    assert ["initContainers" in each["spec"] for each in of_kind(objects, "Pod")] == [True, True, False]
    with pytest.raises(ConfigError, match=r"--only deploy/b: .* it has Pod/a, Pod/b, Pod/c"):
        inject(text, "--only", "deploy/b")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-f other.yaml", "give it once"),
        ("--requests mem=1Gi", "'mem=1Gi' is not cpu="),
        ("--limits memory=1GB", "'1GB' is not an amount"),
        ("--limits cpu", "'' is not an amount"),
    ],
)
def test_a_bad_flag_is_refused(inject, flags, message):
    assert inject(pod(), *flags.split(), status=2) == ""
    assert message in inject.warnings[-1]


REQUESTS = {"cpu": "50m", "memory": "64Mi"}


@pytest.mark.parametrize(
    ("limits", "flags", "expected"),
    [
        ({}, "", [REQUESTS, None]),
        ({"cpu": "100m", "memory": "32Mi"}, "", [REQUESTS, {"cpu": "500m", "memory": "192Mi"}]),
        ({"memory": "8Gi", "x.test/gpu": 1}, "", [REQUESTS, {"memory": "192Mi"}]),
        ({"memory": "8Gi"}, "--requests memory=1G", [REQUESTS | {"memory": "1G"}, {"memory": "1G"}]),
        (
            {},
            "--limits cpu=2 --limits memory=48Mi",
            [REQUESTS | {"memory": "48Mi"}, {"cpu": "2", "memory": "48Mi"}],
        ),
    ],
)
def test_the_sidecar_has_the_limits_that_the_app_has_in_its_own_size(inject, limits, flags, expected):
    resources = sidecar(inject(app(limits=limits), *flags.split()))["resources"]
    assert [resources["requests"], resources.get("limits")] == expected


def test_the_memory_limit_grows_with_the_budget_and_the_connections(inject):
    config = with_config("listen: 5000, maxConnections: 80, target: {name: a}") + "\nmemoryBudget: 1Gi"
    limits = sidecar(inject(app(limits={"memory": "1Gi"}), config=config))["resources"]["limits"]
    assert limits == {"memory": f"{48 + 1024 + 10}Mi"}


def test_a_request_above_its_limit_is_refused(inject):
    with pytest.raises(ConfigError, match="request of cpu is above its limit, 900m"):
        inject(pod(), "--requests", "cpu=1", "--limits", "cpu=900m")


def test_amounts_are_read_as_kubernetes_reads_them():
    amounts = {
        "1500m": 1.5,
        "700m": 0.7,
        "1.5Gi": 3 << 29,
        ".5": 0.5,
        "2k": 2000,
        "2Ki": 2048,
        "1e3": 1000,
        "1E": 10**18,
        3: 3,
    }
    assert {text: parse_quantity(text) for text in amounts} == amounts


@pytest.mark.parametrize(("user", "ours"), [(None, None), (1000, None), (0, 65532)])
def test_the_sidecar_names_a_user_only_in_a_pod_that_runs_as_root(inject, user, ours):
    assert (
        sidecar(inject(pod(securityContext={"runAsUser": user})))["securityContext"].get("runAsUser") == ours
    )


def test_a_low_port_gets_the_sysctl_unless_the_pod_has_set_it(inject):
    other = {"name": "net.ipv4.tcp_syncookies", "value": "1"}
    once = inject(pod(securityContext={"sysctls": [other]}), config=LOW)
    assert pod_spec(once)["securityContext"] == {"sysctls": [other, SYSCTL]}
    assert inject(once, config=LOW) == once
    with pytest.raises(ConfigError, match="keeps the sidecar from port 80"):
        inject(pod(securityContext={"sysctls": [SYSCTL | {"value": "443"}]}), config=LOW)


ROLLOUT = {
    "apiVersion": "argoproj.io/v1alpha1",
    "kind": "Rollout",
    "spec": {"template": {"spec": pod()["spec"]}},
}


@pytest.mark.parametrize(
    ("item", "why"),
    [
        (pod(os={"name": "windows"}), "Windows"),
        (pod(nodeSelector={"kubernetes.io/os": "windows"}), "Windows"),
        (pod(hostNetwork=True), "port 80 needs a sysctl"),
        (pod() | ROLLOUT, "does not know this kind"),
    ],
)
def test_a_pod_that_cannot_have_the_sidecar_is_left_alone_with_one_line(inject, item, why):
    assert inject(item, config=LOW) == yaml.safe_dump(item)
    [line] = inject.warnings
    assert f"{item['kind']}/app: it is left alone" in line
    assert why in line


@pytest.mark.parametrize(
    ("item", "effect"),
    [
        (pod(**OWN), None),
        (pod(imagePullSecrets=[{"name": "a"}]), None),
        (pod(), "add them to imagePullSecrets"),
        (pod(hostNetwork=True, **OWN), "the node's ports 5432, 9091"),
        (pod(shareProcessNamespace=True, **OWN), "sees the sidecar's process"),
        (pod(resources={"limits": {"cpu": "1"}}, **OWN), "the pod's own resources"),
        (app(requests={"cpu": "1000m"}, limits={"cpu": 1, "memory": "1Gi"}), "Guaranteed to Burstable"),
        (app(requests={"cpu": "900m"}, limits={"cpu": 1, "memory": "1Gi"}), None),
    ],
)
def test_a_side_effect_gets_a_warning(inject, item, effect):
    assert sidecar(inject(item))["name"] == "forward"
    assert [effect in line for line in inject.warnings] == [True] * bool(effect)


def test_replacing_another_config_gets_a_warning(inject):
    once = inject(pod())
    inject(once)
    assert not inject.warnings
    inject(once, config=LOW)
    assert "Pod/app: it was injected with another config" in inject.warnings[0]
    inject(only(load_objects(once), "Pod"))
    assert "may have been injected with another config" in inject.warnings[0]


HELM, ARGO = "helm.sh/hook", "argocd.argoproj.io/hook"


@pytest.mark.parametrize(
    ("given", "changed"),
    [
        ({HELM: "pre-install,pre-upgrade"}, {f"{HELM}-weight": "-1"}),
        (
            {HELM: "pre-install", f"{HELM}-weight": "-5", f"{HELM}-delete-policy": "hook-succeeded"},
            {f"{HELM}-weight": "-6", f"{HELM}-delete-policy": "hook-succeeded,before-hook-creation"},
        ),
        (
            {ARGO: "PreSync", f"{ARGO}-delete-policy": "HookSucceeded"},
            {f"{ARGO}-delete-policy": "HookSucceeded,BeforeHookCreation"},
        ),
        ({"argocd.argoproj.io/sync-wave": "-2"}, {}),
    ],
)
def test_what_is_added_is_made_in_the_workloads_phase_and_before_it(inject, given, changed):
    hook = pod() | {"metadata": {"name": "app", "annotations": given | {"unrelated": "a"}}}
    *added, workload = load_objects(inject(hook))
    assert [each["metadata"]["annotations"] for each in added] == [given | changed] * 4
    assert workload["metadata"] == hook["metadata"]
    for each in added:
        kubernetes_validate.validate(each, "1.34", strict=True)


def test_a_plug_in_with_no_target_gets_the_token_of_the_pods_account(inject):
    spec = pod_spec(inject(pod(**OWN), config=with_config("listen: 5000, protocol: router")))
    assert [each["name"] for each in spec["volumes"]] == ["forward-config", "forward-token"]
