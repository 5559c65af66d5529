"""`helm test`: go through the Service and each forward to its target, and then open new tunnels."""

import argparse
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException

MARGIN = 3  # seconds, past a forward's own time limit


def try_http(host, forward, path):
    route = forward.get("route", {})
    name = (route.get("host") or host).replace("*", "test")
    connection = HTTPConnection(host, forward["port"], timeout=forward["connect"] + MARGIN)
    connection.request("GET", route.get("path", "").rstrip("/") + path, headers={"Host": name})
    response = connection.getresponse()
    if response.status >= 500:
        raise HTTPException(f"{response.status} {response.read(500)!r}")
    return f"HTTP {response.status}"


def try_tcp(host, forward, _path):
    """Sends nothing, as the protocol is unknown. A forward that reaches no pod in time resets its client."""
    with socket.create_connection((host, forward["port"]), forward["connect"] + MARGIN) as connection:
        try:
            return "it answered" if connection.recv(1) else "it took the connection, and closed it"
        except TimeoutError:
            return "it took the connection"


def opens_new_tunnels(run_flags):
    """The pods' open tunnels outlive a revoked token or right, so only a new process can tell."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--log-format")  # the one flag of `run` that `explain` does not take
    _, flags = parser.parse_known_args(run_flags)
    return subprocess.run(["forward", "explain", "-f", "/etc/forward/forward.yaml", *flags]).returncode == 0


def main(service, path, forwards, *run_flags):
    host = os.environ.get(f"{service.upper().replace('-', '_')}_SERVICE_HOST", service)

    def outcome(forward):
        attempt = try_http if forward["protocol"] in ("http", "gateway") else try_tcp
        try:
            return True, f"{forward['name']}: {attempt(host, forward, path)}"
        except (OSError, HTTPException) as error:
            return False, f"{forward['name']}: FAILED: {error}"

    with ThreadPoolExecutor(100) as pool:
        passed, lines = zip(*pool.map(outcome, json.loads(forwards)), strict=True)
    print(*lines, sep="\n", flush=True)
    return 0 if opens_new_tunnels(run_flags) and all(passed) else 1


sys.exit(main(*sys.argv[1:]))
