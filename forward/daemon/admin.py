"""The admin server: probes and metrics for anyone, status and quit for this machine."""

import importlib
import json
import logging
import socket
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

import h11
import trio

from forward.concurrency.threads import in_thread
from forward.daemon.state import State
from forward.daemon.status import describe, objections
from forward.errors import Cut
from forward.forwarders.http.downstream import lingering_close
from forward.forwarders.http.routes import host_name
from forward.net.listen import Listener
from forward.net.sockets import SocketStream
from forward.spec import Listen, is_loopback
from forward.wire.http1 import response_head

log = logging.getLogger("forward")

# Past this many, the oldest is dropped: clients that say nothing must not keep a probe out.
MAX_CONNECTIONS = 64
MAX_HEAD = 16 * 1024
CONNECTION_SECONDS = 10

_READ = ("GET", "HEAD")
ROUTES = {
    "/startup": _READ,
    "/livez": _READ,
    "/readyz": _READ,
    "/metrics": _READ,
    "/status": _READ,
    "/quit": ("POST",),
}


class _Answer(NamedTuple):
    status: int
    text: str
    content_type: str = "text/plain; charset=utf-8"
    headers: Sequence[tuple[str, str]] = ()


class Admin:
    """Answers one request on each connection."""

    def __init__(self, state: State, nursery: trio.Nursery) -> None:
        self.listener: Listener | None = None
        self.address: Listen | None = None
        """What `listen` takes to bind the same again."""
        self._state, self._nursery = state, nursery
        self._connections: dict[SocketStream, trio.CancelScope] = {}
        self._scraping = trio.Lock()

    def listen(self, listen: Listen | None) -> None:
        """Stop listening, and start again on `listen`, whose hosts are resolved."""
        if self.listener:
            self.listener.close()
        self.listener = self.address = None
        if listen:
            self.listener = Listener(listen, self._nursery, self._accept)
            self.address = Listen(self.listener.port, self.listener.hosts, listen.path)

    def _accept(self, client: SocketStream) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            self._connections.pop(next(iter(self._connections))).cancel()
        scope = self._connections[client] = trio.move_on_after(CONNECTION_SECONDS)
        self._nursery.start_soon(self._serve, client, scope)

    async def _serve(self, client: SocketStream, scope: trio.CancelScope) -> None:
        try:
            with scope, suppress(Cut):
                await self._converse(client)
        except Exception as error:
            log.error("the admin server failed to answer: %r", error)
            log.debug("it failed here", exc_info=error)
        finally:
            self._connections.pop(client, None)
            client.close()

    async def _converse(self, client: SocketStream) -> None:
        try:
            request = await _read_head(client)
        except h11.RemoteProtocolError as error:
            refusal = _Answer(error.error_status_hint, "this is not an HTTP/1.1 request of a usual size\n")
            return await lingering_close(client, _encode(refusal))
        if request is None:
            return None
        answer = await self._answer(request, is_trusted(request, client.socket))
        return await lingering_close(client, _encode(answer, with_body=request.method != b"HEAD"))

    async def _answer(self, request: h11.Request, trusted: bool) -> _Answer:
        state, path = self._state, request.target.partition(b"?")[0].decode("latin-1")
        if path not in ROUTES:
            return _Answer(404, f"no such path; there are: {', '.join(ROUTES)}\n")
        if path in ("/status", "/quit") and not trusted:
            return _Answer(403, f"{path} answers only on loopback, to a loopback Host, with no Origin\n")
        if request.method.decode() not in ROUTES[path]:
            allowed = ", ".join(ROUTES[path])
            return _Answer(405, f"{path} takes {allowed}\n", headers=[("Allow", allowed)])
        match path:
            case "/startup" if state.loaded_at is None:
                return _Answer(503, "starting\n")
            case "/readyz" if reasons := objections(state, with_causes=trusted):
                return _Answer(503, "".join(f"{reason}\n" for reason in reasons))
            case "/status":
                return _Answer(200, json.dumps(describe(state), indent=2) + "\n", "application/json")
            case "/metrics":
                return await self._scrape()
            case "/quit":
                state.stopping.set()
                return _Answer(200, "draining\n")
        return _Answer(200, "ok\n")

    async def _scrape(self) -> _Answer:
        async with self._scraping:
            # A process that nobody scrapes is spared the library.
            await in_thread(lambda: importlib.import_module("forward.daemon.metrics"))
            from forward.daemon.metrics import CONTENT_TYPE, render

            return _Answer(200, await render(self._state), CONTENT_TYPE)


def is_trusted(request: h11.Request, sock: socket.socket) -> bool:
    """Whether a request is from a program on this machine, and not from a web page that it shows."""
    headers = dict(request.headers)
    if b"origin" in headers:
        return False
    if sock.family == socket.AF_UNIX:
        return True
    try:
        # Istio's proxy passes on any pod's connection from 127.0.0.6, but to this pod's own address.
        ends = [end[0].removeprefix("::ffff:") for end in (sock.getpeername(), sock.getsockname())]
    except OSError:
        return False
    return all(map(is_loopback, [*ends, host_name(headers.get(b"host", b"localhost"))]))


async def _read_head(client: SocketStream) -> h11.Request | None:
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await client.receive())
    if client.bytes_received - len(parser.trailing_data[0]) > MAX_HEAD:
        raise h11.RemoteProtocolError("the head is too large", 431)
    return event if isinstance(event, h11.Request) else None


def _encode(answer: _Answer, *, with_body: bool = True) -> bytes:
    body = answer.text.encode(errors="replace")
    headers = [
        ("Content-Type", answer.content_type),
        ("Content-Length", len(body)),
        ("Cache-Control", "no-store"),
        ("X-Content-Type-Options", "nosniff"),
        ("Connection", "close"),
        *answer.headers,
    ]
    encoded = [(name.encode(), str(value).encode()) for name, value in headers]
    return response_head(answer.status, HTTPStatus(answer.status).phrase.encode(), encoded) + body * with_body
