"""Every way in which a connection ends. Each function makes one, and checks what its client sees."""

import contextlib
import os
import socket
import struct

from tests.support.clients import connect, fetch, read_exactly, read_to_end

PATIENCE = 60


@contextlib.contextmanager
def _expecting_reset():
    try:
        yield
    except (ConnectionResetError, BrokenPipeError):
        return
    raise AssertionError("the connection ended without an error")


def _reset_on_close(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def echoing(ports):
    """An open connection that has reached a pod."""
    connection = connect(ports.script, b"echo\n", PATIENCE)
    check_echo(connection)
    return connection


def check_echo(connection):
    connection.sendall(data := os.urandom(100))
    assert read_exactly(connection, len(data)) == data


def clean(ports):
    echoing(ports).close()


def clean_http(ports):
    assert fetch(ports.http, "/", "POST", b"soak").json()["size"] == 4


def unused(ports):
    connect(ports.script).close()


def closed_by_pod(ports):
    with connect(ports.script, b"send 1000\n", PATIENCE) as connection:
        assert len(read_to_end(connection)) == 1032


def reset_by_client(ports):
    with echoing(ports) as connection:
        _reset_on_close(connection)


def reset_by_pod(ports):
    with _expecting_reset(), connect(ports.script, b"reset\n", PATIENCE) as connection:
        read_to_end(connection)


def reset_under_upload(ports):
    with _expecting_reset(), connect(ports.script, b"reset\n", PATIENCE) as connection:
        for _ in range(256):
            connection.sendall(bytes(1 << 18))


def stalled(ports):
    """An open download, of which no more is read."""
    connection = connect(ports.script, b"send 1000000000\n", PATIENCE)
    read_exactly(connection, 1000)
    return connection


def aborted_download(ports):
    with connect(ports.script, b"send 8000000\n", PATIENCE) as connection:
        read_exactly(connection, 1000)


def aborted_http(ports):
    with connect(ports.http, b"GET /bytes/2000000 HTTP/1.1\r\nHost: app\r\n\r\n", PATIENCE) as connection:
        read_exactly(connection, 1000)


def closed_upload(ports):
    ports.uploads.send_and_close(100_000, 100_000_000)


def closed_upload_to_slow_pod(ports):
    ports.uploads.send_and_close(1_000_000, 500_000)


def aborted_upload(ports):
    with connect(ports.script, b"discard\n" + bytes(1 << 20), PATIENCE) as connection:
        _reset_on_close(connection)


def refused(ports):
    with _expecting_reset(), connect(ports.closed, os.urandom(100), PATIENCE) as connection:
        read_to_end(connection)


# Out of a hundred.
SHARES = {
    clean: 41,
    clean_http: 15,
    unused: 5,
    closed_by_pod: 5,
    closed_upload: 3,
    closed_upload_to_slow_pod: 1,
    reset_by_client: 15,
    reset_by_pod: 4,
    reset_under_upload: 1,
    aborted_download: 2,
    aborted_http: 2,
    aborted_upload: 3,
    refused: 3,
}
