"""Stops a web page from using a forward's credentials, except to call the app that served the page.

A page cannot forge `Sec-Fetch-Site` or `Origin`. Browsers send `Sec-Fetch-Site` only to HTTPS and loopback
hosts, and not on every WebSocket handshake, so we read `Origin` and `Referer` too.
"""

import re
import socket
from collections.abc import Container
from contextlib import suppress

from forward.forwarders.http.failures import Rejection
from forward.forwarders.http.routes import host_name
from forward.http.messages import Headers, header
from forward.model.dns import parse_service_name
from forward.model.errors import ConfigError, printable
from forward.model.names import host_aliases
from forward.model.spec import ForwardSpec, is_loopback
from forward.net.sockets import socket_under
from forward.net.stream import Stream

_URL = re.compile(rb"([a-z][-a-z0-9+.]*)://([^/?#]*)", re.IGNORECASE)
_ORIGIN = re.compile(r"[a-z][-a-z0-9+.]*://([\w.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?/?", re.ASCII | re.IGNORECASE)
_DEFAULT_PORTS = {b"http": b":80", b"https": b":443"}


class BrowserGuard:
    """Checks the `Host` and origin of each request to which an http forward would add credentials."""

    def __init__(self, spec: ForwardSpec, allowed_origins: object) -> None:
        self._listen, self._domain = spec.listen, spec.domain_of(None)
        self._origins = _read_origins(allowed_origins)
        self._hosts = {
            *(host.lower() for host in spec.listen.hosts),
            *(name for names in host_aliases([spec]).values() for name in names),
            *(route.host for route in spec.routes if route.host),
            *(host_name(origin.partition(b"://")[2]) for origin in self._origins),
        }

    def check(self, headers: Headers, client: Stream) -> None:
        authority = header(headers, b"host") or b"localhost"
        if not self._is_own(host := host_name(authority)) and self._may_be_rebound(host, client):
            raise Rejection(
                f"this forward adds credentials, so it does not answer to the host {printable(host, 260)}",
                403,
                cure="call it localhost, or give that origin to --allow-origin or allowOrigins",
            )
        if page := foreign_page(headers, authority, self._origins):
            raise Rejection(
                f"this forward adds credentials, so it refuses a request from a page of {page}",
                403,
                cure="--allow-origin or allowOrigins admits that origin",
            )

    def _is_own(self, host: str) -> bool:
        is_listed = host in self._hosts or f"*.{host.partition('.')[2]}" in self._hosts
        return is_listed or is_loopback(host) or host.endswith(".localhost")

    def _may_be_rebound(self, host: str, client: Stream) -> bool:
        """Whether the request may come from DNS rebinding, in which a site points its own name at 127.0.0.1.

        Only connections to a loopback address are suspected. On other addresses, clients rightly use names
        that the forward cannot know, such as the name of its Service.
        """
        sock = socket_under(client).socket
        if sock.family not in (socket.AF_INET, socket.AF_INET6):
            return False
        if self._listen.is_local:
            return True
        with suppress(OSError):
            if not is_loopback(sock.getsockname()[0].removeprefix("::ffff:")):
                return False
        # A service mesh may deliver requests for names like `web` or `web.default.svc` on loopback. No
        # website can register such a name, so it cannot be a DNS rebinding attack.
        return "." in host and not parse_service_name(host, self._domain)


def foreign_page(headers: Headers, authority: bytes, allowed: Container[bytes] = ()) -> str | None:
    """If a page of another origin made the request, describe that origin. Otherwise return None.

    `same-site` counts as foreign, because all apps of a namespace, and all ports of localhost, are one site.
    """
    site, source = header(headers, b"sec-fetch-site"), header(headers, b"origin")
    origin = _origin_of(source or header(headers, b"referer"))
    if origin and origin in allowed:
        return None
    if site is None:
        source = source or header(headers, b"referer")
    elif source == b"null":
        source = None  # a page with `Referrer-Policy: no-referrer` hides its origin even from itself
    own = (_origin_of(b"http://" + authority), _origin_of(b"https://" + authority))
    if site in (None, b"none", b"same-origin") and (not source or origin in own):
        return None
    return printable(origin, 260) if origin else "another origin"


def _origin_of(url: bytes | None) -> bytes | None:
    """Return the URL's origin as a browser writes it: in lower case, without the scheme's default port.

    Returns None if `url` is missing or is not an absolute URL.
    """
    if not (match := _URL.match(url or b"")):
        return None
    return match[0].lower().removesuffix(_DEFAULT_PORTS.get(match[1].lower(), b""))


def _read_origins(listed: object) -> frozenset[bytes]:
    if not isinstance(listed, list | tuple | set | frozenset):
        raise ConfigError(
            f"the option allowOrigins is a list, like [http://localhost:3000], not {listed!r}",
            key="options.allowOrigins",
        )
    for text in listed:
        if not (isinstance(text, str) and _ORIGIN.fullmatch(text)):
            raise ConfigError(
                f"{text!r} is not an origin for allowOrigins",
                cure="write it like http://localhost:3000",
                key="options.allowOrigins",
            )
    return frozenset(filter(None, (_origin_of(text.encode()) for text in listed)))
