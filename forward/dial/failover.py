"""A stream that moves to another endpoint if the first turns out to have refused the connection."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import trio

from forward.dial.attempts import Attempts
from forward.model.cuts import TunnelLost
from forward.model.errors import ForwardError, NotAllowed, Overloaded, Refused, copy_error, may_retry
from forward.net.poller import Registration, Step
from forward.net.stream import REPLAY_LIMIT, Data, Layer, Stream
from forward.transports.interface import StreamTransport

# The errors after which an open stream may still be moved to another endpoint or transport.
_LATE_FAILURES = (Refused, TunnelLost, NotAllowed, Overloaded)


class Detour(NamedTuple):
    """Another transport, for a stream that every endpoint has refused."""

    open: Callable[[ForwardError], Awaitable[Stream]]
    """Is given the last failure, and opens a stream by the other transport.

    The new stream does its own failover.
    """
    on_unneeded: Callable[[], None] = lambda: None


class FailoverStream(Layer):
    """A stream that is reopened to another endpoint if a refusal arrives after the open.

    While a refusal is still possible, a copy of the written bytes is kept so that they can be resent. The
    stream counts in its endpoint's load until the stream is closed.
    """

    def __init__(
        self, inner: Stream, transport: StreamTransport, attempts: Attempts, detour: Detour | None = None
    ) -> None:
        super().__init__(inner)
        self._transport, self._attempts, self._detour = transport, attempts, detour
        self._kept: list[Data] | None = [] if transport.refuses_late else None
        self._maybe_closed = False
        self._kept_size = 0
        self._refusal: ForwardError | None = None
        self._fatal: ForwardError | None = None
        self._moving: trio.Lock | None = None
        self._move_scope: trio.CancelScope | None = None

    def _read(self) -> bytes | None:
        if self._kept is None:
            return self.inner.read()
        if self._refusal and not self.closed:
            return None
        try:
            data = self.inner.read()
        except _LATE_FAILURES as error:
            self._note_refusal(error)
            return None
        if data:
            self._kept = None
            self._attempts.accepted()
            if self._detour:
                self._detour.on_unneeded()
        return data

    async def _readable(self) -> None:
        if self._refusal:
            await self._move()
        else:
            await self.inner.readable()

    def write(self, data: Data) -> None:
        if self._kept is not None:
            self._kept.append(data)
            self._kept_size += len(data)
        if not self._refusal:
            self.inner.write(data)

    async def drain(self) -> None:
        if self._kept is None:
            await self.inner.drain()
            return
        await self._across_moves(lambda stream: stream.drain())
        if self._kept_size > REPLAY_LIMIT:
            self._kept = None
            self._attempts.accepted()

    def register(self, registration: Registration, step: Step) -> None:
        if self._refusal:
            registration.end()
        else:
            super().register(registration, step)

    def is_drained(self) -> bool:
        if self._kept is not None and (self._refusal or self._kept_size > REPLAY_LIMIT):
            return False
        return self.inner.is_drained()

    async def deliver(self) -> None:
        if self._fatal is None and (self._kept or not self._refusal):
            await self._across_moves(lambda stream: stream.deliver())
            if self._kept:  # the pod accepted these bytes, even if it never answers
                self._attempts.accepted()

    def _write_eof(self, *, maybe_closed: bool = False) -> None:
        self._sent_eof, self._maybe_closed = True, maybe_closed
        if not self._refusal:
            self.inner._write_eof(maybe_closed=maybe_closed)

    def close(self) -> None:
        if self._move_scope:
            self._move_scope.cancel()
        self._attempts.release()
        super().close()

    def abort(self) -> None:
        self.inner.abort()
        self.close()

    async def _across_moves(self, step: Callable[[Stream], Awaitable[None]]) -> None:
        """Run `step` on the inner stream. If that stream is refused, run `step` again on its replacement."""
        while True:
            await self._move()
            stream = self.inner
            try:
                return await step(stream)
            except _LATE_FAILURES as error:
                if stream is self.inner:
                    self._note_refusal(error)
            except trio.ClosedResourceError:
                if self.closed or (stream is self.inner and not self._refusal):
                    raise

    def _note_refusal(self, error: ForwardError) -> None:
        refusal = copy_error(error)
        refusal.may_have_arrived &= bool(self._kept)  # a stream that has sent nothing can always move
        if not may_retry(refusal, replayable=self._kept is not None, by_fallback=bool(self._detour)):
            raise error
        self._refusal = self._refusal or refusal

    async def _move(self) -> None:
        if not self._refusal:
            return
        if self._moving is None:
            self._moving = trio.Lock()
            self._attempts.restart_clock()  # the stream may have lain unused for longer than its timeout
        async with self._moving:  # the sending and the receiving task may both see the refusal
            if self._refusal and not self._fatal and not self.closed:
                with trio.CancelScope() as self._move_scope:
                    await self._reopen(self._refusal)
            if self.closed:
                raise trio.ClosedResourceError("the stream is closed")
            if self._fatal:
                raise copy_error(self._fatal)

    async def _reopen(self, refusal: ForwardError) -> None:
        self.inner.close()
        try:
            self.inner, may_refuse = await self._next_stream(refusal)
        except ForwardError as error:
            self._fatal = copy_error(error)
            return
        if self.closed:  # `close` was called just as the new stream opened, too late to cancel the open
            self.close()
            return
        self._refusal = None
        if self._kept:
            self.inner.write(b"".join(self._kept))
        if not may_refuse:
            self._kept = None
        if self._sent_eof:
            self.inner._write_eof(maybe_closed=self._maybe_closed)

    async def _next_stream(self, refusal: ForwardError) -> tuple[Stream, bool]:
        """Open the replacement stream.

        Also return whether we must still handle a refusal of the new stream.
        """
        try:
            if self._attempts.endpoint:  # a cancelled move has already reported this failure
                self._attempts.failed(copy_error(refusal))
            return await self._attempts.connect(self._transport), True
        except ForwardError as error:
            if self._detour is None:
                raise
            return await self._detour.open(error), False
