"""The part of a `sync.Stream` or `aio.Stream` that runs in the background trio thread."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

import trio

from forward.calls.lifetime import Lifetime
from forward.model.errors import ConfigError
from forward.net.stream import Stream


class PortalStream:
    """Wraps a stream for callers outside trio: it adds timeouts, and turns trio's exceptions into ours."""

    def __init__(self, lifetime: Lifetime, stream: Stream) -> None:
        self._lifetime, self._stream = lifetime, stream

    @classmethod
    async def open(cls, lifetime: Lifetime, opening: Callable[[], Awaitable[object]]) -> Self:
        stream = await opening()
        assert isinstance(stream, Stream)
        return cls(lifetime, stream)

    @property
    def closed(self) -> bool:
        return self._stream.closed

    async def send_all(self, data: bytes, *, timeout: float | None = None) -> None:
        try:
            memoryview(data).release()
        except TypeError:
            raise ConfigError(f"data takes bytes, not {type(data).__name__}") from None
        with self._using(timeout, "the target did not take the data"):
            await self._stream.send_all(data)

    async def receive_some(self, max_bytes: int | None, timeout: float | None) -> bytes:
        if not (max_bytes is None or (isinstance(max_bytes, int) and max_bytes > 0)):
            raise ConfigError(f"max_bytes takes a number above 0, not {max_bytes!r}")
        with self._using(timeout, "the target sent nothing"):
            return await self._stream.receive_some(max_bytes)

    async def send_eof(self) -> None:
        """Say that nothing more will be sent. The pod can still answer."""
        with self._using(None, ""):
            await self._stream.send_eof()

    async def aclose(self) -> None:
        with suppress(trio.ClosedResourceError):
            await self._stream.aclose()

    def abort(self) -> None:
        if not self.closed:
            self._stream.abort()

    def put_back(self, data: bytes) -> None:
        self._stream.unread(data)

    @contextmanager
    def _using(self, timeout: float | None, what: str) -> Iterator[None]:
        try:
            with self._lifetime.within(timeout, what):
                yield
        except trio.ClosedResourceError as error:
            raise ConfigError(str(error) or "the stream is closed") from None
        except trio.BusyResourceError:
            raise ConfigError("a stream takes one sender and one receiver at a time") from None
