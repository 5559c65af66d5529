"""Parses the ways in which a gateway's client can name a target. Invalid input raises `Rejection`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import unquote

from forward.forwarders.http.failures import Rejection
from forward.model.errors import ConfigError, printable
from forward.model.names import target_for_host
from forward.model.target import Scheme, Target

_AUTHORITY = re.compile(rb"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+?)\.?)(?::([0-9]{0,5}))?")
_PROXY_PATH = re.compile(
    rb"(?P<prefix>/api/v1/(?:namespaces/(?P<namespace>[^/?]+)/(?P<kind>service|pod)s|nodes)"
    rb"/(?P<id>[^/?]+)/proxy)(?P<rest>[/?].*)?"
)
_PROXY_ID = re.compile(r"(?:(?P<scheme>https?|):(?=.*:))?(?P<name>[^:]+)(?::(?P<port>[^:]*))?")


class Authority(NamedTuple):
    host: str
    """In lower case, without brackets or a final dot."""
    port: int | None


class ProxyPath(NamedTuple):
    target: Target
    prefix: bytes
    rest: bytes
    """The path and query that the app gets."""


def parse_authority(text: bytes) -> Authority:
    match = _AUTHORITY.fullmatch(text)
    if not match or (match[3] and not 0 < int(match[3]) < 65536):
        # The error does not quote the text, which may hold a user name and password.
        raise Rejection("the request's host is not of the form NAME or NAME:PORT")
    return Authority((match[1] or match[2]).decode().lower(), int(match[3]) if match[3] else None)


def cluster_host(host: str, port: int, domain: str, scheme: Scheme = "http") -> Target:
    """The target of a proxy request, a CONNECT or a SOCKS request."""
    with _blaming_the_client():
        target = target_for_host(host, port, domain, scheme=scheme)
    if target is None:
        raise Rejection(
            f"{printable(host, 260)} is not a name in the cluster, and the gateway reaches no other host",
            403,
            cure=f"ask for SERVICE.NAMESPACE.svc[.{domain}] (with SOCKS, let the gateway resolve it:"
            " socks5h)",
        )
    return target


def browser_host(host: str) -> Target:
    """Read `[PORT.]SERVICE.NAMESPACE.localhost`."""
    labels = host.split(".")[:-1]
    if len(labels) not in (2, 3):
        raise Rejection(f"{printable(host, 260)} is not of the form [PORT.]SERVICE.NAMESPACE.localhost")
    port = labels[0] if len(labels) == 3 else None
    scheme: Scheme = "https" if port in ("443", "https") else "http"
    with _blaming_the_client():
        return Target("service", labels[-2], namespace=labels[-1], port=port, scheme=scheme)


def proxy_path(path: bytes) -> ProxyPath:
    """Parse a path as `kubectl proxy` would. Only the part after `/proxy` is sent to the app."""
    if not (match := _PROXY_PATH.fullmatch(path)):
        raise Rejection(
            "the gateway serves no part of the Kubernetes API but the proxy paths of services, pods and"
            " nodes, such as /api/v1/namespaces/default/services/web:80/proxy/",
            403,
        )
    if not (named := _PROXY_ID.fullmatch(unquote(match["id"].decode("latin-1")))):
        raise Rejection("a proxy path names its target as NAME, NAME:PORT or https:NAME:PORT")
    with _blaming_the_client():
        target = Target(
            (match["kind"] or b"node").decode(),
            named["name"],
            namespace=match["namespace"].decode("latin-1") if match["namespace"] else None,
            port=named["port"] or None,
            scheme="https" if named["scheme"] == "https" else "http",
        )
    return ProxyPath(target, match["prefix"], b"/" + (match["rest"] or b"").removeprefix(b"/"))


@contextmanager
def _blaming_the_client() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise Rejection(str(error)) from None
