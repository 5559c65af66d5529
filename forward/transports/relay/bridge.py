"""Joins a connection that the peer has opened to the connection's destination.

A bridge dials the destination, copies bytes both ways, and sees that the upload is delivered.
"""

from collections.abc import Awaitable, Callable

import trio

from forward.model.cuts import Cut
from forward.model.errors import ForwardError, printable
from forward.net.pump import pump
from forward.transports.relay.carrier import Carrier
from forward.transports.relay.destination import DestinationStream, polling_pauses
from forward.transports.relay.stream import DELIVERY_SECONDS, RelayStream

# After a connection is cut, the bytes that had already arrived get this long to reach the other side.
RESET_SECONDS = 0.25


class Bridge:
    """One connection and its destination. The owner runs `run`, and calls `tick` every second."""

    def __init__(self, carrier: Carrier, client: RelayStream, nursery: trio.Nursery) -> None:
        self.carrier, self.client = carrier, client
        self.destination: DestinationStream | None = None
        self._nursery = nursery
        self._scope = trio.CancelScope()
        self._failure: ForwardError | None = None
        self._is_reporting = False
        self._delivered_at_tick = self._still_ticks = 0

    @property
    def lost(self) -> int:
        """After a failure, how many bytes of a finished upload never reached the destination."""
        connection = self.client.connection
        if not (self.destination and (connection.peer_ended or connection.awaited)):
            return 0
        return max(connection.arrived, connection.awaited) - self.destination.delivered()

    async def run(self, dial: Callable[[], Awaitable[DestinationStream]]) -> None:
        """Dial, and copy bytes until the connection ends. The caller passes any error on to the client."""
        with self._scope:
            self.client.on_ending = self._on_ending
            self.client.on_change()
            self.destination = await dial()
            self.client.accept()
            await pump(self.client, self.destination)
            return
        assert self._failure
        raise self._failure

    def cut(self, error: ForwardError) -> None:
        if self._failure:
            return
        self._failure = error
        if self.destination:
            self._scope.relative_deadline = RESET_SECONDS
        else:
            self._scope.cancel()

    def tick(self) -> None:
        """Cut the connection if its client has left and the destination has stopped reading the upload."""
        if not self.destination:
            return
        self.destination.tick()
        if self.client.peer_has_left():
            before, self._delivered_at_tick = self._delivered_at_tick, self.destination.delivered()
            self._still_ticks = self._still_ticks + 1 if before == self._delivered_at_tick else 0
            if self._still_ticks > DELIVERY_SECONDS:
                self.cut(Cut(f"the destination has read nothing for {DELIVERY_SECONDS} s"))

    def _on_ending(self) -> None:
        """Handle the two ways in which a client ends its upload: a reset, or a request for a receipt.

        A *receipt* tells the client how many bytes the destination has acknowledged. The task that copies the
        bytes may be blocked on a destination that does not read, so both events are handled here instead.
        """
        connection = self.client.connection
        if reset := connection.reset:
            # The end of a session resets its connections, but an upload that was complete by then goes on.
            if not (self.carrier.has_ended and connection.peer_ended):
                self.cut(Cut(printable(reset.message) or "the client broke off"))
        elif not (connection.peer_closed or self._is_reporting):
            self._is_reporting = True
            self._nursery.start_soon(self._give_receipts)

    async def _give_receipts(self) -> None:
        connection = self.client.connection
        for pause in polling_pauses():
            await trio.sleep(pause)
            if destination := self.destination:
                try:
                    is_over = not destination.closed and destination.has_stopped_reading()
                except Cut as error:
                    self.cut(error)
                    return
                connection.give_receipt(connection.awaited if is_over else destination.delivered())
                self.carrier.flush()
            if self.client.peer_has_left() or connection.delivered >= connection.awaited:
                break
        self._is_reporting = False
