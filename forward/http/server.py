"""A small HTTP server for probes and metrics, and the way that any of our servers ends a connection."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

import trio

from forward.model.cuts import Cut
from forward.net.sockets import SocketStream
from forward.net.stream import Stream
from forward.wire.http1 import Head, Malformed, Reader, Truncated, response_head

log = logging.getLogger("forward")

# At this many connections, each new client replaces the oldest, so that silent clients cannot keep a probe
# out.
MAX_CONNECTIONS = 64
MAX_HEAD = 16 * 1024
CONNECTION_SECONDS = 10
# How long we keep reading after our answer, before we close. Closing with unread input would reset the
# connection, and the client might lose the answer.
LINGER_SECONDS = 5

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Answer(NamedTuple):
    status: int
    text: str
    content_type: str = "text/plain; charset=utf-8"
    headers: Sequence[tuple[str, str]] = ()


class AdminServer(ABC):
    """Answers one request on each connection."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._connections: dict[SocketStream, trio.CancelScope] = {}

    @abstractmethod
    async def answer(self, path: str, request: Head, client: SocketStream) -> Answer: ...

    def accept(self, client: SocketStream) -> None:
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
        except (Malformed, Truncated) as error:
            status = error.status if isinstance(error, Malformed) else 400
            refusal = Answer(status, "this is not an HTTP/1.1 request of a usual size\n")
            return await lingering_close(client, _encode(refusal))
        if request is None:
            return None
        answer = await self.answer(request.target.partition(b"?")[0].decode("latin-1"), request, client)
        return await lingering_close(client, _encode(answer, with_body=request.method != b"HEAD"))


async def lingering_close(stream: Stream, words: bytes = b"") -> None:
    """Send `words`, half-close, and discard the client's input until it ends or `LINGER_SECONDS` pass.

    The caller must still close the stream. A broken connection is ignored.
    """
    with suppress(Cut), trio.move_on_after(LINGER_SECONDS):
        if words:
            stream.write(words)
        await stream.send_eof()
        while await stream.receive():
            pass


async def _read_head(client: SocketStream) -> Head | None:
    reader = Reader(of_requests=True, max_head=MAX_HEAD)
    while (head := reader.head()) is None and not reader.ended:
        reader.feed(await client.receive())
    return head


def _encode(answer: Answer, *, with_body: bool = True) -> bytes:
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
