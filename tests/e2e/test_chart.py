"""The chart, installed with the built image under the `restricted` standard."""

import contextlib
import http.client
import json
import re
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
import yaml

from tests.support.chart import CHART, example_chart
from tests.support.clients import free_port, read_until
from tests.support.cluster import APISERVER_PORT, CommandFailed, run, state, unique
from tests.support.image import (
    admin_user,
    forward_status,
    image,
    kubeconfig_secret,
    wait_for_update,
)
from tests.support.release import release_fixture  # noqa: F401
from tests.support.waiting import wait_until

README_VALUES = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (CHART / "README.md").read_text(), re.S)[1])


def exposed(port, protocol="http", /, **target):
    target = {"namespace": "default", **target} if target.get("kind") != "node" else target
    return {"name": f"f{port}", "listen": f"0.0.0.0:{port}", "protocol": protocol, "target": target}


def test_an_upgrade_under_load_loses_no_request(release, kubectl):
    values = {
        "forwards": [*README_VALUES["forwards"], exposed(8081, "tcp", name="web")],
        "replicaCount": 2,
        "shutdown": {"delay": "3s"},
    }
    release.apply(values)
    release.wait_until_served(8080)
    old = {pod["metadata"]["name"] for pod in release.pods}
    web, done = kubectl.endpoints("web"), threading.Event()

    def load(port, keep_alive):
        connection, answers = http.client.HTTPConnection(release.address, port, timeout=20), []
        while not done.wait(0.01):
            connection.request("GET", "/")  # it reconnects only if it was told to; it never retries
            answers.append(connection.getresponse().read().decode().strip())
            if not keep_alive:
                connection.close()
        connection.close()
        return answers

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(load, *each) for each in [(8080, True), (8080, False), (8081, False)] * 2]
        try:
            values["forwards"].append(exposed(8082, name="web"))
            release.apply(values)
            wait_until(lambda: old.isdisjoint(pod["metadata"]["name"] for pod in release.pods), 60)
        finally:
            done.set()
    for client in clients:
        assert len(client.result()) > 20
        assert set(client.result()) <= web
    assert release.get(8082)[1] in web
    assert [forward_status(pod)["restartCount"] for pod in release.pods] == [0, 0]


def test_the_derived_rights_serve_every_way_to_a_target_and_nothing_more(release, kubectl):
    apps = kubectl.endpoints("app")
    pod = min(apps)
    forwards = [
        exposed(80, name="app", port=80),
        exposed(8001, name="app", port="podip"),  # port-forward cannot reach it, so `auto` falls back
        exposed(8002, name="app", port=443, scheme="https", transport="proxy"),
        exposed(8003, kind="pod", name=pod, port=8000, transport="proxy"),
        exposed(8004, kind="deploy", name="app", port="http", transport="portforward"),
        exposed(8005, name="app", port=80, transport="direct"),
    ]
    greet = exposed(7001, "tcp", name="app", port="greet")
    silent = exposed(7000, "tcp", name="app", port="echo")
    node = exposed(8010, kind="node", name="node")
    release.apply({"forwards": [*forwards, greet, silent, node], "rbac": {"allowNodes": True}})
    release.wait_until_served(80)
    for port in (80, 8001, 8002, 8003, 8004, 8005):
        status, body = release.get(port)
        assert status == 200, (port, body)
        assert json.loads(body)["pod"] in apps
    with socket.create_connection((release.address, 7001), 20) as connection:
        assert read_until(connection).decode().strip() in apps
    assert release.get(8010, "/healthz") == (200, "ok")
    assert not re.search("(?i)forbidden|may not|poll", release.log)
    assert "Succeeded" in release.helm("test")

    account = f"--as=system:serviceaccount:{release.namespace.name}:x-forward"
    for request in ("get secrets", "list services/web", "create pods --subresource=exec", "delete pods"):
        assert kubectl("auth", "can-i", account, *request.split(), check=False).strip() == "no"
    assert release.namespace("auth", "can-i", account, "list", "pods", check=False).strip() == "no"


def test_a_gateway_gets_the_rights_for_its_namespaces_and_helm_test_notices_a_dead_target(release, kubectl):
    release.namespace("create", "secret", "generic", "gateway", "--from-literal=token=open-sesame-0123456789")
    options = {"allowNamespaces": ["default"], "tokenFile": "/etc/gateway/token"}
    brief = {"timeouts": {"connect": "1s"}}
    release.apply(
        {
            "forwards": [
                {"name": "any", "listen": "0.0.0.0:8001", "protocol": "gateway", "options": options},
                exposed(8002, "tcp", name="app", port="closed") | brief,
                exposed(8003, name="app", port="closed") | brief,
                exposed(8004, "tcp", name="missing") | brief,
            ],
            "extraVolumes": [{"name": "gateway", "secret": {"secretName": "gateway"}}],
            "extraVolumeMounts": [{"name": "gateway", "mountPath": "/etc/gateway"}],
        }
    )
    release.wait_until_served(8001)
    login = {"Proxy-Authorization": "Bearer open-sesame-0123456789"}
    for port in (80, 81):
        status, body = release.get(8001, f"http://app.default.svc:{port}/", **login)
        assert status == 200, body
        assert json.loads(body)["pod"] in kubectl.endpoints("app")
    with pytest.raises(CommandFailed):
        release.helm("test")
    report = release.namespace("logs", "x-forward-test")
    assert re.findall(r"^(\w+): FAILED", report, re.M) == ["f8002", "f8003", "f8004"]


