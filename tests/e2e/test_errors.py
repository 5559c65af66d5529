"""A mistake gets one message that says what does exist."""

import re
import socket

import pytest

from tests.support.clients import is_listening
from tests.support.process import FORWARD


def assert_one_message(process, status, *words):
    assert (process.status, process.stdout) == (status, "")
    assert [word for word in words if word not in process.stderr] == []
    assert len(process.stderr.splitlines()) <= 6


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        pytest.param("tcp svc/wbe :80", 1, ["wbe", "default", "web"], id="name"),
        pytest.param("http service -l role=fronted :80", 1, ["role=fronted", "frontend"], id="label"),
        pytest.param("tcp service -l app=web :80", 1, ["app=web", "role=frontend"], id="the pods' label"),
        pytest.param("tcp svc/web :8080", 1, ["8080", "www"], id="port number"),
        pytest.param("http deploy/tcp :ehco", 1, ["ehco", "echo", "7000"], id="port name"),
        pytest.param("tcp svc/web :80 --context locl", 2, ["locl", "local"], id="context"),
        pytest.param("tcp svc/web -l role=frontend :80", 2, ["-l"], id="name and label"),
        pytest.param("tcp servce/web :80", 2, ["servce", "service"], id="kind"),
        pytest.param("-n default svc/web :80", 2, ["forward tcp svc/web"], id="no command"),
        pytest.param("tcp svc/web 70000:80", 2, ["70000", "65535"], id="local port"),
        pytest.param("tcp svc/web :80 --transport proxy", 2, ["proxy", "portforward"], id="transport"),
    ],
)
def test_mistake_is_named_beside_what_exists(forward, arguments, status, words):
    assert_one_message(forward.run(*arguments.split(), deadline=20), status, *words)


def test_busy_local_port_is_named(forward):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        process = forward.run("tcp", "svc/web", f"{port}:80")
    assert_one_message(process, 1, str(port), "in use")


def test_missing_kubeconfig_file_is_named(forward, tmp_path):
    process = forward.run("tcp", "svc/web", ":80", "--kubeconfig", tmp_path / "absent")
    assert_one_message(process, 2, str(tmp_path / "absent"))


def test_without_any_kubeconfig_it_says_how_to_give_one(forward, tmp_path):
    process = forward.run("tcp", "svc/web", ":80", env={"KUBECONFIG": None, "HOME": tmp_path})
    assert_one_message(process, 2, ".kube/config", "--kubeconfig")


@pytest.mark.parametrize(
    ("arguments", "redirection", "cause"),
    [
        ("--help", ">/dev/full", "no space left"),
        ("--version", ">&-", "bad file descriptor"),
        ("request svc/web 80 /", ">&-", "bad file descriptor"),
        ("request svc/web 80 /", ">/dev/full", "no space left"),
        ("explain svc/web 80", "1</dev/null", "bad file descriptor"),
    ],
)
def test_output_that_cannot_be_written_is_an_error(spawn, arguments, redirection, cause):
    process = spawn("sh", "-c", f'exec "$0" {arguments} {redirection}', FORWARD)
    assert process.wait() == 1
    assert re.fullmatch(f"error: cannot write to standard output: {cause}.*\n", process.stderr)


@pytest.mark.parametrize(
    ("arguments", "redirection"), [("tcp svc/web :80", ">/dev/full"), ("gateway --listen 0", ">&-")]
)
def test_listener_serves_though_it_cannot_print_its_port(spawn, arguments, redirection):
    process = spawn("sh", "-c", f'exec "$0" {arguments} {redirection}', FORWARD)
    port = int(process.wait_for_log(r"cannot write to standard output: .*127\.0\.0\.1:(\d+)")[1])
    assert is_listening(port)
    assert (process.stop(), "Traceback" in process.stderr) == (0, False)
