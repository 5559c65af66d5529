"""Parses and writes HTTP/1.1 messages.

h11 decides what is valid, and reads chunked bodies. But a proxy that drives two h11 state machines spends
most of its time in them, and copies each body three times. So this module splits simple, valid heads itself,
only counts the bytes of a body of known length, and writes outgoing messages directly.

Requests are parsed strictly, since lenient parsing allows request smuggling. The one exception is non-ASCII
bytes in the request target. A response that h11 refuses is repaired if curl and browsers would accept it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import h11

Header = tuple[bytes, bytes]
Headers = list[Header]

_TOKEN = rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]+"
_TOKEN_BYTES = bytes(byte for byte in range(128) if re.fullmatch(_TOKEN, bytes([byte])))
_REQUEST_LINE = re.compile(rb"%s [!-~\x80-\xff]+ HTTP/1\.1" % _TOKEN)
_PLAIN_FIELDS = rb"((?:%s: [!-~][ -~]*+(?<! )\r\n)*+)\r\n" % _TOKEN
_PLAIN_REQUEST = re.compile(rb"(%s) ([!-~]+) HTTP/1\.1\r\n%s" % (_TOKEN, _PLAIN_FIELDS))
_PLAIN_RESPONSE = re.compile(rb"HTTP/1\.1 ([2-5][0-9][0-9]) ([ -~]*)\r\n%s" % _PLAIN_FIELDS)
_STATUS_AT = len(b"HTTP/1.1 ")
_HEAD_END = re.compile(rb"\n\r?\n")
_FIELD_END = re.compile(rb"\r?\n(?![ \t])")  # a line that starts with a space continues the one before
_LIKE_FRAMING = re.compile(rb"content.length|transfer.encoding", re.IGNORECASE)
# Replaces non-ASCII bytes with `?`, which h11 accepts in the request target but nowhere else in the line.
_MASK_NON_ASCII = bytes(range(128)) + b"?" * 128


class Malformed(Exception):
    """A message is not valid HTTP/1.1. The error quotes none of it, since it may hold a credential."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class NotHttp(Malformed):
    """The very first bytes are those of another protocol."""


class Truncated(Exception):
    """The connection ended in the middle of a message."""


@dataclass(slots=True)
class Head:
    headers: Headers
    method: bytes = b""
    target: bytes = b""
    status: int = 0
    reason: bytes = b""
    version: bytes = b"1.1"
    length: int | None = None
    chunked: bool = False
    keep_alive: bool = True


