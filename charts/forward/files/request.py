"""`helm test`: go through the Service and each forward to its target, and also open new tunnels."""

import argparse
import json
import os
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException

MARGIN = 3  # seconds, past a forward's own time limit
# A silent target is waited for only this long if `forward explain` tries it too.
BRIEF_SECONDS = 2


def connect(host, forward):
    """Over TLS it verifies nothing and shows no certificate, since it has neither a name nor a key."""
    connection = socket.create_connection((host, forward["port"]), forward["connect"] + MARGIN)
    if not forward["tls"]:
        return connection
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(connection, suppress_ragged_eofs=False)


def try_http(connection, host, forward, path):
    route = forward.get("route", {})
    headers = {"Host": route["host"].replace("*", "test")} if route.get("host") else {}
    client = HTTPConnection(host, forward["port"])
    client.sock = connection
    client.request("GET", route.get("path", "").rstrip("/") + path, headers=headers)
    response = client.getresponse()
    if response.status >= 500:
        raise HTTPException(f"{response.status} {response.read(500)!r}")
    return f"HTTP {response.status}"


def try_tcp(connection, _host, forward, _path):
    """Sends nothing, as the protocol is unknown. A forward that reaches no pod in time resets its client."""
    if forward["explained"]:
        connection.settimeout(BRIEF_SECONDS)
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
            with connect(host, forward) as connection:
                return True, f"{forward['name']}: {attempt(connection, host, forward, path)}"
        except (OSError, HTTPException) as error:
            if getattr(error, "reason", None) == "TLSV13_ALERT_CERTIFICATE_REQUIRED":
                return True, f"{forward['name']}: it demands a client certificate"
            return False, f"{forward['name']}: FAILED: {error}"

    with ThreadPoolExecutor(100) as pool:
        explained = pool.submit(opens_new_tunnels, run_flags)
        passed, lines = zip(*pool.map(outcome, json.loads(forwards)), strict=True)
    print(*lines, sep="\n", flush=True)
    return 0 if explained.result() and all(passed) else 1


sys.exit(main(*sys.argv[1:]))
