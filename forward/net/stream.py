"""The base class of all streams, and the contract between a stream and its callers.

Streams are stacked: a port-forward in a WebSocket in TLS on a socket. No layer's `read` or `write` ever
blocks, and only the socket at the bottom is awaited. So a byte crosses the whole stack in one step of one
task, a cancellation cannot leave half a frame on the wire, and an idle stream needs no task.

Who calls what
--------------
A stream has one owner, who must end it. At any time it has at most one reader and one writer.

- Plug-ins and the library's users call only trio's methods: `receive_some`, `send_all`, `send_eof` and
  `aclose`. Those check that the stream is open and that no other task is on the same side.
- The pump, HTTP and the transports call the methods underneath, which leave such checks to the caller.
- A subclass implements the abstract methods. Those with an underscore are called only by this class, and by
  a layer on the stream inside it.

In which order
--------------
Reading: `read` returns bytes, None for "nothing yet", or `b""` at the peer's end. After None, await
`readable` and read again; `receive` is that loop. In place of `readable`, the pump may `register` a callback.
A broken stream first gives the bytes that had arrived, and then raises `Cut`.

Writing: `write` takes all that it is given, and may keep the buffer. Before the next `write`, await `drain`,
unless `is_drained` is true. Either may raise `Cut`.

Half-closing: `send_eof`, or `write_eof` in a callback, follows the last write. The stream can still be read.

Ending: there are two ways. Both wake a waiting task with `ClosedResourceError`, and may be repeated.

- In good order: await `deliver`, and then `close`. `aclose` does both. `close` alone is for a stream on which
  nothing that matters is still on its way, such as an idle pooled connection.
- As a cut: `abort`. The peer sees an error, if the transport can show one. Abort after any failure or
  cancellation, since a clean end would make a part pass for the whole.

Queries: `is_drained` and `peer_has_left` change nothing, so anyone may ask them, however often.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import trio

from forward.model.cuts import Cut
from forward.net.poller import Poller, Registration, Step

Data = bytes | bytearray | memoryview

# How much `send_all` hands to `write` at a time, and so how much can be queued behind a slow peer.
SLICE = 256 * 1024
# How many sent bytes we keep a copy of. A port-forward reports a refused connection only after we have
# written to it, and the copy is then sent to another endpoint.
REPLAY_LIMIT = 64 * 1024
# After a half-close, we poll to learn whether the peer has fully closed. This is the first pause.
FIRST_POLL_SECONDS = 0.05
# The pause between those polls doubles each time, up to this limit.
SLOWEST_POLL_SECONDS = 1.0


class Stream(trio.abc.HalfCloseableStream):
    """A byte stream that raises `Cut` when it breaks. The module's docstring has the contract."""

    closed = False
    can_half_close = True
    poller: Poller | None = None
    """The poller that the pump may use. The engine sets this on a client's stream."""
    is_delivering = False
    """Whether the pump has finished copying, and only waits for this client's upload to arrive.

    The pump sets this on a client's stream, and the engine reads it.
    """
    _sent_eof = False
    _unread = b""
    _sending = _receiving = False

    @abstractmethod
    def _read(self) -> bytes | None: ...

    @abstractmethod
    async def _readable(self) -> None: ...

    @abstractmethod
    def write(self, data: Data) -> None:
        """Send what fits now and queue the rest, uncopied. Follow with `drain` to bound the queue."""

    @abstractmethod
    async def drain(self) -> None:
        """Wait until there is room to write more. If there already is room, this is not a trio checkpoint."""

    @abstractmethod
    def _write_eof(self, *, maybe_closed: bool = False) -> None:
        """Send the end of this direction. `send_eof` has drained the stream first."""

    @abstractmethod
    def close(self) -> None:
        """Close at once, in good order. Unlike `aclose`, it does not wait for delivery."""

    @abstractmethod
    def abort(self) -> None:
        """Close at once, so that the peer sees an error."""

    def read(self) -> bytes | None:
        """Return what has arrived, `b""` at the end, or None if there is nothing yet."""
        if self._unread:
            data, self._unread = self._unread, b""
            return data
        return self._read()

    async def readable(self) -> None:
        """Wait until `read` may have something."""
        if self._unread:
            await trio.lowlevel.checkpoint()
        else:
            await self._readable()

    async def receive(self) -> bytes:
        """Wait for bytes, or for the end."""
        # Waiting first makes one pass of the event loop serve as both the checkpoint and the poll.
        while not self._unread:
            await self._readable()
            if (data := self._read()) is not None:
                return data
        await trio.lowlevel.checkpoint()
        return self.read() or b""

    def register(self, registration: Registration, step: Step) -> None:
        """Have `step` called whenever `read` may have something.

        A stream that cannot do that ends the registration, so that the task reads in the usual way.
        """
        registration.end()

    def unregister(self, registration: Registration) -> None:
        """Stop calling this stream's step. A stream that cannot do that ends the whole registration."""
        registration.end()

    def write_eof(self) -> bool:
        """Half-close, if that needs no wait. Returns False if the caller must await `send_eof` instead."""
        if not self.is_drained():
            return False
        self._sent_eof = True
        self._write_eof()
        return True

    def is_drained(self) -> bool:
        """True only if `drain` has nothing to wait for and nothing to raise."""
        return False

    def unread(self, data: bytes) -> None:
        """Put back bytes that were read too early."""
        self._unread = data + self._unread

    def peer_has_left(self) -> bool | None:
        """Whether the peer has fully closed, rather than half-closed, or None if that is unknown.

        Call this only after reading the peer's EOF.
        """
        return None

    async def wait_for_peer_to_leave(self) -> None:
        """Wait until a peer whose EOF we have read has fully closed.

        No event reports such a close, so this polls `peer_has_left`.
        """
        pause, left = FIRST_POLL_SECONDS, None
        while not left:
            await trio.sleep(pause)
            left, pause = self.peer_has_left(), min(pause * 2, SLOWEST_POLL_SECONDS)

    async def deliver(self) -> None:
        """Wait until the written bytes have arrived, if closing now could lose them.

        Bytes that the peer sends during the wait may be discarded.
        """

    def abandon(self) -> None:
        """Tell this stream that the source of the bytes written to it has failed.

        Bytes in flight may still arrive, but must never be resent to another endpoint.
        """

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and range(max_bytes).stop < 1:  # `range` rejects what is not an integer
            raise ValueError("max_bytes must be at least 1")
        with self._exclusive("_receiving"):
            data = await self.receive()
        if max_bytes is not None and len(data) > max_bytes:
            self.unread(data[max_bytes:])
            return data[:max_bytes]
        return data

    async def send_all(self, data: Data) -> None:
        with self._exclusive("_sending"):
            if self._sent_eof:
                raise trio.ClosedResourceError("cannot send after send_eof")
            await trio.lowlevel.checkpoint()
            # `write` keeps what it is given, and the caller may reuse a buffer after a cancelled call.
            view = memoryview(data if isinstance(data, bytes) else bytes(data))
            for start in range(0, len(view), SLICE):
                self.write(view[start : start + SLICE])
                await self.drain()

    async def wait_send_all_might_not_block(self) -> None:
        with self._exclusive("_sending"):
            await trio.lowlevel.checkpoint()
            await self.drain()

    async def send_eof(self, *, maybe_closed: bool = False) -> None:
        """Half-close. The pump sets `maybe_closed` when it passes on a FIN that may have been a close."""
        with self._exclusive("_sending"):
            await trio.lowlevel.checkpoint()
            if not self._sent_eof:
                with suppress(Cut):  # a broken stream is reported by the next read
                    await self.drain()
                self._sent_eof = True
                self._write_eof(maybe_closed=maybe_closed)

    async def aclose(self) -> None:
        try:
            if not self.closed:
                await self.deliver()
        finally:
            self.close()
        await trio.lowlevel.checkpoint()

    @contextmanager
    def _exclusive(self, flag: str) -> Iterator[None]:
        if self.closed:
            raise trio.ClosedResourceError("the stream is closed")
        if getattr(self, flag):
            raise trio.BusyResourceError("another task is using this side of the stream")
        setattr(self, flag, True)
        try:
            yield
        finally:
            setattr(self, flag, False)


