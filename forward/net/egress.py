"""The way out of this machine: directly, or through an HTTP, HTTPS or SOCKS5 proxy."""

import os
import ssl
from contextlib import suppress
from functools import lru_cache

import h11

from forward.concurrency.threads import in_thread
from forward.model.cuts import Cut
from forward.model.errors import ConfigError, Refused, TlsError, Unavailable
from forward.model.target import join_host_port
from forward.net.proxy_env import Proxy, ascii_host, choose_proxy
from forward.net.sockets import connect_tcp
from forward.net.stream import Stream
from forward.net.tls import start_tls
from forward.net.tls_context import client_context
from forward.wire.socks import Reply, SocksAuthError, SocksClient, SocksError

__all__ = ["Proxy", "open_connection", "open_proxy", "plain_http_proxy"]

_MAX_ANSWER = 64 * 1024


async def open_connection(
    host: str,
    port: int,
    *,
    secure: bool,
    proxy_url: str | None = None,
    proxy_tls: ssl.SSLContext | None = None,
) -> Stream:
    """Open a plain byte stream to a host. The caller must apply a timeout.

    `secure` chooses between `HTTPS_PROXY` and `HTTP_PROXY`, and `proxy_url` overrides both. See `open_proxy`
    for `proxy_tls`.
    """
    proxy = choose_proxy(host, port, secure=secure, proxy_url=proxy_url)
    if proxy is None:
        return await connect_tcp(host, port)
    stream = await open_proxy(proxy, proxy_tls)
    handshake = _ask_socks if proxy.scheme == "socks5" else _ask_http
    try:
        await handshake(stream, proxy, ascii_host(host), port)
    except BaseException as error:
        stream.abort()
        if isinstance(error, ConfigError | Refused | Unavailable | Cut):
            kind = Unavailable if isinstance(error, Cut) else type(error)
            raise kind(f"cannot reach {join_host_port(host, port)} by the proxy {proxy}: {error}") from None
        raise
    return stream


def plain_http_proxy(host: str, port: int, proxy_url: str | None = None) -> Proxy | None:
    """Return the HTTP proxy to which this http:// server's requests are sent with their full URL.

    Many proxies allow CONNECT only to port 443, so a plain request must not depend on CONNECT. Returns None
    if there is no proxy, or a SOCKS proxy. The caller then uses `open_connection`.
    """
    proxy = choose_proxy(host, port, secure=False, proxy_url=proxy_url)
    return proxy if proxy and proxy.scheme != "socks5" else None


async def open_proxy(proxy: Proxy, tls: ssl.SSLContext | None = None) -> Stream:
    """Connect to the proxy itself.

    kubectl verifies an https:// proxy with the cluster's own TLS settings, so `tls` is tried first. If that
    handshake fails, we try again with the system's certificate authorities.
    """
    try:
        if proxy.scheme != "https":
            return await connect_tcp(proxy.host, proxy.port)
        if tls is not None:
            with suppress(TlsError):
                return await start_tls(await connect_tcp(proxy.host, proxy.port), tls, proxy.host)
        places = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        tls = await in_thread(lambda: _system_context(places))
        return await start_tls(await connect_tcp(proxy.host, proxy.port), tls, proxy.host)
    except TlsError as error:
        raise TlsError(
            f"the proxy {proxy}: {error}", cure="check its scheme, or set SSL_CERT_FILE"
        ) from error
    except (Refused, Unavailable, Cut) as error:
        raise Unavailable(f"the proxy {proxy} is out of reach: {error}") from error


@lru_cache(maxsize=1)
def _system_context(cache_key: object) -> ssl.SSLContext:
    return client_context()


async def _ask_http(stream: Stream, proxy: Proxy, host: str, port: int) -> None:
    authority = join_host_port(host, port).encode()
    headers = [(b"Host", authority)]
    if proxy.authorization:
        headers.append((b"Proxy-Authorization", proxy.authorization))
    http = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_ANSWER)
    try:
        stream.write(http.send(h11.Request(method="CONNECT", target=authority, headers=headers)) or b"")
        http.send(h11.EndOfMessage())
        while not isinstance(answer := http.next_event(), h11.Response):
            if answer is h11.NEED_DATA:
                http.receive_data(await _receive(stream))
    except h11.LocalProtocolError:
        raise ConfigError("that is not a host's name") from None
    except h11.RemoteProtocolError:
        raise Unavailable("it does not answer in HTTP", cure="check the scheme and port of its URL") from None
    status = answer.status_code
    if status in (401, 407):
        problem = "rejects the user or password" if proxy.login else "needs a user and password"
        raise ConfigError(f"it {problem} ({status})", cure="give them in its URL, as USER:PASSWORD@HOST")
    if status in (403, 405):
        raise Refused(
            f"it forbids CONNECT ({status})", cure="allow this host and port there, or list it in NO_PROXY"
        )
    if status >= 300:
        raise Unavailable(f"it answered CONNECT with {status}")
    stream.unread(http.trailing_data[0])


async def _ask_socks(stream: Stream, proxy: Proxy, host: str, port: int) -> None:
    try:
        socks = SocksClient(host, port, proxy.login)
        while not socks.done:
            if data := socks.data_to_send():
                stream.write(data)
            socks.receive_data(await _receive(stream))
    except SocksAuthError as error:
        raise ConfigError(str(error), cure="check the USER:PASSWORD@ in its URL") from None
    except SocksError as error:
        kind = Refused if error.reply in (Reply.CONNECTION_REFUSED, Reply.NOT_ALLOWED) else Unavailable
        raise kind(str(error)) from None
    stream.unread(socks.trailing_data)


async def _receive(stream: Stream) -> bytes:
    await stream.drain()
    if not (data := await stream.receive()):
        raise Unavailable(
            "it closed the connection without an answer", cure="check the scheme and port of its URL"
        )
    return data
