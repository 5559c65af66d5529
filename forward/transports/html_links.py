"""Removes the /proxy path prefix that the apiserver adds to the links in an HTML page."""

import zlib
from collections.abc import Callable

from forward.http.client import ClientResponse
from forward.http.messages import header, without
from forward.model.cuts import Cut
from forward.net.stream import SLICE

# The apiserver rewrites a page only in these encodings. The values are zlib's `wbits` for each.
_COMPRESSED = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": -zlib.MAX_WBITS}

Read = Callable[[], bytes | None]
"""Returns the next part of a body, `b""` at the body's end, or None if nothing more has arrived yet."""


def restore_links(response: ClientResponse, prefix: bytes) -> None:
    """If the response is a page that the apiserver has rewritten, take `prefix` out of its links."""
    media_type = (header(response.headers, b"content-type") or b"").partition(b";")[0].strip()
    encoding = header(response.headers, b"content-encoding")
    if media_type != b"text/html" or (encoding and encoding not in _COMPRESSED) or not response.has_body:
        return
    read = Inflater(response.read_raw, _COMPRESSED[encoding]).read if encoding else response.read_raw
    # The apiserver rewrites every attribute with double quotes, so each prefixed link starts with `="`.
    response.body_filter = Replacer(read, b'="' + prefix + b"/", b'="/').read
    response.headers = without(response.headers, b"content-length", b"content-encoding")
    response.is_sized = False


class Inflater:
    """Decompresses a body, a bounded part at a time."""

    def __init__(self, source: Read, wbits: int) -> None:
        self._source, self._zlib = source, zlib.decompressobj(wbits)

    def read(self) -> bytes | None:
        compressed = self._zlib.unconsumed_tail
        try:
            while not (data := self._zlib.decompress(compressed, SLICE)):
                if (part := self._source()) is None:
                    return None
                if not part and not self._zlib.eof:
                    raise Cut("the page ends in the middle of its compressed data")
                if not (compressed := part):
                    break
        except zlib.error as error:
            raise Cut(f"the page's compressed data is malformed: {error}") from None
        return data


class Replacer:
    """`bytes.replace` for a body that arrives in parts."""

    def __init__(self, source: Read, old: bytes, new: bytes) -> None:
        self._source, self._old, self._new = source, old, new
        self._held = b""

    def read(self) -> bytes | None:
        while part := self._source():
            *pieces, last = (self._held + part).split(self._old)
            # The end of this part may be the start of a match, so those bytes are held until the next part.
            split = max(0, len(last) - len(self._old) + 1)
            self._held = last[split:]
            if data := self._new.join([*pieces, last[:split]]):
                return data
        if part is None:
            return None
        data, self._held = self._held, b""
        return data
