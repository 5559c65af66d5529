"""The programs of docs/examples, and the one that docs/library.md opens with."""

import base64
import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.cluster import ROOT, CommandFailed, run, state, unique
from tests.support.waiting import wait_until

EXAMPLES = ROOT / "docs/examples"


@pytest.fixture(scope="module")
def in_namespace(module_namespace, tmp_path_factory):
    """An environment whose current context is in the module's namespace."""
    path = tmp_path_factory.mktemp("examples") / "kubeconfig"
    path.write_text(run("kubectl", "config", "view", "--raw", "--flatten"))
    run(
        "kubectl",
        "--kubeconfig",
        path,
        "config",
        "set-context",
        "--current",
        "--namespace",
        module_namespace.name,
    )
    return {"KUBECONFIG": path}


def test_manual_opens_with_a_working_program(kubectl):
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)[1]
    assert run(sys.executable, "-c", program).strip() in kubectl.endpoints("web")


def test_kubectl_plug_in_calls_a_service_by_label(spawn):
    path = os.pathsep.join([str(EXAMPLES), str(Path(sys.executable).parent), os.environ["PATH"]])
    process = spawn("kubectl", "call", "role=fixture", "/orders", "--port", "http", env={"PATH": path})
    assert process.wait() == 0
    assert json.loads(process.stdout)["target"] == "/orders"


def test_extension_is_discovered_over_verified_https(kubectl, request):
    group, name = "runtime.cluster.x-k8s.io", unique("extension")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Cluster",
        "names": {"plural": "extensionconfigs", "kind": "ExtensionConfig"},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
    }
    definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
    kubectl.apply(definition | {"metadata": {"name": f"extensionconfigs.{group}"}})
    request.addfinalizer(lambda: kubectl("delete", "crd", f"extensionconfigs.{group}", "--wait=false"))
    client_config = {
        "service": {"name": "app", "namespace": "default", "path": "/base"},
        "caBundle": base64.b64encode(state("ca.crt").read_bytes()).decode(),
    }
    extension = {"apiVersion": f"{group}/v1alpha1", "kind": "ExtensionConfig", "metadata": {"name": name}}
    extension["spec"] = {"clientConfig": client_config}
    wait_until(lambda: kubectl.apply(extension) is None, ignore=CommandFailed, what="the CRD")
    seen = json.loads(run(sys.executable, EXAMPLES / "discover_extension.py", name))
    assert (seen["method"], seen["target"]) == ("POST", f"/base/hooks.{group}/v1alpha1/discovery")


def test_pytest_fixture_reaches_postgres(spawn, module_namespace, in_namespace, tmp_path):
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    script = f"""
        {programs}/initdb --auth=trust --username=postgres --no-sync /tmp/data &&
        exec {programs}/postgres -D /tmp/data -k /tmp -c fsync=off
    """
    probe = {"exec": {"command": [f"{programs}/pg_isready", "--host=127.0.0.1", "--username=postgres"]}}
    container = {
        "name": "postgres",
        "image": "localhost/host:1",
        "command": ["sh", "-c", script],
        "readinessProbe": probe | {"periodSeconds": 1, "timeoutSeconds": 10},
        "volumeMounts": [{"name": "usr", "mountPath": "/usr", "readOnly": True}],
    }
    pod = {
        "containers": [container],
        "securityContext": {"runAsUser": 65534},
        "terminationGracePeriodSeconds": 1,
        "volumes": [{"name": "usr", "hostPath": {"path": "/usr"}}],
    }
    common = {"apiVersion": "v1", "metadata": {"name": "postgres", "labels": {"app": "postgres"}}}
    module_namespace.apply(
        common | {"kind": "Pod", "spec": pod},
        common | {"kind": "Service", "spec": {"selector": {"app": "postgres"}, "ports": [{"port": 5432}]}},
    )
    # The pod is still starting: waiting for it is the fixture's job.
    flags = ("-c", os.devnull, "--rootdir", tmp_path)
    process = spawn(
        sys.executable, "-B", "-m", "pytest", *flags, EXAMPLES / "test_postgres.py", env=in_namespace
    )
    assert process.wait(150) == 0
    assert "1 passed" in process.stdout


def test_operator_passes_its_proxy_variables_down(spawn, module_namespace, in_namespace):
    given = {"https_proxy": "http://proxy.test:3128", "NO_PROXY": "127.0.0.1,.svc"}
    unset = dict.fromkeys(["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "no_proxy"])
    operator = spawn(sys.executable, EXAMPLES / "proxy_operator.py", env=in_namespace | unset | given)
    metadata = {"name": "worker", "labels": {"example.com/worker": ""}}
    module_namespace.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"image": "localhost/host:1"}}
    )
    [deployment] = operator.wait_for(lambda: module_namespace.get("deployments")["items"], "a Deployment")
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    assert {entry["name"]: entry["value"] for entry in container["env"]} == {
        spelling: value for name, value in given.items() for spelling in (name.upper(), name.lower())
    }
