"""Time and peak memory for large files: python -m tests.bench.inputs

It needs kubectl on the PATH, and no cluster. Each figure is the median of three fresh processes.
"""

import base64
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.support.process import FORWARD

CONTEXTS, DEPLOYMENTS, ROUNDS = 12_000, 3_000, 3
LOAD = (
    "import sys; from forward.credentials.kubeconfig import ClusterSpec, Kubeconfig;"
    "Kubeconfig(ClusterSpec(sys.argv[1])).select()"
)
# A child's peak counts the memory of the process that forked it, so a small process stands in between.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True,"
    " stdout=subprocess.DEVNULL); used = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)"
)


def kubeconfig(*, inline_keys):
    def data(*keys):
        return {f"{key}-data": base64.b64encode(os.urandom(1100)).decode() for key in keys if inline_keys}

    entries = {
        "cluster": lambda name: {"server": f"https://{name}.test", **data("certificate-authority")},
        "user": lambda name: data("client-certificate", "client-key") or {"token": name},
        "context": lambda name: {"cluster": name, "user": name, "namespace": "shop"},
    }
    names = [f"c{number}" for number in range(CONTEXTS)]
    lists = {f"{kind}s": [{"name": n, kind: make(n)} for n in names] for kind, make in entries.items()}
    return {"apiVersion": "v1", "kind": "Config", "current-context": "c0", **lists}


def deployment(name):
    env, ports = [{"name": "A", "value": "b"}], [{"containerPort": 8080}]
    pod = {"containers": [{"name": "app", "image": "app:1", "env": env, "ports": ports}]}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "namespace": "shop", "labels": {"app": name}},
        "spec": {"replicas": 1, "selector": {"matchLabels": {"app": name}}, "template": template},
    }


def show(title, *argv):
    command = [sys.executable, "-c", MEASURE, *argv]
    runs = [subprocess.run(command, capture_output=True, check=True).stdout.split() for _ in range(ROUNDS)]
    seconds, megabytes = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(f"{title}: {seconds:.1f} s of CPU, {megabytes:.0f} MB", flush=True)


def main(folder):
    def write(name, value):
        (folder / name).write_text(yaml.dump(value, Dumper=yaml.CSafeDumper))
        return folder / name

    for logins in ("tokens", "inline keys"):
        path = write("kubeconfig", kubeconfig(inline_keys=logins != "tokens"))
        title = f"{CONTEXTS:,} contexts with {logins} ({path.stat().st_size / 1e6:.0f} MB)"
        show(f"{title}, forward", sys.executable, "-c", LOAD, path)
        show(f"{title}, kubectl", "kubectl", "--kubeconfig", path, "config", "current-context")
    items = [deployment(f"app-{number}") for number in range(DEPLOYMENTS)]
    manifest = write("list.yaml", {"apiVersion": "v1", "kind": "List", "items": items})
    config = write("forward.yaml", {"forwards": [{"name": "db", "listen": 5432, "target": {"name": "db"}}]})
    show(f"inject, {DEPLOYMENTS:,} Deployments", FORWARD, "inject", manifest, "-f", config, "--image", "x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
