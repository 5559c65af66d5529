"""The client's side of an HTTP connection: requests in, responses out."""

from collections.abc import Sequence

from forward.forwarders.http.failures import Rejection
from forward.forwarders.http.outbox import Outbox
from forward.http.client import ClientResponse
from forward.http.messages import Body, Header, Headers, Request, end_to_end, without
from forward.model.cuts import ClientCut
from forward.model.errors import ForwardError
from forward.net.stream import Stream
from forward.wire.http1 import Malformed, Reader, Truncated, chunk, last_chunk, response_head

MAX_HEAD = 64 * 1024

HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\n"


class Downstream:
    def __init__(self, stream: Stream, outbox: Outbox) -> None:
        self.stream = stream
        self.has_answered = False
        """Whether the current request's response has begun."""
        self.body_bytes = 0
        self.moved = 0
        """The total of bytes to and from the client. `Handler` watches it to detect a stalled transfer."""
        self._outbox = outbox
        self._reader = Reader(of_requests=True, max_head=MAX_HEAD)
        self._body: Body | None = None
        self._keep_alive = self._is_modern = True

    @property
    def in_head(self) -> bool:
        """Whether part of a request's head has arrived."""
        return self._reader.in_head

    @property
    def is_uploading(self) -> bool:
        return self._reader.in_body

    @property
    def takes_another(self) -> bool:
        return self._keep_alive and not self._reader.in_body

    async def next_request(self) -> Request | None:
        """The next request with its headers as they came, or None if the client has no more."""
        reader = self._reader
        self.has_answered, self.body_bytes, self._body = False, 0, None
        try:
            while (head := reader.head()) is None:
                if reader.ended:
                    return None
                await self._fill()
        except (Malformed, Truncated) as error:
            raise _translate(error) from error
        self._keep_alive, self._is_modern = head.keep_alive, head.version == b"1.1"
        if not self._is_modern and head.version != b"1.0":
            is_preface = (head.method, head.target, head.version) == (b"PRI", b"*", b"2.0")
            if not is_preface or head.headers:
                raise Rejection("only HTTP/1.0 and HTTP/1.1 are spoken here", 505)
        if reader.in_body:
            body = self._body = Body()
            if start := self._arrived_body():
                body.chunks, body.size = [start], len(start)
            body.source = self._pull_body if reader.in_body else None
        return Request(head.method, head.target, head.headers, self._body, self._send_interim)

    async def send_response(self, response: ClientResponse, *, last: bool) -> None:
        """Pass a response on as it arrives. If `last`, the connection closes after it."""
        headers = end_to_end(response.headers, upgrade=False)
        chunked = self._is_modern and not response.is_sized
        if chunked and not response.chunked:
            headers.append((b"Transfer-Encoding", b"chunked"))
        elif not self._is_modern:
            headers = without(headers, b"transfer-encoding")
        if last or not self._keep_alive:
            self._keep_alive = False
            headers.append((b"Connection", b"close"))
        unsent = response_head(response.status, response.reason, headers)
        while True:
            if (data := response.read()) is None:
                await self._write(unsent)
                unsent = b""
                data = await response.receive()
            if not data:
                break
            self.body_bytes += len(data)
            unsent += chunk(data) if chunked else data
        await self._write(unsent + last_chunk(response.trailers) if chunked else unsent, via_outbox=True)

    async def switch(self, status: int, reason: bytes, headers: Sequence[Header]) -> None:
        """Accept an upgrade or a CONNECT.

        Afterwards `stream` carries the new protocol, and no longer HTTP.
        """
        if self.is_uploading:
            raise Rejection("a request cannot switch protocols before its body has ended")
        self.give_back()
        await self._write(response_head(status, reason, headers))

    def give_back(self, parsed: bytes = b"") -> None:
        """Put `parsed`, and then any bytes that were read past the request, back into `stream`."""
        self.stream.unread(parsed + self._reader.pending)

    async def _send_interim(self, status: int, reason: bytes, headers: Headers) -> None:
        if self._is_modern:
            await self._write(response_head(status, reason, end_to_end(headers, upgrade=False)))
            self.has_answered = False

    def _arrived_body(self) -> bytes | None:
        assert self._body
        try:
            data = self._reader.body()
        except (Malformed, Truncated) as error:
            raise _translate(error) from error
        self._body.trailers = self._reader.trailers
        return data

    async def _pull_body(self) -> bytes:
        while (data := self._arrived_body()) is None:
            await self._fill()
        return data

    async def _fill(self) -> None:
        self._reader.feed(data := await self.stream.receive())
        self.moved += len(data)

    async def _write(self, data: bytes, *, via_outbox: bool = False) -> None:
        self.has_answered = True
        if not data:
            return
        self.moved += len(data)
        if via_outbox:
            await self._outbox.write(self.stream, data)
        else:
            self.stream.write(data)
        await self.stream.drain()


def _translate(error: Malformed | Truncated) -> ForwardError:
    if isinstance(error, Truncated):
        return ClientCut("the client left in the middle of a request")
    return Rejection(f"the request is not valid HTTP/1.1: {error}", error.status)
