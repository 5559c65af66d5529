import contextlib
import struct
import zlib
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forward.wire import spdy

ids = st.integers(1, 2**31 - 1)


def control(kind, payload):
    return struct.pack("!HHI", 0x8003, kind, len(payload)) + payload


def data(stream_id, payload, fin):
    return struct.pack("!II", stream_id, fin << 24 | len(payload)) + payload


# Each frame's bytes, and what it means, with payload spelt out byte by byte.
frames = st.one_of(
    st.tuples(ids, st.binary(max_size=40), st.booleans()).map(
        lambda f: (data(*f), [(f[0], byte) for byte in f[1]] + [(f[0], "fin")] * f[2])
    ),
    ids.map(lambda n: (control(6, struct.pack("!I", n)), [("Ping", n)])),
    ids.map(lambda n: (control(3, struct.pack("!II", n, 5)), [("Reset", n)])),
    st.just((control(7, bytes(8)), [("GoAway",)])),
    st.tuples(st.sampled_from([2, 4, 8, 9]), st.binary(max_size=20)).map(lambda f: (control(*f), [])),
)


def meaning(frame):
    if isinstance(frame, spdy.Data):
        return [(frame.stream_id, byte) for byte in frame.payload] + [(frame.stream_id, "fin")] * frame.fin
    return [(type(frame).__name__, *frame)]


@given(st.lists(frames), st.data())
def test_frames_mean_the_same_wherever_they_are_split(sent, draw):
    wire = b"".join(encoded for encoded, _ in sent)
    cuts = sorted(draw.draw(st.lists(st.integers(0, len(wire)))))
    expected = [item for _, items in sent for item in items]
    for edges in ([0, *cuts, len(wire)], range(len(wire) + 1)):
        decoder = spdy.Decoder()
        found = [frame for start, end in pairwise(edges) for frame in decoder.feed(wire[start:end])]
        assert [item for frame in found for item in meaning(frame)] == expected


@given(st.lists(st.binary() | st.just(b"\x80\x03\x00\x06\x00\x00\x00")))
def test_garbage_yields_no_more_than_was_fed_or_a_protocol_error(chunks):
    decoder, payload = spdy.Decoder(), 0
    with contextlib.suppress(spdy.ProtocolError):
        for chunk in chunks:
            payload += sum(len(f.payload) for f in decoder.feed(chunk) if isinstance(f, spdy.Data))
    assert payload <= sum(map(len, chunks))


@pytest.mark.parametrize(
    "wire", [b"\x80\x02\x00\x06\x00\x00\x00\x04", b"\x80\x03\x00\x02\x00\xff\xff\xff", control(6, b"x")]
)
def test_other_versions_and_oversized_or_short_control_frames_are_refused_at_once(wire):
    with pytest.raises(spdy.ProtocolError):
        spdy.Decoder().feed(wire)


@given(st.lists(st.tuples(ids, st.dictionaries(st.binary(min_size=1), st.binary()))))
def test_header_blocks_inflate_in_one_context(streams):
    encoder, inflate = spdy.Encoder(), zlib.decompressobj()
    for stream_id, headers in streams:
        frame = encoder.syn_stream(stream_id, headers)
        assert frame[:18] == struct.pack("!HHIIIxx", 0x8003, 1, len(frame) - 8, stream_id, 0)
        texts = [struct.pack("!I", len(text)) + text for pair in headers.items() for text in pair]
        assert inflate.decompress(frame[18:]) == struct.pack("!I", len(headers)) + b"".join(texts)
