"""One HTTP request to one of a target's endpoints, sent again where that is safe."""

from time import perf_counter

import trio

from forward.dial.attempts import Attempts
from forward.dial.backend import Backend
from forward.http.client import ClientResponse, HttpConnection
from forward.http.messages import Request
from forward.http.pool import ConnectionPool
from forward.kube.endpoint import Endpoint
from forward.model.cuts import TunnelLost
from forward.model.errors import ForwardError, may_retry
from forward.transports.interface import RequestTransport, StreamTransport

# An app that serves one connection at a time is blocked by our idle connections. So when a new connection has
# had no answer for this many seconds, we close the connections to the same endpoint that have been idle for
# at least this long.
HELD_UP_SECONDS = 0.5


class PooledRequests:
    """Sends HTTP requests over a transport's streams, and keeps the streams open for later requests."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._context = backend, backend.context
        self._pools: dict[Endpoint, ConnectionPool] = {}
        # The new connections that still wait for their first response, each with its pool and the time at
        # which it opened.
        self._unanswered: dict[HttpConnection, tuple[ConnectionPool, float]] = {}

    async def send(
        self, transport: StreamTransport, request: Request, nursery: trio.Nursery, attempts: Attempts
    ) -> ClientResponse:
        # If the TLS context has changed, close the pooled connections, which used the old certificates.
        if self._context is not self._backend.context:
            self._context = self._backend.context
            self.keep_only(())
        may_reuse, started = True, perf_counter()
        while True:
            endpoint = await attempts.choose()
            if (pool := self._pools.get(endpoint)) is None:
                pool = self._pools[endpoint] = transport.http_pool()
            reused = connection = pool.take(request) if may_reuse else None
            connect_seconds = None
            try:
                if connection is None:
                    with attempts.in_time():
                        connection = await self._backend.connect(
                            transport, endpoint, request, attempts.timeouts
                        )
                    connect_seconds = perf_counter() - started
                    self._unanswered[connection] = pool, trio.current_time()
                response = await connection.send(request, nursery)
            except ForwardError as error:
                if connection is None or not (error.may_have_arrived or connection.answering):
                    attempts.failed(error, replayable=request.replayable)
                    continue
                attempts.release()
                # Retry only if a reused connection turned out to be closed, or the tunnel was lost. An app
                # that closed a new connection without answering would do the same again.
                was_dead = (reused or isinstance(error, TunnelLost)) and not connection.answering
                if not (was_dead and may_reuse and may_retry(error, repeatable=request.repeatable)):
                    raise
                may_reuse = False
                attempts.restart_clock()  # a long poll may have outlasted the connect timeout
                pool.has_met_closed |= not isinstance(error, TunnelLost)
            else:
                response.pool, response.connect_seconds = pool, connect_seconds
                return response
            finally:
                if connection and not reused:
                    del self._unanswered[connection]

    def keep_only(self, endpoints: tuple[Endpoint, ...]) -> None:
        for endpoint in self._pools.keys() - endpoints:
            self._pools.pop(endpoint).close()

    def tick(self) -> None:
        if not self._pools:
            return
        if self._backend.credentials and self._backend.credentials.problem:
            self.keep_only(())  # the pooled connections used credentials that have since been revoked
        late = trio.current_time() - HELD_UP_SECONDS
        held_up = {pool for pool, since in self._unanswered.values() if since < late}
        for pool in self._pools.values():
            pool.sweep(HELD_UP_SECONDS if pool in held_up else None)


async def send_through(
    transport: RequestTransport, scheme: str, request: Request, nursery: trio.Nursery, attempts: Attempts
) -> ClientResponse:
    while True:
        endpoint = await attempts.choose()
        try:
            return await transport.send(endpoint, scheme, request, nursery)
        except ForwardError as error:
            # An apiserver that has never answered is more likely misconfigured than restarting.
            if not (transport.api.has_answered and may_retry(error, replayable=request.replayable)):
                raise
            attempts.failed(error)