async def confirmed(stream: Stream) -> Stream:
    """Wait until a new stream is known not to be refused, and return it.

    On any error, the stream is aborted and the error is raised. A transport that reports a refusal only after
    a write cannot be checked this way.
    """
    try:
        await stream.deliver()
    except BaseException:
        stream.abort()
        raise
    return stream


class Layer(Stream):
    """A stream that wraps another. It changes reading and writing, and delegates everything else."""

    def __init__(self, inner: Stream) -> None:
        self.inner = inner

    async def _readable(self) -> None:
        await self.inner.readable()

    async def drain(self) -> None:
        await self.inner.drain()

    def register(self, registration: Registration, step: Step) -> None:
        if self._unread:
            registration.end()
        else:
            self.inner.register(registration, step)

    def unregister(self, registration: Registration) -> None:
        self.inner.unregister(registration)

    def is_drained(self) -> bool:
        return self.inner.is_drained()

    def _write_eof(self, *, maybe_closed: bool = False) -> None:
        self.inner._write_eof(maybe_closed=maybe_closed)

    def close(self) -> None:
        self.closed = True
        self.inner.close()

    def abort(self) -> None:
        self.closed = True
        self.inner.abort()

    async def deliver(self) -> None:
        await self.inner.deliver()

    def abandon(self) -> None:
        self.inner.abandon()

    def peer_has_left(self) -> bool | None:
        return self.inner.peer_has_left()
