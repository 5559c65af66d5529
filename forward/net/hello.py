"""Opens a TLS connection without trio, so that its handshake can be made while trio is being imported."""

import socket
import ssl
import threading
from contextlib import suppress

from forward.net.tls_context import MemoryTls

CONNECT_SECONDS = 8


class Hello:
    """Connects and shakes hands in a thread. OpenSSL releases the GIL, so the imports go on meanwhile.

    A failure is ignored, since the caller then opens a connection in the usual way, and meets the same
    failure there. If `request` is given, it is sent after the handshake, and its answer waits in the socket.
    """

    def __init__(
        self, host: str, port: int, context: ssl.SSLContext, server_name: str, request: bytes = b""
    ) -> None:
        self.request = request
        self.has_connected = False
        self._lock = threading.Lock()
        self._opened: tuple[socket.socket, MemoryTls] | None = None
        self._is_wanted = True
        tls = MemoryTls(context, server_name)
        self.thread = threading.Thread(
            target=self._open, args=(host, port, tls), name="forward hello", daemon=True
        )
        self.thread.start()

    def take(self) -> tuple[socket.socket, MemoryTls] | None:
        """Return the connection if it is open by now. If not, give it up, and return None."""
        with self._lock:
            opened, self._opened, self._is_wanted = self._opened, None, False
        return opened

    def close(self) -> None:
        if opened := self.take():
            opened[0].close()

    def _open(self, host: str, port: int, tls: MemoryTls) -> None:
        with suppress(OSError, ValueError), socket.create_connection((host, port), CONNECT_SECONDS) as sock:
            self.has_connected = True
            _shake_hands(sock, tls)
            if self.request and self._is_wanted:
                tls.state.write(self.request)
            sock.sendall(tls.outgoing.read())
            with self._lock:
                if self._is_wanted:
                    self._opened = socket.socket(fileno=sock.detach()), tls


def _shake_hands(sock: socket.socket, tls: MemoryTls) -> None:
    """Run the handshake, but leave our last message in `tls.outgoing`, for the caller to send."""
    while True:
        with suppress(ssl.SSLWantReadError):
            return tls.state.do_handshake()
        sock.sendall(tls.outgoing.read())
        if not (data := sock.recv(16384)):
            raise ConnectionError("the server closed the connection during the TLS handshake")
        tls.incoming.write(data)
