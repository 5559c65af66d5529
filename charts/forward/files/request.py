"""`helm test`: go through the Service and each forward to its target."""

import json
import os
import socket
import sys
from http.client import HTTPConnection, HTTPException

WAIT = 60


def try_http(host, forward, path):
    route = forward.get("route", {})
    name = (route.get("host") or host).replace("*", "test")
    connection = HTTPConnection(host, forward["port"], timeout=WAIT)
    connection.request("GET", route.get("path", "").rstrip("/") + path, headers={"Host": name})
    response = connection.getresponse()
    if response.status >= 500:
        raise HTTPException(f"{response.status} {response.read(500)!r}")
    return f"HTTP {response.status}"


def try_tcp(host, forward, _path):
    """Whatever its protocol, a server greets or hangs up. A forward that cannot reach it resets instead."""
    with socket.create_connection((host, forward["port"]), WAIT) as connection:
        connection.shutdown(socket.SHUT_WR)
        return "it answered" if connection.recv(1) else "it took the connection"


def main(service, path, forwards):
    host = os.environ.get(f"{service.upper().replace('-', '_')}_SERVICE_HOST", service)
    failures = 0
    for forward in json.loads(forwards):
        attempt = try_http if forward["protocol"] in ("http", "gateway") else try_tcp
        try:
            print(f"{forward['name']}: {attempt(host, forward, path)}")
        except (OSError, HTTPException) as error:
            print(f"{forward['name']}: FAILED: {error}")
            failures += 1
    return min(failures, 1)


sys.exit(main(*sys.argv[1:]))
