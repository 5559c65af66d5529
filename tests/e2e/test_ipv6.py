"""The chart, the sidecar and the relay on a cluster whose first family is IPv6. `make ipv6` starts one."""

import http.client
import json
from contextlib import closing

import pytest

from tests.support.chart import CHART, helm
from tests.support.clients import fetch
from tests.support.image import image, restrict
from tests.support.relay import POD_NETWORK, installed_relay, service
from tests.support.waiting import wait_until

IPV6_POD_NETWORK = "fd00:10:244::/64"
WEB = {"name": "web", "namespace": "default"}


@pytest.fixture(autouse=True)
def _ipv6_first(kubectl):
    families = kubectl.get("service", "web")["spec"]["ipFamilies"]
    assert families == ["IPv6"], "start the cluster with CLUSTER_FAMILY=IPv6"


def page(host, port):
    with closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
        connection.request("GET", "/")
        return connection.getresponse().read().decode().strip()


def test_the_chart_starts_and_serves_in_both_families(namespace, kubectl):
    restrict(namespace)
    values = {"forwards": [{"name": "web", "listen": "0.0.0.0:8080", "protocol": "http", "target": WEB}]}
    release = ("--namespace", namespace.name)
    helm("install", "x", CHART, *release, "--wait", "--timeout=90s", values=image().values | values)
    address = namespace.get("service", "x-forward")["spec"]["clusterIP"]
    web = kubectl.endpoints("web")
    assert wait_until(lambda: page(address, 8080), ignore=OSError) in web
    [pod] = namespace.get("pods")["items"]
    first, second = (each["ip"] for each in pod["status"]["podIPs"])
    assert {page(first, 8080), page(second, 8080)} <= web
    assert "Succeeded" in helm("test", "x", *release, "--timeout=60s")
    helm("uninstall", "x", *release)  # its Role is in another namespace


def test_an_injected_pod_turns_ready_and_its_app_is_served(namespace, kubectl, forward, tmp_path):
    config = tmp_path / "forward.yaml"
    config.write_text(json.dumps({"forwards": [{"name": "web", "listen": 8080, "target": WEB}]}))
    app = {"name": "app", "image": "localhost/host:1"}
    spec = {"containers": [app], "terminationGracePeriodSeconds": 1}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "app"}, "spec": spec}
    flags = ("-n", namespace.name, "-f", config, "--image", image().name)
    injected = forward.run("inject", "-", *flags, input=json.dumps(pod)).stdout
    kubectl("apply", "--namespace=", "-f", "-", input=injected)
    namespace("wait", "pod/app", "--for=condition=Ready", "--timeout=60s")
    answer = namespace("exec", "app", "-c", "app", "--", "/busybox", "wget", "-qO-", "http://localhost:8080/")
    assert answer.strip() in kubectl.endpoints("web")
    kubectl("delete", "--namespace=", "--wait=false", "-f", "-", input=injected)


def test_the_relay_and_direct_reach_a_pod_in_the_services_first_family(namespace, forward):
    namespace.deploy("web")
    [pod] = namespace.get("pods")["items"]
    ipv6, ipv4 = (each["ip"] for each in pod["status"]["podIPs"])
    spec = {"selector": {"app": "web"}, "ports": [{"port": 8080}], "ipFamilyPolicy": "RequireDualStack"}
    namespace.apply(
        service("six", ipFamilies=["IPv6", "IPv4"], **spec),
        service("four", ipFamilies=["IPv4", "IPv6"], **spec),
    )
    with installed_relay(allow=[IPV6_POD_NETWORK, POD_NETWORK]) as relay:
        assert "Succeeded" in relay.helm("test", "--timeout=60s")
        for flags in (relay.flags, ("--transport", "direct")):
            for name, address in (("six", ipv6), ("four", ipv4)):
                process = forward("tcp", "-n", namespace.name, f"svc/{name}", ":8080", *flags)
                assert fetch(process.port, "/address").text.strip() == address
