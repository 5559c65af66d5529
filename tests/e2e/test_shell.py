"""What a shell expects: ignored signals stay ignored, and `-- COMMAND` is run."""

import re
import signal
from pathlib import Path

import pytest

from tests.support.process import FORWARD
from tests.support.running import save

WEB = {"name": "web", "listen": 0, "target": {"name": "web", "port": 80}, "required": True}
IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1)
IGNORING = "sh", "-c", f'trap "" {" ".join(str(each.value) for each in IGNORED)}; exec "$@"', "sh"


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "f.yaml", {"forwards": [WEB]})
    return tmp_path


def ignores_all(pid):
    mask = int(re.search(r"^SigIgn:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(), re.M)[1], 16)
    return all(mask >> (number - 1) & 1 for number in IGNORED)


@pytest.mark.parametrize(
    ("line", "started"),
    [
        ("tcp svc/web :80", "Forwarding"),
        ("run -f f.yaml", "listening"),
        ("stdio svc/app greet", "app-"),
        ("request svc/app 80 /events/2?every=60", "data"),
        ("relay --port 0 --allow a.example", "relaying"),
    ],
)
def test_signals_that_were_ignored_at_the_start_stay_ignored(spawn, folder, line, started):
    process = spawn(*IGNORING, FORWARD, *line.split(), cwd=folder)
    process.wait_for(lambda: started in process.stdout + process.stderr, "the start")
    assert ignores_all(process.pid)


@pytest.mark.parametrize(
    "line", ["tcp svc/web :80", "gateway --listen 0 --cluster-domain k8s", "run -f f.yaml"]
)
def test_a_command_under_nohup_outlives_a_hangup_and_gives_its_status(spawn, kubectl, folder, line):
    proxy = "-x localhost:$FORWARD_LOCAL_PORT web.default.svc.k8s"
    url = proxy if "gateway" in line else "--noproxy '*' localhost:$FORWARD_LOCAL_PORT"
    script = f"kill -HUP $PPID $$; curl -qsS {url}; exit 7"
    env = {"no_proxy": None, "NO_PROXY": None}
    process = spawn("nohup", FORWARD, *line.split(), "--", "sh", "-c", script, cwd=folder, env=env)
    assert process.wait() == 7
    assert process.stdout.strip() in kubectl.endpoints("web")


def test_run_starts_its_command_only_once_the_required_forwards_are_ready(forward, namespace, folder):
    optional = {"name": "optional", "listen": "unix:socket", "target": {"name": "nothing"}}
    save(folder / "f.yaml", {"forwards": [optional, WEB]})
    run = "run", "-f", folder / "f.yaml", "-n", namespace.name
    late = forward.run(*run, "--pod-running-timeout", "1s", "--", "echo", "ran")
    assert (late.status, late.stdout) == (1, "")
    assert "not ready after 1 s: web has no endpoint" in late.stderr

    stopped = forward.start(*run, "--", "echo", "ran")
    stopped.wait_for_log("no service is named web")
    assert (stopped.stop(), stopped.stdout) == (128 + signal.SIGTERM, "")

    process = forward.start(*run, "--", "sh", "-c", "echo $FORWARD_LOCAL_PORTS")
    port = process.wait_for_log(r"web: listening on 127.0.0.1:(\d+)")[1]
    process.wait_for_log("no service is named web")
    assert process.stdout == ""
    namespace.deploy("web", replicas=1)
    assert (process.wait(), process.stdout) == (0, f"{port}\n")
    assert not (folder / "socket").exists()


def test_run_says_at_once_why_it_runs_no_command(forward, folder):
    checked = forward.run("run", "-f", folder / "f.yaml", "--check", "--", "echo", "ran")
    wrong = forward.run("run", "-f", save(folder / "f.yaml", "forwards: 1"), "--", "echo", "ran")
    assert [(each.status, each.stdout) for each in (checked, wrong)] == [(2, "")] * 2
