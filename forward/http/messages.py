"""An HTTP request on its way upstream, and what proxies must know about headers."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass

from forward.net.stream import REPLAY_LIMIT
from forward.wire.http1 import Header as Header
from forward.wire.http1 import Headers as Headers

# The default limit on a response body that is read into memory.
MAX_SIZE = 64 * 1024 * 1024

_IDEMPOTENT = frozenset([b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE"])
_HOP_BY_HOP = frozenset(
    [b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"upgrade", b"te"]
)
_FRAMING = frozenset([b"host", b"content-length", b"transfer-encoding"])


class Body:
    """A request's body: first `chunks`, then whatever `source` returns until it returns `b""`.

    `source` must lose no data when it is cancelled.
    """

    def __init__(self, chunks: Iterable[bytes] = (), source: Callable[[], Awaitable[bytes]] | None = None):
        self.chunks = list(chunks)
        self.size = sum(map(len, self.chunks))
        self.source = source
        self.trailers: Sequence[Header] = ()
        self.replayable = True

    @property
    def is_small(self) -> bool:
        """Whether the body is complete, and small enough to be sent in one write with the head."""
        return self.source is None and self.size <= REPLAY_LIMIT

    async def pull(self) -> bytes:
        """Get the next chunk from `source`. While the body is replayable, a copy is kept in `chunks`."""
        if self.source is None:
            return b""
        if not (chunk := await self.source()):
            self.source = None
        elif self.replayable:
            self.chunks.append(chunk)
            self.size += len(chunk)
        return chunk

    def forget(self) -> None:
        self.replayable = False
        self.chunks = []


@dataclass(slots=True)
class Request:
    method: bytes
    target: bytes
    headers: Headers
    """If there is a body, these must include `Content-Length` or `Transfer-Encoding`."""
    body: Body | None = None
    on_interim: Callable[[int, bytes, Headers], Awaitable[None]] | None = None
    """Called with the status, reason and headers of each 1xx response other than 101."""
    on_sent: Callable[[bool], None] | None = None
    """Called after each part of the request is sent, with True for the last."""
    edit_response: Callable[[Headers], Headers] | None = None
    """Changes the response's headers on their way to the client. Set by the code that picks the target."""
    before_credentials: Callable[[], None] | None = None
    """Called before sending, if the target has a token or a client certificate.

    The code that picks the target sets this, and raises from it to refuse the request.
    """

    @property
    def replayable(self) -> bool:
        return self.body is None or self.body.replayable

    @property
    def repeatable(self) -> bool:
        """Whether the request may be sent again even though the server may already have received it."""
        return self.method in _IDEMPOTENT and self.replayable

    @property
    def stays_repeatable(self) -> bool:
        """Whether the request will still be repeatable after it is sent. We keep no copy of a long body."""
        return self.repeatable and (self.body is None or self.body.is_small)

    def readdressed(self, target: bytes, headers: Headers) -> "Request":
        return Request(
            self.method,
            target,
            headers,
            self.body,
            self.on_interim,
            self.on_sent,
            before_credentials=self.before_credentials,
        )


def header(headers: Iterable[Header], name: bytes) -> bytes | None:
    """Return the first value of the header `name`, or None if it is absent. `name` must be lower case."""
    for key, value in headers:
        if key.lower() == name:
            return value
    return None


def without(headers: Iterable[Header], *names: bytes) -> Headers:
    return [item for item in headers if item[0].lower() not in names]


def end_to_end(headers: Sequence[Header], *, upgrade: bool) -> Headers:
    """Drop the hop-by-hop headers. If `upgrade` is set, a protocol upgrade is passed on."""
    kept, hop = [], []
    for item in headers:
        name = item[0].lower()
        if name in _HOP_BY_HOP:
            hop.append((name, item[1]))
        else:
            kept.append(item)
    if not hop or hop == [(b"connection", b"keep-alive")]:
        return kept
    named = _tokens(hop, b"connection")
    kept = without(kept, *(named - _FRAMING))
    if b"trailers" in _tokens(hop, b"te"):
        kept.append((b"TE", b"trailers"))
    protocol = header(hop, b"upgrade") if upgrade and b"upgrade" in named else None
    # Java offers h2c with every request. We drop that offer: it is invalid without the hop-by-hop
    # HTTP2-Settings header, and it makes /proxy fail the request.
    if protocol and protocol.lower() != b"h2c":
        kept += [(b"Connection", b"Upgrade"), (b"Upgrade", protocol)]
    return kept


def _tokens(headers: Headers, name: bytes) -> set[bytes]:
    return {token.strip() for key, value in headers if key == name for token in value.lower().split(b",")}