def test_a_remote_cluster_is_reached_by_a_secret_that_rotates_with_no_restart(release, kubectl):
    namespace = release.namespace
    namespace.apply(kubeconfig_secret("prod", "value", {"token": "expired"}))
    target = exposed(8080, name="web", cluster="prod") | {"timeouts": {"connect": "1s"}}
    release.apply({"forwards": [target], "clusters": {"prod": {"secretName": "prod"}}})
    release.wait_until_served(8080)
    [pod] = release.pods
    name = pod["metadata"]["name"]
    assert "serviceaccount" not in json.dumps(pod["spec"]["containers"][0]["volumeMounts"])
    assert release.get(8080)[0] >= 500

    namespace.apply(kubeconfig_secret("prod", "value", admin_user()))
    wait_for_update(namespace, name, lambda: release.get(8080)[1] in kubectl.endpoints("web"))

    command = {"apiVersion": "client.authentication.k8s.io/v1", "command": "true", "interactiveMode": "Never"}
    namespace.apply(kubeconfig_secret("prod", "value", {"exec": command}))
    wait_for_update(namespace, name, lambda: release.get(8080) and "untrusted" in release.log)
    assert forward_status(namespace.get("pod", name))["restartCount"] == 0


def test_a_tls_request_passes_traefik_the_ingress_and_forward(release, kubectl, spawn, request):
    ca, name, port = trustme.CA(), unique("traefik"), free_port()
    certificate = ca.issue_cert("shop.example.test")
    keys = {"tls.crt": certificate.cert_chain_pems[0], "tls.key": certificate.private_key_pem}
    release.namespace.apply(
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "type": "kubernetes.io/tls",
            "metadata": {"name": "shop-tls"},
            "stringData": {key: pem.bytes().decode() for key, pem in keys.items()},
        },
        {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "IngressClass",
            "metadata": {"name": name},
            "spec": {"controller": "traefik.io/ingress-controller"},
        },
    )
    request.addfinalizer(lambda: kubectl("delete", "ingressclass", name))
    route = {
        "externalUrl": "https://shop.example.test/api",
        "stripPrefix": True,
        "target": {"name": "app", "namespace": "default", "port": 80},
    }
    forward = {"name": "shop", "listen": "0.0.0.0:8080", "protocol": "http", "routes": [route]}
    release.apply({"forwards": [forward], "ingress": {"className": name, "secretName": "shop-tls"}})
    spawn(
        "traefik",
        "--global.checknewversion=false",
        f"--providers.kubernetesingress.namespaces={release.namespace.name}",
        f"--entrypoints.websecure.address=127.0.0.1:{port}",
        "--entrypoints.websecure.http.tls",
    )
    context = ssl.create_default_context(cadata=ca.cert_pem.bytes().decode())

    def through_traefik():
        with contextlib.closing(http.client.HTTPConnection("shop.example.test")) as connection:
            plain = socket.create_connection(("127.0.0.1", port), 20)
            connection.sock = context.wrap_socket(plain, server_hostname="shop.example.test")
            connection.request("GET", "/api/cart?a=1")
            return json.load(connection.getresponse())

    seen = wait_until(through_traefik, ignore=(OSError, ValueError))
    assert seen["pod"] in kubectl.endpoints("app")
    assert seen["target"] == "/cart?a=1"


@pytest.mark.parametrize("values", ["values.yaml", "hook.yaml"])
def test_the_example_parent_charts_job_reaches_its_target_and_completes(release, kubectl, tmp_path, values):
    chart = example_chart(tmp_path)
    named = {"forwards": {"web": {"listen": 80, "hostnames": ["web.default.svc"]}}}
    own = {"forward": image().values}
    if values == "hook.yaml":
        own = {"url": "http://web.default", "forward": image().values | named}
    release.helm("install", chart, "--timeout=60s", "--values", chart / values, values=own)
    release.namespace("wait", "job/x", "--for=condition=Complete", "--timeout=60s")
    assert release.namespace("logs", "job/x", "-c", "app").strip() in kubectl.endpoints("web")


