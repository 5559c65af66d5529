"""The client's side of an HTTP connection: requests in, responses out."""

from collections.abc import Sequence
from contextlib import suppress

import h11
import trio

from forward.errors import Cut
from forward.forwarders.failures import Rejection
from forward.net.http_client import Response
from forward.net.messages import Body, Header, Headers, Request, end_to_end
from forward.net.pump import ClientCut
from forward.net.stream import Stream

MAX_HEAD = 64 * 1024
# Closing with unread input would reset the connection, and the client might lose its answer.
LINGER_SECONDS = 5

HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\n"


class Peer:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.in_head = False
        """Whether part of a request's head has arrived."""
        self.has_answered = False
        """Whether the current request's response has begun."""
        self.body_bytes = 0
        self._h11 = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        self._body = Body()
        self._pipelined = False

    @property
    def is_uploading(self) -> bool:
        return self._h11.their_state is h11.SEND_BODY

    async def next_request(self) -> Request | None:
        """The next request with its headers as they came, or None if the client has no more."""
        self.has_answered, self.body_bytes = False, 0
        self.in_head = self._pipelined
        event = self._parse() if self._pipelined else h11.NEED_DATA
        while event is h11.NEED_DATA:
            await self._fill()
            self.in_head = True
            event = self._parse()
        self.in_head = False
        if not isinstance(event, h11.Request):
            return None
        headers = event.headers.raw_items()
        request = Request(event.method, event.target, headers, None, self._relay_interim)
        if event.http_version == b"2.0" and (event.method, event.target, headers) == (b"PRI", b"*", []):
            return request
        if not event.http_version.startswith(b"1."):
            raise Rejection("only HTTP/1.0 and HTTP/1.1 are spoken here", 505)
        size, framings = len(event.target), 0
        for name, value in event.headers:
            size += len(name) + len(value) + 4
            if name == b"content-length" or name == b"transfer-encoding":
                framings += 1
        if size > MAX_HEAD:
            raise Rejection(f"the request's head is over {MAX_HEAD // 1024} KiB", 431)
        if framings > 1:
            raise Rejection("a request cannot have both Content-Length and Transfer-Encoding")
        if framings:
            self._body = request.body = Body()
            if start := self._arrived_body():
                request.body.chunks, request.body.size = [start], len(start)
            request.body.source = self._pull_body if self.is_uploading else None
        else:
            self._parse()  # its end
        return request

    async def relay(self, response: Response, *, last: bool) -> None:
        """Pass a response on as it arrives. If `last`, say that the connection closes after it."""
        headers = end_to_end(response.headers, upgrade=False)
        if last:
            headers.append((b"Connection", b"close"))
        send = self._h11.send
        parts = [send(h11.Response(status_code=response.status, headers=headers, reason=response.reason))]
        while True:
            if (data := response.read()) is None:
                await self._write(parts)
                parts = []
                data = await response.receive()
            if not data:
                break
            self.body_bytes += len(data)
            parts.append(send(h11.Data(data)))
        trailers = response.trailers if self._h11.their_http_version == b"1.1" else ()
        parts.append(send(h11.EndOfMessage(headers=list(trailers)) if trailers else _END))
        await self._write(parts)

    async def switch(self, status: int, reason: bytes, headers: Sequence[Header]) -> None:
        """Accept an upgrade or a CONNECT. From here on `stream` carries whatever they agreed."""
        if self.is_uploading:
            raise Rejection("a request cannot switch protocols before its body has ended")
        kind = h11.InformationalResponse if status == 101 else h11.Response
        head = self._h11.send(kind(status_code=status, reason=reason, headers=list(headers)))
        self.give_back()
        await self._write([head])

    def give_back(self, parsed: bytes = b"") -> None:
        """Return to `stream` what was read past the request, after what was `parsed` of it."""
        self.stream.unread(parsed + self._h11.trailing_data[0])

    def start_next(self) -> bool:
        """Get ready for another request, if the connection can take one."""
        if self._h11.our_state is not h11.DONE or self._h11.their_state is not h11.DONE:
            return False
        self._h11.start_next_cycle()
        self._pipelined = bool(self._h11.trailing_data[0])
        return True

    async def _relay_interim(self, status: int, reason: bytes, headers: Headers) -> None:
        if self._h11.their_http_version == b"1.1":
            kept = end_to_end(headers, upgrade=False)
            await self._write(
                [self._h11.send(h11.InformationalResponse(status_code=status, reason=reason, headers=kept))]
            )
            self.has_answered = False

    def _arrived_body(self) -> bytes:
        parts = []
        while self.is_uploading and (event := self._parse()) is not h11.NEED_DATA:
            if isinstance(event, h11.Data):
                parts.append(event.data)
            elif isinstance(event, h11.EndOfMessage):
                self._body.trailers = event.headers.raw_items()
        return b"".join(parts)

    async def _pull_body(self) -> bytes:
        while not (data := self._arrived_body()) and self.is_uploading:
            await self._fill()
        return data

    def _parse(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        try:
            return self._h11.next_event()
        except h11.RemoteProtocolError as error:
            if self._h11.trailing_data[1]:
                raise ClientCut("the client left in the middle of a request") from error
            if error.error_status_hint == 431:
                raise Rejection(f"the request's head is over {MAX_HEAD // 1024} KiB", 431) from error
            # The rest of h11's message quotes the request, which may hold a credential.
            what = str(error).partition(":")[0].partition("b'")[0]
            raise Rejection(f"the request is not valid HTTP/1.1: {what}", error.error_status_hint) from None

    async def _fill(self) -> None:
        try:
            self._h11.receive_data(await self.stream.receive())
        except Cut as error:
            raise ClientCut(f"the client broke off: {error}") from error

    async def _write(self, parts: list[bytes]) -> None:
        self.has_answered = True
        try:
            if data := b"".join(parts):
                self.stream.write(data)
                await self.stream.drain()
        except Cut as error:
            raise ClientCut(f"the client broke off: {error}") from error


_END = h11.EndOfMessage()


async def say_last(stream: Stream, words: bytes = b"") -> None:
    """Send `words`, end our side, and let the client finish what it was sending."""
    with suppress(Cut), trio.move_on_after(LINGER_SECONDS):
        if words:
            stream.write(words)
        await stream.send_eof()
        while await stream.receive():
            pass
