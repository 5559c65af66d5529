"""Which proxy leads to a host: `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, as Go programs read them."""

import base64
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import unquote_to_bytes, urlsplit

from forward.model.errors import ConfigError
from forward.model.target import join_host_port

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


@dataclass(frozen=True)
class Proxy:
    scheme: str
    """`http`, `https` or `socks5`."""
    host: str
    port: int
    login: tuple[bytes, bytes] | None = field(default=None, repr=False)
    """The user and the password."""

    def __str__(self) -> str:
        return f"{self.scheme}://{join_host_port(self.host, self.port)}"

    @property
    def authorization(self) -> bytes | None:
        """The value of `Proxy-Authorization`."""
        return b"Basic " + base64.b64encode(b":".join(self.login)) if self.login else None

    @classmethod
    def parse(cls, url: str, source: str = "proxy-url") -> "Proxy":
        url = url.strip()
        with suppress(ValueError):
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host = ascii_host(parts.hostname or "")
            # An @ after the host means that the password has an unescaped /, ? or #. The start of the
            # password would then be taken for the port, and could appear in a message.
            is_whole = "@" not in parts.path + parts.query + parts.fragment
            if parts.scheme in _DEFAULT_PORTS and re.fullmatch(r"[\w.:%-]+", host) and is_whole:
                login = unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")
                port = parts.port or _DEFAULT_PORTS[parts.scheme]
                return cls(parts.scheme.removesuffix("h"), host, port, login if any(login) else None)
        raise ConfigError(
            f"{source} is not a proxy's URL: write http://, https:// or socks5://, then "
            "[USER:PASSWORD@]HOST[:PORT], and percent-encode the password"
        )


def choose_proxy(host: str, port: int, *, secure: bool, proxy_url: str | None = None) -> Proxy | None:
    """Return the proxy for a host, or None to connect directly.

    `proxy_url` overrides the environment, which is read again on every call.
    """
    if proxy_url:
        return Proxy.parse(proxy_url)
    name = "HTTPS_PROXY" if secure else "HTTP_PROXY"
    url = _getenv(name)
    if not url or _is_loopback(host) or listed(host, port, _getenv("NO_PROXY")):
        return None
    if not secure and os.environ.get("REQUEST_METHOD"):
        raise ConfigError(
            "HTTP_PROXY is refused under CGI, where a request can set it", cure="unset REQUEST_METHOD"
        )
    return Proxy.parse(url, name)


def listed(host: str, port: int, no_proxy: str) -> bool:
    """Whether a host is on a `NO_PROXY` list. Names are never resolved."""
    host = ascii_host(host)
    ip = _parse_ip(host)
    return any(_matches(entry.strip(), host, ip, port) for entry in no_proxy.split(","))


def read_proxy_vars_from_env() -> list[dict[str, str]]:
    """This process's proxy variables as entries for a container's `env`, each in upper and lower case."""
    return [
        {"name": spelling, "value": _getenv(name)}
        for name in ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
        if name in os.environ or name.lower() in os.environ
        for spelling in (name, name.lower())
    ]


def ascii_host(host: str) -> str:
    """Return a host name in lower case, with any non-ASCII labels encoded by IDNA."""
    if not host.isascii():
        with suppress(UnicodeError):
            return host.encode("idna").decode().lower()
    return host.lower()


def authority(host: str, port: int, *, secure: bool) -> bytes:
    """The value of `Host` for a server."""
    return join_host_port(ascii_host(host), None if port == (443 if secure else 80) else port).encode()


def _getenv(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _is_loopback(host: str) -> bool:
    ip = _parse_ip(host)
    return host.lower() == "localhost" if ip is None else ip.is_loopback


def _matches(entry: str, host: str, ip: IPv4Address | IPv6Address | None, port: int) -> bool:
    if entry == "*":
        return True
    if "/" in entry:
        with suppress(ValueError):
            return ip is not None and ip in ip_network(entry, strict=False)
        return False
    if with_port := re.fullmatch(r"(?:\[(.*)\]|([^:]*)):([0-9]*)", entry):
        if with_port[3] not in ("", str(port)):
            return False
        entry = with_port[1] or with_port[2] or ""
    if ip is not None:
        return ip == _parse_ip(entry)
    if entry.startswith(("*.", ".")):
        return host.endswith("." + ascii_host(entry.partition(".")[2]))
    return bool(entry) and f".{host}".endswith("." + ascii_host(entry))


def _parse_ip(text: str) -> IPv4Address | IPv6Address | None:
    try:
        ip = ip_address(text)
    except ValueError:
        return None
    return (ip.ipv4_mapped or ip) if isinstance(ip, IPv6Address) else ip
