"""Begins a TLS connection without trio, so that its round trips can pass while trio is being imported."""

import socket
import ssl
import threading
from contextlib import suppress

from forward.net.tls_context import MemoryTls

CONNECT_SECONDS = 8


class Hello:
    """Connects in a thread, and sends the first message of a TLS handshake.

    The server's answer waits in the socket for whoever takes the connection. A failure is ignored, since the
    caller then opens a connection in the usual way, and meets the same failure there.
    """

    def __init__(self, host: str, port: int, context: ssl.SSLContext, server_name: str) -> None:
        self._lock = threading.Lock()
        self._begun: tuple[socket.socket, MemoryTls] | None = None
        self._is_wanted = True
        tls = MemoryTls(context, server_name)
        threading.Thread(
            target=self._begin, args=(host, port, tls), name="forward hello", daemon=True
        ).start()

    def take(self) -> tuple[socket.socket, MemoryTls] | None:
        """Return the connection if it is open by now. If not, give it up, and return None."""
        with self._lock:
            begun, self._begun, self._is_wanted = self._begun, None, False
        return begun

    def close(self) -> None:
        if begun := self.take():
            begun[0].close()

    def _begin(self, host: str, port: int, tls: MemoryTls) -> None:
        with suppress(OSError, ValueError), socket.create_connection((host, port), CONNECT_SECONDS) as sock:
            with suppress(ssl.SSLWantReadError):
                tls.state.do_handshake()
            sock.sendall(tls.outgoing.read())
            with self._lock:
                if self._is_wanted:
                    self._begun = socket.socket(fileno=sock.detach()), tls
