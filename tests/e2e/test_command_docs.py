"""The manual's examples of commands and of the gateway, and completion, as a shell runs them."""

import os
import re

import pytest

from tests.support import cluster
from tests.support.clients import free_port
from tests.support.process import FORWARD

ENVIRONMENT = {"PATH": f"{FORWARD.parent}:{os.environ['PATH']}", "no_proxy": None, "NO_PROXY": None}
ENVIRONMENT |= {"http_proxy": None, "all_proxy": None, "ALL_PROXY": None}


def examples(page):
    blocks = re.findall(r"```sh\n(.*?)```", (cluster.ROOT / "docs" / page).read_text(), re.DOTALL)
    return "".join(blocks).splitlines()


@pytest.fixture
def shell(spawn):
    def shell(script, **environment):
        process = spawn("bash", "-c", script, env=ENVIRONMENT | environment)
        assert process.wait() == 0 and "Traceback" not in process.stderr
        return process.stdout

    return shell


@pytest.mark.parametrize(
    "line",
    examples("commands.md") + examples("troubleshooting.md"),
    ids=lambda line: "-".join(line.split()[1:3]),
)
def test_an_example_of_a_command_reaches_the_app(line, shell):
    assert re.search(r"web-\w+-\w+|PUT /request", shell(line))


def test_the_examples_of_the_gateway_reach_the_app(spawn, shell, kubectl):
    port = str(free_port())
    start, *clients = examples("gateway.md")
    gateway = spawn("bash", "-c", f"{start} --listen 127.0.0.1:{port}", env=ENVIRONMENT)
    gateway.wait_for(lambda: gateway.stdout == f"Starting to serve on 127.0.0.1:{port}\n", "its first line")
    assert {shell(line.replace("8001", port)).strip() for line in clients} <= kubectl.pods("app=web")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("forward tcp svc/we", "svc/web"),
        ("forward explain deployments/we", "deployments/web"),
        ("kubectl-forward request -n default svc/we", "svc/web"),
        ("forward http --namespace kube-sy", "kube-system"),
    ],
)
def test_bash_completes_names_from_the_cluster(typed, offered, shell):
    program, *words = typed.split()
    name = program.replace("-", "_")
    script = f"""
        eval "$(_{name.upper()}_COMPLETE=bash_source {program})"
        COMP_WORDS=({typed}) COMP_CWORD={len(words)}
        _{name}_completion {program}
        echo "${{COMPREPLY[*]}}"
    """
    assert shell(script).strip() == offered
