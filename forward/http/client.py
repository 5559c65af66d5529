"""HTTP/1.1 requests over a stream, one at a time, with both bodies streamed."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

import trio

from forward.http.messages import Body, Headers, Request, header, without
from forward.model.cuts import Cut
from forward.model.errors import ConfigError, ForwardError
from forward.net.stream import REPLAY_LIMIT, SLICE, Stream
from forward.net.tls import TlsStream
from forward.wire.http1 import BodyWriter, Head, Malformed, NotHttp, Reader, Truncated, request_head

if TYPE_CHECKING:
    from forward.http.pool import ConnectionPool

MAX_HEAD = 256 * 1024


class Lease(Protocol):
    """A request's share of an endpoint's load, which is released when its response is closed."""

    def release(self) -> None: ...


class HttpConnection:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.responses = 0
        self.answering = False
        """Whether any byte of the current response has arrived."""
        self.idle_since = 0.0
        self.is_request_sent = False
        """Whether the next request is on the stream already, so that `send` need only read its response."""
        self._reader = Reader(of_requests=False, max_head=MAX_HEAD)
        self._upload: _Upload | None = None

    async def send(self, request: Request, nursery: trio.Nursery) -> ClientResponse:
        """Send a request, and return once the response's head has arrived.

        A large body goes on uploading in `nursery`. If this raises, the connection has been aborted and no
        task is still reading the request's body, so the caller may retry with that body.
        """
        self.answering, self._upload = False, None
        try:
            self._start(request, nursery)
            # With no upload task, we must send the part of the request that did not fit in the socket.
            if self._upload is None and not self.stream.is_drained():
                # Ignore a failed write here. The read below gets the same error, or a response that the
                # server sent before it closed.
                with suppress(Cut, trio.ClosedResourceError):
                    await self.stream.drain()
            await self._fill()
            while True:
                if (head := self._parse_head(request)) is None:
                    await self._fill()
                    continue
                response = ClientResponse(self, head)
                if response.status >= 200 or (response.status == 101 and header(request.headers, b"upgrade")):
                    self.responses += 1
                    return response
                if response.status == 101:
                    raise Cut("the server switched protocols unasked")
                if request.on_interim:
                    await request.on_interim(response.status, response.reason, response.headers)
        except BaseException:
            self.abort()
            if self._upload:
                await self._upload.ended.wait()
            raise

    def is_usable(self) -> bool:
        """Whether an idle connection is still open, with no unexpected data on it."""
        try:
            return self.stream.read() is None
        except ForwardError:
            return False

    def abort(self) -> None:
        if self._upload:
            self._upload.scope.cancel()
        self.stream.abort()

    def _start(self, request: Request, nursery: trio.Nursery) -> None:
        body = request.body
        try:
            flight = request_head(request.method, request.target, request.headers)
            if body and body.is_small:
                writer = BodyWriter(request.headers)
                flight += writer.data(b"".join(body.chunks)) + writer.end(body.trailers)
            elif body:
                self._upload = _Upload(self.stream, BodyWriter(request.headers), body, request.on_sent)
                nursery.start_soon(self._upload.run)
        except Malformed as error:
            raise _not_http(error) from None
        if not self.is_request_sent:
            self.stream.write(flight)
        self.is_request_sent = False
        if request.on_sent:
            request.on_sent(self._upload is None)

    def _parse_head(self, request: Request) -> Head | None:
        try:
            head = self._reader.head(answers_head=request.method == b"HEAD")
        except NotHttp as error:
            raise Cut("the answer is not HTTP/1.1", cure="does this port speak TLS or gRPC?") from error
        except Malformed as error:
            raise Cut(f"the response's head is not valid HTTP/1.1 ({error})") from error
        except Truncated:
            raise Cut("the connection closed in the middle of the response's head") from None
        if head is None and self._reader.ended:
            raise Cut("the connection closed without a response")
        return head

    async def _fill(self) -> None:
        try:
            data = await self.stream.receive()
        except trio.ClosedResourceError:
            if self._upload and self._upload.source_error:
                raise self._upload.source_error from None
            raise Cut("the connection was closed under the response") from None
        stream = self.stream
        if not data and self._reader.in_body and isinstance(stream, TlsStream) and not stream.has_ended:
            raise Cut("the connection closed in the middle of the response, with no TLS close")
        self.answering |= bool(data)
        self._reader.feed(data)


class _Upload:
    """Sends a request's body while the response is read, since a server may answer before the body ends."""

    def __init__(
        self, stream: Stream, writer: BodyWriter, body: Body, on_sent: Callable[[bool], None] | None
    ) -> None:
        self._stream, self._writer, self.body, self._on_sent = stream, writer, body, on_sent
        self.scope = trio.CancelScope()
        self.ended = trio.Event()
        self.is_whole = False
        self.source_error: Exception | None = None

    async def run(self) -> None:
        try:
            with self.scope:
                await self._send_body()
        except Malformed as error:
            self._give_up(_not_http(error))
        except (ForwardError, trio.ClosedResourceError):
            pass  # the task that reads the response will get the same error
        finally:
            self.ended.set()

    async def _send_body(self) -> None:
        body = self.body
        for chunk in body.chunks:
            await self._send(chunk)
        while body.source:
            if body.replayable and body.size > REPLAY_LIMIT:
                # Stop keeping a copy. No transport reports a refusal after this many bytes, so the body will
                # not be resent.
                body.forget()
            try:
                chunk = await body.pull()
            except Exception as error:
                self._give_up(error)
                return
            await self._send(chunk)
        if end := self._writer.end(body.trailers):
            self._stream.write(end)
            await self._stream.drain()
        self.is_whole = True
        if self._on_sent:
            self._on_sent(True)

    async def _send(self, chunk: bytes) -> None:
        for start in range(0, len(chunk), SLICE):
            self._stream.write(self._writer.data(chunk[start : start + SLICE]))
            await self._stream.drain()
            if self._on_sent:
                self._on_sent(False)

    def _give_up(self, error: Exception) -> None:
        self.body.forget()
        self.source_error = error
        self._stream.abort()


