"""`forward stdio`, under ssh, scp and rsync, and on each kind of descriptor."""

import os
import pty
import random
import signal
import socket
import subprocess

import pytest

from tests.support.clients import read_to_end
from tests.support.cluster import run
from tests.support.process import FORWARD
from tests.support.waiting import wait_until

SSHD = """
    printf 'root:x:0:0::/tmp:/usr/bin/sh\\nsshd:x:100:65534::/:/usr/bin/false\\n' >/etc/passwd
    mkdir -p /run/sshd /tmp
    exec /usr/sbin/sshd -D -e -f /dev/null -h /keys/host -o AuthorizedKeysFile=/keys/user.pub \
        -o StrictModes=no -o 'Subsystem=sftp internal-sftp'
"""
DATA = random.Random(0).randbytes(8 * 1024 * 1024)


@pytest.fixture(scope="module")
def ssh_config(module_namespace, tmp_path_factory):
    """The path of a config for ssh, in which the host `box` is an sshd in a pod."""
    keys = tmp_path_factory.mktemp("ssh")
    for name in ("host", "user"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / name)
    module_namespace("create", "secret", "generic", "keys", f"--from-file={keys}")
    container = {
        "name": "sshd",
        "image": "localhost/host:1",
        "command": ["sh", "-c", SSHD],
        "readinessProbe": {"tcpSocket": {"port": 22}, "periodSeconds": 1},
        "volumeMounts": [
            {"name": "usr", "mountPath": "/usr", "readOnly": True},
            {"name": "keys", "mountPath": "/keys"},
        ],
    }
    volumes = [
        {"name": "usr", "hostPath": {"path": "/usr"}},
        {"name": "keys", "secret": {"secretName": "keys", "defaultMode": 0o400}},
    ]
    spec = {"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 0}
    metadata = {"name": "box", "labels": {"app": "box"}}
    module_namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    module_namespace("expose", "pod/box", "--port=22")
    wait_until(lambda: module_namespace.endpoints("box"), 90, what="sshd")
    (keys / "known").write_text(f"* {(keys / 'host.pub').read_text()}")
    (keys / "config").write_text(
        f"""
        Host box
            HostName box.{module_namespace.name}.svc
            ProxyCommand {FORWARD} stdio %h %p
            User root
            IdentityFile {keys}/user
            IdentityAgent none
            UserKnownHostsFile {keys}/known
            BatchMode yes
        """
    )
    return keys / "config"


def test_ssh_runs_a_command_with_its_input_and_its_status(ssh_config, spawn):
    ssh = spawn("ssh", "-F", ssh_config, "box", "hostname; wc -c; exit 7", input=DATA)
    assert (ssh.wait(), ssh.stdout.split(), ssh.stderr) == (7, ["box", str(len(DATA))], "")


@pytest.mark.parametrize("program", ["scp", "rsync"])
def test_a_file_goes_there_and_back_whole(program, ssh_config, spawn, tmp_path):
    (tmp_path / "sent").write_bytes(DATA)
    flags = ["-F", ssh_config] if program == "scp" else ["-e", f"ssh -F {ssh_config}"]
    for ends in ([tmp_path / "sent", f"box:{program}"], [f"box:{program}", tmp_path / "back"]):
        copy = spawn(program, *flags, *ends)
        assert (copy.wait(), copy.stderr) == (0, "")
    assert (tmp_path / "back").read_bytes() == DATA


def test_answer_that_comes_after_the_end_of_input_arrives(forward):
    process = forward.run("stdio", "svc/app", "script", "--half-close-timeout=4s", input="twice 1000 2\n")
    assert (process.status, len(process.stdout), process.stderr) == (0, 2000, "")


def test_a_server_that_answers_and_never_closes_is_a_cut_that_names_the_relay(forward):
    process = forward.run("stdio", "svc/app", "script", "--half-close-timeout=2s", input="late 0\n")
    assert (process.status, process.stdout) == (1, "late\n")
    assert "--transport relay" in process.stderr


def test_answer_that_comes_too_late_is_a_cut_that_says_so(forward):
    process = forward.run("stdio", "svc/app", "script", "--half-close-timeout=0.2s", input="late 10\n")
    assert (process.status, process.stdout) == (1, "")
    assert "did not answer within 0.2 s" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("svc/app script", 1, "reset"),
        ("app.default.svc.cluster.local closed", 1, "refused"),
        ("ap.default.svc 80", 1, "did you mean app"),
        ("svc/app 8080:80", 2, "not a port"),
    ],
)
def test_a_cut_or_a_failure_is_told_on_stderr_alone(forward, arguments, status, words):
    process = forward.run("stdio", *arguments.split(), input="reset\n")
    assert (process.status, process.stdout) == (status, "")
    assert words in process.stderr


def start(*arguments, **descriptors):
    return subprocess.Popen([FORWARD, "stdio", *arguments], stderr=subprocess.PIPE, text=True, **descriptors)


def test_the_pods_end_is_a_clean_one_while_input_is_still_open():
    with start("svc/app", "script", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        print("send 1000", file=process.stdin, flush=True)
        assert len(process.stdout.buffer.read()) > 1000
        assert (process.wait(10), process.stderr.read()) == (0, "")


def test_one_socket_serves_as_both_and_is_told_of_the_pods_half_close():
    near, far = socket.socketpair()
    with far, start("svc/app", "script", "--transport=direct", stdin=far, stdout=far) as process, near:
        near.settimeout(20)
        near.sendall(b"send 1000\n")
        assert len(read_to_end(near)) > 1000
        assert process.poll() is None
        near.shutdown(socket.SHUT_WR)
        assert process.wait(10) == 0


def test_output_that_is_lost_is_a_cut():
    with start("svc/tcp", "source", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.buffer.read(1)
        process.stdout.close()
        assert (process.wait(10), process.stderr.read()) == (1, "")
    with (
        open("/dev/full", "wb") as full,
        start("svc/app", "greet", stdin=subprocess.PIPE, stdout=full) as process,
    ):
        assert process.wait(20) == 1
        assert "no space left" in process.stderr.read()


def test_a_signal_is_a_quiet_cut_and_leaves_the_terminal_as_it_was():
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0), open(terminal, "rb", 0):
        with start("svc/app", "greet", stdin=terminal, stdout=terminal) as process:
            assert os.read(screen, 100).startswith(b"app-")
            process.send_signal(signal.SIGINT)
            assert (process.wait(10), process.stderr.read()) == (1, "")
        assert os.get_blocking(terminal)