class Reader:
    """Parses one direction of a connection.

    For each message, call `head`, and then call `body` until it returns `b""`.
    """

    def __init__(self, *, of_requests: bool, max_head: int) -> None:
        self.pending = b""
        """The bytes that have been fed but not yet parsed."""
        self.ended = False
        self.in_body = False
        self.trailers: Headers = []
        self._of_requests, self._max_head = of_requests, max_head
        self._parser: h11.Connection | None = None  # kept only while a chunked body is read
        self._searched = 0  # how much of `pending` is known not to hold a head's end
        self._remaining: int | None = None  # body bytes left; None if the length is unknown

    @property
    def in_head(self) -> bool:
        return not self.in_body and bool(self.pending)

    def feed(self, data: bytes) -> None:
        """Add received bytes. `b""` means that the connection has ended."""
        self.pending += data
        self.ended = not data

    def head(self, *, answers_head: bool = False) -> Head | None:
        """Return the next head, or None if more bytes are needed or the connection has ended cleanly.

        Set `answers_head` when reading the response to a HEAD request, which has no body.
        """
        if not self.in_head or not (head := self._plain_head() or self._any_head()):
            return None
        if self._of_requests:
            if head.chunked and (head.length is not None or head.version < b"1.1"):
                raise Malformed("Transfer-Encoding goes with neither Content-Length nor HTTP/1.0")
            self._remaining = None if head.chunked else head.length or 0
        elif answers_head or head.status < 200 or head.status in (204, 304):
            self._remaining = 0
        else:
            self._remaining = None if head.chunked else head.length
            # Reuse the connection only if the response is either chunked or has a length, and not both.
            head.keep_alive &= head.chunked == (head.length is None)
        self.in_body, self.trailers = self._remaining != 0, []
        if not (head.chunked and self.in_body):
            self._parser = None
        return head

    def body(self) -> bytes | None:
        """Return the part of the body that has arrived, `b""` at its end, or None if more must be fed.

        Raises `Truncated` if the connection ends before the body does, and `Malformed` for an invalid chunk.
        """
        if not self.in_body:
            return b""
        if self._parser:
            return self._chunks(self._parser)
        data, self.pending = self.pending, b""
        if not data:
            if self.ended and self._remaining:
                raise Truncated
            self.in_body = not self.ended
            return None if self.in_body else b""
        if self._remaining is not None:
            if len(data) >= self._remaining:
                data, self.pending, self.in_body = data[: self._remaining], data[self._remaining :], False
            self._remaining -= len(data)
        return data

    def _plain_head(self) -> Head | None:
        """Parse the head without h11, if it is complete, ASCII, normally spaced and clearly framed.

        Otherwise return None and consume nothing, so that h11 can parse it.
        """
        grammar = _PLAIN_REQUEST if self._of_requests else _PLAIN_RESPONSE
        if self._searched or not (match := grammar.match(self.pending, 0, self._max_head)):
            return None
        first, second, fields = match.groups()
        headers = [line.partition(b": ")[::2] for line in fields.splitlines()]
        head = (
            Head(headers, first, second) if self._of_requests else Head(headers, b"", b"", int(first), second)
        )
        hosts = 0
        for name, value in headers:
            name = name.lower()
            if name == b"content-length":
                if head.length is not None or not value.isdigit() or len(value) > 18:
                    return None
                head.length = int(value)
            elif name == b"host":
                hosts += 1
            elif name == b"connection":
                head.keep_alive &= b"close" not in value.lower()
            elif name == b"transfer-encoding":
                return None
        if self._of_requests and hosts != 1:
            return None
        self.pending = self.pending[match.end() :]
        return head

    def _any_head(self) -> Head | None:
        if (text := self._take_head()) is None:
            return None
        if self._of_requests:
            line, newline, fields = text.partition(b"\n")
            head = self._parse_head(line.translate(_MASK_NON_ASCII) + newline + fields)
            head.target = line.split(b" ")[1]
            return head
        with suppress(Malformed):
            return self._parse_head(text)
        mended, has_clear_end = _mend_response(text)
        head = self._parse_head(mended)
        # If the repair may have changed where the body ends, do not reuse the connection. The rest of this
        # body could be mistaken for the next response.
        head.keep_alive &= has_clear_end
        return head

    def _take_head(self) -> bytes | None:
        if self._of_requests:
            self.pending = self.pending.lstrip(b"\r\n")  # some clients send an extra CRLF after a body
        if not self.pending:
            return None
        # Another protocol, such as a TLS handshake, might never send the blank line that ends a head.
        if self._of_requests and self.pending[0] <= ord(" "):
            raise NotHttp("illegal request line")
        if not (self._of_requests or b"HTTP/".startswith(self.pending[:5])):
            raise NotHttp("illegal status line")
        if end := _HEAD_END.search(self.pending, self._searched, self._max_head):
            text, self.pending, self._searched = self.pending[: end.end()], self.pending[end.end() :], 0
            return text
        if len(self.pending) >= self._max_head:
            raise self._too_large()
        if self.ended:
            raise Truncated
        self._searched = max(len(self.pending) - len(b"\n\r"), 0)
        return None

    def _parse_head(self, text: bytes) -> Head:
        self._parser = h11.Connection(h11.SERVER if self._of_requests else h11.CLIENT, self._max_head)
        if not self._of_requests and text[_STATUS_AT:].startswith(b"1"):
            # h11 accepts a 1xx response only after a request, so we give it a dummy request. Other responses
            # need none.
            self._parser.send(
                h11.Request(method="GET", target="/", headers=[("Host", "_"), ("Upgrade", "_")])
            )
        body, self.pending = self.pending, text
        try:
            event = self._next_event()
        finally:
            self.pending = body
        assert isinstance(event, h11.Request | h11.Response | h11.InformationalResponse)
        return _describe(event)

    def _chunks(self, parser: h11.Connection) -> bytes | None:
        parts: list[bytes] = []
        while isinstance(event := self._next_event(may_wait=bool(parts)), h11.Data):
            parts.append(event.data)
        if isinstance(event, h11.EndOfMessage):
            self.trailers, self.in_body = event.headers.raw_items(), False
            self._parser, self.pending = None, parser.trailing_data[0]
        return b"".join(parts) if parts or not self.in_body else None

    def _next_event(self, *, may_wait: bool = False) -> object:
        assert self._parser
        if self.pending:
            self._parser.receive_data(self.pending)
            self.pending = b""
        try:
            event = self._parser.next_event()
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise self._too_large() from None
            what = re.split(r"(?<!Encoding):|bytearray|b'", str(error))[0].strip()
            raise Malformed(what, error.error_status_hint) from None
        if event is h11.NEED_DATA and self.ended and not may_wait:
            raise Truncated
        return event

    def _too_large(self) -> Malformed:
        return Malformed(f"its head is over {self._max_head // 1024} KiB", 431)


