"""Connections to a server that are opened at the start, before any request needs them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from forward.concurrency.threads import in_thread
from forward.http.client import HttpConnection
from forward.http.messages import Request
from forward.model.errors import ForwardError
from forward.net.hello import CONNECT_SECONDS, Hellos
from forward.net.sockets import outgoing_stream
from forward.net.stream import Stream
from forward.net.tls import TlsStream
from forward.wire.http1 import Malformed, request_head

# A connection is closed if no request takes it within this time.
KEPT_SECONDS = 10


class ConnectionsAhead:
    """Holds the connections. Some may have had a request sent on them, and serve only that request."""

    def __init__(self) -> None:
        self._streams: dict[Stream, bytes] = {}  # with the request that has been sent on each, if any
        self._taken_over = trio.Event()

    async def run(self, count: int, hellos: Hellos | None, connect: Callable[[], Awaitable[Stream]]) -> None:
        """Take over `hellos`, and open more up to `count`. Close what is still here after a while."""

        async def open_one() -> None:
            # No request waits for this handshake, which may hang. A request that finds no connection here
            # opens its own, and reports any failure.
            with suppress(ForwardError):
                self._streams[await connect()] = b""

        try:
            if hellos:
                await self._take_over(hellos)
            self._taken_over.set()
            with trio.move_on_after(KEPT_SECONDS):
                async with trio.open_nursery() as nursery:
                    for _ in range(count - len(self._streams)):
                        nursery.start_soon(open_one)
                    await trio.sleep_forever()
        finally:
            while self._streams:
                self._streams.popitem()[0].close()

    def has_sent(self, request: Request) -> bool:
        """Whether a connection that is held now has had `request` sent on it."""
        return self._stream_of(request) is not None

    async def take(self, request: Request | None) -> tuple[Stream | None, bool]:
        """Return a connection if one is open, and whether `request` has been sent on it already."""
        await self._taken_over.wait()
        if request and (stream := self._stream_of(request)):
            del self._streams[stream]
            return stream, True
        for stream in [each for each, sent in self._streams.items() if not sent]:
            del self._streams[stream]
            if HttpConnection(stream).is_usable():
                return stream, False
            stream.close()
        return None, False

    async def _take_over(self, hellos: Hellos) -> None:
        # Hellos that have not connected yet are given up. They may be stuck on a dead address of the server,
        # whereas trio tries all addresses side by side.
        if hellos.has_connected and not hellos.has_finished:
            with trio.move_on_after(CONNECT_SECONDS):
                await in_thread(hellos.wait, abandon_on_cancel=True)
        for hello in hellos.take():
            stream = TlsStream(outgoing_stream(hello.socket), hello.tls)
            try:
                stream.take_early_data()
            except ForwardError:
                stream.close()
            else:
                stream.unread(bytes(hello.answer))
                self._streams[stream] = hello.request

    def _stream_of(self, request: Request) -> Stream | None:
        with suppress(Malformed):  # `HttpConnection.send` will raise the error
            if any(self._streams.values()):
                head = request_head(request.method, request.target, request.headers)
                return next((stream for stream, sent in self._streams.items() if sent == head), None)
        return None
