"""How one gateway grows with its tenants.

Each tenant has a Secret, certificates and connections of its own, but all lead to one scripted apiserver.
A real one would spend the machine's CPU on being 500 clusters.
"""

import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

from tests.bench.contenders import Running
from tests.bench.work import Wrong
from tests.support.apiserver import Apiserver
from tests.support.clients import fetch, free_port, is_listening
from tests.support.exchange import web
from tests.support.process import FORWARD, Process

COUNTS = (50, 500)
# Each tenant gets one request in this time, as from a Prometheus.
INTERVAL = 15


def many_tenants(_name, stage):
    figures = {}
    for count in COUNTS:
        api = Apiserver(tls=True)
        api.add_pod("web-0", {8080: web(b"hello")}, labels={"app": "web"})
        api.add_service("web", {"app": "web"}, {80: 8080})
        with api.in_thread():
            api.call(_enroll, api, count + 1)
            found = _serve(api.write_kubeconfig(stage.folder / "scripted"), count)
        figures |= {f"{count} tenants, {row}": figure for row, figure in found.items()}
    return figures


def _enroll(api, count):
    """With a client certificate, as Cluster API's kubeconfigs have."""
    kubeconfig, issued = api.kubeconfig(), api.ca.issue_cert("admin")
    kubeconfig["users"][0]["user"] |= {
        "client-certificate-data": base64.b64encode(issued.cert_chain_pems[0].bytes()).decode(),
        "client-key-data": base64.b64encode(issued.private_key_pem.bytes()).decode(),
    }
    data = {"value": base64.b64encode(json.dumps(kubeconfig).encode()).decode()}
    for number in range(count):
        api.put(
            {
                "kind": "Secret",
                "metadata": {"name": f"t{number}-kubeconfig", "namespace": f"t{number}"},
                "data": data,
            }
        )


def _serve(kubeconfig, count):
    port, admin, file = free_port(), free_port(), kubeconfig.with_name("tenants.yaml")
    options = {"allowClusters": ["*"], "allowNamespaces": ["default"]}
    gateway = {"name": "gateway", "listen": port, "protocol": "gateway", "options": options}
    secrets = {"namespace": "{cluster}"}  # the scripted apiserver is slow to search a large namespace
    file.write_text(
        json.dumps({"clusterSecrets": secrets, "admin": {"listen": admin}, "forwards": [gateway]})
    )

    def ask(number, not_before=0):
        time.sleep(max(not_before - time.monotonic(), 0))
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET", "http://web.default.svc/", headers={"X-Cluster-ID": f"t{number}"})
            if (body := connection.getresponse().read()) != b"hello":
                raise Wrong(f"a tenant answered {body!r}")

    with (
        Process(FORWARD, "run", "-f", file, "--kubeconfig", kubeconfig) as process,
        ThreadPoolExecutor(8) as pool,
    ):
        running = Running(process, port, "", time.perf_counter(), [process.pid])
        process.wait_for(lambda: is_listening(port), "the gateway")
        ask(count)  # one more tenant pays for the imports
        fetch(admin, "/metrics")
        before, started = running.peak_megabytes(), running.cpu_seconds()
        list(pool.map(ask, range(count)))
        opened, now = running.cpu_seconds(), time.monotonic()
        list(pool.map(ask, range(count), [now + INTERVAL * (n + 1) / count for n in range(count)]))
        served = running.cpu_seconds()
        lines = fetch(admin, "/metrics").body.decode().splitlines()
        up = sum(line.startswith('forward_cluster_up{cluster="t') and line.endswith("1.0") for line in lines)
        if up < count:
            raise Wrong(f"only {up} of {count} tenants are open and up")
        return {
            "memory": running.peak_megabytes(),
            "memory each": (running.peak_megabytes() - before) / count * 1e3,
            "opening": (opened - started) / count * 1e3,
            "serving": (served - opened) / count * 1e3,
        }