def test_old_pods_keep_their_config_and_rights_through_failed_upgrades(release, kubectl):
    namespace, web = release.namespace, kubectl.endpoints("web")

    def values(**typo):
        target = {"name": "web", "namespace": "default", "port": 80} | typo
        forward = {"listen": "0.0.0.0:8080", "required": True, "target": target}
        return {"forwards": {"web": forward}, "shutdown": {"delay": "0s"}}

    def upgrade(values, *flags):
        release.helm("upgrade", CHART, *flags, values=image().values | values)

    def ready_pods():
        return namespace.pods("app.kubernetes.io/instance=x")

    def wait_until_it_serves():
        wait_until(lambda: release.get(8080)[1] in web, ignore=(OSError, http.client.HTTPException))

    def objects():
        listed = kubectl.get("configmaps,roles,rolebindings", "-A", "-l", "app.kubernetes.io/instance=x")[
            "items"
        ]
        owner = "meta.helm.sh/release-namespace"
        return [
            each for each in listed if each["metadata"].get("annotations", {}).get(owner) == namespace.name
        ]

    # A pod that is evicted comes back with all that it needs.
    release.apply(values())
    [old] = ready_pods()
    upgrade(values(name="wbe"))
    namespace("delete", "pod", old)
    wait_until(ready_pods, 60)
    wait_until_it_serves()

    random_user = {"podSecurityContext": {"runAsUser": 1000730000}}
    release.apply(values() | random_user)
    [old] = wait_until(lambda: len(pods := ready_pods()) == 1 and pods)
    assert namespace("exec", old, "--", "python3", "-c", "import os; print(os.getuid())") == "1000730000\n"
    with pytest.raises(CommandFailed, match="not ready"):
        upgrade(values(namespace="kube-public"), "--wait", "--timeout=1s")
    upgrade(values(name="wbe") | {"serviceAccount": {"name": "other"}})
    namespace("annotate", "pod", old, "refresh=now")  # the kubelet updates its volumes at once
    namespace("exec", old, "--", "forward", "quit", check=False)
    wait_until(lambda: forward_status(namespace.get("pod", old))["restartCount"] == 1 and ready_pods(), 60)
    wait_until_it_serves()

    release.helm("rollback", "3", "--wait", "--timeout=60s")
    assert ready_pods() == {old}
    wait_until_it_serves()
    upgrade(values() | random_user)
    assert sorted(each["kind"] for each in objects()) == ["ConfigMap", "Role", "RoleBinding"]
    upgrade(values(name="wbe"))
    release.helm("uninstall")
    assert not objects()


def test_an_upgrade_adds_the_network_policy_only_once_that_is_chosen(release):
    def upgrade(*flags, **policy):
        values = {"image": {"repository": "unused"}, "replicaCount": 0, "networkPolicy": policy}
        release.helm("upgrade", CHART, "--install", *flags, values=README_VALUES | values)
        return bool(release.namespace.get("networkpolicies")["items"])

    assert upgrade() and upgrade()
    assert upgrade("--dry-run=client") and upgrade("--dry-run=server")
    assert not upgrade(enabled=False)
    for flags in ([], ["--dry-run=server"]):
        with pytest.raises(CommandFailed, match=r"networkPolicy\.enabled=true.*networkPolicy\.enabled=false"):
            upgrade(*flags)
    assert upgrade(enabled=True) and upgrade()


def test_an_upgrade_can_change_the_strategy_and_change_it_back(release):
    for kind in ("RollingUpdate", "Recreate", "RollingUpdate"):
        values = {"image": {"repository": "unused"}, "replicaCount": 0, "strategy": {"type": kind}}
        release.helm("upgrade", CHART, "--install", values=README_VALUES | values)
        assert release.namespace.get("deployment", "x-forward")["spec"]["strategy"]["type"] == kind


def test_helm_test_fails_once_the_token_is_revoked_though_open_tunnels_still_serve(release, kubectl, request):
    namespace = release.namespace
    namespace("create", "serviceaccount", "remote")
    kubectl(
        "create",
        "rolebinding",
        namespace.name,
        "--clusterrole=edit",
        f"--serviceaccount={namespace.name}:remote",
    )
    request.addfinalizer(lambda: kubectl("delete", "rolebinding", namespace.name))
    token = namespace("create", "token", "remote").strip()
    namespace.apply(kubeconfig_secret("x-prod", "value", {"token": token}))
    target = exposed(8080, name="web", port=80, cluster="prod")
    clusters = {"prod": {"secretName": "{{ .Release.Name }}-prod"}}
    release.apply({"forwards": [target], "clusters": clusters, "extraArgs": ["--log-format", "json"]})
    release.wait_until_served(8080)
    assert "Succeeded" in release.helm("test")

    namespace("delete", "serviceaccount", "remote")
    as_remote = ("kubectl", "--kubeconfig=/dev/null", f"--server=https://127.0.0.1:{APISERVER_PORT}")
    as_remote += (f"--certificate-authority={state('ca.crt')}", f"--token={token}")
    wait_until(lambda: not run(*as_remote, "get", "--raw=/api", check=False))  # tokens are cached for 10 s
    assert release.get(8080)[1] in kubectl.endpoints("web")
    with pytest.raises(CommandFailed):
        release.helm("test")
    assert "401" in namespace("logs", "x-forward-test")
