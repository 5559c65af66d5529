"""TCP behaviours."""

import hashlib
import select
import socket
import struct
import time

from state import POD, blocks, record


def echo(connection):
    while data := connection.recv(1 << 18):
        connection.sendall(data)


def greet(connection):
    connection.sendall(f"{POD}\n".encode())
    echo(connection)


def late(connection, seconds):
    """Answer after a while, then stay open and quiet."""
    time.sleep(float(seconds))
    connection.sendall(b"late\n")
    discard(connection)


def twice(connection, size, pause):
    """Send that many bytes, and as many again after a pause."""
    connection.sendall(bytes(int(size)))
    time.sleep(float(pause))
    connection.sendall(bytes(int(size)))


def note(connection, key, number):
    """Record the number at once, then stay open and quiet."""
    record(key, int(number))
    discard(connection)


def discard(connection):
    """Read everything, say nothing."""
    while connection.recv(1 << 18):
        pass


def stall(connection):
    """Read nothing more, for a minute or until the peer hangs up."""
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    poll.poll(60_000)


def sink(connection, key, bytes_per_second):
    """Read slowly to the end, then record the size and digest."""
    size, digest = 0, hashlib.sha256()
    try:
        while data := connection.recv(1 << 16):
            size += len(data)
            digest.update(data)
            time.sleep(len(data) / float(bytes_per_second))
    finally:
        record(key, {"size": size, "sha256": digest.hexdigest()})


def send(connection, size, seed=0):
    """Send that many bytes, then their SHA-256 (32 bytes), and close."""
    digest = hashlib.sha256()
    for block in blocks(int(size), int(seed)):
        digest.update(block)
        connection.sendall(block)
    connection.sendall(digest.digest())


def reset(connection, size=0):
    """Send that many bytes, then a reset."""
    connection.sendall(bytes(int(size)))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


COMMANDS = {f.__name__: f for f in (echo, greet, late, twice, note, discard, stall, sink, send, reset)}


def script(connection):
    """Obey the first line, such as `late 3`."""
    line = b""
    while (byte := connection.recv(1)) not in (b"", b"\n"):
        line += byte
    if line:
        name, *arguments = line.decode().split()
        COMMANDS[name](connection, *arguments)
