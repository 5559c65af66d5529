"""Lets the pump carry any trio stream, such as one that a plug-in has wrapped in TLS."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from forward.model.cuts import Cut
from forward.net.stream import SLICE, Data, Stream
from forward.system.sockets import reset_on_close


class ForeignStream(Stream):
    """Adapts a trio stream to `Stream`. Only `aclose` closes the inner stream, since that needs `await`."""

    def __init__(self, inner: trio.abc.Stream) -> None:
        self._inner = inner
        self.can_half_close = isinstance(inner, trio.abc.HalfCloseableStream)
        self._received: bytes | None = None
        self._queue: deque[Data] = deque()
        self._aborted = False

    def _read(self) -> bytes | None:
        data, self._received = self._received, None
        return data

    async def _readable(self) -> None:
        with _as_cut():
            self._received = bytes(await self._inner.receive_some(SLICE))

    def write(self, data: Data) -> None:
        self._queue.append(data)

    async def drain(self) -> None:
        with _as_cut():
            while self._queue:
                await self._inner.send_all(self._queue.popleft())

    async def send_eof(self, *, maybe_closed: bool = False) -> None:
        if isinstance(self._inner, trio.abc.HalfCloseableStream):
            with _as_cut():
                await self._inner.send_eof()

    def _write_eof(self, *, maybe_closed: bool = False) -> None:
        raise NotImplementedError("a foreign stream ends through send_eof")

    def peer_has_left(self) -> bool | None:
        return None if self.can_half_close else True

    def close(self) -> None:
        self.closed = True

    def abort(self) -> None:
        self.closed = self._aborted = True
        if isinstance(self._inner, trio.SocketStream):
            reset_on_close(self._inner.socket)

    async def aclose(self) -> None:
        self.closed = True
        if self._aborted:
            await trio.aclose_forcefully(self._inner)
        else:
            await self._inner.aclose()


@contextmanager
def _as_cut() -> Iterator[None]:
    try:
        yield
    except trio.BrokenResourceError as error:
        raise Cut(str(error) or "the stream broke") from error
