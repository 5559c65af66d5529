"""An HTTP server that this machine connects to itself, directly or by an egress proxy."""

import math
import ssl
from typing import NamedTuple

import trio

from forward.concurrency.breaker import CircuitBreaker
from forward.http.client import ClientResponse, Connection
from forward.http.messages import Request, header
from forward.http.pool import ConnectionPool
from forward.model.errors import Cut, Refused, Unavailable, copy_error
from forward.model.target import join_host_port
from forward.net import egress
from forward.net.proxy_env import ascii_host
from forward.net.sockets import limit_ack_wait
from forward.net.stream import Stream
from forward.net.tls import TlsStream, start_tls

CONNECT_SECONDS = 8
# A request that is small cannot meet backpressure, so a link that leaves it unacknowledged is dead.
ACK_SECONDS = 12
# How long a connection may have been idle for a request that cannot be repeated.
FRESH_SECONDS = 1


class Address(NamedTuple):
    host: str
    port: int
    tls: ssl.SSLContext | None
    server_name: str | None = None
    proxy_url: str | None = None


class Origin:
    def __init__(self, address: Address) -> None:
        self.address = address
        port = None if address.port == (443 if address.tls else 80) else address.port
        self.authority = join_host_port(ascii_host(address.host), port).encode()
        self.pool = ConnectionPool()
        self.recovered_at = float("-inf")
        """When a connect last worked after one had failed."""
        self._session: ssl.SSLSession | None = None
        self._next_session, self._session_pause = float("-inf"), 1
        self._breaker = CircuitBreaker()

    async def send(self, request: Request, nursery: trio.Nursery) -> ClientResponse:
        """`request` has a path for its target, and its `Host` already."""
        proxy = None
        if header(request.headers, b"upgrade"):
            return await self._exchange(await self._connect(None), request, nursery, pooled=False)
        if not self.address.tls:
            proxy = egress.plain_http_proxy(self.address.host, self.address.port, self.address.proxy_url)
        if proxy:
            login = [(b"Proxy-Authorization", proxy.authorization)] if proxy.authorization else []
            request = request.readdressed(
                b"http://" + self.authority + request.target, request.headers + login
            )
        longest_idle = math.inf if request.stays_repeatable else FRESH_SECONDS
        # A proxy is chosen anew for each request, so connections to one are not kept.
        if not proxy and (connection := self.pool.take_recent(longest_idle)):
            try:
                return await self._exchange(connection, request, nursery, pooled=True)
            except Cut:
                if connection.answering or not request.repeatable:
                    raise
        return await self._exchange(await self._connect(proxy), request, nursery, pooled=not proxy)

    def drop_idle(self) -> None:
        """After a hang: whatever silenced one connection has probably silenced the others."""
        self.pool.close()
        self.pool = ConnectionPool()

    async def _exchange(
        self, connection: Connection, request: Request, nursery: trio.Nursery, *, pooled: bool
    ) -> ClientResponse:
        small = request.body is None or request.body.is_small
        limit_ack_wait(connection.stream, ACK_SECONDS if small else 0)
        response = await connection.send(request, nursery)
        if connection.responses == 1 and isinstance(connection.stream, TlsStream):
            self._keep_session(connection.stream)
        if response.status == 101:
            limit_ack_wait(connection.stream, 0)
        elif pooled:
            response.pool = self.pool
        return response

    def _keep_session(self, stream: TlsStream) -> None:
        """Older Pythons leak a copy whenever a session is read, so do that seldom, even if none resumes."""
        if stream.is_resumed:
            self._session_pause = 1
        elif (now := trio.current_time()) >= self._next_session:
            self._session, self._next_session = stream.session, now + self._session_pause
            self._session_pause = min(self._session_pause * 2, 3600)

    async def _connect(self, proxy: egress.Proxy | None) -> Connection:
        breaker, server = self._breaker, self.authority.decode()
        if outage := breaker.cause:
            if not breaker.may_probe:
                raise copy_error(outage)
            breaker.trip(outage)  # so that the others go on failing while this one probes
        try:
            with trio.move_on_after(CONNECT_SECONDS):
                stream = await self._open_stream(proxy)
                if breaker.is_open:
                    breaker.reset()
                    self.recovered_at = trio.current_time()
                return Connection(stream)
            problem = f"{server} did not answer within {CONNECT_SECONDS} s"
        except (Refused, Unavailable) as error:
            problem = str(error)
        except Cut as error:
            problem = f"cannot connect to {server}: {error}"
        breaker.trip(Unavailable(problem))
        raise Unavailable(problem)

    async def _open_stream(self, proxy: egress.Proxy | None) -> Stream:
        host, port, tls, server_name, proxy_url = self.address
        if proxy:
            return await egress.open_proxy(proxy)
        stream = await egress.open_connection(
            host, port, secure=bool(tls), proxy_url=proxy_url, proxy_tls=tls
        )
        return await start_tls(stream, tls, server_name or host, self._session) if tls else stream
