"""What a session has sent, kept until it is acknowledged, so that a new link can carry on where one broke."""

from collections import deque
from typing import NamedTuple

from forward.wire.relay.frames import ACK, HEADER, MAX_LENGTH, ProtocolError


class Flight(NamedTuple):
    """The frames of one write. An acknowledgement may stand first in `data`, and is not counted."""

    data: bytes
    end: int
    """The session's total of sent bytes, up to and including this flight."""
    sent_at: float
    acknowledged: int
    """The session's total of acknowledged bytes at the time when this flight was sent."""


class Ledger:
    def __init__(self) -> None:
        self.queued: list[bytes | memoryview] = []
        """Frames for the next flight."""
        self.to_resend: deque[bytes] = deque()
        self.written = self.sent = self.acknowledged = 0
        self._flights: deque[Flight] = deque()

    @property
    def backlog(self) -> int:
        return self.written - self.acknowledged

    def add(self, data: bytes | memoryview) -> None:
        self.queued.append(data)
        self.written += len(data)

    def take_flight(self, uncounted: bytes, now: float) -> bytes:
        if not self.queued:
            return uncounted
        data = b"".join((uncounted, *self.queued))
        self.queued.clear()
        self.sent = self.written
        self._flights.append(Flight(data, self.sent, now, self.acknowledged))
        return data

    def acknowledge(self, count: int) -> Flight | None:
        """Record that the peer has received `count` bytes.

        Returns the last flight that this completes, if any.
        """
        if not self.acknowledged <= count <= self.sent:
            raise ProtocolError(
                f"it counts {count} bytes, of {self.sent} sent and {self.acknowledged} acknowledged"
            )
        self.acknowledged, flight = count, None
        while self._flights and self._flights[0].end <= count:
            flight = self._flights.popleft()
        return flight

    def take_unseen(self) -> list[tuple[int, int, bytes]]:
        """Remove the frames of which the peer has seen nothing, so that the caller can add only some again.

        That is safe only between links, once the peer's greeting has been acknowledged. Each is returned as
        (kind, connection, the whole frame).
        """
        self.take_flight(b"", 0)
        flights, self._flights, unseen = self._flights, deque(), []
        self.written = self.sent = self.acknowledged
        for flight in flights:
            data, at = flight.data, 0
            while at < len(data):
                word, connection = HEADER.unpack_from(data, at)
                kind, start = word >> 24, flight.end - len(data) + at
                whole = data[at : (at := at + HEADER.size + (word & MAX_LENGTH))]
                if kind < ACK and start >= self.acknowledged:
                    unseen.append((kind, connection, whole))
                elif kind < ACK and start + len(whole) > self.acknowledged:  # the peer expects the rest
                    self.written = self.sent = start + len(whole)
                    self._flights.append(flight._replace(data=whole, end=self.sent))
        return unseen

    def rewind(self) -> None:
        """Send all that is unacknowledged again."""
        self.to_resend.clear()
        start = self.acknowledged
        for flight in self._flights:
            self.to_resend.append(flight.data[start - flight.end :])
            start = flight.end
