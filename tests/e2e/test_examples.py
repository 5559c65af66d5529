"""The programs of docs/examples, and those of docs/library.md."""

import base64
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.backends import Issuer, deploy_rest, host_pod, secret, service
from tests.support.cluster import ROOT, CommandFailed, run, state, unique
from tests.support.running import examples
from tests.support.waiting import wait_until

EXAMPLES = ROOT / "docs/examples"
PROGRAMS = examples("library.md", "python")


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


def test_manual_opens_with_kubectl_and_its_replacement_which_both_work(kubectl):
    for program in PROGRAMS[:2]:
        assert run(sys.executable, "-c", program).strip() in kubectl.endpoints("web")


def test_recipe_works_outside_and_needs_no_cluster_inside(spawn, kubectl):
    [recipe] = [program for program in PROGRAMS if "def web_url" in program]
    fetch = "import urllib.request; print(urllib.request.urlopen(web_url()).read().decode())"
    assert run(sys.executable, "-c", recipe + fetch).strip() in kubectl.endpoints("web")
    address = kubectl.get("service/web")["spec"]["clusterIP"]
    inside = {"WEB_URL": f"http://{address}", "KUBECONFIG": os.devnull}
    process = spawn(sys.executable, "-c", recipe + fetch, env=inside)
    assert process.wait() == 0 and process.stdout.strip() in kubectl.endpoints("web")


def test_scraper_reports_each_cluster_though_one_cannot_be_reached(spawn, in_namespace):
    context = run("kubectl", "config", "current-context").strip()
    arguments = ("role=frontend", "80", "/", "missing", context)
    scraper = spawn(sys.executable, EXAMPLES / "scrape_clusters.py", *arguments, env=in_namespace)
    scraper.wait_for(lambda: f"{context}: 1 line(s)" in scraper.stdout, "a scrape")
    assert "missing: cannot connect: " in scraper.stdout


def test_kubectl_plug_in_and_requests_call_a_service_that_asks_who_is_calling(
    spawn, module_namespace, in_namespace, tmp_path
):
    issuer, token = Issuer(), tmp_path / "token"
    token.write_text("sesame\n")
    module_namespace.apply(secret("api-rest-client", issuer.issue("plugin")))
    deploy_rest(module_namespace, issuer, "api-rest")
    path = os.pathsep.join([str(EXAMPLES), str(Path(sys.executable).parent), os.environ["PATH"]])
    arguments = ("volumes", "-n", module_namespace.name, "--token-file", token)
    plug_in = spawn("kubectl", "storage", *arguments, env={"PATH": path})
    recipe = spawn(sys.executable, EXAMPLES / "with_requests.py", env=in_namespace)
    assert (plug_in.wait(), recipe.wait()) == (0, 0)
    seen = {"caller": "plugin", "target": "/v0/volumes"}
    assert json.loads(plug_in.stdout) == seen | {"authorization": "Bearer sesame"}
    assert json.loads(recipe.stdout) == seen | {"authorization": ""}


def test_grpcio_reaches_etcd_over_tls(spawn, module_namespace, in_namespace, tmp_path):
    issuer, etcd = Issuer(), Path(shutil.which("etcd")).resolve()
    (tmp_path / "ca.crt").write_text(issuer.pem)
    flags = "--data-dir=/tmp/data --cert-file=/files/tls.crt --key-file=/files/tls.key"
    urls = "--listen-client-urls=https://0.0.0.0:2379 --advertise-client-urls=https://127.0.0.1:2379"
    module_namespace.apply(
        secret("store", issuer.issue("store.example.com")),
        host_pod("store", [etcd, *flags.split(), *urls.split()], 2379, files="store", folders=[etcd.parent]),
        service("store", "grpc", 2379),
    )
    process = spawn(sys.executable, EXAMPLES / "with_grpc.py", tmp_path / "ca.crt", env=in_namespace)
    assert (process.wait(90), process.stdout) == (0, "serving\n")


def test_redis_cluster_client_reaches_each_member(spawn, module_namespace, in_namespace):
    def redis(pod, *words):
        return module_namespace("exec", pod, "--", "/usr/bin/redis-cli", *words).strip()

    slots = {"redis-0": (0, 8191), "redis-1": (8192, 16383)}
    command = ["/usr/bin/redis-server", "--dir", "/tmp", "--cluster-enabled", "yes"]
    module_namespace.apply(*(host_pod(name, command, 6379, labels={"app": "redis"}) for name in slots))
    wait_until(lambda: module_namespace.pods("app=redis") == slots.keys(), 90, what="redis")
    for name, (first, last) in slots.items():
        assert redis(name, "cluster", "addslotsrange", first, last) == "OK"
    redis("redis-0", "cluster", "meet", module_namespace.get("pod", "redis-1")["status"]["podIP"], 6379)
    wait_until(lambda: all("cluster_state:ok" in redis(name, "cluster", "info") for name in slots))
    process = spawn(sys.executable, EXAMPLES / "with_redis_cluster.py", env=in_namespace)
    assert (process.wait(), process.stdout) == (0, "1 1\n")
    assert [redis(name, "keys", "*") for name in slots] == ["apples", "pears"]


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
    assert "2 passed" in process.stdout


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
