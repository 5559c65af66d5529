"""The part of SPDY/3.1 that port-forward uses, from the client's side."""

import struct
import zlib
from collections.abc import Mapping
from typing import NamedTuple

_HEADER = struct.Struct("!II")
_WORD = struct.Struct("!I")
_PING_FRAME = struct.Struct("!III")

_CONTROL = 0x8003_0000  # the control bit and the version; the type goes in the low half
_SYN_STREAM, _RST_STREAM, _PING, _GOAWAY = 1, 3, 6, 7
_FIN = 0x0100_0000
_LENGTH = 0x00FF_FFFF

# Real control frames are a few dozen bytes. The limit stops a broken peer from making us buffer megabytes.
MAX_CONTROL_FRAME = 64 * 1024


class ProtocolError(Exception):
    """The peer does not speak SPDY/3.1."""


class Data(NamedTuple):
    """All or part of a DATA frame. `fin` is set on the last part of a stream."""

    stream_id: int
    payload: memoryview
    fin: bool


class Ping(NamedTuple):
    id: int


class Reset(NamedTuple):
    stream_id: int


class GoAway(NamedTuple):
    pass


Frame = Data | Ping | Reset | GoAway


class Decoder:
    """Decodes frames, and returns payload uncopied as it arrives.

    Frames that a client never needs are skipped.
    """

    def __init__(self) -> None:
        self._partial = b""  # an incomplete header or control frame
        self._stream_id = 0
        self._remaining = 0  # bytes left of the current DATA frame's payload
        self._fin = False

    def feed(self, data: bytes) -> list[Frame]:
        if self._partial:
            data, self._partial = self._partial + data, b""
        frames: list[Frame] = []
        view, at, end = memoryview(data), 0, len(data)
        while at < end:
            if not self._remaining:
                if end - at < _HEADER.size:
                    break
                first, second = _HEADER.unpack_from(data, at)
                length = second & _LENGTH
                if first >> 31:
                    if first & 0xFFFF_0000 != _CONTROL or length > MAX_CONTROL_FRAME:
                        raise ProtocolError("malformed control frame")
                    if end - at < _HEADER.size + length:
                        break
                    at += _HEADER.size + length
                    if (frame := _control_frame(first & 0xFFFF, view[at - length : at])) is not None:
                        frames.append(frame)
                    continue
                at += _HEADER.size
                self._stream_id, self._remaining, self._fin = first, length, bool(second & _FIN)
            payload = view[at : at + self._remaining]
            at += len(payload)
            self._remaining -= len(payload)
            frames.append(Data(self._stream_id, payload, self._fin and not self._remaining))
        self._partial = data[at:]
        return frames


def _control_frame(kind: int, payload: memoryview) -> Frame | None:
    if kind == _GOAWAY:
        return GoAway()
    if kind not in (_PING, _RST_STREAM):
        return None
    if len(payload) < _WORD.size:
        raise ProtocolError("truncated control frame")
    (number,) = _WORD.unpack_from(payload)
    return Ping(number) if kind == _PING else Reset(number)


class Encoder:
    """Encodes the SYN_STREAM frames that open streams.

    The frames must be sent in the order in which they were made, because they share one zlib context.
    """

    def __init__(self) -> None:
        # Compression is turned off, because the headers are tiny, and zlib's defaults use 256 KiB for each
        # session.
        self._zlib = zlib.compressobj(level=0, wbits=9, memLevel=1)

    def syn_stream(self, stream_id: int, headers: Mapping[bytes, bytes]) -> bytes:
        fields = [_WORD.pack(len(text)) + text for header in headers.items() for text in header]
        block = self._zlib.compress(_WORD.pack(len(headers)) + b"".join(fields))
        payload = struct.pack("!IIxx", stream_id, 0) + block + self._zlib.flush(zlib.Z_SYNC_FLUSH)
        return _HEADER.pack(_CONTROL | _SYN_STREAM, len(payload)) + payload


def data_header(stream_id: int, length: int, *, fin: bool = False) -> bytes:
    return _HEADER.pack(stream_id, _FIN * fin | length)


def ping(ping_id: int) -> bytes:
    return _PING_FRAME.pack(_CONTROL | _PING, _WORD.size, ping_id)
