"""Copies bytes both ways between two streams, in two modes.

A connection starts in *dialogue* mode: its one task sleeps, and the poller copies small messages. Most
connections never leave that mode. A large message, backpressure, a lasting half-close or an error switches it
permanently to *bulk* mode, which has one task for each direction.
"""

import trio

from forward.concurrency.nurseries import ungrouped
from forward.model.cuts import ClientCut
from forward.model.errors import ForwardError
from forward.net.foreign import ForeignStream
from forward.net.poller import Registration
from forward.net.sockets import SocketStream
from forward.net.stream import FIRST_POLL_SECONDS, SLOWEST_POLL_SECONDS, Layer, Stream

SMALL = 16 * 1024


async def pump(client: trio.abc.Stream, upstream: trio.abc.Stream) -> None:
    """Relay both ways at once, with backpressure, until both sides are done. Closes both streams.

    A half-close is passed on. If either side breaks, what that side had sent is delivered, the other side is
    reset, and a `ForwardError` is raised.
    """
    near = client if isinstance(client, Stream) else ForeignStream(client)
    far = upstream if isinstance(upstream, Stream) else ForeignStream(upstream)
    try:
        await _Pump(near, far).run()
    except BaseException:
        near.abort()
        far.abort()
        for stream in (near, far):
            if isinstance(stream, ForeignStream):
                with trio.CancelScope(shield=True):
                    await trio.aclose_forcefully(stream)
        raise


class _Direction:
    """One direction of a connection, which copies from `source` to `sink`."""

    def __init__(self, source: Stream, sink: Stream) -> None:
        self.source, self.sink = source, sink
        self.has_ended = False
        self.must_drain = False
        self.read_error: Exception | None = None
        """An error that `step` caught, for the task to raise later."""

    def step(self) -> bool:
        """Copy a small message without waiting.

        Returns False if a task must take over: after a large message, backpressure, an error or the end.
        """
        try:
            data = self.source.read()
        except Exception as error:
            self.read_error = error
            return False
        if not data:
            self.has_ended = data is not None  # a later read returns the end again
            return data is None
        if len(data) >= SMALL:
            self.source.unread(data)
            return False
        try:
            self.sink.write(data)
        except Exception:
            self.source.unread(data)  # the task's own write will meet the error too
            return False
        self.must_drain = not self.sink.is_drained()
        return not self.must_drain

    def is_all_over(self) -> bool:
        """Whether the source has ended, and there is no reason to keep the other direction open."""
        return self.has_ended and (not self.sink.can_half_close or bool(self.source.peer_has_left()))


