"""Taking the apiserver's prefix out of a page's links, however the page is split or compressed."""

import gzip
import zlib
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forward import Cut
from forward.net.stream import SLICE
from forward.transports.html_links import restore_links

PREFIX = b"/api/v1/namespaces/a/services/b/proxy"
ENCODERS = {None: bytes, b"gzip": gzip.compress, b"deflate": lambda data: zlib.compress(data, wbits=-15)}


def restored(parts, encoding=None, media_type=b"text/html; charset=utf-8"):
    """The response, and each part of its body. A part of None stands for a wait."""
    parts = iter(parts)
    headers = [(b"Content-Type", media_type), (b"Content-Length", b"1")]
    headers += [(b"Content-Encoding", encoding)] if encoding else []
    response = SimpleNamespace(headers=headers, has_body=True, read_raw=lambda: next(parts, b""))
    response.body_filter = response.read_raw
    restore_links(response, PREFIX)
    return response, [part for part in iter(response.body_filter, b"") if part is not None]


@given(
    st.lists(st.sampled_from([b'<a href="' + PREFIX + b"/", PREFIX, b'="', b"/", b"text"])).map(b"".join),
    st.sampled_from(list(ENCODERS)),
    st.integers(1, 100),
)
def test_links_are_restored_wherever_the_page_is_split(page, encoding, size):
    sent = ENCODERS[encoding](page)
    parts = [each for at in range(0, len(sent), size) for each in (sent[at : at + size], None)]
    response, body = restored(parts, encoding)
    assert b"".join(body) == page.replace(b'="' + PREFIX + b"/", b'="/')
    assert [name for name, _ in response.headers] == [b"Content-Type"]
    assert not response.is_sized


def test_a_page_that_compresses_well_comes_in_bounded_parts():
    _, body = restored([gzip.compress(bytes(10 * SLICE))], b"gzip")
    assert sum(map(len, body)) == 10 * SLICE
    assert max(map(len, body)) <= SLICE


@pytest.mark.parametrize("sent", [gzip.compress(b"page", mtime=0)[:-3], b"not gzip"])
def test_bad_compressed_data_is_a_cut(sent):
    with pytest.raises(Cut, match="compressed data"):
        restored([sent], b"gzip")


@pytest.mark.parametrize(("encoding", "media_type"), [(None, b"text/plain"), (b"br", b"text/html")])
def test_what_the_apiserver_leaves_alone_is_left_alone(encoding, media_type):
    link = b'<a href="' + PREFIX + b'/">'
    response, body = restored([link], encoding, media_type)
    assert body == [link]
    assert (b"Content-Length", b"1") in response.headers
