"""Our framing against h11's own state machine, which shares only the parser of heads with it."""

import contextlib
from itertools import pairwise

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forward.wire.http1 import BodyWriter, Malformed, Reader, Truncated, request_head, response_head

bodies = st.lists(st.binary(min_size=1, max_size=30), max_size=4)
messages = st.tuples(bodies, st.booleans(), st.sampled_from([[], [(b"X-Sum", b"1")]]))


def encode(first_line, parts, chunked, trailers):
    """By hand, so that it owes nothing to the code under test."""
    if not chunked:
        return first_line + b"Content-Length: %d\r\n\r\n" % len(b"".join(parts)) + b"".join(parts)
    chunks = b"".join(b"%X\r\n%s\r\n" % (len(part), part) for part in parts)
    fields = b"".join(b"%s: %s\r\n" % field for field in trailers)
    return first_line + b"Transfer-Encoding: Chunked\r\n\r\n" + chunks + b"0\r\n" + fields + b"\r\n"


def read(pieces, of_requests, **options):
    """Each whole message as its head, body and trailers."""
    reader, whole, head, body = Reader(of_requests=of_requests, max_head=1024), [], None, b""
    for piece in [*filter(None, pieces), b""]:
        reader.feed(piece)
        while head := head or reader.head(**options):
            while data := reader.body():
                body += data
            if data is None:
                break
            whole.append((head, body, reader.trailers))
            head, body = None, b""
    return whole


def first_line(of_requests):
    return b"PUT / HTTP/1.1\r\nHost: x\r\n" if of_requests else b"HTTP/1.1 200 OK\r\n"


@given(st.lists(messages), st.booleans(), st.data())
def test_messages_in_a_row_read_the_same_wherever_they_are_split(sent, of_requests, draw):
    wire = b"".join(encode(first_line(of_requests), *message) for message in sent)
    cuts = sorted(draw.draw(st.lists(st.integers(0, len(wire)))))
    for edges in ([0, *cuts, len(wire)], range(len(wire) + 1)):
        found = read([wire[start:end] for start, end in pairwise(edges)], of_requests)
        assert [(body, trailers) for _, body, trailers in found] == [
            (b"".join(parts), trailers if chunked else []) for parts, chunked, trailers in sent
        ]


@given(messages, st.booleans())
def test_a_message_cut_anywhere_is_never_whole(message, of_requests):
    wire = encode(first_line(of_requests), *message)
    for end in range(1, len(wire)):
        with pytest.raises(Truncated):
            read([wire[:end]], of_requests)


@given(st.lists(st.binary() | st.sampled_from([first_line(True), first_line(False), b"\r\n"])), st.booleans())
def test_garbage_gives_no_more_than_was_fed_or_one_of_two_errors(pieces, of_requests):
    with contextlib.suppress(Malformed, Truncated):
        assert sum(len(body) for _, body, _ in read(pieces, of_requests)) <= len(b"".join(pieces))


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        (b"Content-Length: 1\r\nTransfer-Encoding: chunked", 400),
        (b"Content-Length: 1\r\nContent-Length: 2", 400),
        (b"Content-Length: +1", 400),
        (b"Transfer-Encoding: gzip, chunked", 501),
        (b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked", 501),
        (b"Transfer-Encoding: identity\r\nContent-Length: 1", 501),
        (b"Cache Control: secret", 400),
        (b"Authorization : secret", 400),
        (b"Cookie: " + b"secret" * 200, 431),
    ],
)
def test_a_doubtful_request_is_refused_without_being_quoted(fields, status):
    with pytest.raises(Malformed) as raised:
        read([first_line(True) + fields + b"\r\n\r\n"], True)
    assert raised.value.status == status
    assert "secret" not in str(raised.value)


def test_some_responses_have_no_body_and_one_with_no_length_ends_with_its_connection():
    statuses = (100, 103, 204, 304)
    wire = b"".join(b"HTTP/1.1 %d X\r\nContent-Length: 5\r\n\r\n" % status for status in statuses)
    *empty, (last, body, _) = read([wire, first_line(False) + b"\r\nto the", b" end"], False)
    assert [(head.status, body) for head, body, _ in empty] == [(s, b"") for s in statuses]
    assert (body, last.keep_alive) == (b"to the end", False)
    [(head, body, _)] = read([first_line(False) + b"Content-Length: 5\r\n\r\n"], False, answers_head=True)
    assert (head.length, body, head.keep_alive) == (5, b"", True)


@given(messages)
def test_h11_reads_what_we_write(message):
    parts, chunked, trailers = message
    framing = (
        (b"Transfer-Encoding", b"chunked") if chunked else (b"Content-Length", b"%d" % len(b"".join(parts)))
    )
    writer, parser = BodyWriter([framing]), h11.Connection(h11.SERVER)
    head = request_head(b"PUT", b"/a%2Fb?c", [(b"Host", b"x"), framing])
    parser.receive_data(head + b"".join(map(writer.data, [b"", *parts])) + writer.end(trailers))
    request, *data, end = iter(parser.next_event, h11.NEED_DATA)
    assert request.target == b"/a%2Fb?c"
    assert b"".join(event.data for event in data) == b"".join(parts)
    assert end.headers.raw_items() == (trailers if chunked else [])


