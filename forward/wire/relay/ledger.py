"""What a session has sent, kept until it is acknowledged, so that a new link can carry on where one broke."""

from collections import deque
from typing import NamedTuple

from forward.wire.relay.frames import ACK, HEADER, MAX_LENGTH, ProtocolError


class Flight(NamedTuple):
    """The frames that were sent in one write to the link.

    `data` may start with an ACK frame, whose bytes are not counted in `end`.
    """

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
        """Record that the peer has received `count` bytes of the session in total.

        Returns the latest flight that is now fully acknowledged, or None if no further flight is. Raises
        `ProtocolError` if `count` has gone down, or is more than we sent.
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
        """Remove and return the frames of which the peer has received no byte.

        The caller then adds back the frames that it still wants to send. This is safe only between links,
        after `acknowledge` has been called with the count in the peer's greeting. Each frame is returned as
        (kind, connection ID, the whole frame).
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
                elif kind < ACK and start + len(whole) > self.acknowledged:  # the peer has part of it
                    self.written = self.sent = start + len(whole)
                    self._flights.append(flight._replace(data=whole, end=self.sent))
        return unseen

    def rewind(self) -> None:
        """Queue every unacknowledged byte in `to_resend`, for a new link."""
        self.to_resend.clear()
        start = self.acknowledged
        for flight in self._flights:
            self.to_resend.append(flight.data[start - flight.end :])
            start = flight.end
