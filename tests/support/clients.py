"""Plain blocking clients, for a port on loopback."""

import http.client
import json
import socket
from dataclasses import dataclass


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def connect(port, send=b"", timeout=20):
    connection = socket.create_connection(("127.0.0.1", port), timeout)
    connection.sendall(send)
    return connection


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def read_exactly(connection, size):
    data = bytearray()
    while len(data) < size:
        more = connection.recv(min(size - len(data), 1 << 20))
        assert more, f"the stream ended after {len(data)} of {size} bytes"
        data += more
    return bytes(data)


def read_until(connection, end=b"\n"):
    data = b""
    while not data.endswith(end):
        byte = connection.recv(1)
        assert byte, f"the stream ended after {data!r}, before {end!r}"
        data += byte
    return data


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def greeting(port):
    """The name of the pod behind the app's `greet` port."""
    with connect(port) as connection:
        return read_until(connection).decode().strip()


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        assert self.status == 200, self
        return json.loads(self.body)


class HttpClient:
    """One keep-alive connection. Paths are sent as they are given."""

    def __init__(self, port, timeout=20):
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._connection.close()

    def fetch(self, path="/", method="GET", body=None, headers=None):
        self._connection.request(method, path, body, headers or {})
        response = self._connection.getresponse()
        return Response(response.status, response.headers, response.read())


def fetch(port, *arguments, **options):
    """One request on a connection of its own."""
    with HttpClient(port) as client:
        return client.fetch(*arguments, **options)
