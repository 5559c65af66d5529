"""For scripts: `forward request`, and `forward tcp ... -- COMMAND`."""

import hashlib
import json
import os
import pty
import signal
import subprocess

import pytest

from tests.support.process import FORWARD


def test_request_sends_json_and_headers_to_a_service_by_label(forward):
    target = ("service", "-l", "role=fixture", "http")
    process = forward.run("request", *target, "/a b?c=d", "-d", '{"a": 1}', "-H", "X-Mine: a: b", "-i")
    head, body = process.stdout.split("\n\n")
    assert (process.status, process.stderr) == (0, "")
    assert head.startswith("HTTP/1.1 200 OK\nX-Pod: app-")
    seen = json.loads(body)
    assert (seen["method"], seen["target"], seen["size"]) == ("POST", "/a%20b?c=d", 8)
    assert seen["headers"].items() >= {"x-mine": "a: b", "content-type": "application/json"}.items()


@pytest.mark.parametrize(("source", "transport"), [("@body", "proxy"), ("@-", "auto")])
def test_request_streams_a_file_or_standard_input(forward, tmp_path, source, transport):
    (tmp_path / "body").write_bytes(body := os.urandom(3_000_000))
    flags = ("-X", "PUT", "-d", source, "--scheme", "https", "--transport", transport)
    seen = json.loads(forward.run("request", "svc/app", "443", "/", *flags, cwd=tmp_path, input=body).stdout)
    assert (seen["method"], seen["sha256"]) == ("PUT", hashlib.sha256(body).hexdigest())


@pytest.mark.parametrize(
    ("arguments", "status", "message", "output"),
    [
        (["/status/503"], 1, "answered 503", "from the app\n"),
        (["/bytes/0?cut=1&framing=chunked"], 1, "in the middle of the response", ""),
        (["/", "-d", "@missing"], 2, "cannot read 'missing'", ""),
    ],
)
def test_request_that_fails_says_so_in_its_status(forward, arguments, status, message, output):
    process = forward.run("request", "svc/app", "80", *arguments)
    assert (process.status, process.stdout) == (status, output)
    assert message in process.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_request_prints_as_the_body_arrives_and_a_signal_shows_in_its_status(forward, number):
    process = forward.start("request", "svc/app", "80", "/events/2?every=60")
    process.wait_for(lambda: process.stdout == "data: 0\n\n", "the first event")
    process.signal(number)
    assert (process.wait(), process.stderr) == (128 + number, "interrupted\n")


def test_request_to_a_url_shows_control_characters_on_a_terminal_as_text(kubectl):
    url = "http://" + kubectl.get("service", "app")["spec"]["clusterIP"]
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as screen, open(terminal, "wb") as terminal:
        subprocess.run(
            [FORWARD, "request", url, "80", "/mirror", "-d", "é\x1b[2J"], stdout=terminal, check=True
        )
        assert screen.read(100).decode() == "é\\x1b[2J"


def test_command_gets_the_ports_and_stdout_and_gives_the_status(forward, kubectl):
    script = 'echo $FORWARD_LOCAL_PORTS; curl -s --noproxy "*" 127.0.0.1:$FORWARD_LOCAL_PORT; exit 7'
    process = forward.run("tcp", "svc/app", ":80", ":7000", "--", "sh", "-c", script)
    ports, answer = process.stdout.splitlines()
    assert process.status == 7
    assert json.loads(answer)["pod"] in kubectl.endpoints("app")
    for port, remote in zip(ports.split(), (8000, 7000), strict=True):
        assert f"127.0.0.1:{port} -> {remote}" in process.stderr


def test_signals_are_passed_on_while_the_port_stays_open(forward):
    script = """
        for name in HUP INT USR1; do trap "echo $name" $name; done
        trap 'curl -s --noproxy "*" 127.0.0.1:$FORWARD_LOCAL_PORT; trap - TERM; kill $$' TERM
        echo ready
        while :; do sleep 0.05; done
    """
    process = forward.start("tcp", "svc/web", ":80", "--", "sh", "-c", script)
    process.wait_for(lambda: "ready" in process.stdout, "the command")
    for name in ("HUP", "INT", "USR1"):
        process.signal(signal.Signals[f"SIG{name}"])
        process.wait_for(lambda name=name: name in process.stdout, name)
    assert process.stop() == 128 + signal.SIGTERM
    assert process.stdout.splitlines()[-1].startswith("web-")


def test_a_signal_before_the_command_has_started_is_no_success(forward, namespace):
    namespace("create", "service", "clusterip", "empty", "--tcp=80")
    process = forward.start("tcp", "-n", namespace.name, "svc/empty", ":80", "--", "echo", "ran")
    process.wait_for_log("waiting up to")
    assert (process.stop(), process.stdout) == (128 + signal.SIGTERM, "")


def test_a_signal_that_cuts_off_the_commands_upload_is_no_success(forward):
    script = "(echo stall; yes) | timeout 1 socat -u - TCP:127.0.0.1:$FORWARD_LOCAL_PORT; echo $$"
    process = forward.start("tcp", "svc/app", ":script", "--", "sh", "-c", script)
    process.wait_for(lambda: process.stdout and not os.path.exists(f"/proc/{int(process.stdout)}"), "its end")
    assert process.stop() == 128 + signal.SIGTERM


def test_missing_command_exits_as_in_a_shell(forward):
    process = forward.run("tcp", "svc/web", ":80", "--", "no-such-command")
    assert (process.status, "cannot run 'no-such-command'" in process.stderr) == (127, True)


def test_a_body_that_goes_quiet_has_a_limit_of_its_own(forward):
    arguments = ("request", "svc/app", "http", "/events/2?every=2")
    cut_short = forward.start(*arguments, "--body-timeout", "200ms")
    followed = forward.start(*arguments, "--body-timeout", "0")
    assert (cut_short.wait(), followed.wait(), followed.stdout.count("data:")) == (1, 0, 2)
    assert "answered, but sent no more of the body within 0.2 s" in cut_short.stderr
