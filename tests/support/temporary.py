"""A place for temporary relays: a `restricted` namespace, and a user who has the role `edit` there."""

import contextlib
import json
import tempfile
from pathlib import Path

from tests.support import cluster
from tests.support.image import restrict, stock_image
from tests.support.waiting import wait_until

LABEL = "app.kubernetes.io/managed-by=forward-temporary"


class Place:
    def __init__(self, namespace, kubeconfig):
        self.namespace, self.name, self.kubeconfig = namespace, namespace.name, kubeconfig
        self.flags = ("--temporary-relay", "--kubeconfig", kubeconfig)

    @property
    def pods(self):
        return self.namespace.get("pods", "-l", LABEL)["items"]

    @property
    def leftovers(self):
        return self.namespace("get", "jobs,pods,services", "-l", LABEL, "-o", "name").split()

    def wait_until_empty(self, deadline=20):
        wait_until(lambda: not self.leftovers, deadline, what="the temporary relay to be gone")


@contextlib.contextmanager
def place_for_relays(restricted=True):
    """Its user may also look up and reach the workloads in `default`."""
    stock_image()
    with contextlib.ExitStack() as stack:
        namespace = cluster.create_namespace()
        stack.callback(cluster.delete_namespace, namespace)
        if restricted:
            restrict(namespace)
        namespace("create", "serviceaccount", "editor")
        binding = (namespace.name, "--clusterrole=edit", f"--serviceaccount={namespace.name}:editor")
        for kubectl in (namespace, cluster.Kubectl()):
            kubectl("create", "rolebinding", *binding)
            stack.callback(kubectl, "delete", "rolebinding", namespace.name)
        token = namespace("create", "token", "editor").strip()
        kubeconfig = Path(stack.enter_context(tempfile.TemporaryDirectory()), "kubeconfig")
        kubeconfig.write_text(json.dumps(cluster.kubeconfig({"token": token}, namespace.name)))
        yield Place(namespace, kubeconfig)
