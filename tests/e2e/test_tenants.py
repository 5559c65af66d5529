"""Tenants that come and go. Each one's kubeconfig reaches the project's cluster as if it were another."""

import json
import re
import socket

import pytest
import yaml

from tests.support.chart import CHART
from tests.support.clients import connect, read_exactly
from tests.support.cluster import ROOT, CommandFailed, run
from tests.support.image import admin_user, forward_status, image, kubeconfig_secret, wait_for_update
from tests.support.release import release_fixture  # noqa: F401
from tests.support.running import Running, examples
from tests.support.waiting import wait_until

TOKEN = "open-sesame-0123456789"


def test_the_walk_through(release, module_namespace, kubectl, tmp_path):
    """The page's own values and commands, with the test's namespaces in place of its two."""
    home = release.namespace

    def localized(text):
        return text.replace("tenants", module_namespace.name).replace("monitoring", "default")

    def shell(script, **variables):
        for program in ("kubectl", "helm"):
            script = re.sub(f"^{program}", f"{program} -n {home.name}", script, flags=re.M)
        settings = "".join(f"{name}={value}\n" for name, value in {"TOKEN": TOKEN, **variables}.items())
        return run("bash", "-ec", settings + localized(script), cwd=tmp_path)

    [values] = examples("tenants.md", "yaml")
    install, join, ask, leave = examples("tenants.md", "sh")
    (tmp_path / "values.yaml").write_text(json.dumps(yaml.safe_load(localized(values)) | image().values))
    (tmp_path / "north.kubeconfig").write_text(
        kubeconfig_secret("", "value", admin_user())["stringData"]["value"]
    )
    (tmp_path / CHART.parent.relative_to(ROOT)).symlink_to(CHART.parent)
    shell(install.replace(" fleet ", " x "), REPOSITORY=image().values["image"]["repository"])
    release.address = home.get("service", "x-forward")["spec"]["clusterIP"]
    release.wait_until_served(8001)
    [pod] = release.pods

    def answer():
        return shell(ask, GATEWAY=f"{release.address}:8001").strip()

    with pytest.raises(CommandFailed, match="503"):
        answer()
    shell(join)
    assert wait_until(answer, ignore=CommandFailed) in kubectl.endpoints("web")

    with socket.create_connection((release.address, 8001), 45) as held:
        head = f"CONNECT app.default.svc:7000 HTTP/1.1\r\nHost: app\r\nProxy-Authorization: Bearer {TOKEN}"
        held.sendall(f"{head}\r\nX-Cluster-ID: north\r\n\r\n".encode())
        assert held.recv(1000).startswith(b"HTTP/1.1 200")
        shell(leave)
        held.sendall(b"ping")
        assert read_exactly(held, 4) == b"ping"
        with pytest.raises(ConnectionResetError):
            held.recv(1)
    with pytest.raises(CommandFailed, match="503"):
        answer()
    assert forward_status(home.get("pod", pod["metadata"]["name"]))["restartCount"] == 0
    assert "Succeeded" in release.helm("test")


def test_a_missing_secret_under_clusters_fails_only_its_own_tenant(release, kubectl):
    namespace, web = release.namespace, kubectl.endpoints("web")
    namespace("create", "secret", "generic", "token", f"--from-literal=token={TOKEN}")
    namespace.apply(kubeconfig_secret("north", "value", admin_user()))
    options = {
        "allowNamespaces": ["default"],
        "allowClusters": ["north", "south"],
        "tokenFile": "/etc/gateway/token",
    }
    release.apply(
        {
            "clusters": {"north": {"secretName": "north"}, "south": {"secretName": "south"}},
            "forwards": {"gateway": {"listen": "0.0.0.0:8001", "protocol": "gateway", "options": options}},
            "extraVolumes": [{"name": "token", "secret": {"secretName": "token"}}],
            "extraVolumeMounts": [{"name": "token", "mountPath": "/etc/gateway"}],
        }
    )
    release.wait_until_served(8001)
    [pod] = release.pods

    def answer(cluster):
        headers = {"Proxy-Authorization": f"Bearer {TOKEN}", "X-Cluster-ID": cluster}
        return release.get(8001, "http://web.default.svc/", **headers)[1]

    assert answer("north") in web
    assert "/etc/forward-clusters/south/value" in answer("south")
    namespace.apply(kubeconfig_secret("south", "value", admin_user()))
    wait_for_update(namespace, pod["metadata"]["name"], lambda: answer("south") in web)


@pytest.mark.parametrize("verbs", ["list watch", "get"])
def test_a_forward_reaches_a_tenant_once_its_secret_appears(forward, namespace, account, tmp_path, verbs):
    target = {"name": "tcp", "namespace": "default", "port": "echo", "cluster": namespace.name}
    config = {
        "clusterSecrets": {"namespace": "{cluster}", "name": "kubeconfig"},
        "forwards": [{"name": "echo", "listen": 0, "target": target}],
    }
    flags = "--kubeconfig", account({"secrets": verbs}, namespace.name)
    running = Running(forward, tmp_path, config, *flags)
    running.process.wait_for_log("no Secret is named kubeconfig")
    namespace.apply(kubeconfig_secret("kubeconfig", "value", admin_user()))
    running.wait_for(lambda status: status["forwards"][0]["state"] == "ready", "the tenant")
    with connect(running.port("echo")) as connection:
        connection.sendall(b"ping")
        assert read_exactly(connection, 4) == b"ping"
    assert forward.run("explain", "-f", running.file, *flags).status == 0
