"""An HTTP server that this machine connects to itself, directly or by an egress proxy."""

import socket
import ssl
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import trio

from forward.concurrency.breaker import CircuitBreaker
from forward.http.ahead import ConnectionsAhead
from forward.http.client import ClientResponse, HttpConnection
from forward.http.messages import Request, header
from forward.http.pool import ConnectionPool, DirectPool
from forward.model.cuts import Cut
from forward.model.errors import Refused, Unavailable, copy_error, may_retry
from forward.net import egress
from forward.net.hello import CONNECT_SECONDS, Hellos
from forward.net.proxy_env import Proxy, authority
from forward.net.sockets import limit_ack_wait, socket_under
from forward.net.stream import Stream
from forward.net.tls import TlsStream, start_tls

# A small request always fits in the server's receive buffer. So if TCP has not acknowledged it after this
# long, the link is dead.
ACK_SECONDS = 12


class Address(NamedTuple):
    host: str
    port: int
    tls: ssl.SSLContext | None
    server_name: str | None = None
    proxy_url: str | None = None


def forwarding_proxy(request: Request, host: str, port: int, proxy_url: str | None = None) -> Proxy | None:
    """Return the HTTP proxy to which a request for an http:// server is sent with its full URL.

    Returns None if there is no such proxy, or if the request is an upgrade, which needs a CONNECT tunnel.
    """
    return None if header(request.headers, b"upgrade") else egress.plain_http_proxy(host, port, proxy_url)


class DirectConnection(HttpConnection):
    """A connection over a socket of our own: to the server, or to its `forwarding_proxy`."""

    def __init__(self, stream: Stream, proxy: Proxy | None = None) -> None:
        super().__init__(stream)
        self._proxy = proxy

    async def send(self, request: Request, nursery: trio.Nursery) -> ClientResponse:
        if proxy := self._proxy:
            url = b"http://" + (header(request.headers, b"host") or b"") + request.target
            login = [(b"Proxy-Authorization", proxy.authorization)] if proxy.authorization else []
            request = request.readdressed(url, request.headers + login)
        limit_ack_wait(self.stream, ACK_SECONDS if request.body is None or request.body.is_small else 0)
        response = await super().send(request, nursery)
        if response.status == 101:
            limit_ack_wait(self.stream, 0)
        return response

    def is_usable(self) -> bool:
        """Never reuse a connection to a proxy, since the proxy is chosen again for each request."""
        return self._proxy is None and super().is_usable()


class Origin:
    """The apiserver as an HTTP server: its pool, its TLS session, and whether it is down."""

    def __init__(self, address: Address, on_connect: Callable[[socket.socket], None]) -> None:
        self.address, self._on_connect = address, on_connect
        self.authority = authority(address.host, address.port, secure=bool(address.tls))
        self.pool = DirectPool()
        self.reserved = ConnectionPool()
        """Holds the connection that is set aside for probes. `send` uses it only when given this pool."""
        self.recovered_at = float("-inf")
        """When connecting last succeeded after a failure, by trio's clock."""
        self._session: ssl.SSLSession | None = None
        self._next_session, self._session_pause = float("-inf"), 1
        self._breaker = CircuitBreaker()
        self._ahead: ConnectionsAhead | None = None

    async def send(
        self, request: Request, nursery: trio.Nursery, pool: ConnectionPool | None = None
    ) -> ClientResponse:
        """Send a request that already has its `Host` header, and a path rather than a full URL."""
        skips_pool = header(request.headers, b"upgrade") or (self._ahead and self._ahead.has_sent(request))
        idle = None if skips_pool else (pool or self.pool).take(request)
        connection = idle or await self._connect(self._proxy_for(request), request)
        may_be_stale = idle or connection.is_request_sent
        try:
            return await self._exchange(connection, request, nursery, pool)
        except Cut as error:
            if (
                not may_be_stale
                or connection.answering
                or not may_retry(error, repeatable=request.repeatable)
            ):
                raise
        return await self._exchange(await self._connect(self._proxy_for(request)), request, nursery, pool)

    async def reserve(self) -> None:
        """Open a connection and put it in `reserved`.

        Does nothing if requests go through a proxy as plain HTTP, since such connections are never reused.
        """
        host, port, tls, _, proxy_url = self.address
        if tls or not egress.plain_http_proxy(host, port, proxy_url):
            self.reserved.put(await self._connect(None))

    def connect_ahead(self, count: int, hellos: Hellos | None, nursery: trio.Nursery) -> None:
        """Make the handshakes for the next `count` requests, unless `hellos` have made them already."""
        if self.address.tls:
            self._ahead = ConnectionsAhead()
            nursery.start_soon(self._ahead.run, count, hellos, partial(self._open_stream, None))

    def drop_idle(self) -> None:
        """Close the idle connections.

        This is called after a connection has hung, since the same fault has probably broken the idle ones
        too.
        """
        self.pool.close()
        self.pool = DirectPool()

    async def _exchange(
        self, connection: HttpConnection, request: Request, nursery: trio.Nursery, pool: ConnectionPool | None
    ) -> ClientResponse:
        response = await connection.send(request, nursery)
        if connection.responses == 1 and isinstance(connection.stream, TlsStream):
            self._keep_session(connection.stream)
        if not header(request.headers, b"upgrade"):
            response.pool = pool or self.pool
        return response

    def _keep_session(self, stream: TlsStream) -> None:
        """Save the TLS session, to resume it on the next connection.

        Older Pythons leak memory each time a session is read. So if the server never resumes a session, we
        save sessions less and less often.
        """
        if stream.is_resumed:
            self._session_pause = 1
        elif (now := trio.current_time()) >= self._next_session:
            self._session, self._next_session = stream.session, now + self._session_pause
            self._session_pause = min(self._session_pause * 2, 3600)

    def _proxy_for(self, request: Request) -> Proxy | None:
        host, port, tls, _, proxy_url = self.address
        return None if tls else forwarding_proxy(request, host, port, proxy_url)

    async def _connect(self, proxy: Proxy | None, request: Request | None = None) -> HttpConnection:
        breaker, server = self._breaker, self.authority.decode()
        if outage := breaker.cause:
            if not breaker.may_probe:
                raise copy_error(outage)
            breaker.trip(outage)  # other callers keep failing fast while this one probes
        try:
            with trio.move_on_after(CONNECT_SECONDS):
                stream, is_sent = await self._ahead.take(request) if self._ahead else (None, False)
                stream = stream or await self._open_stream(proxy)
                self._on_connect(socket_under(stream).socket)
                if breaker.is_open:
                    breaker.reset()
                    self.recovered_at = trio.current_time()
                connection = DirectConnection(stream, proxy)
                connection.is_request_sent = is_sent
                return connection
            problem = f"{server} did not answer within {CONNECT_SECONDS} s"
        except (Refused, Unavailable) as error:
            problem = str(error)
        except Cut as error:
            problem = f"cannot connect to {server}: {error}"
        breaker.trip(Unavailable(problem))
        raise Unavailable(problem)

    async def _open_stream(self, proxy: Proxy | None) -> Stream:
        host, port, tls, server_name, proxy_url = self.address
        if proxy:
            return await egress.open_proxy(proxy)
        stream = await egress.open_connection(
            host, port, secure=bool(tls), proxy_url=proxy_url, proxy_tls=tls
        )
        return await start_tls(stream, tls, server_name or host, self._session) if tls else stream
