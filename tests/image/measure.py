"""The image's time to ready and idle memory: `tests/cluster/cluster exec python -m tests.image.measure`."""

import json
from statistics import median

from tests.support import cluster
from tests.support.chart import CHART, helm
from tests.support.image import admin_user, image, kubeconfig_secret

ROUNDS = 5

# Runs in the chart's pod, beside its own process, for a clock that starts with the process.
PROBE = r"""
import re, socket, subprocess, sys, time

def answers(port, path):
    try:
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            return b" 200 " in connection.recv(100)
    except OSError:
        return False

start = time.monotonic()
process = subprocess.Popen(["forward", "run", "-f", "/etc/forward/" + sys.argv[1]], stdout=subprocess.DEVNULL)
while not answers(9000, "/readyz"):
    assert process.poll() is None
    time.sleep(0.01)
ready = time.monotonic() - start
assert answers(9001, "/") and answers(9000, "/metrics")
time.sleep(3)
print(ready, re.search(r"VmRSS:\s+(\d+)", open(f"/proc/{process.pid}/status").read())[1])
process.terminate()
process.wait()
"""


def config(**where):
    target = {"name": "web", "namespace": "default", **where}
    forward = {"name": "web", "listen": 9001, "protocol": "http", "required": True, "target": target}
    clusters = {name: {"kubeconfig": f"/etc/forward-clusters/{name}/value"} for name in where.values()}
    return json.dumps({"admin": {"listen": 9000}, "clusters": clusters, "forwards": [forward]})


def main():
    files = {"service-account": config(), "kubeconfig": config(cluster="prod")}
    forward = {"name": "web", "listen": "0.0.0.0:8080", "target": {"name": "web", "namespace": "default"}}
    values = image().values | {"forwards": [forward], "clusters": {"prod": {"secretName": "prod"}}}
    namespace = cluster.create_namespace()
    try:
        namespace.apply(kubeconfig_secret("prod", "value", admin_user()))
        helm("install", "x", CHART, "-n", namespace.name, "--wait", values=values | {"files": files})
        for name in files:
            probe = ("exec", "deploy/x-forward", "--", "python3", "-c", PROBE, name)
            seconds, kib = zip(*(map(float, namespace(*probe).split()) for _ in range(ROUNDS)), strict=True)
            print(
                f"{name}: ready in {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), "
                f"idle at {median(kib) * 1024 / 1e6:.1f} MB"
            )
    finally:
        helm("uninstall", "x", "-n", namespace.name, "--ignore-not-found")
        cluster.delete_namespace(namespace)


if __name__ == "__main__":
    main()
