"""What every contender forwards to: one pod with nginx and a sink, also reachable from 50 ms away."""

import contextlib
import functools
import json
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tests.support import cluster
from tests.support.clients import free_port, is_listening
from tests.support.process import Process
from tests.support.relay import installed_relay

HTTP_PORT, SINK_PORT = 8080, 9000
FILE_SIZE = 256 * 1024 * 1024
ROUND_TRIP = 0.05
LOGIN_SECONDS = 0.7

_LOOKED_AT = "services,pods,pods/portforward,endpointslices.discovery.k8s.io"


@dataclass
class Stage:
    namespace: str
    pod: str
    file: bytes
    """What /files/random holds."""
    folder: Path
    far_kubeconfig: Path
    stack: contextlib.ExitStack

    @functools.cached_property
    def relay(self):
        return self.stack.enter_context(installed_relay())

    @functools.cached_property
    def login_kubeconfig(self):
        """As `far_kubeconfig`, with a login program that takes its time to print a token."""
        kubectl = cluster.Kubectl(self.namespace)
        kubectl(
            "create", "rolebinding", "bench", "--role=bench", f"--serviceaccount={self.namespace}:default"
        )
        kubectl("create", "role", "bench", "--verb=get,list,watch,create", f"--resource={_LOOKED_AT}")
        version = "client.authentication.k8s.io/v1"
        token = kubectl("create", "token", "default", "--duration=2h").strip()
        issued = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}})
        script = ["-c", f'sleep {LOGIN_SECONDS}; echo "$0"', issued]
        config = json.loads(self.far_kubeconfig.read_text())
        login = {"apiVersion": version, "command": "sh", "args": script, "interactiveMode": "Never"}
        config["users"][0]["user"] = {"exec": login}
        (path := self.folder / "login").write_text(json.dumps(config))
        return path

    def add_services(self, count):
        """Return their names. Each selects the pod by a label of its own, so that none shares a watch."""
        kubectl, names = cluster.Kubectl(self.namespace), [f"web-{number}" for number in range(count)]
        kubectl("label", "--overwrite", "pod", self.pod, *(f"{name}=yes" for name in names))
        for name in names:
            spec = {"selector": {name: "yes"}, "ports": [{"port": 80, "targetPort": HTTP_PORT}]}
            kubectl.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
        return names

    def relay_pid(self):
        [pod] = self.relay.pods
        return int(cluster.run("pgrep", "-f", f"forward relay --admin=.{pod['status']['podIP']}.:"))

    def renew_relay(self):
        """Python keeps memory that it has freed, so only a new process shows what connections add."""
        self.relay.namespace("delete", "pod", "--all")
        self.relay.namespace("rollout", "status", "deployment/relay", "--timeout=60s")

    @property
    def answer(self):
        """The body of every small response."""
        return f"{self.pod}\n".encode()


@contextlib.contextmanager
def set_stage():
    kubectl = cluster.create_namespace()
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.delete_namespace, kubectl)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pod = _deploy(kubectl)
        kubectl(
            "exec",
            pod,
            "-c",
            "nginx",
            "--",
            "sh",
            "-c",
            f"head -c {FILE_SIZE} /dev/urandom >/tmp/files/random",
        )
        address = kubectl.get("pod", pod)["status"]["podIP"]
        with urllib.request.urlopen(f"http://{address}:{HTTP_PORT}/files/random") as response:
            file = response.read()

        port = free_port()
        relay = Process(
            sys.executable, Path(__file__).with_name("delay.py"), port, cluster.APISERVER_PORT, ROUND_TRIP
        )
        stack.enter_context(relay).wait_for(lambda: is_listening(port), "the delaying relay")
        admin = {
            "client-certificate": str(cluster.state("admin.crt")),
            "client-key": str(cluster.state("admin.key")),
        }
        far = folder / "far"
        far.write_text(json.dumps(cluster.kubeconfig(admin, server=f"https://127.0.0.1:{port}")))
        yield Stage(kubectl.name, pod, file, folder, far, stack)


def _deploy(kubectl):
    objects = cluster.manifest("web")
    spec = objects["Deployment"]["spec"]
    spec["replicas"] = 1
    [nginx] = containers = spec["template"]["spec"]["containers"]
    nginx.pop("readinessProbe")
    command = ["/usr/bin/python3", "-c", Path(__file__).with_name("sink.py").read_text()]
    containers.append(
        {"name": "sink", "image": nginx["image"], "command": command, "volumeMounts": nginx["volumeMounts"]}
    )
    kubectl.apply(*reversed(objects.values()))
    kubectl("rollout", "status", "deployment/web", "--timeout=90s")
    [pod] = kubectl.pods("app=web")
    return pod
