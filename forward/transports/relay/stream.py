"""One connection of a session, as a stream."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from forward.model.errors import (
    Cut,
    ForwardError,
    NotAllowed,
    NotFound,
    Overloaded,
    Refused,
    Timeout,
    TunnelLost,
    printable,
)
from forward.net.poller import Registration, Step
from forward.net.stream import Data, Stream
from forward.wire.relay.frames import Cause, Reset
from forward.wire.relay.session import Connection

if TYPE_CHECKING:
    from forward.transports.relay.carrier import Carrier

# On closing: how long the peer may take none of what is left to deliver, while there is a link to it.
DELIVERY_SECONDS = 60

_ERRORS: dict[Cause, type[ForwardError]] = {
    Cause.BROKEN: Cut,
    Cause.NOT_ALLOWED: NotAllowed,
    Cause.NO_SUCH_NAME: NotFound,
    Cause.REFUSED: Refused,
    Cause.TIMED_OUT: Timeout,
    Cause.OVERLOADED: Overloaded,
}
_CAUSES = {kind: cause for cause, kind in _ERRORS.items()}


class RelayStream(Stream):
    def __init__(self, carrier: "Carrier", connection: Connection, name: str) -> None:
        """`name` is the other end's, for messages."""
        self.connection = connection
        self.on_peer_gone: Callable[[], None] | None = None
        """Called once the peer has closed or reset it, even while nobody reads."""
        self._carrier, self._name = carrier, name
        self._sleepers: list[trio.lowlevel.Task] = []
        self._registered: tuple[Registration, Step] | None = None
        self._has_raised = False

    @property
    def is_expiring(self) -> bool:
        return self._carrier.session.peer_is_draining

    def _read(self) -> bytes | None:
        self._check_open()
        connection = self.connection
        data = connection.read()
        self._carrier.flush()
        if data:
            return data
        if connection.peer_ended:
            return b""
        if connection.reset:
            raise self._error()
        return None

    async def _readable(self) -> None:
        self._check_open()
        self._settle()
        if self._has_news():
            await trio.lowlevel.checkpoint()
        else:
            await self._sleep()

    def write(self, data: Data) -> None:
        self._check_open()
        self.connection.write(memoryview(data) if isinstance(data, bytearray) else data)
        self._carrier.flush_message(self.connection.id, len(data))

    async def drain(self) -> None:
        while self.connection.outbox:
            await self._sleep()
        self._check_open()
        if self.connection.reset or self.connection.peer_closed:
            raise self._error()

    def is_drained(self) -> bool:
        connection = self.connection
        return not (connection.outbox or connection.reset or connection.peer_closed)

    def register(self, registration: Registration, step: Step) -> None:
        """The link's reader runs the step, as the poller would for a socket."""
        self._settle()
        if self._unread or self._has_news():
            registration.end()
        else:
            self._registered = registration, step

    async def send_eof(self, *, maybe_closed: bool = False) -> None:
        if self.connection.peer_closed and not self.closed:
            await trio.lowlevel.checkpoint()  # as on a socket, only data makes a closed peer object
            self._sent_eof = True
        else:
            await super().send_eof()

    def write_eof(self, *, maybe_closed: bool = False) -> None:
        self.connection.end()
        self._carrier.flush()

    def peer_has_left(self) -> bool:
        return self.connection.peer_closed or bool(self.connection.reset)

    async def deliver(self) -> None:
        """Wait until the destination has taken the connection, and the peer all that was written."""
        connection = self.connection
        while connection.outbox:
            await self._send_outbox()
        while not (connection.is_open or connection.reset):
            await self._sleep()
        if self._awaits_ack():
            await self._await_ack()
        if connection.reset and not (self._has_raised or self.closed):
            raise self._error()

    def close(self) -> None:
        if not self.closed:
            self.connection.close()
            self._release()

    def abort(self) -> None:
        if not self.closed:
            self.connection.abort(Reset(Cause.BROKEN))
            self._release()

    def refuse(self, error: ForwardError) -> None:
        """Reset it, so that the peer raises `error`."""
        if not self.closed:
            self.connection.abort(Reset(_CAUSES.get(type(error), Cause.BROKEN), str(error)))
            self._release()

    def accept(self) -> None:
        self.connection.confirm()
        self._carrier.flush()

    def on_change(self) -> None:
        if self._registered and self._has_news():
            registration, step = self._registered
            # No more will arrive to call the step for an end that came together with data.
            if registration.has_ended or not step() or self._has_news():
                self._registered = None
                registration.end()
        if self._sleepers:
            self.wake()
        if self.on_peer_gone and self.peer_has_left():
            self.on_peer_gone()

    def wake(self) -> None:
        while self._sleepers:
            trio.lowlevel.reschedule(self._sleepers.pop())

    async def _sleep(self) -> None:
        """Until anything changes. A list is far smaller than a `ParkingLot`, and each connection has one."""
        task = trio.lowlevel.current_task()

        def abort(_raise_cancel: object) -> trio.lowlevel.Abort:
            self._sleepers.remove(task)
            return trio.lowlevel.Abort.SUCCEEDED

        self._sleepers.append(task)
        await trio.lowlevel.wait_task_rescheduled(abort)

    async def _send_outbox(self) -> None:
        """Wait until some has left. A peer that answers as it reads must not run out of credit meanwhile."""
        outbox = self.connection.outbox
        first = outbox[0]
        with trio.move_on_after(DELIVERY_SECONDS) as wait:
            while outbox and outbox[0] is first:
                self.connection.read()
                self._settle()
                await self._sleep()
        if wait.cancelled_caught and self._carrier.is_linked:
            raise Cut(f"{self._name} did not read the rest for {DELIVERY_SECONDS} s")

    async def _await_ack(self) -> None:
        carrier = self._carrier
        carrier.session.ask_for_ack()
        carrier.flush()
        carrier.awaiting_ack.add(self)
        try:
            while self._awaits_ack():
                await self._sleep()
        finally:
            carrier.awaiting_ack.discard(self)

    def _awaits_ack(self) -> bool:
        return self._carrier.session.acknowledged < self.connection.sent_until and not self.peer_has_left()

    def _settle(self) -> None:
        self.connection.settle()
        self._carrier.flush()

    def _has_news(self) -> bool:
        connection = self.connection
        return connection.has_unread or connection.peer_ended or bool(connection.reset)

    def _check_open(self) -> None:
        if self.closed:
            raise trio.ClosedResourceError("the stream is closed")

    def _release(self) -> None:
        self.closed, self.on_peer_gone = True, None
        del self._carrier.streams[self.connection.id]
        self._carrier.flush()
        if self._registered:
            self._registered[0].end()
            self._registered = None
        self.wake()

    def _error(self) -> ForwardError:
        self._has_raised = True
        if not (reset := self.connection.reset):
            return Cut(f"{self._name} has closed the connection")
        if not reset.message:
            return Cut(f"{self._name} reset the connection")
        kind = TunnelLost if self._carrier.has_ended and reset.cause is Cause.BROKEN else _ERRORS[reset.cause]
        return kind(f"{self._name}: {printable(reset.message)}")
