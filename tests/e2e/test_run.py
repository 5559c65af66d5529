"""`forward run`: many forwards, reloads, the way out, and what a terminal shows."""

import json
import os
import re
import shlex
import signal
import socket

import pytest

from tests.support import cluster
from tests.support.clients import connect, fetch, free_port, is_listening, read_until
from tests.support.process import FORWARD
from tests.support.running import Running, examples, save
from tests.support.waiting import wait_until

ECHO = {"name": "echo", "listen": 0, "target": {"name": "app", "port": "echo"}}
WEB = {"name": "web", "listen": 0, "protocol": "http", "target": {"name": "web", "port": 80}}


def echoes(connection):
    connection.sendall(b"ping\n")
    return read_until(connection) == b"ping\n"


def test_the_opening_example_works(spawn, kubectl, tmp_path):
    web, admin = free_port(), free_port()
    config = examples("running.md", "yaml")[0].replace("8080", str(web))
    save(tmp_path / "forward.yaml", config.replace("admin: {}", f"admin: {{listen: {admin}}}"))
    script = examples("running.md", "sh")[0].replace("8080", str(web))
    script = re.sub(r"forward (wait|status|quit)", rf"\g<0> --admin {admin}", script)
    path = f"{FORWARD.parent}:{os.environ['PATH']}"
    shell = spawn("bash", "-ec", f"{script}wait $!", cwd=tmp_path, env={"PATH": path})
    assert shell.wait() == 0
    assert shell.stdout.splitlines()[0] in kubectl.endpoints("web")
    assert re.search(rf"^web +127.0.0.1:{web} +ready +2 +portforward +\d/1 ", shell.stdout, re.M)
    assert not (tmp_path / "echo.sock").exists()


def test_a_missing_target_and_a_dead_cluster_hold_up_no_other_forward(forward, kubectl, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = f"https://127.0.0.1:{silent.getsockname()[1]}"
        save(tmp_path / "dead", cluster.kubeconfig({"token": "t"}, server=server))
        config = {
            "clusters": {
                "dead": {"kubeconfig": "dead", "trusted": True},
                "live": {"kubeconfig": str(cluster.state("kubeconfig")), "trusted": True},
            },
            "forwards": [
                {"name": "dead", "listen": 0, "target": {"name": "web", "cluster": "dead"}},
                {"name": "missing", "listen": 0, "target": {"name": "nothing"}},
                WEB | {"target": {"name": "web", "port": 80, "cluster": "live", "namespace": "default"}},
                ECHO | {"listen": "unix:echo", "target": ECHO["target"] | {"namespace": "default"}},
            ],
        }
        running = Running(forward, tmp_path, config, "-n", "kube-public", "--log-format", "json")
        assert fetch(running.port("web")).text.strip() in kubectl.endpoints("web")
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(tmp_path / "echo"))
            assert echoes(connection)
        running.process.wait_for_log("no service is named nothing in namespace kube-public.*\n")
        assert [each["state"] for each in running.status["forwards"]] == ["waiting"] * 2 + ["ready"] * 2
        assert running.ask("/readyz")[0] == 200
    entries = [json.loads(line) for line in running.process.stderr.splitlines()]
    assert ("missing", "not_found") in [(each.get("forward"), each.get("reason")) for each in entries]


def test_a_configmaps_symlink_swap_keeps_the_unchanged_and_drains_the_removed(forward, tmp_path):
    def publish(version, *forwards):
        (tmp_path / version).mkdir()
        save(tmp_path / version / "forward.yaml", {"admin": {"listen": "unix:admin"}, "forwards": forwards})
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").replace(tmp_path / "..data")

    old = ECHO | {"name": "old"}
    running = Running(forward, tmp_path, {"forwards": [ECHO, old]})
    publish("..1", ECHO, old)
    (tmp_path / "link").symlink_to("..data/forward.yaml")
    (tmp_path / "link").replace(running.file)
    old_port = running.port("old")
    with connect(running.port("echo")) as kept, connect(old_port) as draining:
        assert echoes(kept) and echoes(draining)
        publish("..2", ECHO, WEB)
        running.process.wait_for_log("web: listening")
        assert fetch(running.port("web")).status == 200
        assert not is_listening(old_port)
        assert running.forward("old")["state"] == "draining"
        assert echoes(kept) and echoes(draining)
    running.wait_for(lambda status: len(status["forwards"]) == 2, "the end of the drain")


def test_sighup_reloads_and_a_bad_file_changes_nothing(forward, tmp_path):
    running = Running(forward, tmp_path, {"forwards": [ECHO]})
    with connect(running.port("echo")) as connection:
        running.process.signal(signal.SIGHUP)
        running.process.wait_for_log("reloaded")
        running.reload("forwards:\n  - {name: a, lisen: 1}\n", "failure")
        error = running.status["config"]["error"]
        assert error == f"{running.file}:2: forwards[0].lisen: unknown key; did you mean listen?"
        running.process.wait_for_log(re.escape(error))
        assert running.metric("forward_config_last_reload_successful") == 0
        assert running.metric('forward_config_reloads_total{result="failure"}') == 1
        assert echoes(connection)


