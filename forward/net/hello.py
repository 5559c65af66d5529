"""Opens TLS connections without trio, so that they can be put to use while trio is being imported."""

import socket
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue

from forward.net.tls_context import MemoryTls

CONNECT_SECONDS = 8
# Once one connection is open, the others get this much longer. A load balancer may have passed some of them
# to a dead server.
STRAGGLER_SECONDS = 0.2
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
        """Return more of the answer. Raises `OSError` after a timeout, a failure or the connection's end."""
        self.socket.settimeout(timeout)
        while True:
            with suppress(ssl.SSLWantReadError):
                if not (data := self.tls.state.read(_READ_SIZE)):
                    raise ConnectionError("the server closed the connection")
                self.answer += data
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
        self.has_connected = False
        """Whether TCP has connected any of them. The handshakes may still be under way."""
        self._opening = count
        self._results: SimpleQueue[Hello | None] = SimpleQueue()
        self._opened: list[Hello] = []
        self._finished: Future[None] = Future()
        for _ in range(count):
            _start(self._open, (host, port), MemoryTls(context, server_name))

    @property
    def has_finished(self) -> bool:
        """Whether `wait` would return at once."""
        return self._finished.done()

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

    def close(self) -> None:
        for hello in self.take():
            hello.socket.close()

    def _open(self, address: tuple[str, int], tls: MemoryTls) -> None:
        with suppress(OSError, ValueError), ExitStack() as unless_open:
            unless_open.callback(self._results.put, None)
            sock = unless_open.enter_context(socket.create_connection(address, CONNECT_SECONDS))
            self.has_connected = True
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (hello := Hello(sock, tls)).shake_hands()
            unless_open.pop_all()
            self._results.put(hello)

    def _finish(self, job: Callable[[list[Hello]], object] | None) -> None:
        self._opened += self._collect(STRAGGLER_SECONDS)
        if job and not self._finished.cancelled():
            with suppress(Exception):
                job(self._opened)
        try:
            self._finished.set_result(None)
        except InvalidStateError:  # `take` has given up
            for hello in self._opened:
                hello.socket.close()
        while self._opening:
            for straggler in self._collect(0):
                straggler.socket.close()

    def _collect(self, seconds: float) -> list[Hello]:
        """Return the next connection to open, and those that follow it within `seconds`."""
        opened: list[Hello] = []
        deadline: float | None = None
        with suppress(Empty):
            while self._opening:
                hello = self._results.get(timeout=deadline and max(deadline - time.monotonic(), 0))
                self._opening -= 1
                if hello:
                    opened.append(hello)
                    deadline = deadline or time.monotonic() + seconds
        return opened


def _start(job: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=job, args=arguments, name="forward hello", daemon=True).start()
