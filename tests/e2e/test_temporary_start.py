"""A temporary relay that cannot start, or whose client ends abruptly, says why and leaves nothing."""

import json
import re
import signal
import sys
import time

import pytest

from forward.transports.relay.carrier import SILENT_TICKS
from tests.support.clients import greeting
from tests.support.temporary import place_for_relays
from tests.support.waiting import wait_until

TARGET = ("tcp", "app.default.svc", ":greet")
RIGHTS = {
    "jobs.batch": "create patch delete",
    "pods": "list watch",
    "pods/portforward": "create",
    "events": "list",
}
NOWHERE = {"spec": {"nodeSelector": {"disk": "none"}}}
# The command, with seconds in place of the minutes for which an abandoned relay waits.
IMPATIENT = """
from forward.transports.relay.temporary import manifest
manifest.START_SECONDS, manifest.WAIT_SECONDS, manifest.KEEP_SECONDS = 15, 4, 0
from forward.cli import main
main()
"""


@pytest.fixture
def place():
    with place_for_relays() as place:
        yield place


@pytest.fixture
def patched(tmp_path):
    def flags(patch):
        (path := tmp_path / "patch.json").write_text(json.dumps(patch))
        return "--relay-pod", path

    return flags


@pytest.fixture
def fails(forward, place):
    def check(pattern, *flags):
        process = forward.run(*TARGET, *place.flags, *flags, deadline=30)
        assert (process.status, process.stdout) == (1, "")
        assert re.search(f"^error: cannot start a temporary relay: {pattern}", process.stderr, re.M)
        assert process.stderr.count("cannot start") == 1
        assert not place.namespace.get("jobs")["items"]
        place.wait_until_empty()
        return process

    return check


def test_an_image_that_cannot_be_pulled(fails):
    fails(
        "its image cannot be pulled: .*localhost:1/absent.*--relay-image",
        "--relay-image=localhost:1/absent:1",
    )


def test_an_image_with_no_python(fails):
    fails("its pod failed: .*python3.* not found.*--relay-image", "--relay-image=localhost/host:1")


def forbid_more(place, resource):
    place.namespace("create", "quota", "full", f"--hard={resource}=0")
    wait_until(lambda: place.namespace.get("quota", "full")["status"], what="the quota to be counted")


@pytest.mark.parametrize(("resource", "refused"), [("pods", "pod"), ("count/jobs.batch", "Job")])
def test_a_full_quota(fails, place, resource, refused):
    forbid_more(place, resource)
    fails(f"its {refused} was refused: .*exceeded quota: full.*--relay-pod")


def test_port_forward_serves_for_as_long_as_no_other_relay_can_start(forward, place):
    process = forward(*TARGET, *place.flags)
    forbid_more(place, "pods")
    place.namespace("delete", "pods", "--all")
    assert greeting(process.port).startswith("app-")
    process.wait_for_log("using port-forward, as the relay failed: cannot start .*exceeded quota")
    place.namespace("delete", "quota", "full")
    process.wait_for(
        lambda: greeting(process.port) and "the relay works again" in process.stderr, "a relay", 60
    )


def test_a_patch_that_the_namespace_forbids(fails, patched):
    fails("its pod was refused: .*violates PodSecurity.*--relay-pod", *patched({"spec": {"hostPID": True}}))


def test_a_patch_with_a_misspelt_field(fails, patched):
    fails(".*unknown field .*tolerashuns.*--relay-pod", *patched({"spec": {"tolerashuns": []}}))


def test_a_pod_that_fits_no_node(fails, patched):
    process = fails("its pod fits no node: .*didn't match.*--relay-pod", *patched(NOWHERE))
    assert "is waiting for a node: 0/1 nodes" in process.stderr


@pytest.mark.parametrize(("resource", "verb"), [("jobs.batch", "delete"), ("pods/portforward", "create")])
def test_a_missing_right(fails, place, account, resource, verb):
    rights = {
        key: left for key, verbs in RIGHTS.items() if (left := verbs.replace(verb * (key == resource), ""))
    }
    place.flags = ("--temporary-relay", "--kubeconfig", account(rights, place.name))
    fails(f"you may not {verb} {resource.removesuffix('.batch')} in namespace {place.name}; .* edit")


def test_the_rights_that_the_docs_name_are_enough(forward, place, account, kubectl):
    address = kubectl.get("pod", min(kubectl.pods("app=app")))["status"]["podIP"]
    flags = ("--temporary-relay", "--kubeconfig", account(RIGHTS, place.name))
    process = forward("tcp", f"host/{address}", ":7001", *flags)
    assert greeting(process.port).startswith("app-") and process.stop() == 0
    place.wait_until_empty()