class ClientResponse:
    """A response whose body is still to be read. Its reader must `close` it."""

    def __init__(self, connection: HttpConnection, head: Head) -> None:
        self.status, self.reason = head.status, head.reason
        self.headers = without(head.headers, b"content-length") if head.chunked else head.headers
        self.chunked = head.chunked
        self.is_sized = not connection._reader.in_body or (head.length is not None and not head.chunked)
        """Whether the headers say where the body ends."""
        self.trailers: Headers = []
        self.connect_seconds: float | None = None
        """How long the dialer took to open a stream for this request. None if the dialer opened none."""
        self.pool: ConnectionPool | None = None
        """Where the connection goes at `close`, if it can serve another request."""
        self.lease: Lease | None = None
        self.body_filter: Callable[[], bytes | None] | None = None
        """If set, `read` returns this function's result.

        The function gets the original body from `read_raw`.
        """
        self.has_body = connection._reader.in_body
        self._connection, self._keep_alive = connection, head.keep_alive
        self._peeked = b""
        self._complete = not connection._reader.in_body
        self._closed = False

    def read(self) -> bytes | None:
        """Return the part of the body that has arrived, `b""` at its end, or None if nothing new has arrived.

        Raises `Cut` if the body is malformed or ends early.
        """
        return self.body_filter() if self.body_filter else self.read_raw()

    def read_raw(self) -> bytes | None:
        """As `read`, but without the `body_filter`."""
        if self._peeked:
            data, self._peeked = self._peeked, b""
            return data
        if self._complete:
            return b""
        if self._closed:
            raise Cut("the response was closed before its end")
        reader = self._connection._reader
        try:
            part = reader.body()
        except Malformed as error:
            raise Cut(f"the response's body is malformed: {error}") from error
        except Truncated:
            raise Cut("the connection closed in the middle of the response") from None
        self._complete, self.trailers = not reader.in_body, reader.trailers
        return part

    async def receive(self) -> bytes:
        """Wait for a part of the body, or its end. Raises `Cut` if it breaks off."""
        while (data := self.read()) is None:
            await self._connection._fill()
        return data

    async def receive_all(self, limit: int) -> bytes:
        """Return the whole body, or stop reading as soon as more than `limit` bytes have arrived.

        No error is raised in that case. A result longer than `limit` may be incomplete.
        """
        body = bytearray()
        while len(body) <= limit and (data := await self.receive()):
            body += data
        return bytes(body)

    async def peek(self, limit: int) -> bytes:
        """As `receive_all`, but the bytes are still there to be read."""
        self._peeked = await self.receive_all(limit)
        return self._peeked

    async def wait_uploaded(self) -> None:
        """Wait until the request's body has been sent, or its upload has failed or been cancelled."""
        if upload := self._connection._upload:
            await upload.ended.wait()

    async def deliver_upload(self) -> None:
        """Finish sending the request's body to a server that has answered before reading all of it."""
        if not (upload := self._connection._upload):
            return
        await upload.ended.wait()
        # The pool may close this connection at any time, so wait until the pod has the body. A small body
        # needs no wait, since it fits in the pod's socket buffer.
        if upload.is_whole and upload.body.size > REPLAY_LIMIT and not self._closed:
            await self._connection.stream.deliver()

    def detach(self) -> Stream:
        """Hand the stream over to the caller, after a 101 response."""
        self._closed = True
        self._connection.stream.unread(self._connection._reader.pending)
        return self._connection.stream

    def close(self) -> None:
        if self.lease:
            self.lease.release()
        if self._closed:
            return
        self._closed = True
        connection, upload = self._connection, self._connection._upload
        if not self._complete or (upload and not upload.is_whole):
            connection.abort()
        elif self.pool and self._keep_alive and self.status != 101 and not connection._reader.pending:
            self.pool.put(connection)
        else:
            connection.stream.close()


def _not_http(error: Malformed) -> ConfigError:
    return ConfigError(f"the request is not valid HTTP: {error}")