def _mend_response(text: bytes) -> tuple[bytes, bool]:
    """Repair the faults in a response head that clients tolerate.

    Spaces before a colon are removed, and so are headers with an invalid name, the transfer coding `identity`
    and repeated codings. Returns the new head, and whether we can still be sure where the body ends.
    """
    status_line, *fields = _FIELD_END.split(text.rstrip(b"\r\n"))
    lines, codings, has_clear_end = [status_line], [], True
    for field in fields:
        written, colon, value = field.partition(b":")
        name = written.rstrip(b" \t")
        is_token = bool(re.fullmatch(_TOKEN, name))
        if _LIKE_FRAMING.search(name) and not (is_token and name == written):
            has_clear_end = False
        if not colon:
            # A line with no colon is not a header. The server may have left out the blank line, so that this
            # is the start of the body. Dropping the line would corrupt the body, so we keep it, and h11 then
            # rejects the response.
            lines.append(field)
        elif name.lower() == b"transfer-encoding":
            codings += [coding.strip().lower() for coding in value.split(b",")]
        elif is_token:
            lines.append(name + colon + value)
    if real := [coding for coding in dict.fromkeys(codings) if coding not in (b"", b"identity")]:
        lines.append(b"Transfer-Encoding: " + b", ".join(real))
    elif codings:
        has_clear_end = False
    return b"\r\n".join([*lines, b"\r\n"]), has_clear_end


def _describe(event: h11.Request | h11.Response | h11.InformationalResponse) -> Head:
    """Convert an h11 event. h11 has checked that a length is one number, and that any coding is chunked."""
    head = Head(
        event.headers.raw_items(), version=event.http_version, keep_alive=event.http_version == b"1.1"
    )
    if isinstance(event, h11.Request):
        head.method, head.target = event.method, event.target
    else:
        head.status, head.reason = event.status_code, event.reason
    for name, value in head.headers:
        name = name.lower()
        if name == b"content-length":
            head.length = int(value)
        elif name == b"transfer-encoding":
            head.chunked = True
        elif name == b"connection" and b"close" in value.lower():
            head.keep_alive = False
    return head


class BodyWriter:
    """Frames a body as its headers specify, and raises `Malformed` if its length does not match them."""

    def __init__(self, headers: Sequence[Header]) -> None:
        framings = [item for item in headers if item[0].lower() in (b"content-length", b"transfer-encoding")]
        name, value = framings[0] if framings else (b"content-length", b"0")
        self._chunked = name.lower() == b"transfer-encoding"
        if len(framings) > 1 or not (value.lower() == b"chunked" if self._chunked else value.isdigit()):
            raise Malformed("it needs one Content-Length, or Transfer-Encoding: chunked")
        self._remaining = 0 if self._chunked else int(value)

    def data(self, data: bytes) -> bytes:
        if self._chunked:
            return chunk(data)
        self._remaining -= len(data)
        if self._remaining < 0:
            raise Malformed("its body is longer than its Content-Length")
        return data

    def end(self, trailers: Sequence[Header]) -> bytes:
        if self._remaining:
            raise Malformed("its body is shorter than its Content-Length")
        return last_chunk(trailers) if self._chunked else b""


def request_head(method: bytes, target: bytes, headers: Sequence[Header]) -> bytes:
    if not _REQUEST_LINE.fullmatch(line := b"%s %s HTTP/1.1" % (method, target)):
        raise Malformed("its method or path holds a character that HTTP does not allow there")
    return _lines(line, headers)


def response_head(status: int, reason: bytes, headers: Sequence[Header]) -> bytes:
    return _lines(b"HTTP/1.1 %d %s" % (status, reason), headers)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data) if data else b""


def last_chunk(trailers: Sequence[Header]) -> bytes:
    return _lines(b"0", trailers)


def _lines(first: bytes, headers: Sequence[Header]) -> bytes:
    """Join a first line and headers, and check that no piece contains a line break and all names are valid.

    Checking the joined text once is faster than checking each piece.
    """
    text = b"\r\n".join([first, *map(b": ".join, headers), b"\r\n"])
    names = [name for name, _ in headers]
    has_stray_byte = len(text) - len(text.translate(None, b"\r\n\0")) != 2 * len(headers) + 4
    if has_stray_byte or not all(names) or b"".join(names).translate(None, _TOKEN_BYTES):
        raise Malformed("its headers hold a character that HTTP does not allow there")
    return text
