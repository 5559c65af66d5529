"""The relay, for tests: installed by its chart, or with a policy that lets it run in the test's process."""

import contextlib
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from forward.relay.policy import Policy
from tests.support import cluster
from tests.support.chart import helm
from tests.support.image import image, restrict
from tests.support.waiting import wait_until

RELAY_CHART = cluster.ROOT / "charts/forward-relay"
POD_NETWORK = "10.244.0.0/24"  # the node's address too
DB_NAME = "db.example.internal"
"""Only the relay's pod resolves it, to the node's address."""

_VALUES = {
    "allow": [POD_NETWORK, "*.example.internal"],
    "hostAliases": [{"ip": cluster.NODE_IP, "hostnames": [DB_NAME]}],
    "drainSeconds": 20,
}


class LoopbackPolicy(Policy):
    """Allows what no real relay would, so that a test's destinations can be in its own process."""

    def __init__(self):
        super().__init__((), lambda _: False)

    def check_name(self, name, port):
        if name != "localhost":
            super().check_name(name, port)

    def allowed(self, addresses, port, name=""):
        return [each for each in addresses if each.is_loopback] or super().allowed((), port)


class InstalledRelay:
    def __init__(self, namespace):
        self.namespace, self.name = namespace, namespace.name
        self.flags = ("--relay", self.name, "--transport", "relay")

    def helm(self, verb, *arguments, **options):
        return helm(verb, "relay", *arguments, "--namespace", self.name, **options)

    def apply(self, **values):
        self.helm("upgrade", RELAY_CHART, "--install", values=image().values | _VALUES | values)
        self.namespace("rollout", "status", "deployment/relay", "--timeout=120s")

    @property
    def pods(self):
        return self.namespace.get("pods", "-l", "app.kubernetes.io/name=forward-relay")["items"]

    @property
    def log(self):
        return self.namespace("logs", "-l", "app.kubernetes.io/name=forward-relay", "--tail=-1", check=False)

    def metric(self, name, pod=None, **labels):
        """Summed over the samples with these labels."""
        [pod] = [pod] if pod else self.pods
        with urllib.request.urlopen(f"http://{pod['status']['podIP']}:9091/metrics", timeout=20) as answer:
            families = text_string_to_metric_families(answer.read().decode())
        samples = [each for family in families for each in family.samples if each.name == name]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def wait_for_connections(self, count, deadline=30):
        wait_until(lambda: self.metric("forward_relay_connections_active") == count, deadline, what=count)

    def kill(self, pod):
        """As the kernel does to a process that is out of memory."""
        container = pod["status"]["containerStatuses"][0]["containerID"].partition("//")[2]
        socket = cluster.state("containerd.sock")
        cluster.run("ctr", "--address", socket, "-n", "k8s.io", "task", "kill", "--signal=KILL", container)


@contextlib.contextmanager
def installed_relay(**values):
    """In a `restricted` namespace of its own."""
    relay = InstalledRelay(cluster.create_namespace())
    try:
        restrict(relay.namespace)
        relay.apply(**values)
        yield relay
    finally:
        cluster.delete_namespace(relay.namespace)


def service(name, **spec):
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def alias(name, external_name, **spec):
    return service(name, type="ExternalName", externalName=external_name, **spec)


def selectorless(name, port, **entry):
    """A Service on 5432, and a hand-written slice that leads to that port of the node."""
    piece = {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": [{"port": port}],
        "endpoints": [{"addresses": [cluster.NODE_IP], **entry}],
    }
    return service(name, ports=[{"port": 5432}]), piece
