"""Keeps a web page from using the gateway, except to reach the app that it came from.

A page cannot forge `Sec-Fetch-Site` or `Origin`. Browsers send the first only to HTTPS and loopback hosts,
and not on every WebSocket handshake, so the others are read too.
"""

import re

from forward.forwarders.http.failures import Rejection
from forward.http.messages import Headers, header

_URL = re.compile(rb"(https?)://([^/?#]*).*", re.IGNORECASE)
_DEFAULT_PORTS = {b"http": b":80", b"https": b":443"}


def refuse_other_origins(headers: Headers, authority: bytes) -> None:
    """`same-site` is not enough: every app of a namespace, and every port of localhost, is one site."""
    site = header(headers, b"sec-fetch-site")
    source = header(headers, b"origin")
    if site is None:
        source = source or header(headers, b"referer")
    elif source == b"null":
        source = None  # a page with `Referrer-Policy: no-referrer` hides its origin even from itself
    if site not in (None, b"none", b"same-origin") or (source and not _is_at(source, authority)):
        raise Rejection(
            "the gateway refuses a request that a page of another origin made;"
            " to open this address, paste it into the address bar",
            403,
        )


def refuse_pages(headers: Headers) -> None:
    """Under the proxy paths all apps have one origin, so any one's script could reach all the others."""
    site = header(headers, b"sec-fetch-site")
    # WebSocket libraries send an `Origin` too.
    is_browser = (header(headers, b"user-agent") or b"").startswith(b"Mozilla/")
    if site not in (None, b"none") or (is_browser and header(headers, b"origin")):
        raise Rejection(
            "a web page may not use the proxy paths; browse to SERVICE.NAMESPACE.localhost on this port", 403
        )


def _is_at(url: bytes, authority: bytes) -> bool:
    if not (match := _URL.fullmatch(url)):
        return False
    default = _DEFAULT_PORTS[match[1].lower()]
    return match[2].lower().removesuffix(default) == authority.lower().removesuffix(default)
