"""The project's own cluster, as seen from within `tests/cluster/cluster exec`."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
CLUSTER = ROOT / "tests/cluster/cluster"
NODE_IP = "10.244.0.1"  # the apiserver answers here too, off loopback
APISERVER_PORT = 6443


def in_cluster():
    """Whether kubectl would reach the project's cluster, rather than one of the user's."""
    folder = os.environ.get("CLUSTER_STATE")
    return bool(folder) and os.environ.get("KUBECONFIG") == f"{folder}/kubeconfig"


def state(name):
    """A file of the running cluster: kubeconfig, ca.crt, ca.key, admin.crt, server.crt, log/kubelet.log..."""
    return Path(os.environ["CLUSTER_STATE"], name)


def unique(prefix):
    return f"{prefix}-{secrets.token_hex(4)}"


class CommandFailed(AssertionError):
    pass


def run(*argv, input=None, check=True, timeout=180, **options):
    """Run a program to its end and return its stdout."""
    argv = [str(argument) for argument in argv]
    done = subprocess.run(argv, input=input, capture_output=True, text=True, timeout=timeout, **options)
    if check and done.returncode:
        raise CommandFailed(f"{' '.join(argv)} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def outside(*argv, **options):
    """`run` in the machine's own network, where package indexes can be reached."""
    return run(CLUSTER, "outside", *argv, **options)


def uv(*arguments):
    """uv installs from its cache in a moment. It does not read pip's settings, so pass the index on."""
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    index = os.environ.get("PIP_INDEX_URL") or run(*pip, "config", "get", "global.index-url", check=False)
    env = ({"UV_DEFAULT_INDEX": index.strip()} if index else {}) | dict(os.environ)
    outside(Path(sys.executable).with_name("uv"), *arguments, env=env)


class Kubectl:
    """kubectl as the administrator, in one namespace."""

    def __init__(self, namespace="default"):
        assert in_cluster(), "run this under `tests/cluster/cluster exec`"
        self.name = namespace

    def __call__(self, *arguments, **options):
        return run("kubectl", "--namespace", self.name, *arguments, **options)

    def get(self, *arguments):
        return json.loads(self("get", "-o", "json", *arguments))

    def apply(self, *objects):
        """Each object is a dict, or YAML text."""
        texts = [each if isinstance(each, str) else json.dumps(each) for each in objects]
        self("apply", "-f", "-", input="\n---\n".join(["", *texts]))

    def pods(self, selector):
        """The names of the matching pods that are ready and not being deleted."""
        return {
            pod["metadata"]["name"]
            for pod in self.get("pods", "-l", selector)["items"]
            if "deletionTimestamp" not in pod["metadata"]
            and ("Ready", "True") in [(c["type"], c["status"]) for c in pod["status"].get("conditions", [])]
        }

    def endpoints(self, service):
        """The names of the pods that a Service lists as ready."""
        slices = self.get("endpointslices", "-l", f"kubernetes.io/service-name={service}")["items"]
        endpoints = [endpoint for each in slices for endpoint in each["endpoints"] or []]
        return {endpoint["targetRef"]["name"] for endpoint in endpoints if endpoint["conditions"]["ready"]}

    def deploy(self, workload="app", replicas=1):
        """Deploy a workload of tests/cluster/workloads, wait until its Service serves, and name its pods."""
        objects = manifest(workload)
        objects["Deployment"]["spec"]["replicas"] = replicas
        self.apply(*reversed(objects.values()))  # its ConfigMap and Secret first, or the kubelet backs off
        wait_until(lambda: len(self.endpoints(workload)) == replicas, 90, what=f"the pods of {workload}")
        return self.endpoints(workload)


def manifest(workload):
    """A workload's objects, by kind."""
    return {each["kind"]: each for each in yaml.safe_load_all(run(CLUSTER, "manifest", workload))}


def create_namespace():
    kubectl = Kubectl(unique("test"))
    kubectl("create", "namespace", kubectl.name)
    wait_until(lambda: kubectl("get", "serviceaccount", "default"), ignore=CommandFailed, what="an account")
    return kubectl


def delete_namespace(kubectl):
    kubectl("delete", "namespace", kubectl.name, "--wait=false")


def kubeconfig(user, namespace="default", **cluster):
    """A kubeconfig for this cluster, as a dict. `cluster` adds to or replaces the fields of its entry."""
    entry = {"server": f"https://127.0.0.1:{APISERVER_PORT}", "certificate-authority": str(state("ca.crt"))}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [
            {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}
        ],
        "clusters": [{"name": "test", "cluster": entry | cluster}],
        "users": [{"name": "test", "user": user}],
    }


def account_objects(name, rights, namespace, cluster_wide=False):
    """An account with rights like `{"pods/portforward": "create", "deployments.apps": "get list"}`."""
    role = "ClusterRole" if cluster_wide else "Role"
    common = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": name}}
    rules = []
    for key, verbs in rights.items():
        resource, _, group = key.partition(".")
        rules.append({"apiGroups": [group], "resources": [resource], "verbs": verbs.split()})
    return [
        {**common, "kind": role, "rules": rules},
        {
            **common,
            "kind": f"{role}Binding",
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": role, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
        },
        {**common, "apiVersion": "v1", "kind": "ServiceAccount"},
    ]


def part_pid(part):
    """The process id of apiserver, kubelet, containerd, etcd..."""
    return int(run(CLUSTER, "pid", part))


def restart(part, wait=True):
    """Kill a part of the cluster; its supervisor starts it again after a second."""
    old = part_pid(part)
    run(CLUSTER, "restart", part)
    wait_until(lambda: not Path(f"/proc/{old}").exists(), what=f"the end of {part}")
    if wait:
        wait_until_healthy()


def wait_until_healthy():
    """Wait until a command runs in a pod, which takes the apiserver, the kubelet and containerd."""
    probe = ("exec", "--request-timeout=5s", "deploy/web", "--", "/busybox", "echo", "up")
    wait_until(lambda: Kubectl()(*probe), 90, ignore=CommandFailed, what="a healthy cluster")


def wait_until_settled():
    """Wait until the shared workloads are ready again: a restarted kubelet marks its pods unready."""
    wait_until_healthy()
    # After several outages their watches back off for up to a minute, and no namespace or pod would be made.
    for part in ("controller-manager", "scheduler"):
        run(CLUSTER, "restart", part)
    kubectl = Kubectl()

    def shared_workloads_ready():
        deployments = kubectl.get("deployments")["items"]
        wanted = {each["metadata"]["name"]: each["spec"]["replicas"] for each in deployments}
        return all(
            len(kubectl.endpoints(name)) == wanted[name] for name in wanted.keys() & {"web", "tcp", "app"}
        )

    wait_until(shared_workloads_ready, 90, ignore=CommandFailed)
