"""Opens TLS connections without trio, so that they can be put to use while trio is being imported."""

import socket
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress

from forward.net.tls_context import MemoryTls

CONNECT_SECONDS = 8
_READ_SIZE = 64 * 1024


class Hello:
    """A blocking TLS connection. It records its one request and the answer, for whoever takes it over."""

    def __init__(self, sock: socket.socket, tls: MemoryTls) -> None:
        self.socket, self.tls = sock, tls
        self.request, self.answer = b"", bytearray()

    def shake_hands(self) -> None:
        while True:
            with suppress(ssl.SSLWantReadError):
                self.tls.state.do_handshake()
                return self._flush()
            self._flush()
            self._fill()

    def send(self, request: bytes) -> None:
        self.request = request
        self.tls.state.write(request)
        self._flush()

    def receive(self, timeout: float) -> bytes:
        """Return more of the answer, or `b""` at its end. Raises `OSError` after a failure or a timeout."""
        self.socket.settimeout(timeout)
        while True:
            with suppress(ssl.SSLWantReadError):
                self.answer += (data := self.tls.state.read(_READ_SIZE))
                return data
            self._fill()

    def _flush(self) -> None:
        self.socket.sendall(self.tls.outgoing.read())

    def _fill(self) -> None:
        if not (data := self.socket.recv(_READ_SIZE)):
            raise ConnectionError("the server closed the connection")
        self.tls.incoming.write(data)


class Hellos:
    """Opens several connections in threads. OpenSSL releases the GIL, so the imports go on meanwhile.

    A failure is ignored, since the caller then opens a connection in the usual way, and meets the same
    failure there.
    """

    def __init__(self, count: int, host: str, port: int, context: ssl.SSLContext, server_name: str) -> None:
        self._sockets: list[socket.socket] = []
        self._opened: list[Hello] = []
        self._finished: Future[None] = Future()
        self._threads = [
            _start(self._open, (host, port), MemoryTls(context, server_name)) for _ in range(count)
        ]

    @property
    def have_connected(self) -> bool:
        """Whether TCP has connected them all. Their handshakes may still be under way."""
        return len(self._sockets) == len(self._threads)

    def finish_with(self, job: Callable[[list[Hello]], object] | None) -> None:
        """Have a thread wait for the handshakes, and then call `job` with the open connections.

        Call this once. `job` must remove from the list any connection that it closes.
        """
        _start(self._finish, job)

    def wait(self) -> None:
        """Block until the handshakes and the job have ended, or `take` has given them up."""
        with suppress(Exception):
            self._finished.result()

    def take(self) -> list[Hello]:
        """Return the open connections, once. If a thread still works on them, give them up instead."""
        if self._finished.cancel():
            return []
        opened, self._opened = self._opened, []
        return opened

    def _open(self, address: tuple[str, int], tls: MemoryTls) -> None:
        with suppress(OSError, ValueError), ExitStack() as unless_open:
            sock = unless_open.enter_context(socket.create_connection(address, CONNECT_SECONDS))
            self._sockets.append(sock)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (hello := Hello(sock, tls)).shake_hands()
            self._opened.append(hello)
            unless_open.pop_all()

    def _finish(self, job: Callable[[list[Hello]], object] | None) -> None:
        for thread in self._threads:
            thread.join()
        if job and not self._finished.cancelled():
            with suppress(Exception):
                job(self._opened)
        try:
            self._finished.set_result(None)
        except InvalidStateError:  # `take` has given up
            for sock in self._sockets:
                sock.close()


def _start(job: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=job, args=arguments, name="forward hello", daemon=True)
    thread.start()
    return thread
