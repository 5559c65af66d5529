"""The commands and flags, which scripts depend on, with their help, reference and completion."""

import json
import re
import shlex
import socket
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from forward.cli import completion
from forward.cli.root import group
from tests.support.apiserver import Apiserver

DOCS = Path(__file__).parents[3] / "docs"
SHOWN = (
    "-n --namespace --context --kubeconfig -s --server --token --cluster-domain --as -v --verbose"
    " --relay --temporary-relay --relay-image --relay-pod"
)
KUBECTL = f"""{SHOWN} --as-group --as-uid --cluster --user --username --password --tls-server-name
    --certificate-authority --client-certificate --client-key --insecure-skip-tls-verify --request-timeout
    --cache-dir --disable-compression --match-server-version --warnings-as-errors --as-user-extra --kuberc
    --log-flush-frequency --vmodule --profile --profile-output"""
TARGET = f"{KUBECTL} target -l --selector --transport"
PODS = "--balance --include-unready -A --all-namespaces"
PORTS = f"""{TARGET} {PODS} ports --address --pod-running-timeout --connect-timeout --idle-timeout
    --half-close-timeout --drain-timeout --max-connections --memory-budget"""
BACKEND = """--scheme --backend-ca --backend-name --backend-cert --backend-key --backend-secret
    --backend-insecure --backend-token-file"""
ADMIN = "--admin -v --verbose"
SURFACE = {
    "tcp": PORTS,
    "http": f"{PORTS} {BACKEND} --access-log --allow-origin --forwarded-headers",
    "stdio": f"{TARGET} {PODS} remote --connect-timeout --half-close-timeout",
    "run": f"{KUBECTL} -f --file --check --log-format --pod-running-timeout",
    "discover": f"{KUBECTL} -A --all-namespaces -l --selector",
    "hosts": "-f --file --write --remove --cluster-domain -v --verbose",
    "gateway": f"""{KUBECTL} --listen --allow-namespace --allow-context --allow-nodes --token-file --transport
        --access-log --connect-timeout --memory-budget --tls-cert --tls-key --tls-client-ca""",
    "request": f"""{TARGET} {PODS} {BACKEND} remote path -X --request -H --header -d --data -i --include
        --timeout --body-timeout""",
    "expose": f"{KUBECTL} name ports --to --drain-timeout --memory-budget",
    "explain": f"{TARGET} {PODS} {BACKEND} remote -f --file --protocol --timeout -o --output",
    "inject": "manifest -f --file --image -n --namespace --secret --pass-proxy-env --allow-nodes --no-rbac "
    "--only --requests --limits",
    "relay": """--allow more_rules --port --admin --resume-timeout --drain-timeout --max-sessions
        --max-connections --memory-budget --access-log --log-format -v --verbose""",
    "status": f"{ADMIN} -o --output",
    "wait": f"{ADMIN} --timeout",
    "quit": ADMIN,
}


def command(name):
    return group.get_command(click.Context(group), name)


def test_the_commands_are_these():
    assert group.list_commands(click.Context(group)) == list(SURFACE)


@pytest.mark.parametrize("name", SURFACE)
def test_a_commands_flags_are_these(name):
    assert {flag for param in command(name).params for flag in param.opts} == set(SURFACE[name].split())


@pytest.mark.parametrize("name", ["", *SURFACE])
def test_help_has_examples_that_use_real_flags(name):
    result = CliRunner().invoke(group, [*name.split(), "--help"])
    examples = re.findall(rf"(?<= )forward ({name}[^|&;\n]*)", result.output.partition("Example")[2])
    assert result.exit_code == 0 and examples
    for example in examples:
        used, *words = shlex.split(example.partition(" -- ")[0])
        assert {word for word in words if re.match(r"--?\w", word)} <= set(SURFACE[used].split())


@pytest.mark.parametrize("name", ["tcp", "http", "stdio", "request", "explain", "gateway"])
def test_every_flag_is_in_the_reference(name):
    pages = {"gateway": ["gateway.md"], "explain": ["commands.md", "troubleshooting.md"]}
    page = "".join((DOCS / each).read_text() for each in pages.get(name, ["commands.md"]))
    flags = {word for word in set(SURFACE[name].split()) - set(KUBECTL.split()) if word.startswith("-")}
    assert flags <= set(re.findall(r"`(--?[\w-]+)`", page))


def complete(line, shell="bash", program="forward"):
    words = line.split(" ")
    variables = {
        f"_{program.upper().replace('-', '_')}_COMPLETE": f"{shell}_complete",
        "COMP_WORDS": f"{program} {line}",
        "COMP_CWORD": words[-1] if shell == "fish" else str(len(words)),
    }
    result = CliRunner().invoke(group, prog_name=program, env=variables, catch_exceptions=False)
    return re.findall(r"^plain[,\n](\S+)", result.output, re.M)


@pytest.fixture
def kubeconfig(tmp_path):
    with Apiserver().in_thread() as api:
        api.call(api.add_pod, "web-0", {})
        api.call(api.add_service, "web", {"app": "web"}, {80: 80})
        api.call(api.add_service, "$(x)", {"app": "web"}, {80: 80})
        yield api.write_kubeconfig(tmp_path / "config")


@pytest.mark.parametrize("program", ["forward", "kubectl-forward"])
@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_every_shell_completes_commands_and_flags(shell, program):
    assert complete("ga", shell, program) == ["gateway"]
    assert complete("gateway --allow-no", shell, program) == ["--allow-nodes"]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("d", ["deploy/", "ds/"]),
        ("sv", ["svc/web"]),
        ("services/", ["services/web"]),
        ("we", ["web-0"]),
        ("-l a=b ser", ["service"]),
        ("nonsense/", []),
        ("--context s", ["scripted"]),
    ],
)
def test_targets_complete_to_kinds_then_to_names(kubeconfig, typed, offered):
    assert complete(f"tcp --kubeconfig {kubeconfig} {typed}") == offered


def test_completion_gives_up_on_a_silent_cluster(kubeconfig, monkeypatch):
    monkeypatch.setattr(completion, "TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        config = json.loads(kubeconfig.read_text())
        config["clusters"][0]["cluster"]["server"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        kubeconfig.write_text(json.dumps(config))
        assert complete(f"tcp --kubeconfig {kubeconfig} sv") == ["svc/"]


@pytest.mark.parametrize(
    ("value", "on"), [("true", True), ("1", True), ("T", True), ("False", False), ("0", False), ("f", False)]
)
def test_a_switch_takes_every_value_that_go_does(value, on):
    tcp = group.get_command(click.Context(group), "tcp")
    context = tcp.make_context("tcp", ["svc/web", "80", f"--insecure-skip-tls-verify={value}"])
    assert context.params["insecure_skip_tls_verify"] is on
