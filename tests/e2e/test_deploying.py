"""The walk-throughs on GitOps and on a managed cluster's login, run as their pages have them."""

import json
import os
import re

import pytest
import yaml

from tests.support.chart import CHART
from tests.support.cluster import ROOT, CommandFailed, run
from tests.support.image import image, kubeconfig_secret
from tests.support.release import release_fixture  # noqa: F401
from tests.support.running import examples
from tests.support.waiting import wait_until

# As a real one does, it needs a home to write to, and the token that the cloud's webhook mounts.
LOGIN_PROGRAM = """#!/opt/forward/bin/python
import json, os, pathlib
token = pathlib.Path(os.environ["AWS_WEB_IDENTITY_TOKEN_FILE"]).read_text()
pathlib.Path(os.environ["HOME"], "cached-token").write_text(token)
version = "client.authentication.k8s.io/v1beta1"
print(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}))
"""


@pytest.fixture
def shell(release, tmp_path):
    """Runs a page's commands beside the chart, for the release `x` in the test's namespace."""
    (tmp_path / "charts").symlink_to(ROOT / "charts")
    (tmp_path / "kubeconfig").write_text(release.namespace("config", "view", "--flatten"))
    env = os.environ | {"KUBECONFIG": str(tmp_path / "kubeconfig"), "NAMESPACE": release.namespace.name}
    run("kubectl", "config", "set-context", "--current", "--namespace", env["NAMESPACE"], env=env)

    def shell(script, **more):
        return run("bash", "-ec", re.sub(r"\bedge\b", "x", script), cwd=tmp_path, env=env | more)

    return shell


def test_gitops_applies_change_after_change_and_prunes_old_rights(
    release, shell, kubectl, module_namespace, tmp_path, request
):
    [text], (deploy, prune, explain) = examples("gitops.md", "yaml"), examples("gitops.md", "sh")
    values = yaml.safe_load(text) | image().values | {"shutdown": {"delay": "0s"}}
    namespace = release.namespace
    owned = f"kube-forward/namespace={namespace.name}"
    request.addfinalizer(lambda: run("kubectl", "delete", "roles,rolebindings", "-A", "-l", owned))
    [other_pod] = module_namespace.deploy("web")

    def change(**target):
        values["forwards"]["web"]["target"] |= target
        (tmp_path / "values.yaml").write_text(json.dumps(values))
        return shell(deploy)

    def may_forward_in_default():
        account = f"--as=system:serviceaccount:{namespace.name}:x-forward"
        answer = kubectl("auth", "can-i", account, "create", "pods", "--subresource=portforward", check=False)
        return answer.strip() == "yes"

    change()
    shell(prune)
    release.address = namespace.get("service", "x-forward")["spec"]["clusterIP"]
    release.wait_until_served(8080)
    change(name="wbe")
    with pytest.raises(CommandFailed, match="timed out"):
        shell(prune.replace("5m", "1s"))
    assert release.get(8080)[1] in kubectl.endpoints("web")

    assert "+kind: ConfigMap" in change(name="web", namespace=module_namespace.name)
    assert may_forward_in_default()
    shell(prune)
    assert not may_forward_in_default()
    left = kubectl.get("configmaps,roles,rolebindings,pods", "-A", "-l", owned)["items"]
    assert sorted(each["kind"] for each in left) == ["ConfigMap", "Pod", "Role", "RoleBinding"]
    wait_until(lambda: release.get(8080)[1] == other_pod, ignore=OSError)
    shell("kubectl diff -f edge.yaml")
    assert "by portforward" in shell(explain)


def test_a_stand_in_logs_in_and_helm_test_names_a_missing_one(release, shell, kubectl, tmp_path, request):
    (user, text), [commands] = examples("managed-clusters.md", "yaml"), examples("managed-clusters.md", "sh")
    values, namespace = yaml.safe_load(text) | image().values, release.namespace
    account = f"--serviceaccount={namespace.name}:x-forward"
    kubectl("create", "rolebinding", namespace.name, "--clusterrole=edit", account)
    request.addfinalizer(lambda: kubectl("delete", "rolebinding", namespace.name))
    kubeconfig = kubeconfig_secret("", "value", yaml.safe_load(user))["stringData"]["value"]
    (tmp_path / "prod.yaml").write_text(kubeconfig)

    # These stand in for the image that has the program, and for the cloud's webhook.
    namespace("create", "configmap", "programs", f"--from-literal=aws-iam-authenticator={LOGIN_PROGRAM}")
    [copier] = values["extraInitContainers"]
    copier |= {"image": "localhost/host:1", "command": ["/busybox", *copier["command"]]}
    copier["volumeMounts"].append({"name": "programs", "mountPath": "/programs"})
    values["extraVolumes"] += [
        {"name": "programs", "configMap": {"name": "programs", "defaultMode": 0o755}},
        {"name": "identity", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}},
    ]
    values["extraVolumeMounts"].append({"name": "identity", "mountPath": "/identity"})
    values["extraEnv"].append({"name": "AWS_WEB_IDENTITY_TOKEN_FILE", "value": "/identity/token"})

    (tmp_path / "values.yaml").write_text(json.dumps(values))
    assert "Succeeded" in shell(commands, REPOSITORY=values["image"]["repository"])
    release.address = namespace.get("service", "x-forward")["spec"]["clusterIP"]
    assert release.get(8080)[1] in kubectl.endpoints("web")

    # A gateway has no target to try, so only the login to its cluster can show that the program is missing.
    options = {"allowClusters": ["prod"], "allowNamespaces": ["default"]}
    values["forwards"]["any"] = {"listen": 8001, "protocol": "gateway", "options": options}
    values["forwards"]["web"]["timeouts"] = {"connect": "1s"}
    release.helm("upgrade", CHART, values=values | {"extraInitContainers": []})
    with pytest.raises(CommandFailed):
        release.helm("test")
    missing = r"FAIL +(\w+), in the cluster prod: the exec plugin /login/aws-iam-authenticator was not found"
    assert sorted(re.findall(missing, namespace("logs", "x-forward-test"))) == ["any", "web"]
