"""One request and its response, with a limit on every wait."""

import math
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Literal, Self

import trio

from forward.calls.call import Call
from forward.calls.lifetime import Lifetime
from forward.calls.response import Headers, Response, ResponseError, ResponseHead
from forward.http.client import ClientResponse
from forward.http.messages import MAX_SIZE, Body, Request, header
from forward.model.arguments import check_type
from forward.model.cuts import Cut
from forward.model.errors import ConfigError, ForwardError, Timeout
from forward.model.spec import Timeouts

Phase = Literal["connect", "write", "read", "body"]

# Our connect deadline is this many seconds later than the dialer's. The dialer then times out first, and its
# error says more, for example that no pod is ready.
_GRACE = 0.1
# How long a cancelled body iterator gets to run its `finally`.
_CLEANUP_SECONDS = 1

_FAILED_TO = {
    "connect": "was not reached",
    "write": "took no more of the request",
    "read": "did not answer",
    "body": "answered, but sent no more of the body",
}


class _Exchange:
    """A request in progress.

    Each method leaves its cancel scope before it returns, so successive calls may come from different tasks.
    `sync` and `aio` rely on that.
    """

    def __init__(self, lifetime: Lifetime, call: Call, total: float) -> None:
        self.lifetime, self.call = lifetime, call
        self.response: ClientResponse | None = None
        self._total, self._deadline = total, trio.current_time() + total
        self._phase: Phase = "connect"
        self._scope: trio.CancelScope | None = None
        self._starved = False
        """True while we wait for the caller's body iterator. Only the total timeout applies then."""
        self._feeding = trio.CancelScope()
        self._fed: trio.Event | None = None
        self._failure: BaseException | None = None
        """What the caller's iterator raised."""

    async def send(self, chunks: object) -> ClientResponse:
        call = self.call
        with self.waiting():
            await trio.lowlevel.checkpoint_if_cancelled()
            dialer = self.lifetime.dialer(call.target)
            body = self._streamed(chunks) if call.content is None else Body([call.content])
            request = Request(call.method, call.path, call.headers, body, on_sent=self._on_sent)
            self.response = await dialer.send(request, self.lifetime.nursery, Timeouts(call.limits.connect))
        self._phase = "body"
        self.lifetime.own(self)
        return self.response

    @contextmanager
    def waiting(self) -> Iterator[None]:
        try:
            with self.lifetime.scope() as self._scope:
                self.renew()
                yield
        except ForwardError:
            if self._failure is None:
                raise
        finally:
            scope, self._scope = self._scope, None
        if self._failure is not None:
            raise self._failure
        if scope and scope.cancelled_caught:
            what = "was not given all of the body" if self._starved else _FAILED_TO[self._phase]
            limit = getattr(self.call.limits, self._phase)
            if scope.deadline >= self._deadline:
                limit = self._total
                what = "answered, but did not finish" if self._phase == "body" else what
            error = Timeout(f"{self.call.target} {what} within {limit:g} s")
            error.phase, error.may_have_arrived = self._phase, self._phase != "connect"
            raise error

    def abort(self) -> None:
        self._feeding.cancel()
        if self.response:
            self.response.close()

    async def aclose(self) -> None:
        self.abort()
        if self._fed is not None:
            with trio.move_on_after(_CLEANUP_SECONDS, shield=True):
                await self._fed.wait()

    def renew(self) -> None:
        """Restart the timeout of the current wait."""
        if self._scope:
            seconds = math.inf if self._starved else getattr(self.call.limits, self._phase)
            grace = _GRACE if self._phase == "connect" else 0
            self._scope.deadline = min(trio.current_time() + seconds, self._deadline) + grace

    def _on_sent(self, whole: bool) -> None:
        if self.response is None:  # an upload may go on after the head has arrived
            self._phase = "read" if whole else "write"
        self.renew()

    def _streamed(self, chunks: object) -> Body:
        """Wrap the caller's iterator as a request body.

        The iterator runs in a task of its own, and passes chunks through a channel. A retry cancels the
        pending read of the body. If that cancellation reached the iterator itself, a chunk could be lost.
        """
        if not isinstance(chunks, AsyncIterable):
            raise ConfigError("content takes bytes, text or an async iterator of bytes")
        sender, receiver = trio.open_memory_channel[bytes](0)
        fed = self._fed = trio.Event()

        async def feed() -> None:
            with self._feeding, sender:
                try:
                    async for chunk in chunks:
                        if not isinstance(chunk, bytes | bytearray | memoryview):
                            raise ConfigError(f"content must yield bytes, not {type(chunk).__name__}")
                        if chunk:
                            await sender.send(bytes(chunk))
                    await sender.send(b"")
                except BaseException as error:
                    if _is_cancellation(error):
                        raise
                    self._failure = error
                finally:
                    fed.set()

        async def source() -> bytes:
            self._starved = True
            self.renew()
            try:
                return await receiver.receive()
            except trio.EndOfChannel:
                raise Cut("the request's body broke off") from None
            finally:
                self._starved = False
                self.renew()

        self.lifetime.nursery.start_soon(feed)
        return Body(source=source)


