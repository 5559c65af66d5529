"""HTTP/1.1 requests over a stream, one at a time, with both bodies streamed."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import h11
import trio

from forward.errors import ConfigError, Cut, ForwardError
from forward.net.messages import REPLAY_LIMIT, Body, Header, Request
from forward.net.stream import SLICE, Stream

MAX_HEAD = 256 * 1024
_END = h11.EndOfMessage()


class Connection:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.responses = 0
        self.answering = False
        """Whether any byte of the current response has arrived."""
        self.idle_since = 0.0
        self._h11 = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD)
        self._upload: _Upload | None = None

    async def send(self, request: Request, nursery: trio.Nursery) -> Response:
        """Return once the response's head is in. A large body goes on uploading in `nursery`.

        On an error the connection is aborted, and the body is no longer being read.
        """
        self.answering, self._upload = False, None
        try:
            self._start(request, nursery)
            while True:
                event = self._parse() if self.answering else h11.NEED_DATA
                if event is h11.NEED_DATA:
                    await self._fill()
                    continue
                assert isinstance(event, h11.Response | h11.InformationalResponse)
                if event.status_code >= 200 or event.status_code == 101:
                    self.responses += 1
                    return Response(self, event)
                if request.on_interim:
                    await request.on_interim(event.status_code, event.reason, event.headers.raw_items())
        except BaseException:
            self.abort()
            if self._upload:
                await self._upload.ended.wait()
            raise

    def is_usable(self) -> bool:
        """Whether an idle connection has been neither closed nor spoken on."""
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
            head = self._h11.send(
                h11.Request(method=request.method, target=request.target, headers=request.headers)
            )
            if body is None:
                head += self._h11.send(_END)
            elif body.is_small:
                head += self._h11.send(h11.Data(b"".join(body.chunks))) if body.size else b""
                head += self._h11.send(h11.EndOfMessage(headers=list(body.trailers)))
        except h11.LocalProtocolError:
            # h11's own message would quote the header, which may be a credential.
            raise ConfigError("the request's method, path, headers or length are not valid HTTP") from None
        self.stream.write(head)
        if body is not None and not body.is_small:
            self._upload = _Upload(self.stream, self._h11, body)
            nursery.start_soon(self._upload.run)

    def _parse(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        try:
            return self._h11.next_event()
        except h11.RemoteProtocolError as error:
            if self._h11.trailing_data[1]:
                raise Cut("the connection closed in the middle of the response") from error
            raise Cut("the answer is not HTTP/1.1; does this port speak TLS or gRPC?") from error

    async def _fill(self) -> None:
        try:
            data = await self.stream.receive()
        except trio.ClosedResourceError:
            if self._upload and self._upload.source_error:
                raise self._upload.source_error from None
            raise Cut("the connection was closed under the response") from None
        if not data and not self.answering:
            raise Cut("the connection closed without a response")
        self.answering = True
        self._h11.receive_data(data)


class _Upload:
    """Sends a body while the response is read, since a server may answer before it has all of it."""

    def __init__(self, stream: Stream, encoder: h11.Connection, body: Body) -> None:
        self._stream, self._h11, self._body = stream, encoder, body
        self.scope = trio.CancelScope()
        self.ended = trio.Event()
        self.source_error: Exception | None = None

    async def run(self) -> None:
        try:
            with self.scope:
                await self._send_body()
        except h11.LocalProtocolError:
            self._give_up(ConfigError("the body's length differs from its Content-Length"))
        except (ForwardError, trio.ClosedResourceError):
            pass  # the connection's own trouble, which the response's reader will meet
        finally:
            self.ended.set()

    async def _send_body(self) -> None:
        body = self._body
        for chunk in body.chunks:
            await self._send(chunk)
        while True:
            if body.source and body.replayable and body.size > REPLAY_LIMIT:
                await self._stream.confirm()
                body.forget()
            try:
                chunk = await body.pull()
            except Exception as error:
                return self._give_up(error)
            if not chunk:
                break
            await self._send(chunk)
        if end := self._h11.send(h11.EndOfMessage(headers=list(body.trailers))):
            self._stream.write(end)
            await self._stream.drain()
        return None

    async def _send(self, chunk: bytes) -> None:
        for start in range(0, len(chunk), SLICE):
            self._stream.write(self._h11.send(h11.Data(chunk[start : start + SLICE])))
            await self._stream.drain()

    def _give_up(self, error: Exception) -> None:
        self._body.forget()
        self.source_error = error
        self._stream.abort()


class Response:
    """A response whose body is still to be read. Its reader must `close` it."""

    def __init__(self, connection: Connection, head: h11.Response | h11.InformationalResponse) -> None:
        self.status = head.status_code
        self.reason = head.reason
        self.headers = head.headers.raw_items()
        self.trailers: Sequence[Header] = ()
        self.on_reusable: Callable[[Connection], None] | None = None
        self.on_close: Callable[[], None] | None = None
        self._connection = connection
        self._peeked = b""
        self._complete = self._closed = False

    def read(self) -> bytes | None:
        """Return a part of the body that has arrived, `b""` at its end, or None."""
        if self._peeked:
            data, self._peeked = self._peeked, b""
            return data
        if self._complete:
            return b""
        if self._closed:
            raise Cut("the response was closed before its end")
        event = self._connection._parse()
        if type(event) is h11.Data:
            return event.data
        if type(event) is h11.EndOfMessage:
            self._complete, self.trailers = True, event.headers.raw_items()
        return None if event is h11.NEED_DATA else b""

    async def receive(self) -> bytes:
        """Wait for a part of the body, or its end. Raises `Cut` if it breaks off."""
        while (data := self.read()) is None:
            await self._connection._fill()
        return data

    async def receive_all(self, limit: int) -> bytes:
        """The body, or its first `limit` bytes and a little more."""
        body = bytearray()
        while len(body) <= limit and (data := await self.receive()):
            body += data
        return bytes(body)

    async def peek(self, limit: int) -> bytes:
        """As `receive_all`, but the bytes are still there to be read."""
        self._peeked = await self.receive_all(limit)
        return self._peeked

    async def wait_uploaded(self) -> None:
        """Wait until the request's body has gone out, or can no longer."""
        if upload := self._connection._upload:
            await upload.ended.wait()

    def detach(self) -> Stream:
        """After a 101: the stream, which the caller now owns."""
        self._closed = True
        self._connection.stream.unread(self._connection._h11.trailing_data[0])
        return self._connection.stream

    def close(self) -> None:
        if on_close := self.on_close:
            self.on_close = None
            on_close()
        if self._closed:
            return
        self._closed = True
        connection, parser = self._connection, self._connection._h11
        if not self._complete or (connection._upload and not connection._upload.ended.is_set()):
            connection.abort()
        elif (
            self.on_reusable
            and parser.our_state is parser.their_state is h11.DONE
            and not parser.trailing_data[0]
        ):
            parser.start_next_cycle()
            self.on_reusable(connection)
        else:
            connection.stream.close()
