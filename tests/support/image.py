"""The image that the Dockerfile builds, and pods that run it."""

import base64
import fcntl
import functools
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support import cluster
from tests.support.waiting import wait_until


class Image(NamedTuple):
    archive: Path
    name: str

    @property
    def values(self):
        """For the chart."""
        repository, tag = self.name.split(":")
        return {"image": {"repository": repository, "tag": tag, "pullPolicy": "Never"}}


def image():
    """Build it, unless its sources are unchanged, and load it into the node."""
    return _load()


def stock_image():
    """Load a Debian root with Python into the node, under the name of a temporary relay's default image."""
    return _load("stock")


@functools.cache
def _load(*arguments):
    env = {**os.environ, "PYTHON": sys.executable}
    archive, name = cluster.outside(
        cluster.ROOT / "tests/image/build", *arguments, env=env, timeout=290
    ).split()
    with cluster.state("images").open("a+") as loaded:  # shared by test processes that run side by side
        fcntl.flock(loaded, fcntl.LOCK_EX)
        loaded.seek(0)
        if name not in loaded.read().split():
            cluster.run(cluster.CLUSTER, "import", archive)
            print(name, file=loaded)
    return Image(Path(archive), name)


def restrict(namespace):
    """Have the apiserver refuse any pod there that breaks the `restricted` standard."""
    namespace("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted")


def inline(name):
    """A file of the cluster, as a kubeconfig's `-data` field holds it."""
    return base64.b64encode(cluster.state(name).read_bytes()).decode()


def kubeconfig_secret(name, key, user):
    """A Secret with a self-contained kubeconfig that reaches the cluster as if it were another."""
    server = f"https://{cluster.NODE_IP}:{cluster.APISERVER_PORT}"
    kubeconfig = cluster.kubeconfig(user)
    kubeconfig["clusters"][0]["cluster"] = {"server": server, "certificate-authority-data": inline("ca.crt")}
    data = {key: json.dumps(kubeconfig)}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}


def admin_user():
    return {"client-certificate-data": inline("admin.crt"), "client-key-data": inline("admin.key")}


def wait_for_update(namespace, pod, condition):
    """Wait for the effect of a changed ConfigMap or Secret."""

    def has_taken_effect():
        # Any change to a pod makes the kubelet update its volumes now, rather than within a minute.
        namespace("annotate", "--overwrite", "pod", pod, f"refresh={cluster.unique('at')}")
        return condition()

    wait_until(has_taken_effect, 90)


def forward_status(pod):
    """The status of a pod's forward container."""
    status = pod["status"]
    statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    return next((each for each in statuses if each["name"] == "forward"), {})
