"""`make demo`: forward to a Service found by its label, and show that both of its pods answer."""

import contextlib
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.apiserver import Apiserver
from tests.support.clients import fetch
from tests.support.cluster import Kubectl, in_cluster
from tests.support.exchange import web
from tests.support.process import FORWARD, Process


@contextlib.contextmanager
def real_cluster():
    print("A one-node cluster runs a Service labelled role=frontend, with two pods.\n")
    print(Kubectl()("get", "service/web", "--show-labels"))
    print(Kubectl()("get", "pods", "--show-labels"))
    yield {}


@contextlib.contextmanager
def scripted_cluster():
    print("A scripted apiserver plays a Service labelled role=frontend, with two pods.\n")
    api = Apiserver()
    for name in ("web-a", "web-b"):
        api.add_pod(name, {8080: web(name.encode())}, labels={"app": "web"})
    api.add_service("web", {"app": "web"}, {80: 8080}, labels={"role": "frontend"})
    with api.in_thread(), tempfile.TemporaryDirectory() as folder:
        yield {"KUBECONFIG": api.write_kubeconfig(Path(folder, "kubeconfig"))}


def show(protocol, env):
    arguments = [protocol, "service", "-l", "role=frontend", ":80"]
    print("$ forward", *arguments, flush=True)
    with Process(FORWARD, *arguments, env=env) as forward:
        print(forward.wait_for_ports().stdout, end="")
        answers = Counter(fetch(forward.port).text.strip() for _ in range(10))
        for pod, count in sorted(answers.items()):
            print(f"  {count} of 10 requests were answered by {pod}")
        print()
        if len(answers) != 2 or not all(pod.startswith("web-") for pod in answers):
            sys.exit(f"Both pods should have answered.\n{forward}")


def main():
    with real_cluster() if in_cluster() else scripted_cluster() as env:
        show("tcp", env)
        show("http", env)


if __name__ == "__main__":
    main()