class ResponseReader:
    """Reads a response's body for the `StreamResponse` of the trio, blocking and asyncio APIs."""

    def __init__(self, exchange: _Exchange, response: ClientResponse) -> None:
        self.head = response.status, response.reason.decode("latin-1"), Headers(response.headers)
        self._exchange, self._response = exchange, response
        self._returned = b""

    async def read(self, max_size: int) -> bytes:
        _check_size(max_size)
        await trio.lowlevel.checkpoint()
        return await self._read(max_size)

    async def _read(self, max_size: int) -> bytes:
        parts, size = [], 0
        try:
            with self._exchange.waiting():
                while part := await self._next():
                    parts.append(part)
                    if (size := size + len(part)) > max_size:
                        raise self._too_large(max_size)
                    self._exchange.renew()
        except BaseException:
            # Otherwise a second read would return the remainder as if it were the whole body.
            self.put_back(b"".join(parts))
            raise
        return b"".join(parts)

    async def receive(self) -> bytes:
        await trio.lowlevel.checkpoint()
        with self._exchange.waiting():
            return await self._next()
        raise AssertionError("`waiting` raises for a wait that it ends")

    async def _next(self) -> bytes:
        chunk, self._returned = self._returned, b""
        if not (chunk := chunk or await self._response.receive()) and self._response.status < 300:
            # The target answered early, but may still be reading the upload.
            await self._response.deliver_upload()
        return chunk

    def put_back(self, chunk: bytes) -> None:
        self._returned = chunk + self._returned

    def _too_large(self, max_size: int) -> ResponseError:
        return ResponseError(
            f"the answer of {self._exchange.call.target} is larger than {max_size} bytes; "
            "raise max_size, or read it in parts with stream()",
            self._response.status,
        )


class StreamResponse(ResponseHead):
    """A response whose body is read as it arrives. Reading raises `Cut` if the body is truncated."""

    def __init__(self, reader: ResponseReader) -> None:
        super().__init__(*reader.head)
        self._reader = reader

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if chunk := await self._reader.receive():
            return chunk
        raise StopAsyncIteration

    async def read(self, max_size: int = MAX_SIZE) -> bytes:
        """The rest of the body. Raises `ResponseError` if that is more than `max_size` bytes."""
        return await self._reader.read(max_size)


@asynccontextmanager
async def stream(
    lifetime: Lifetime, call: Call, chunks: object, total: float = math.inf
) -> AsyncIterator[ResponseReader]:
    """Send the call, and yield a reader for its response. `chunks` is the body, if that is streamed."""
    exchange = _Exchange(lifetime, call, total)
    try:
        yield ResponseReader(exchange, await exchange.send(chunks))
    finally:
        await exchange.aclose()


async def request(lifetime: Lifetime, call: Call, chunks: object, max_size: int) -> Response:
    """Send the call and read the whole response. The timeout covers the whole exchange."""
    _check_size(max_size)
    async with stream(lifetime, call, chunks, call.limits.read) as reader:
        status, reason, headers = reader.head
        length = header(headers.raw, b"content-length")
        if length and int(length) > max_size and call.method != b"HEAD" and status != 304:
            raise reader._too_large(max_size)
        return Response(status, reason, headers, await reader._read(max_size))


def _check_size(max_size: object) -> None:
    check_type("max_size", max_size, int | float, "a number of bytes")


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1] is None
    return isinstance(error, trio.Cancelled)
