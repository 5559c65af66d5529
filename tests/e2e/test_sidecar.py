"""`forward inject | kubectl apply`, with the built image, under the `restricted` standard."""

import base64
import json
import os
import socket
from pathlib import Path

import pytest
import yaml

from tests.support.backends import Issuer, deploy_rest, secret
from tests.support.chart import helm
from tests.support.clients import fetch, free_port
from tests.support.cluster import APISERVER_PORT, NODE_IP
from tests.support.image import (
    admin_user,
    forward_status,
    image,
    kubeconfig_secret,
    restrict,
    wait_for_update,
)
from tests.support.process import FORWARD
from tests.support.relay import installed_relay, selectorless
from tests.support.running import examples
from tests.support.waiting import wait_until

_, FIRST_CONFIG, REMOTE_CONFIG = examples("guides/sidecar.md", "yaml")
_, HELM_PLUGIN = examples("sidecar.md", "yaml")
FETCH = "/busybox wget -qO- http://localhost:8080/"
WAIT = "/busybox sleep 300 & wait"


def pod_spec(script):
    security = {
        "runAsNonRoot": True,
        "runAsUser": 65534,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    command = ["/busybox", "sh", "-c", script]
    app = {"name": "app", "image": "localhost/host:1", "command": command, "securityContext": security}
    return {"restartPolicy": "Never", "automountServiceAccountToken": False, "containers": [app]}


def job(script):
    spec = {"backoffLimit": 0, "template": {"spec": pod_spec(script)}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "app"}, "spec": spec}


def pod(script):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "app"}, "spec": pod_spec(script)}


@pytest.fixture
def apply(namespace, kubectl, forward, tmp_path):
    restrict(namespace)

    def apply(workload, config, *flags, env=None):
        (tmp_path / "forward.yaml").write_text(config)
        arguments = [
            "-",
            "-n",
            namespace.name,
            "-f",
            tmp_path / "forward.yaml",
            "--image",
            image().name,
            *flags,
        ]
        injected = forward.run("inject", *arguments, input=yaml.safe_dump(workload), env=env)
        assert injected.status == 0, injected
        run_kubectl("apply", injected.stdout)
        applied.append(injected.stdout)

    def run_kubectl(verb, text, *flags):
        kubectl(verb, "--namespace=", "-f", "-", *flags, input=text)

    applied = []
    yield apply
    print(namespace("logs", "-l", "!none", "-c", "forward", "--tail=50", check=False))
    for text in applied:  # some Roles are in other namespaces
        run_kubectl("delete", text, "--wait=false", "--ignore-not-found")


def output_of_job(namespace):
    namespace("wait", "job/app", "--for=condition=Complete", "--timeout=60s")
    [done] = namespace.get("pods", "-l", "job-name=app")["items"]
    assert forward_status(done)["state"]["terminated"]["exitCode"] == 0
    return namespace("logs", "job/app", "-c", "app").strip()


