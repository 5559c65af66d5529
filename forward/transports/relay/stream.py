"""One connection of a session, as a stream."""

import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from forward.kube.endpoint import Endpoint
from forward.model.cuts import ClientCut, Cut, TunnelLost
from forward.model.errors import (
    ForwardError,
    NotAllowed,
    NotFound,
    Overloaded,
    Refused,
    Timeout,
    copy_error,
    printable,
)
from forward.net.poller import Registration, Step
from forward.net.stream import Data, Stream
from forward.wire.relay.frames import Cause, Reset
from forward.wire.relay.session import RelayConnection
from forward.wire.relay.windows import INITIAL_CREDIT

if TYPE_CHECKING:
    from forward.transports.relay.carrier import Carrier

log = logging.getLogger("forward")

# When closing, give up if the destination accepts no more data for this long, although the link is up.
DELIVERY_SECONDS = 60
# Extra time after the connect deadline, so that the peer can report the timeout itself. Only its report
# proves that no byte reached the destination.
TIMEOUT_GRACE = 0.5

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
    def __init__(self, carrier: "Carrier", connection: RelayConnection, name: str) -> None:
        """`name` names the other end in error messages."""
        self.connection = connection
        self.on_ending: Callable[[], None] | None = None
        """Called when the peer closes, resets or asks for a receipt, even if nobody is reading."""
        self.endpoint: Endpoint | None = None
        """The endpoint that the stream connects to. None at the end that did not open the stream."""
        self.connect_deadline = math.inf
        """The time at which the stream fails, unless the peer has confirmed the connection by then."""
        self.timeout_error: type[ForwardError] = Timeout
        """What is raised if the peer reports that the destination has not answered."""
        self._carrier, self._name = carrier, name
        self._sleepers: list[trio.lowlevel.Task] = []
        self._registered: tuple[Registration, Step] | None = None
        self._failure: ForwardError | None = None
        self._has_raised = self._is_abandoned = False
        # True once the sender has finished and may have gone. Such a sender cannot be told to retry, so the
        # connect deadline is not enforced unless the stream is abandoned.
        self._is_left_behind = False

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
        """Have `step` called whenever data arrives.

        The task that reads the link makes the calls, as the poller does for a socket.
        """
        self._settle()
        if self._unread or self._has_news():
            registration.end()
        else:
            self._registered = registration, step

    def unregister(self, registration: Registration) -> None:
        self._registered = None

    async def send_eof(self, *, maybe_closed: bool = False) -> None:
        if self.connection.peer_closed and not self.closed:
            await trio.lowlevel.checkpoint()  # as on a socket, a FIN to a closed peer is no error
            self._sent_eof = True
        else:
            await super().send_eof()

    def _write_eof(self, *, maybe_closed: bool = False) -> None:
        self._is_left_behind |= maybe_closed
        self.connection.end()
        self._carrier.flush()

    def peer_has_left(self) -> bool:
        return self.connection.peer_closed or bool(self.connection.reset)

    async def deliver(self) -> None:
        """Wait until the destination has accepted the connection, and has acknowledged all that was written.

        If the peer does not support receipts, we wait only until the peer itself has the bytes. That is also
        enough for a small upload that the peer has already acknowledged, since it fits into the destination's
        socket buffer.
        """
        connection, carrier = self.connection, self._carrier
        if connection.written > connection.delivered and not self.peer_has_left():
            self._is_left_behind = True
            if connection.written > INITIAL_CREDIT or self._awaits_ack():
                connection.ask_for_receipt()
                carrier.flush()
        while self._awaits_destination():
            await self._await_progress()
        while not (connection.is_open or connection.reset):
            await self._sleep()
        if self._awaits_ack() and not connection.awaited:
            await self._await_ack()
        has_receipt = 0 < connection.written <= connection.delivered and connection.is_ours
        if connection.reset and not (has_receipt or self._has_raised or self.closed):
            error = self._error()
            raise copy_error(error, self._loss()) if error.may_have_arrived else error
        self._is_left_behind = False

    def abandon(self) -> None:
        self._is_abandoned = True

    def close(self) -> None:
        if self.connection.is_ours and not self.connection.is_open:
            self.abort()  # cancel the OPEN, which could otherwise reach another pod much later
        elif not self.closed:
            self.connection.close()
            self._release()

    def abort(self) -> None:
        if not self.closed:
            if self._awaits_destination() and self._is_left_behind and not self._is_abandoned:
                log.warning("an upload to %s is given up%s", self._name, self._loss())
            self.connection.abort(Reset(Cause.BROKEN))
            self._release()

    def refuse(self, error: ForwardError) -> None:
        """Reset the connection, so that the peer's stream raises `error`."""
        if not self.closed:
            self.connection.abort(Reset(_CAUSES.get(type(error), Cause.BROKEN), str(error)))
            self._release()

    def accept(self) -> None:
        self.connection.confirm()
        self._carrier.flush()

    def fail(self, error: ForwardError) -> None:
        """Reset the connection, so that this stream's own reads and drains raise `error`.

        Nothing happens if the peer has already closed or reset the connection.
        """
        if not self.peer_has_left():
            self._failure = error
            self.connection.abort(Reset(Cause.BROKEN))
            self._carrier.flush()
            self.on_change()

    def check_deadline(self) -> None:
        is_waited_for = self._is_abandoned or not self._is_left_behind
        is_late = trio.current_time() > self.connect_deadline + TIMEOUT_GRACE
        if is_late and is_waited_for and not self.connection.is_open:
            fact = f"{self._carrier.name} did not confirm the connection to {self._name} in time"
            self.fail(Timeout(fact, may_have_arrived=bool(self.connection.written)))

    def before_greeting(self) -> None:
        """Fail the stream now if its frames must not be resent on the link that is being opened.

        That is so if its connect deadline has passed, or if its client broke off with frames still in
        transit.
        """
        connection = self.connection
        self.check_deadline()
        is_arriving = connection.outbox or not connection.is_open or self._awaits_ack()
        if self._is_abandoned and connection.is_ours and is_arriving:
            self.fail(ClientCut("the client broke off while the relay was out of reach"))

    def on_change(self) -> None:
        # Data and the end of the stream may arrive together, so we run at most two steps. If there is news
        # even after that, such as a refusal, nothing would trigger another step, so the task must take over.
        for may_step in (True, True, False):
            if not (self._registered and self._has_news()):
                break
            registration, step = self._registered
            if registration.has_ended or not (may_step and step()):
                self._registered = None
                registration.end()
        if self._sleepers:
            self.wake()
        if self.on_ending and (self.peer_has_left() or self.connection.awaited > self.connection.delivered):
            self.on_ending()

    def wake(self) -> None:
        while self._sleepers:
            trio.lowlevel.reschedule(self._sleepers.pop())

    async def _sleep(self) -> None:
        """Sleep until `wake` is called.

        The sleepers are kept in a list, because a `ParkingLot` for every connection would take far more
        memory.
        """
        task = trio.lowlevel.current_task()

        def abort(_raise_cancel: object) -> trio.lowlevel.Abort:
            self._sleepers.remove(task)
            return trio.lowlevel.Abort.SUCCEEDED

        self._sleepers.append(task)
        await trio.lowlevel.wait_task_rescheduled(abort)

    def _awaits_destination(self) -> bool:
        connection = self.connection
        awaits_receipt = connection.is_ours and connection.delivered < connection.awaited
        return bool(connection.outbox) or (awaits_receipt and not self.peer_has_left())

    async def _await_progress(self) -> None:
        """Wait until more is delivered, or fail the stream after `DELIVERY_SECONDS`.

        Incoming data is discarded, so that a destination that answers as it reads does not run out of credit.
        """
        connection, before = self.connection, self._progress()
        with trio.move_on_after(DELIVERY_SECONDS):
            while self._awaits_destination() and self._progress() == before:
                connection.read()
                self._settle()
                await self._sleep()
            return
        if self._carrier.is_linked and self._progress() == before:
            self.fail(Cut(f"{self._name} has read nothing for {DELIVERY_SECONDS} s"))

    def _progress(self) -> tuple[int, ...]:
        """Return a value that changes whenever delivery advances.

        The value also changes with each new link, so that an outage restarts the wait.
        """
        connection = self.connection
        return connection.delivered, sum(map(len, connection.outbox)), self._carrier.links

    def _loss(self) -> str:
        lost = self.connection.written - self.connection.delivered
        return f"; up to {lost} bytes are lost" if lost > 0 and self.connection.is_ours else ""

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
        self.closed, self.on_ending = True, None
        del self._carrier.streams[self.connection.id]
        self._carrier.flush()
        if self._registered:
            self._registered[0].end()
            self._registered = None
        self.wake()

    def _error(self) -> ForwardError:
        self._has_raised = True
        if self._failure:
            return copy_error(self._failure)
        if not (reset := self.connection.reset):
            return Cut(f"{self._name} has closed the connection")
        if not reset.message:
            return Cut(f"{self._name} reset the connection")
        kind = TunnelLost if self._carrier.has_ended and reset.cause is Cause.BROKEN else _ERRORS[reset.cause]
        if reset.cause is Cause.TIMED_OUT:
            kind = self.timeout_error
        return kind(f"{self._name}: {printable(reset.message)}")
