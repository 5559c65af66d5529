"""A target by label in all namespaces, on the real cluster."""

import json

from tests.support.clients import fetch
from tests.support.cluster import manifest, run, unique
from tests.support.process import FORWARD


def test_commands_find_a_service_in_another_namespace_with_the_rights_that_explain_names(
    forward, namespace, account
):
    namespace.apply(*manifest("web").values())
    label = f"found={unique('everywhere')}"
    namespace("label", "service/web", label)
    namespace("rollout", "status", "deploy/web")
    target = ("service", "-l", label, "-A", "-n", "default")
    report = json.loads(run(FORWARD, "explain", *target, "80", "-o", "json"))
    assert [match["namespace"] for match in report["path"]["matches"]] == [namespace.name]
    assert report["role"]["kind"] == "ClusterRole"
    rights = {
        f"{rule['resources'][0]}.{rule['apiGroups'][0]}": " ".join(rule["verbs"])
        for rule in report["role"]["rules"]
    }
    user = account(rights, cluster_wide=True)
    pods = namespace.endpoints("web")
    assert fetch(forward("--kubeconfig", user, "tcp", *target, ":80").port).text.strip() in pods
    assert run(FORWARD, "request", *target, "80", "/").strip() in pods
