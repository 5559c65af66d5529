"""Session affinity: remembers which pod each client was sent to."""

import socket
from collections import OrderedDict
from collections.abc import Hashable
from contextvars import ContextVar

import trio

from forward.system.sockets import is_unix

# The most pins that a table keeps. Beyond that, the client that has been away longest is forgotten, and its
# next connection may go to another pod.
MAX_CLIENTS = 10_000

client_socket: ContextVar[socket.socket | None] = ContextVar("client_socket", default=None)
"""The socket of the client that this task serves. The engine sets it, so it works for any forwarder."""


def client_address() -> str | None:
    """The client's IP address.

    This is None for the library's own calls and for Unix sockets, which together count as one client.
    """
    sock = client_socket.get()
    if sock is None or is_unix(sock):
        return None
    try:
        address: str = sock.getpeername()[0].removeprefix("::ffff:")
    except OSError:
        return None
    return "127.0.0.1" if address == "::1" else address  # a client of `localhost` may use either


class Pins:
    """Maps a client or a target to the pod that it is pinned to.

    A cluster's dialers share one table, so a pin survives when an idle dialer is closed.
    """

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
