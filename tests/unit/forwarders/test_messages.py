"""What is changed in an HTTP message on its way, and how its route is found."""

import posixpath
from urllib.parse import unquote

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forward import Refused, Target
from forward.forwarders.http.failures import failure_response
from forward.forwarders.http.routes import Routes, host_name
from forward.http.messages import end_to_end
from forward.model.spec import Route
from forward.transports.apiproxy import confine

segments = st.sampled_from(
    ["a", "b", "", ".", "..", "%2e%2E", "%2F..", "..%2f..", "%252e%252e", "..;", "\\..", "#"]
)


@given(st.lists(segments), st.sampled_from(["", "?", "?a=../%2F"]))
def test_no_path_leaves_the_proxy_prefix_however_it_is_cleaned(parts, query):
    confined = confine(("/" + "/".join(parts) + query).encode()).decode()
    assert confined.endswith(query)
    path = confined.removesuffix(query)
    assert not set(path) & set("?#\\;")
    for seen in (path, unquote(path)):
        assert (posixpath.normpath("/proxy" + seen) + "/").startswith("/proxy/")
        assert ".." not in seen.split("/")


@pytest.mark.parametrize(
    ("sent", "seen"), [(b"/a/../b/", b"/b/"), (b"/a%20b?x=%2F", b"/a%20b?x=%2F"), (b"/", b"/")]
)
def test_a_confined_path_means_what_it_meant(sent, seen):
    assert confine(sent) == seen


def test_hop_headers_go_and_the_rest_keep_their_case_and_order():
    kept = [(b"Host", b"h"), (b"X-b", b"1"), (b"Content-Length", b"0"), (b"x-B", b"2")]
    hop = [
        (b"Connection", b"X-Hop, content-length, Host"),
        (b"X-Hop", b"1"),
        (b"Proxy-Authorization", b"secret"),
    ]
    assert end_to_end(hop + kept, upgrade=True) == kept


def test_an_offer_of_h2c_does_not_cross_the_hop():
    offer = [(b"Connection", b"Upgrade, HTTP2-Settings"), (b"Upgrade", b"h2c"), (b"HTTP2-Settings", b"AAEA")]
    assert end_to_end([(b"Host", b"h"), *offer], upgrade=True) == [(b"Host", b"h")]


def test_an_upgrade_and_the_wish_for_trailers_cross_the_hop():
    headers = [
        (b"connection", b"keep-alive, Upgrade"),
        (b"upgrade", b"websocket"),
        (b"te", b"gzip, trailers"),
    ]
    upgrade = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    assert end_to_end(headers, upgrade=True) == [(b"TE", b"trailers"), *upgrade]
    assert end_to_end(headers, upgrade=False) == [(b"TE", b"trailers")]


@given(st.text())
def test_any_cause_makes_a_valid_response_with_a_one_line_body(cause):
    parser = h11.Connection(h11.CLIENT)
    parser.receive_data(failure_response(Refused(cause))[1])
    head, body = parser.next_event(), parser.next_event()
    assert head.status_code == 502
    assert dict(head.headers)[b"proxy-status"].startswith(b"forward; error=connection_refused")
    assert body.data.decode().count("\n") == 1


@pytest.mark.parametrize(
    ("host", "target", "name", "sent"),
    [
        (b"x", b"/api", "api", b"/"),
        (b"x", b"/api?q", "api", b"/?q"),
        (b"x", b"/api/v2/a%2Fb", "v2", b"/api/v2/a%2Fb"),
        (b"x", b"/api/v22", "api", b"/v22"),
        (b"Docs.Test.:80", b"/api/v2", "docs", b"/api/v2"),
        (b"any.test", b"/", "wild", b"/"),
        (b"two.deep.test", b"/apis", None, None),
    ],
)
def test_the_host_decides_first_and_then_the_longest_whole_path(host, target, name, sent):
    routes = Routes(
        [
            Route(target=Target.service("api"), path="/api", strip_prefix=True),
            Route(target=Target.service("v2"), path="/api/v2/"),
            Route(target=Target.service("wild"), host="*.test"),
            Route(target=Target.service("docs"), host="docs.test"),
        ]
    )
    match = routes.match(host_name(host), target)
    assert ((match[0].target.name, match[1]) if match else (None, None)) == (name, sent)
