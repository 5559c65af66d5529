"""Each guide of docs/guides is followed from top to bottom, and must print what its page shows."""

import json
import os
import re
import signal
import sys

import pytest

from tests.support.chart import CHART
from tests.support.clients import free_port
from tests.support.cluster import NODE_IP, ROOT
from tests.support.image import admin_user, image, kubeconfig_secret, stock_image
from tests.support.postgres import node_postgres, program
from tests.support.process import FORWARD

# A step is a block of code with the output that is shown below it, or an instruction to stop `forward`.
STEP = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?|Press Ctrl-C", re.S | re.M)
# Times, generated names, pods' addresses and free ports differ from run to run.
VARYING = re.compile(
    r"^[\d-]+T[\d:]+|(?<=web-)\w+-\w+|(?<=forward-relay-)\w+|(?<=10\.244\.0\.)(?!1\b)\d+"
    r"|(?<=127\.0\.0\.1:)\d+|(?<=\[::1\]:)\d+"
)


def lines(text):
    return {VARYING.sub("*", line).strip() for line in text.splitlines()} - {"", "..."}


def wait_for_output(process, shown):
    process.wait_for(lambda: lines(shown) <= lines(f"{process.stdout}\n{process.stderr}"), shown, 90)


@pytest.fixture
def follow(spawn, tmp_path):
    """Follow a page in a namespace. `local` maps the page's names to those that exist here."""

    def follow(page, namespace, local=None):
        text = (ROOT / "docs/guides" / page).read_text()
        for theirs, ours in {**(local or {}), "shop": namespace.name}.items():
            text = text.replace(theirs, str(ours))
        environment = {
            "KUBECONFIG": write_kubeconfig(tmp_path / "kubeconfig", namespace),
            "PATH": f"{FORWARD.parent}:{program('psql').parent}:{os.environ['PATH']}",
        }
        steps = STEP.findall(text)
        assert sum(bool(shown) for _, _, shown in steps) == text.count("```text") > 0
        listener = None
        for language, code, shown in steps:
            if not language:
                listener.signal(signal.SIGINT)
                listener.wait()
            elif language == "yaml":
                (tmp_path / re.match(r"# (\S+)\n", code)[1]).write_text(code)
            elif not re.search("pip install|make image", code):  # the suite has done these already
                shell = ("bash", "-ec") if language == "sh" else (sys.executable, "-c")
                process = spawn(*shell, code, env=environment, cwd=tmp_path)
                if "Forwarding from" in shown and " -- " not in code:
                    listener = process
                else:
                    assert (process.wait(120) != 0) == shown.startswith("error:")
                wait_for_output(process, shown)

    return follow


def write_kubeconfig(path, namespace):
    """Its second context, `prod`, reaches the same cluster as if it were another."""
    config = json.loads(kubeconfig_secret("", "value", admin_user())["stringData"]["value"])
    [current] = config["contexts"]
    current["context"]["namespace"] = namespace.name
    config["contexts"].append(current | {"name": "prod"})
    path.write_text(json.dumps(config))
    return path


def local_images():
    repository, tag = image().name.split(":")
    return {
        "registry.example.com/forward:dev": image().name,
        "registry.example.com/forward, tag: dev": f'{repository}, tag: "{tag}"',
        "busybox:1.37": "localhost/host:1",
        "[wget": "[/busybox, wget",
        "-- wget": "-- /busybox wget",
    }


def test_on_a_laptop(follow, namespace):
    namespace.deploy("web", replicas=2)
    follow("laptop.md", namespace, {"8000": free_port()})


def test_as_a_sidecar(follow, namespace):
    follow("sidecar.md", namespace, local_images())


def test_as_a_shared_deployment(follow, namespace, tmp_path):
    (tmp_path / "charts").symlink_to(CHART.parent)
    # The test cluster has no DNS.
    address = "http://$(kubectl get service edge-forward -o jsonpath={.spec.clusterIP})"
    follow("deployment.md", namespace, local_images() | {"http://edge-forward": address})


def test_from_python(follow, kubectl):
    follow("python.md", kubectl)


def test_to_a_managed_database(follow, namespace):
    stock_image()
    with node_postgres() as port:
        follow("database.md", namespace, {"db.example.internal": NODE_IP, "5432": port})
