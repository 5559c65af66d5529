"""`helm test`: go through the Service and each forward to its target."""

import json
import os
import socket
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


def main(service, path, forwards):
    host = os.environ.get(f"{service.upper().replace('-', '_')}_SERVICE_HOST", service)

    def outcome(forward):
        attempt = try_http if forward["protocol"] in ("http", "gateway") else try_tcp
        try:
            return True, f"{forward['name']}: {attempt(host, forward, path)}"
        except (OSError, HTTPException) as error:
            return False, f"{forward['name']}: FAILED: {error}"

    with ThreadPoolExecutor(100) as pool:
        passed, lines = zip(*pool.map(outcome, json.loads(forwards)), strict=True)
    print(*lines, sep="\n")
    return 0 if all(passed) else 1


sys.exit(main(*sys.argv[1:]))