def test_check_needs_no_cluster_and_a_bad_start_says_why(forward, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        good = save(tmp_path / "good", {"forwards": [ECHO | {"listen": busy.getsockname()[1]}]})
        bad = save(tmp_path / "bad", "forwards:\n  - name: a\n    listen: 1\n    protocol: htp\n")
        checked = forward.start("run", "-f", good, "--check", env={"KUBECONFIG": tmp_path / "none"})
        refused, blocked = forward.start("run", "-f", bad, "--check"), forward.start("run", "-f", good)
        assert [checked.wait(), refused.wait(), blocked.wait()] == [0, 2, 1]
    assert "is valid" in checked.stdout
    assert re.fullmatch(r"error: \S+bad:4: forwards\[0\].protocol: .*did you mean http\?\n", refused.stderr)
    assert re.fullmatch(r"error: cannot listen on .*address already in use.*\n", blocked.stderr)


def test_sigterm_fails_readyz_goes_on_accepting_then_drains(forward, tmp_path):
    running = Running(forward, tmp_path, {"shutdown": {"delay": "2s", "drain": "1m"}, "forwards": [ECHO]})
    port = running.port("echo")
    running.process.signal(signal.SIGTERM)
    wait_until(lambda: running.ask("/readyz") == (503, "draining\n"))
    with connect(port) as connection:
        running.process.wait_for_log("draining 1 connection")
        assert not is_listening(port)
        assert echoes(connection)
        assert running.ask("/livez")[0] == 200
    assert running.process.wait() == 0


@pytest.mark.parametrize(
    ("shutdown", "signals"),
    [
        ({"drain": "0.2s"}, [signal.SIGTERM]),
        ({"delay": "1h"}, [signal.SIGTERM, signal.SIGTERM]),
        ({"delay": "1h", "drain": "1h"}, [signal.SIGINT]),
    ],
    ids=["drain runs out", "second signal", "SIGINT"],
)
def test_a_connection_that_is_cut_at_the_end_is_reset(forward, tmp_path, shutdown, signals):
    running = Running(forward, tmp_path, {"shutdown": shutdown, "forwards": [ECHO]})
    with connect(running.port("echo")) as connection:
        assert echoes(connection)
        for number in signals[:-1]:
            running.process.signal(number)
            running.process.wait_for_log("stopping")
        running.process.signal(signals[-1])
        assert running.process.wait() == 0
        with pytest.raises(ConnectionResetError):
            connection.recv(1)


def test_a_terminal_shows_a_live_table_and_cannot_stall_the_forwards(spawn, tmp_path):
    port = free_port()
    odd = {
        "name": "odd",
        "listen": 0,
        "hostnames": ["odd.example"],
        "target": {"name": "web", "port": 80, "cluster": "odd"},
    }
    config = {
        "clusters": {"odd": {"kubeconfig": "/[/bold]:smile:\x1b[2J"}},
        "forwards": [WEB | {"listen": port, "options": {"accessLog": True}}, odd],
    }
    command = shlex.join([str(FORWARD), "run", "-f", str(save(tmp_path / "forward.yaml", config))])
    # The socket's path is relative, since a whole one can be over the system's limit.
    env = {"COLUMNS": None, "LINES": None}
    spawn("tmux", "-S", "tmux", "-f", "/dev/null", "-D", env=env, cwd=tmp_path)
    wait_until((tmp_path / "tmux").exists)

    def tmux(*arguments):
        return cluster.run("tmux", "-S", "tmux", *arguments, cwd=tmp_path)

    def shows(pattern):
        return wait_until(lambda: re.search(pattern, tmux("capture-pane", "-p"), re.M), what=pattern)

    tmux("new-session", "-d", "-x", "200", "-y", "20", f"exec {command}")
    pid = int(tmux("display-message", "-p", "#{pane_pid}"))
    try:
        shows(r"^NAME +ADDRESS +CLUSTER +STATE +PODS +TRANSPORT +CONNS +IN +OUT +LAST ERROR$")
        shows(r"^odd +odd\.example:\d+ +odd +waiting +0 .*/\[/bold\]:smile:\\x1b\[2J")
        with connect(port, b"GET /files/1g HTTP/1.1\r\nHost: web\r\n\r\n") as download:
            assert download.recv(1)
            shows(rf"^web +127.0.0.1:{port} +- +ready +2 +portforward +1/1 +\S+B/s +\S+[kM]B/s$")
        tmux("send-keys", "C-s")
        for _ in range(100):  # more than the terminal's buffer takes
            assert fetch(port, "/" + "x" * 900).status == 200
        tmux("send-keys", "C-q")
        shows(r"^web .* 0/101 ")
        tmux("resize-window", "-x", "80")
        shows(r"^NAME +ADDRESS +CLUSTER +STATE +PODS +CONNS +IN +OUT$")
        tmux("kill-session")
        wait_until(lambda: not is_listening(port), what="the end, since the terminal has closed")
    finally:
        if is_listening(port):
            os.kill(pid, signal.SIGKILL)
