"""Socket options, and questions to the kernel about a socket."""

import fcntl
import socket
import struct
import sys
import termios
from contextlib import suppress

import trio

HAS_EPOLL = sys.platform == "linux"

_SO_NWRITE = 0x1024


def is_unix(sock: socket.socket) -> bool:
    return sock.family == socket.AF_UNIX


def unread_bytes(sock: socket.socket) -> int:
    with suppress(OSError, ValueError):
        return int(struct.unpack("i", fcntl.ioctl(sock, termios.FIONREAD, bytes(4)))[0])
    return 0


def unacknowledged_bytes(sock: socket.socket) -> int:
    with suppress(OSError, ValueError):
        if sys.platform == "darwin":  # where the ioctl is for terminals alone
            return sock.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
        return int(struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0])
    return 0


def reset_on_close(sock: socket.socket | trio.socket.SocketType, resets: bool = True) -> None:
    """That goes for the kernel's own close too, when the process dies."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


def keep_alive(sock: socket.socket, *, idle: int, interval: int) -> None:
    """Have the kernel probe after `idle` seconds of silence, and give up after three probes."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_KEEPIDLE": idle, "TCP_KEEPALIVE": idle, "TCP_KEEPINTVL": interval, "TCP_KEEPCNT": 3}
    for name, value in options.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