pieces = st.lists(
    st.sampled_from([b"a", b" ", b":", b": ", b"\r\n", b"\n", b"\r", b"\0", b"\r\nb: c"]), max_size=3
)


@given(st.lists(pieces.map(b"".join), min_size=4, max_size=4), st.integers(0, 3))
def test_no_piece_of_a_head_can_pass_for_another(texts, which):
    method, target, name, value = (text if index == which else b"a" for index, text in enumerate(texts))
    with contextlib.suppress(Malformed):
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(request_head(method, target, [(b"Host", b"x"), (name, value)]))
        request = parser.next_event()
        assert (request.method, request.target) == (method, target)
        assert request.headers.raw_items() == [(b"Host", b"x"), (name, value.strip())]


names = st.sampled_from([b"Host", b"content-length", b"Connection", b"Transfer-Encoding", b"X", b"X ", b""])
values = st.sampled_from(
    [b"0", b"1", b"1, 1", b"a: b", b"Close", b"chunked", b"", b" 1", b"1\t", b"\xe9", b"a\n b"]
)
colons = st.sampled_from([b": "] * 5 + [b":"])


@settings(max_examples=20 * settings.default.max_examples)
@given(st.booleans(), st.lists(st.tuples(names, colons, values), max_size=3), st.booleans())
def test_a_plain_head_reads_exactly_as_h11_reads_it(of_requests, fields, with_host):
    start = first_line(of_requests) if with_host else first_line(of_requests).partition(b"\n")[0] + b"\n"
    wire = start + b"".join(b"".join(field) + b"\r\n" for field in fields) + b"\r\nx"

    def outcome(*pieces):
        reader = Reader(of_requests=of_requests, max_head=1024)
        try:
            return (
                [(reader.feed(piece), reader.head())[1] for piece in pieces][-1],
                reader.in_body,
                reader.pending,
            )
        except Malformed as error:
            return str(error)

    assert outcome(wire) == outcome(wire[:10], wire[10:])  # a head that comes in pieces goes to h11


def test_a_body_must_have_its_stated_length_and_a_reason_one_line():
    for step in (lambda writer: writer.data(b"abc"), lambda writer: writer.end([])):
        with pytest.raises(Malformed, match="Content-Length"):
            step(BodyWriter([(b"Content-Length", b"2")]))
    with pytest.raises(Malformed):
        response_head(200, b"OK\r\nSet-Cookie: a", [])


def whole_and_bytewise(wire, of_requests):
    whole = read([wire], of_requests)
    assert read([wire[at : at + 1] for at in range(len(wire))], of_requests) == whole
    return whole


@given(
    st.text(st.characters(min_codepoint=0x21, codec="utf-8", exclude_characters="\x7f"), max_size=20),
    messages,
)
def test_raw_utf8_in_a_target_is_passed_on_as_it_is(path, message):
    line = b"PUT /%s HTTP/1.1\r\n" % path.encode()
    [(head, body, _)] = whole_and_bytewise(encode(line + b"Host: x\r\n", *message), True)
    assert request_head(head.method, head.target, []) == line + b"\r\n"
    assert body == b"".join(message[0])


@pytest.mark.parametrize(
    "line", ["GÉT / HTTP/1.1", "GET / HTTP/1.é", "GET /é é HTTP/1.1", "GET /é\r HTTP/1.1"]
)
def test_nothing_else_in_a_request_line_is_let_through(line):
    with pytest.raises(Malformed):
        read([line.encode() + b"\r\nHost: x\r\n\r\n"], True)


@pytest.mark.parametrize(
    ("fields", "is_reused"),
    [(b"X \t: a : b\r\nContent-Length: 7", True), (b"X: a : b\r\nContent-Length : 7", False)],
)
def test_space_before_a_responses_colon_is_dropped(fields, is_reused):
    [(head, body, _)] = whole_and_bytewise(first_line(False) + fields + b"\r\n\r\n\nY : z\n", False)
    assert head.headers == [(b"X", b"a : b"), (b"Content-Length", b"7")]
    assert (body, head.keep_alive) == (b"\nY : z\n", is_reused)


@given(messages, st.lists(st.sampled_from([b"A B: c", b"A/B: c\r\n d", b"\xe9: c", b": c"]), min_size=1))
def test_a_response_reads_as_if_its_misnamed_headers_were_not_there(message, misnamed):
    sloppy = encode(first_line(False) + b"".join(field + b"\r\n" for field in misnamed), *message)
    [(head, body, _), _] = whole_and_bytewise(sloppy * 2, False)
    assert (len(head.headers), head.keep_alive, body) == (1, True, b"".join(message[0]))


@pytest.mark.parametrize("field", [b"Transfer-Encoding: identity", b"Transfer Encoding: chunked"])
def test_a_connection_is_not_reused_after_a_response_whose_end_is_in_doubt(field):
    [(head, body, _)] = read([first_line(False) + field + b"\r\nContent-Length: 2\r\n\r\nab"], False)
    assert (body, head.keep_alive) == (b"ab", False)


def test_a_tls_handshake_is_refused_at_its_first_byte():
    reader = Reader(of_requests=True, max_head=1024)
    reader.feed(b"\x16")
    with pytest.raises(Malformed):
        reader.head()
