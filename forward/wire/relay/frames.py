"""The frames that follow the greetings."""

import math
import struct
from enum import IntEnum
from typing import NamedTuple

HEADER = struct.Struct("!II")  # kind (1 byte), length (3 bytes), connection ID (4 bytes)
AMOUNT = struct.Struct("!I")
COUNT = struct.Struct("!Q")
_DESTINATION = struct.Struct("!HI")  # the port, and milliseconds in which to connect; then the host

MAX_LENGTH = 0xFF_FFFF
# The longest payload of any frame other than DATA.
MAX_CONTROL_LENGTH = 512

# The kinds of frame. They are plain integers, because an enum member takes several times as long to look up.
DATA, OPEN, OPENED, END, CLOSE, RESET, CREDIT, BLOCKED, RETURN, DRAINING, GOODBYE = range(11)
# These two are sent only if both ends support the feature `receipts`.
AWAIT, RECEIPT = 11, 12
# ACK and PING belong to one link, not to the session. So they are left out of the session's byte count, and
# are not resent on a new link.
ACK, PING = 0x80, 0x81


class ProtocolError(Exception):
    """The peer broke the protocol."""


class Cause(IntEnum):
    """Why a connection was reset. Every cause except BROKEN means that the connection never opened."""

    BROKEN = 0
    NOT_ALLOWED = 1
    NO_SUCH_NAME = 2
    REFUSED = 3
    TIMED_OUT = 4
    OVERLOADED = 5


class Reset(NamedTuple):
    cause: Cause
    message: str = ""

    def encode(self) -> bytes:
        return bytes([self.cause]) + self.message.encode(errors="replace")[: MAX_CONTROL_LENGTH - 1]

    @classmethod
    def decode(cls, payload: bytes) -> "Reset":
        if not payload:
            raise ProtocolError("a reset has no cause")
        # Unknown causes come from newer peers.
        cause = Cause(payload[0]) if payload[0] <= max(Cause) else Cause.BROKEN
        return cls(cause, payload[1:].decode(errors="replace"))


class Destination(NamedTuple):
    host: str
    """A name or an address."""
    port: int
    timeout: float
    """The seconds in which to connect."""

    def encode(self) -> bytes:
        return _DESTINATION.pack(self.port, round(self.timeout * 1000)) + self.host.encode("ascii")

    @classmethod
    def decode(cls, payload: bytes) -> "Destination":
        port, milliseconds = unpack(_DESTINATION, payload[: _DESTINATION.size])
        return cls(payload[_DESTINATION.size :].decode("ascii", errors="replace"), port, milliseconds / 1000)


def frame(kind: int, connection: int = 0, payload: bytes = b"") -> bytes:
    return HEADER.pack(kind << 24 | len(payload), connection) + payload


def unpack(layout: struct.Struct, payload: bytes) -> tuple[int, ...]:
    if len(payload) != layout.size:
        raise ProtocolError("a frame has the wrong length")
    return layout.unpack(payload)


class Decoder:
    """Decodes frames, and returns a DATA payload in pieces as it arrives.

    `count` is how many bytes of the session have been received, and so need not be resent on a new link.
    """

    def __init__(self) -> None:
        self.count = 0
        self.has_held_frames = False
        """Whether `feed` stopped at `max_control_frames`. The frames left over are not in `count` yet."""
        self.stops_at_open = self.has_stopped = False
        """With `stops_at_open`, `feed` stops before the next OPEN, without counting it, and sets
        `has_stopped`.
        """
        self._partial = b""  # an incomplete header or control frame, or the frames left over
        self._connection = 0
        self._remaining = 0  # bytes left of the current DATA frame's payload

    def change_link(self) -> None:
        """Prepare for a new link, on which the peer resumes sending from byte `count` of the session.

        That position may be in the middle of a DATA frame.
        """
        self._partial, self.has_held_frames = b"", False
        self.stops_at_open = self.has_stopped = False

    def feed(self, data: bytes, max_control_frames: float = math.inf) -> list[tuple[int, int, bytes]]:
        """Decode `data`, and return a (kind, connection ID, payload) tuple for each frame.

        Each payload is a copy, because a view would keep all of `data` alive. Raises `ProtocolError` if a
        control frame is too long.
        """
        if self._partial:
            data = self._partial + data
        frames: list[tuple[int, int, bytes]] = []
        at = uncounted = control_frames = 0
        while at < len(data):
            if self._remaining:
                payload = data[at : at + self._remaining]
                at += len(payload)
                self._remaining -= len(payload)
                frames.append((DATA, self._connection, payload))
                continue
            if (start := at + HEADER.size) > len(data):
                break
            word, connection = HEADER.unpack_from(data, at)
            kind, length = word >> 24, word & MAX_LENGTH
            if kind == DATA:
                at, self._connection, self._remaining = start, connection, length
                continue
            if kind == OPEN and self.stops_at_open:
                self.has_stopped = True
                break
            if length > MAX_CONTROL_LENGTH:
                raise ProtocolError("a frame is too long")
            if start + length > len(data):
                break
            at = start + length
            frames.append((kind, connection, data[start:at]))
            if kind >= ACK:
                uncounted += HEADER.size + length
            if (control_frames := control_frames + 1) >= max_control_frames:
                break
        self.has_held_frames = control_frames >= max_control_frames
        self.count += at - uncounted
        self._partial = data[at:]
        return frames
