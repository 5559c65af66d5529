"""Turns a route from the config file into the host and path that the route matches."""

import re
from urllib.parse import urlsplit

from forward.config import model
from forward.config.place import Place
from forward.model import spec
from forward.model.errors import ConfigError
from forward.model.target import Target, encode_path

_HOST = re.compile(r"(\*\.)?[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_PUBLIC_HOST = re.compile(r"(\*\.)?([a-z0-9]([-a-z0-9]*[a-z0-9])?\.)*[a-z]([-a-z0-9]*[a-z0-9])?")


def build_route(route: model.Route, target: Target, at: Place) -> spec.Route:
    with (at / "host").blamed():
        host = None if route.host is None else _parse_host(route.host)
    with (at / "path").blamed():
        path = None if route.path is None else _parse_path(route.path)
    url = None
    if route.external_url is not None:
        with (at / "externalUrl").blamed():
            origin, url_host, url_path = parse_external_url(route.external_url)
        if host not in (None, url_host):
            raise (at / "host").error(f"this differs from the host of externalUrl, {url_host}; drop it")
        if url_path != "/" and path not in (None, url_path):
            raise (at / "path").error(f"this differs from the path of externalUrl, {url_path}; drop it")
        host, path = url_host, path or url_path
        url = origin + path.removesuffix("/")
    return spec.Route(
        target=target, host=host, path=path or "/", strip_prefix=route.strip_prefix, external_url=url
    )


def _parse_host(text: str) -> str:
    host = text.lower().removesuffix(".")
    if len(host) > 253 or not _HOST.fullmatch(host):
        raise ConfigError(f"{text!r} is not a host", cure="write it in ASCII, with no scheme, port or path")
    return host


def _parse_path(text: str) -> str:
    path = text.rstrip("/")
    if not text.startswith("/") or re.search(r"[?#*]|//|/\.\.?(/|$)", path):
        raise ConfigError("write a plain prefix such as /api, with no *, query, dot segment or //")
    return encode_path(path) or "/"


def parse_external_url(text: str) -> tuple[str, str, str]:
    try:
        parts = urlsplit(text)
        port = "" if parts.port is None else f":{parts.port}"
    except ValueError:
        raise ConfigError("the URL has a malformed host or port") from None
    if parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.query or parts.fragment:
        raise ConfigError("write it like https://shop.example.com/path, with no user, query or fragment")
    host = _parse_host(parts.hostname or "")
    if not _PUBLIC_HOST.fullmatch(host):
        raise ConfigError(f"an Ingress needs a DNS name, not {host!r}")
    return f"{parts.scheme}://{host}{port}", host, _parse_path(parts.path or "/")
