"""Socket options, and questions to the kernel about a socket."""

import ctypes
import errno
import os
import select
import socket
import struct
import sys
from contextlib import suppress

import trio

from forward.model.errors import ConfigError

if sys.platform == "win32":
    from forward.system import windows
else:
    import fcntl
    import termios

HAS_EPOLL = sys.platform == "linux"
CONNECTING = errno.EWOULDBLOCK if sys.platform == "win32" else errno.EINPROGRESS
"""What `connect_ex` returns when the connection is under way."""
DENIED_PORT_CURE = (
    "choose another port; `netsh interface ipv4 show excludedportrange tcp` lists those that Windows reserves"
    if sys.platform == "win32"
    else "choose a port above 1023, or a path that you may write"
)

_AF_UNIX: int | None = getattr(socket, "AF_UNIX", None)
_SO_NWRITE = 0x1024
_LINGER = struct.Struct("HH" if sys.platform == "win32" else "ii")
_FIRST_WINSOCK_ERROR = 10000


def is_unix(sock: socket.socket) -> bool:
    return sock.family == _AF_UNIX


def unix_socket(path: str) -> socket.socket:
    """A new socket, to be bound or connected to `path`."""
    if _AF_UNIX is None:
        raise ConfigError(f"cannot use unix:{path}: Python has no Unix sockets on Windows", cure="use a port")
    return socket.socket(_AF_UNIX)


def allow_rebinding(sock: socket.socket) -> None:
    """Let a listener bind a port on which old connections linger.

    Windows allows that by default, and its SO_REUSEADDR would let us take a port that another program is
    using.
    """
    if sys.platform != "win32":
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


def error_text(code: int) -> str:
    """Like `os.strerror`, but this also knows the error codes of Windows sockets."""
    if sys.platform == "win32" and code >= _FIRST_WINSOCK_ERROR:
        return ctypes.FormatError(code).rstrip(".")
    return os.strerror(code)


def is_writable(sock: socket.socket) -> bool:
    """Whether a write would not block. Always False on Windows, which has no `poll`."""
    if sys.platform == "win32":
        return False
    poll = select.poll()
    poll.register(sock, select.POLLOUT)
    return bool(poll.poll(0))


def unread_bytes(sock: socket.socket) -> int:
    with suppress(OSError, ValueError):
        if sys.platform == "win32":
            return windows.unread_bytes(sock)
        return int(struct.unpack("i", fcntl.ioctl(sock, termios.FIONREAD, bytes(4)))[0])
    return 0


def unacknowledged_bytes(sock: socket.socket, written: int) -> int:
    """How many of the `written` bytes the next hop has yet to acknowledge."""
    with suppress(OSError, ValueError):
        if sys.platform == "win32":
            return windows.unacknowledged_bytes(sock, written)
        if sys.platform == "darwin":  # on macOS, TIOCOUTQ works only for terminals
            return sock.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
        return int(struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0])
    return 0


def reset_on_close(sock: socket.socket | trio.socket.SocketType, resets: bool = True) -> None:
    """Make closing the socket send a reset, even when the kernel closes it because the process has died."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER.pack(resets, 0))


def keep_alive(sock: socket.socket, *, idle: int, interval: int) -> None:
    """Have the kernel probe after `idle` seconds of silence, and give up after three probes."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_KEEPIDLE": idle, "TCP_KEEPALIVE": idle, "TCP_KEEPINTVL": interval, "TCP_KEEPCNT": 3}
    for name, value in options.items():
        set_tcp_option(sock, name, value)


def set_tcp_option(sock: socket.socket, name: str, value: int) -> None:
    """Set a TCP option. Does nothing if the system lacks the option, or if the socket is already reset."""
    with suppress(AttributeError, OSError):
        sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
