"""The client commands on Windows: what the system does differently, and one use of each command."""

import hashlib
import json
import os
import signal
import socket
from pathlib import PureWindowsPath

import pytest

from tests.e2e.test_request import (  # noqa: F401
    test_missing_command_exits_as_in_a_shell,
    test_request_streams_a_file_or_standard_input,
    test_request_that_fails_says_so_in_its_status,
)
from tests.e2e.test_stdio import test_answer_that_comes_after_the_end_of_input_arrives  # noqa: F401
from tests.support.clients import fetch, free_port, is_listening
from tests.support.cluster import kubeconfig, manifest, state

WEB = ("request", "svc/web", "80", "/")
PYTHON = "python.exe"  # Windows looks beside the running program first


def on_z(path):
    """The path as a user of Windows would write it. Wine shows our root as the drive Z."""
    return str(PureWindowsPath("Z:", path))


@pytest.fixture
def config(tmp_path):
    port = free_port()
    entry = {"name": "web", "listen": port, "protocol": "http", "target": {"name": "web", "port": 80}}
    (tmp_path / "f.yaml").write_text(json.dumps({"forwards": [entry]}))
    return on_z(tmp_path / "f.yaml"), port


def test_a_kubeconfig_list_is_split_at_semicolons(forward, tmp_path):
    user = {"client-certificate": on_z(state("admin.crt")), "client-key": on_z(state("admin.key"))}
    whole = kubeconfig(user)
    (tmp_path / "users é").write_text(json.dumps({"users": whole.pop("users")}))
    (tmp_path / "rest").write_text(json.dumps(whole))
    process = forward.run(*WEB, env={"KUBECONFIG": f"{on_z(tmp_path / 'rest')};{on_z(tmp_path / 'users é')}"})
    assert process.stdout.startswith("web-")


@pytest.mark.parametrize("command", ["login", r"bin\login.cmd"])
def test_an_exec_plugin_may_be_a_script_and_is_never_taken_from_the_current_folder(
    forward, tmp_path, command
):
    status = {"clientCertificateData": "admin.crt", "clientKeyData": "admin.key"}
    version = {"apiVersion": "client.authentication.k8s.io/v1beta1"}
    answer = {
        **version,
        "kind": "ExecCredential",
        "status": {k: state(v).read_text() for k, v in status.items()},
    }
    for folder in ("bin", "downloads"):
        (tmp_path / folder).mkdir()
    (tmp_path / "bin/answer").write_text(json.dumps(answer))
    (tmp_path / "bin/login.cmd").write_text('@type "%~dp0%1"\r\n')
    (tmp_path / "downloads/login.cmd").write_text("@exit 9\r\n")
    user = {"exec": {**version, "command": command, "args": ["answer"]}}
    (tmp_path / "config").write_text(json.dumps(kubeconfig(user)))
    env = {"KUBECONFIG": on_z(tmp_path / "config"), "WINEPATH": on_z(tmp_path / "bin")}
    assert forward.run(*WEB, env=env, cwd=tmp_path / "downloads").stdout.startswith("web-")


def test_a_command_may_be_a_script_and_gets_the_port_and_gives_the_status(forward, tmp_path):
    (tmp_path / "job.cmd").write_text("@echo %FORWARD_LOCAL_PORT% %1\r\n@exit 7\r\n")
    env = {"WINEPATH": on_z(tmp_path)}
    process = forward.run(
        "tcp", "svc/web", f"{(port := free_port())}:80", "--", "job", "*", env=env, cwd=tmp_path
    )
    assert (process.status, process.stdout.split()) == (7, [str(port), "*"])


def test_run_serves_a_command(forward, config):
    program = f"from urllib.request import urlopen; print(urlopen('http://127.0.0.1:{config[1]}').read())"
    process = forward.run("run", "-f", config[0], "--", PYTHON, "-c", program)
    assert (process.status, process.stdout[:6]) == (0, "b'web-")


@pytest.mark.parametrize("command", ["tcp", "run"])
def test_ctrl_c_ends_a_forward_with_status_0(forward, config, command):
    path, port = config
    process = forward.start(command, *(("-f", path) if command == "run" else ("svc/web", f"{port}:80")))
    process.wait_for(lambda: is_listening(port) and (command == "run" or process.ports), "its port")
    assert fetch(port).text.startswith("web-")
    process.signal(signal.SIGINT)
    assert process.wait(10) == 0


def test_ctrl_c_interrupts_a_request_that_waits(forward):
    process = forward.start("request", "svc/app", "80", "/events/2?every=60")
    process.wait_for(lambda: process.stdout, "the first event")
    process.signal(signal.SIGINT)
    assert process.wait(10) == 130


def test_stdio_passes_every_byte_as_it_is(forward):
    data = b"\r\n\n\x1a" + os.urandom(2_000_000)
    process = forward.run("stdio", "svc/tcp", "digest", "--transport", "direct", input=data)
    assert (process.status, process.stdout.split()[0]) == (0, hashlib.sha256(data).hexdigest())


def test_the_gateway_serves_a_proxy_client(forward):
    process = forward.start("gateway", "--listen", port := free_port())
    process.wait_for(lambda: is_listening(port), "its port")
    assert fetch(port, "http://web.default.svc/").text.startswith("web-")


def test_explain_finds_the_way(forward):
    process = forward.run("explain", "svc/app", "443", "--scheme", "https")
    assert process.status == 0
    assert "app.test" in process.stdout


def test_discover_gives_a_config_whose_names_go_into_a_hosts_file(forward, tmp_path):
    (tmp_path / "f.yaml").write_text(forward.run("discover").stdout)
    (tmp_path / "hosts").write_bytes(before := b"127.0.0.1 localhost\r\n")
    assert forward.run("hosts", "-f", "f.yaml", "--write", "hosts", cwd=tmp_path).status == 0
    after = (tmp_path / "hosts").read_bytes()
    assert after.startswith(before) and b" web.default.svc" in after
    assert after.count(b"\n") == after.count(b"\r\n") == after.count(b"\r")


def test_inject_keeps_text_that_no_code_page_has(forward, config):
    deployment = manifest("web")["Deployment"]
    deployment["metadata"]["annotations"] = {"mood": "🚀"}
    process = forward.run(
        "inject", "-f", config[0], "--image", "i", "-", input=json.dumps(deployment, ensure_ascii=False)
    )
    assert process.status == 0
    assert "🚀" in process.stdout and "initContainers" in process.stdout


def test_a_busy_port_is_refused_in_words(forward):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        process = forward.run("tcp", "svc/web", f"{holder.getsockname()[1]}:80")
    assert process.status == 1
    assert "stop what holds it" in process.stderr and "unknown error" not in process.stderr


@pytest.mark.parametrize("command", [("run", "-f", "f.yaml"), ("status", "--admin", "unix:s")])
def test_a_unix_socket_is_refused_in_words(forward, command, tmp_path):
    (tmp_path / "f.yaml").write_text("forwards: [{name: a, listen: 'unix:s', target: {name: web}}]")
    process = forward.run(*command, cwd=tmp_path)
    assert process.status == 2
    assert "no Unix sockets on Windows" in process.stderr


def test_help_lists_every_command(forward):
    process = forward.run("--help")
    assert process.status == 0
    assert {"tcp", "relay", "quit"} <= set(process.stdout.split())