@pytest.mark.parametrize("user", [1000730000, 0], ids=["as OpenShift assigns one", "root"])
def test_a_jobs_first_connection_works_and_the_job_completes_whatever_its_user(
    apply, namespace, kubectl, user
):
    app = job(FETCH)
    app["spec"]["template"]["spec"]["securityContext"] = {"runAsUser": user}
    if user == 0:
        namespace("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    apply(app, FIRST_CONFIG)
    assert output_of_job(namespace) in kubectl.endpoints("web")
    [sidecar] = namespace.get("pods")["items"][0]["spec"]["initContainers"]
    assert sidecar["securityContext"].get("runAsUser") == (None if user else 65532)


def test_as_helms_post_renderer_it_serves_a_pre_install_job(namespace, kubectl, tmp_path):
    hook = job(FETCH)
    hook["metadata"]["annotations"] = {"helm.sh/hook": "pre-install"}
    files = {
        "forward.yaml": FIRST_CONFIG,
        "plugins/forward/plugin.yaml": HELM_PLUGIN,
        "chart/Chart.yaml": "{apiVersion: v2, name: app, version: 1.0.0}",
        "chart/templates/job.yaml": yaml.safe_dump(hook),
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    flags = ["--file=forward.yaml", f"--image={image().name}", f"--namespace={namespace.name}"]
    path = f"{Path(FORWARD).parent}:{os.environ['PATH']}"
    helm(
        *("install", "app", "./chart", "-n", namespace.name, "--timeout=60s", "--post-renderer=forward"),
        *(f"--post-renderer-args={flag}" for flag in flags),
        cwd=tmp_path,
        env=os.environ | {"HELM_PLUGINS": str(tmp_path / "plugins"), "PATH": path},
    )
    kubectl("delete", "role,rolebinding", f"app-job-forward.{namespace.name}")  # Helm leaves hooks behind
    assert output_of_job(namespace) in kubectl.endpoints("web")


def test_the_forward_outlives_the_apps_shutdown(apply, namespace, kubectl, spawn):
    apply(pod(f"trap '/busybox sleep 2; {FETCH}; exit' TERM; echo started; {WAIT}"), FIRST_CONFIG)
    namespace("wait", "pod/app", "--for=condition=Ready", "--timeout=60s")
    log = spawn("kubectl", "logs", "-n", namespace.name, "-f", "app", "-c", "app")
    log.wait_for(lambda: "started" in log.stdout, "the app's start")
    namespace("delete", "pod", "app", "--wait=false")
    log.wait()
    assert log.stdout.split()[-1] in kubectl.endpoints("web")


def test_a_missing_target_makes_the_pod_unready_only_when_asked_and_never_restarts_it(apply, namespace):
    def config(required):
        return json.dumps(
            {"forwards": [{"name": "a", "listen": 8080, "target": {"name": "a"}, "required": required}]}
        )

    app = pod(f"trap exit TERM; {WAIT}")
    apply(app, config(required=False))
    namespace("wait", "pod/app", "--for=condition=Ready", "--timeout=60s")
    apply(app, config(required=True))
    wait_for_update(namespace, "app", lambda: not forward_status(namespace.get("pod", "app"))["ready"])
    namespace("wait", "pod/app", "--for=condition=Ready=false", "--timeout=60s")
    status = forward_status(namespace.get("pod", "app"))
    assert (status["restartCount"], status["ready"], "running" in status["state"]) == (0, False, True)


def test_the_app_starts_while_the_sidecar_can_reach_no_apiserver(apply, namespace):
    """As under a mesh whose proxy starts after the init containers."""
    with socket.create_server((NODE_IP, 0)) as silent:
        keys = kubeconfig_secret("prod-kubeconfig", "value", admin_user())
        text = keys["stringData"]["value"].replace(f":{APISERVER_PORT}", f":{silent.getsockname()[1]}")
        namespace.apply(keys | {"stringData": {"value": text}})
        config = yaml.safe_load(REMOTE_CONFIG)
        config["forwards"][0]["required"] = True
        apply(job("echo started"), json.dumps(config), "--secret", "prod-kubeconfig:/etc/prod")
        assert output_of_job(namespace) == "started"


def test_the_sidecars_token_outlasts_a_long_termination(apply, namespace):
    apply(pod(f"trap exit TERM; {WAIT}"), FIRST_CONFIG)
    namespace("wait", "pod/app", "--for=condition=Ready", "--timeout=60s")
    script = "print(open('/var/run/secrets/kubernetes.io/serviceaccount/token').read().split('.')[1])"
    payload = namespace("exec", "app", "-c", "forward", "--", "python3", "-c", script).strip()
    claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
    assert claims["exp"] - claims["iat"] > 30 * 24 * 3600


def test_a_sidecar_keeps_to_its_nodes_agent_and_a_laptop_does_not(apply, namespace, forward):
    namespace("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce-")
    agents = sorted(namespace.deploy("web", replicas=2))
    endpoints = [
        {
            "addresses": [namespace.get("pod", name)["status"]["podIP"]],
            "targetRef": {"kind": "Pod", "name": name},
            "nodeName": node,
        }
        for name, node in zip(agents, ("elsewhere", "node"), strict=True)
    ]
    service, piece = selectorless("agent", 8080)
    service["spec"]["internalTrafficPolicy"] = "Local"
    namespace.apply(service, piece | {"endpoints": endpoints})
    config = {"forwards": [{"name": "agent", "listen": 8080, "target": {"name": "agent"}}]}
    apply(job("; ".join([FETCH] * 6)), json.dumps(config))
    assert output_of_job(namespace).split() == [agents[1]] * 6
    laptop = forward("http", "-n", namespace.name, "svc/agent", ":5432")
    assert {fetch(laptop.port).text.strip() for _ in range(6)} == set(agents)


def test_the_rights_that_inject_grants_reach_a_pod_ip_by_the_relay_and_a_backend_that_wants_a_certificate(
    apply, namespace, module_namespace, kubectl
):
    issuer = Issuer()
    module_namespace.apply(secret("client", issuer.issue("alice")))
    deploy_rest(module_namespace, issuer, "rest")
    rest = {
        "name": "rest",
        "namespace": module_namespace.name,
        "scheme": "https",
        "tls": {"secret": "client"},
    }
    forwards = [
        {"name": "podip", "listen": 8080, "target": {"name": "app", "namespace": "default", "port": "podip"}},
        {"name": "rest", "listen": 8081, "protocol": "http", "target": rest},
    ]
    with installed_relay() as relay:
        script = f"{FETCH}; echo; {FETCH.replace('8080', '8081')}"
        apply(job(script), json.dumps({"relay": relay.name, "forwards": forwards}))
        by_relay, by_certificate = map(json.loads, filter(None, output_of_job(namespace).splitlines()))
        wait_until(lambda: "its client has left" in relay.log)
    assert by_relay["pod"] in kubectl.endpoints("app")
    assert by_certificate["caller"] == "alice"


def test_a_sidecar_reaches_another_cluster_through_a_proxy(apply, namespace, kubectl, spawn, tmp_path):
    port = free_port()
    settings = [f"Listen {NODE_IP}", f"Port {port}", f"ConnectPort {APISERVER_PORT}", "BasicAuth me secret"]
    (tmp_path / "tinyproxy.conf").write_text("\n".join([*settings, "LogLevel Connect", ""]))
    proxy = spawn("tinyproxy", "-d", "-c", tmp_path / "tinyproxy.conf")
    wait_until(lambda: socket.create_connection((NODE_IP, port)).close() is None, ignore=OSError)
    namespace.apply(kubeconfig_secret("prod-kubeconfig", "value", admin_user()))

    flags = ["--secret", "prod-kubeconfig:/etc/prod", "--pass-proxy-env"]
    apply(job(FETCH), REMOTE_CONFIG, *flags, env={"https_proxy": f"http://me:secret@{NODE_IP}:{port}"})
    assert output_of_job(namespace) in kubectl.endpoints("web")
    assert f"CONNECT {NODE_IP}:{APISERVER_PORT}" in proxy.stdout + proxy.stderr
    assert "me:secret" not in namespace("logs", "job/app", "-c", "forward")