def test_a_cluster_that_chooses_the_user_itself_gets_no_fixed_one(forward, place, patched, kubectl):
    """As OpenShift does. The patch stands in for the user that it would fill in."""
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": place.name}}
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": place.name}}
    rule = {
        "expression": "!has(object.spec.securityContext.runAsUser)",
        "message": "runAsUser: Invalid value",
    }
    policy = {"matchConstraints": {"resourceRules": [pods], "namespaceSelector": here}, "validations": [rule]}
    binding = {"policyName": place.name, "validationActions": ["Deny"]}
    kinds = {"ValidatingAdmissionPolicy": policy, "ValidatingAdmissionPolicyBinding": binding}
    kubectl.apply(*(common | {"kind": kind, "spec": spec} for kind, spec in kinds.items()))
    try:
        fixed = json.dumps({"spec": {"securityContext": {"runAsUser": 1}}})
        trial = ("run", "trial", "--image=any", "--dry-run=server", f"--overrides={fixed}")
        place.namespace("label", "namespace", place.name, "pod-security.kubernetes.io/enforce-")
        wait_until(lambda: not place.namespace(*trial, check=False), what="the policy")
        user = {"spec": {"containers": [{"name": "relay", "securityContext": {"runAsUser": 1000700000}}]}}
        process = forward(*TARGET, *place.flags, *patched(user))
        assert greeting(process.port).startswith("app-")
        assert process.stderr.count("starting a temporary relay") == 2
        assert len(place.namespace.get("jobs")["items"]) == 1
    finally:
        kubectl("delete", ",".join(kinds), place.name)


@pytest.mark.parametrize("moment", ["starting a temporary relay", "waiting for its pod to take the code"])
def test_ctrl_c_during_the_start_leaves_nothing(forward, place, moment):
    process = forward.start(*TARGET, *place.flags)
    process.wait_for_log(moment)
    process.signal(signal.SIGINT)
    assert (process.wait(10), process.stdout) == (0, "")
    assert not place.namespace.get("jobs")["items"]
    place.wait_until_empty()


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ((*TARGET, "--temporary-relay"), 0),
        (("expose", "hook", "443"), 0),
        (("request", "app.default.svc", "http", "/", "--temporary-relay"), 128 + signal.SIGHUP),
        (("explain", "app.default.svc", "http", "--temporary-relay"), 128 + signal.SIGHUP),
    ],
    ids=["tcp", "expose", "request", "explain"],
)
def test_a_terminal_that_closes_leaves_nothing(forward, place, patched, arguments, status):
    process = forward.start(*arguments, "--kubeconfig", place.kubeconfig, *patched(NOWHERE))
    wait_until(lambda: place.pods, what="the relay's pod")
    process.signal(signal.SIGHUP)
    ended = process.wait(10)
    assert not place.namespace.get("jobs")["items"]
    assert ended == status
    place.wait_until_empty()


def test_a_killed_client_leaves_nothing_whenever_it_dies(spawn, place, patched):
    def start(*flags):
        return spawn(sys.executable, "-c", IMPATIENT, *TARGET, *place.flags, *flags)

    for flags in ((), patched(NOWHERE)):  # a pod that waits for its code, and one that never runs
        early = start(*flags)
        early.wait_for_log("starting a temporary relay")
        early.signal(signal.SIGKILL)
    late = start().wait_for_ports()
    running = re.search(r"job/(\S+)", late.stderr)[1]
    assert "activeDeadlineSeconds" not in place.namespace.get("job", running)["spec"]
    late.signal(signal.SIGKILL)
    place.wait_until_empty(60)


def test_a_client_that_wakes_to_find_its_relay_gone_starts_another(spawn, place):
    process = spawn(sys.executable, "-c", IMPATIENT, *TARGET, *place.flags).wait_for_ports()
    process.signal(signal.SIGSTOP)
    morning = time.monotonic() + SILENT_TICKS + 1  # a shorter pause is no sleep
    place.namespace("delete", "pods", "--all", "--grace-period=1")
    wait_until(lambda: not place.leftovers and time.monotonic() > morning, what="the relay to be gone")
    process.signal(signal.SIGCONT)
    assert greeting(process.port).startswith("app-")
    assert len(place.pods) == 1 and "using port-forward" not in process.stderr
