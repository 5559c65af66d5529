"""Copies bytes both ways between two streams."""

import trio

from forward.errors import Cut, ForwardError, ungrouped
from forward.net.foreign import ForeignStream
from forward.net.poller import Poller
from forward.net.stream import Stream

# After a half-close: when to first ask again whether the peer has since left, and how rarely later on.
FIRST_LOOK = 0.05
SLOWEST_LOOK = 1.0
# This many small messages in a row are a dialogue, which the poller takes over.
DIALOGUE = 8
SMALL = 16 * 1024


class ClientCut(Cut):
    """The client broke off, which is its own business and no fault of the forward."""


async def pump(client: trio.abc.Stream, upstream: trio.abc.Stream) -> None:
    """Relay both ways at once, with backpressure, until both sides are done. Closes both streams.

    A half-close is passed on. If either side breaks, what it had sent is delivered, the other side is
    reset, and a `ForwardError` says why.
    """
    near = client if isinstance(client, Stream) else ForeignStream(client)
    far = upstream if isinstance(upstream, Stream) else ForeignStream(upstream)
    try:
        await _Relay(near, far).run()
    except BaseException:
        near.abort()
        far.abort()
        for stream in (near, far):
            if isinstance(stream, ForeignStream):
                with trio.CancelScope(shield=True):
                    await trio.aclose_forcefully(stream)
        raise


class _Relay:
    def __init__(self, client: Stream, upstream: Stream) -> None:
        self._client = client
        self._upstream = upstream
        self._failure: ForwardError | None = None
        self._directions = 2

    async def run(self) -> None:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._direction, self._upstream, self._client, nursery.cancel_scope)
                # Inline, so that a client's first bytes leave in the flight that opens the upstream.
                await self._direction(self._client, self._upstream, nursery.cancel_scope)
        if self._failure is None:
            for stream in (self._upstream, self._client):
                if isinstance(stream, ForeignStream):
                    await stream.aclose()
                elif not stream.closed:  # `aclose` would add a pass of the event loop
                    await stream.deliver()
                    stream.close()
            return
        if isinstance(self._failure, ClientCut):
            await self._upstream.deliver()
        raise self._failure

    async def _direction(self, source: Stream, sink: Stream, both: trio.CancelScope) -> None:
        try:
            delivered = await self._copy(source, sink)
        except ForwardError as error:
            self._fail(source, error)
            both.cancel()
            return
        self._directions -= 1
        # A sink that broke may still have bytes to be read, so the other direction is left to find that out.
        if self._directions and not delivered:
            return
        if self._directions and sink.can_half_close:
            await self._half_close(source, sink)
        both.cancel()

    async def _copy(self, source: Stream, sink: Stream) -> bool:
        """Return True at the source's end, False if the sink broke. The source's errors are raised."""
        data, small = source.read(), 0
        errors: list[Exception] = []
        if data is None:
            data = await source.receive()
        while data:
            small = small + 1 if len(data) < SMALL else 0
            try:
                sink.write(data)
                await sink.drain()
                del data  # an idle connection holds no buffer
                if small == DIALOGUE and self._client.poller:
                    small, errors = 0, await _converse(source, sink, self._client.poller)
                    await sink.drain()
            except ForwardError as error:
                self._fail(sink, error)
                return False
            if errors:
                raise errors[0]
            data = await source.receive()
        return True

    async def _half_close(self, source: Stream, sink: Stream) -> None:
        """Pass the end on, and return once the source's peer is known to have left."""
        if source.peer_has_left():
            return
        try:
            await sink.send_eof()
        except ForwardError as error:
            self._fail(sink, error)
            await trio.sleep_forever()
        pause = FIRST_LOOK
        await trio.sleep(pause)
        while (left := source.peer_has_left()) is False:
            pause = min(pause * 2, SLOWEST_LOOK)
            await trio.sleep(pause)
        if left is None:
            sink.expect_no_answer()
            await trio.sleep_forever()

    def _fail(self, stream: Stream, error: ForwardError) -> None:
        if self._failure is None:
            self._failure = ClientCut(f"the client broke off: {error}") if stream is self._client else error


async def _converse(source: Stream, sink: Stream, poller: Poller) -> list[Exception]:
    """Copy small messages from within the poller, until anything else comes. Returns a read's error."""
    errors: list[Exception] = []

    def step() -> bool:
        try:
            data = source.read()
        except Exception as error:
            errors.append(error)
            return False
        if not data:
            return data is None  # the end can be read again
        if len(data) < SMALL:
            try:
                sink.write(data)
                return sink.is_drained()
            except Exception:
                pass  # the caller's own write will meet it too
        source.unread(data)
        return False

    await source.watch(poller, step)
    return errors
