"""Which pod a client keeps to."""

import socket
from collections import OrderedDict
from collections.abc import Hashable
from contextvars import ContextVar

import trio

from forward.system.sockets import is_unix

# Past this many, the client that has stayed away longest is forgotten, and gets a pod afresh.
MAX_CLIENTS = 10_000

client_socket: ContextVar[socket.socket | None] = ContextVar("client_socket", default=None)
"""Whom the running task serves. The engine sets it for each connection, so it holds for any forwarder."""


def client_address() -> str | None:
    """None is one client: the library's own caller, or whoever comes by a Unix socket."""
    sock = client_socket.get()
    if sock is None or is_unix(sock):
        return None
    try:
        address: str = sock.getpeername()[0].removeprefix("::ffff:")
    except OSError:
        return None
    return "127.0.0.1" if address == "::1" else address  # a client of `localhost` may use either


class Pins:
    """From a key to a pod's name. A cluster's dialers share them, so a pin outlives an idle dialer."""

    def __init__(self) -> None:
        self._pins: OrderedDict[Hashable, tuple[str, float]] = OrderedDict()

    def get(self, key: Hashable) -> str | None:
        name, expiry = self._pins.get(key, (None, 0))
        return name if trio.current_time() < expiry else None

    def set(self, key: Hashable, name: str, seconds: float) -> None:
        self._pins[key] = name, trio.current_time() + seconds
        self._pins.move_to_end(key)
        if len(self._pins) > MAX_CLIENTS:
            self._pins.popitem(last=False)