class _Pump:
    def __init__(self, client: Stream, upstream: Stream) -> None:
        self._client, self._upstream = client, upstream
        self._failure: ForwardError | None = None
        self._open_directions = 2

    async def run(self) -> None:
        up, down = _Direction(self._client, self._upstream), _Direction(self._upstream, self._client)
        try:
            await self._dialogue(up, down)
            if not ((up.has_ended and down.has_ended) or up.is_all_over()):
                await self._bulk(up, down)
            if up.has_ended and (self._failure or self._abandons_answer(down)):
                await _wait_acknowledged(self._client)
                self._client.abort()
            if isinstance(self._failure, ClientCut):
                # Close the client now. Otherwise the engine would notice the client's reset, and cancel this
                # task before the upload is delivered.
                self._client.abort()
                self._client.is_delivering = True
                await self._upstream.deliver()
            if self._failure:
                raise self._failure
        finally:
            # An error's traceback refers to these objects. Keeping the error would make a reference cycle,
            # and the buffers would stay in memory until the next garbage collection.
            self._failure = up.read_error = down.read_error = None
        self._client.is_delivering = True
        if up.has_ended and down.has_ended:
            # Both sides have finished sending, so the close is not urgent, and closing a socket is slow. We
            # let new connections go first by yielding twice: once for their tasks to start, and once for
            # their first bytes to be written to the relay's link.
            await trio.lowlevel.cancel_shielded_checkpoint()
            await trio.lowlevel.cancel_shielded_checkpoint()
        for stream in (self._upstream, self._client):
            if isinstance(stream, ForeignStream):
                await stream.aclose()
            else:  # `aclose` would add a pass of the event loop
                await stream.deliver()
                stream.close()

    async def _dialogue(self, up: _Direction, down: _Direction) -> None:
        # Copy the client's first bytes now, so that they are sent together with the frames that open the
        # upstream.
        if not (self._client.poller and up.step()):
            return
        registration = Registration(self._client.poller)

        def step_down() -> bool:
            if down.step():
                return True
            if not (down.has_ended and self._pass_end_down(down)):
                return False
            # Most short connections end with the server's FIN and then the client's. So the task sleeps on
            # for a moment, and wakes only once for both.
            self._upstream.unregister(registration)
            registration.end_soon()
            return True

        self._client.register(registration, up.step)
        self._upstream.register(registration, step_down)
        await registration.wait()

    def _pass_end_down(self, down: _Direction) -> bool:
        """Half-close the client if the connection goes on and that needs no wait. Returns whether it did."""
        try:
            return not down.is_all_over() and self._client.write_eof()
        except ForwardError as error:
            self._fail(self._client, error)
            return False

    async def _bulk(self, up: _Direction, down: _Direction) -> None:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._carry, down, nursery.cancel_scope)
                await self._carry(up, nursery.cancel_scope)

    async def _carry(self, direction: _Direction, both: trio.CancelScope) -> None:
        source, sink = direction.source, direction.sink
        try:
            delivered = await self._copy(direction)
        except ForwardError as error:
            self._fail(source, error)
            sink.abandon()
            both.cancel()
            return
        self._open_directions -= 1
        # A sink that failed on a write may still have bytes for us to read. So the other direction keeps
        # running until its own read meets the failure.
        if self._open_directions and not delivered:
            return
        if self._open_directions and sink.can_half_close:
            await self._half_close(source, sink)
        both.cancel()

    async def _copy(self, direction: _Direction) -> bool:
        """Copy until the source ends, and return True. Return False if a write to the sink fails.

        An error in reading from the source is raised.
        """
        source, sink = direction.source, direction.sink
        if direction.read_error:
            raise direction.read_error
        data = None if direction.must_drain else source.read()
        while data != b"":
            try:
                if data:
                    sink.write(data)
                if data or direction.must_drain:
                    data, direction.must_drain = None, False  # an idle connection holds no buffer
                    await sink.drain()
            except ForwardError as error:
                self._fail(sink, error)
                return False
            data = await source.receive()
        direction.has_ended = True
        return True

    async def _half_close(self, source: Stream, sink: Stream) -> None:
        """Pass the source's EOF on to the sink, and return once the source's peer has fully closed."""
        if left := source.peer_has_left():
            return
        try:
            await sink.send_eof(maybe_closed=left is None)
        except ForwardError as error:
            self._fail(sink, error)
            await trio.sleep_forever()
        await source.wait_for_peer_to_leave()

    def _abandons_answer(self, down: _Direction) -> bool:
        """Whether we are about to cut off an answer that a half-closed client is still waiting for.

        That happens when the upstream cannot be half-closed, because it must then be closed instead.
        """
        return not (down.has_ended or self._upstream.can_half_close or self._client.peer_has_left())

    def _fail(self, stream: Stream, error: ForwardError) -> None:
        if stream is self._client and not isinstance(error, ClientCut):
            error = ClientCut(f"the client broke off: {error}")
        self._failure = self._failure or error


async def _wait_acknowledged(client: Stream) -> None:
    """Wait until the client has acknowledged all that we sent, because a reset discards unsent bytes."""
    while isinstance(client, Layer):
        client = client.inner
    pause = FIRST_POLL_SECONDS
    while isinstance(client, SocketStream) and client.unsent() and not client.has_failed():
        await trio.sleep(pause)
        pause = min(pause * 2, SLOWEST_POLL_SECONDS)
