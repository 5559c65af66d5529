"""The forwarders, each started afresh with its default settings."""

import contextlib
import json
import os
import re
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tests.bench.stage import HTTP_PORT
from tests.support.clients import free_port
from tests.support.image import stock_image
from tests.support.process import FORWARD, Process

TCP = ("forward", "forward relay", "kubectl", "portforward", "kr8s")
HTTP = ("forward http", "kubectl proxy")
TEMPORARY = "forward tcp --temporary-relay"
# A start is timed by looking this often.
START_RESOLUTION = 0.002


@dataclass
class Running:
    process: Process
    port: int
    prefix: str
    """What goes before a request's path."""
    started: float
    pids: list[int]
    """Its own, and the relay's if it uses one."""

    def cpu_seconds(self):
        stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in self.pids)
        return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")

    def peak_megabytes(self):
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in self.pids)
        return sum(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) * 1024 / 1e6


@contextlib.contextmanager
def start(name, stage, remote=HTTP_PORT, kubeconfig=None, service=None):
    """`forward` is `forward run` with its admin server, scraped once; `forward tcp` is the bare command."""
    port, admin, prefix = free_port(), None, ""
    relay = stage.relay if name == "forward relay" else None
    if name in ("forward", "forward http", "forward relay"):
        admin, config = free_port(), stage.folder / "forward.json"
        target = {"kind": "pod", "name": stage.pod, "namespace": stage.namespace, "port": remote}
        forward = {
            "name": "bench",
            "listen": port,
            "protocol": "http" if "http" in name else "tcp",
            "target": target,
        }
        settings = {"version": 1, "admin": {"listen": admin}, "forwards": [forward]}
        if relay:
            settings["relay"], target["transport"] = relay.name, "relay"
        config.write_text(json.dumps(settings))
        argv = [FORWARD, "run", "-f", config]
    elif name in ("forward tcp", TEMPORARY, "kubectl"):
        if name == TEMPORARY:
            stock_image()
        command = ["kubectl", "port-forward"] if name == "kubectl" else [FORWARD, *name.split()[1:]]
        target = (f"svc/{service}", f"{port}:80") if service else (stage.pod, f"{port}:{remote}")
        argv = [*command, "-n", stage.namespace, *target]
    elif name == "kubectl proxy":
        argv = ["kubectl", "proxy", f"--port={port}"]
        prefix = f"/api/v1/namespaces/{stage.namespace}/pods/{stage.pod}:{remote}/proxy"
    else:
        argv = [
            sys.executable,
            Path(__file__).with_name("peer.py"),
            name,
            stage.namespace,
            stage.pod,
            port,
            remote,
        ]
    others = [stage.relay_pid()] if relay else []
    started = time.perf_counter()
    with Process(*argv, env={"KUBECONFIG": kubeconfig or os.environ["KUBECONFIG"]}) as process:
        process.wait_for(
            lambda: is_bound(admin or port) and is_bound(port), "its ports", longest_pause=START_RESOLUTION
        )
        if admin:
            urllib.request.urlopen(f"http://127.0.0.1:{admin}/metrics").close()
        yield Running(process, port, prefix, started, [process.pid, *others])
        if relay or name == TEMPORARY:
            process.stop()  # the relay waits for a killed client, whose windows the next round would lack


def is_bound(port):
    """Without connecting, which some peers do not survive."""
    with open("/proc/net/tcp") as table:
        for line in table:  # listeners come first
            _, local, _, state, *_ = line.split()
            if state == "0A" and local.endswith(f":{port:04X}"):
                return True
            if state not in ("0A", "st"):
                break
    return False
