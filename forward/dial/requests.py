"""HTTP requests over pooled streams to a target's endpoints."""

from collections.abc import Awaitable, Callable
from time import perf_counter

import trio

from forward.dial.attempts import Attempts
from forward.errors import Cut, ForwardError, Refused, TunnelLost
from forward.http.client import ClientResponse, Connection
from forward.http.messages import Request
from forward.http.pool import IDLE_SECONDS, ConnectionPool
from forward.kube.endpoint import Endpoint
from forward.net.stream import Stream

# Over port-forward a pod's close shows a second late, so an idle connection may be dead unseen. A request
# that cannot be repeated therefore gets one that was used a moment ago, of an app that is known not to
# close after every response, or else a new one.
JUST_USED_SECONDS = 0.02
CLOSE_SHOWS_SECONDS = 1.5
# An app that serves one connection at a time is held by an idle one. So while a new connection has gone
# unanswered this long, the others to its endpoint may idle no longer than that.
HELD_UP_SECONDS = 0.5


class PooledRequests:
    def __init__(self) -> None:
        self._pools: dict[Endpoint, ConnectionPool] = {}
        self._unanswered: dict[Connection, tuple[ConnectionPool, float]] = {}  # new ones, and since when
        self._app_keeps_alive = self._met_stale = False

    async def send(
        self,
        request: Request,
        nursery: trio.Nursery,
        attempts: Attempts,
        open_: Callable[[Endpoint], Awaitable[Stream]],
    ) -> ClientResponse:
        may_reuse, started = True, perf_counter()
        while True:
            endpoint = await attempts.choose()
            if (pool := self._pools.get(endpoint)) is None:
                pool = self._pools[endpoint] = ConnectionPool()
            reused = connection = self._take(pool, request) if may_reuse else None
            try:
                connection = connection or Connection(await attempts.in_time(open_, endpoint))
                connect_seconds = None if reused else perf_counter() - started
                response = await (
                    connection.send(request, nursery)
                    if reused
                    else self._send_first(connection, pool, request, nursery)
                )
            except ForwardError as error:
                if connection is None or (isinstance(error, Refused) and request.replayable):
                    attempts.failed(error)
                    continue
                attempts.release()
                stale = isinstance(error, TunnelLost) or (isinstance(error, Cut) and reused is not None)
                if not (stale and may_reuse and request.repeatable) or connection.answering:
                    raise
                may_reuse = False
                self._met_stale |= not isinstance(error, TunnelLost)
            except BaseException:
                attempts.release()
                raise
            else:
                self._app_keeps_alive |= reused is not None
                response.on_reusable, response.on_close = pool.put, attempts.release
                response.connect_seconds = connect_seconds
                return response

    def keep_only(self, endpoints: tuple[Endpoint, ...]) -> None:
        for endpoint in self._pools.keys() - endpoints:
            self._pools.pop(endpoint).close()
            self._app_keeps_alive = self._met_stale = False  # the next version of the app may differ

    def tick(self) -> None:
        now = trio.current_time()
        long_ago = now - CLOSE_SHOWS_SECONDS
        held_up = {pool for pool, since in self._unanswered.values() if since < now - HELD_UP_SECONDS}
        for pool in self._pools.values():
            pool.sweep(HELD_UP_SECONDS if pool in held_up else IDLE_SECONDS)
            self._app_keeps_alive |= bool(pool.idle) and pool.idle[0].idle_since < long_ago

    async def _send_first(
        self, connection: Connection, pool: ConnectionPool, request: Request, nursery: trio.Nursery
    ) -> ClientResponse:
        self._unanswered[connection] = pool, trio.current_time()
        try:
            return await connection.send(request, nursery)
        finally:
            del self._unanswered[connection]

    def _take(self, pool: ConnectionPool, request: Request) -> Connection | None:
        # A try on a closed connection costs a second, so after one the app must show that it keeps them.
        if request.stays_repeatable and (self._app_keeps_alive or not self._met_stale):
            return pool.take()
        if self._app_keeps_alive and (connection := pool.take(trio.current_time() - JUST_USED_SECONDS)):
            return connection
        # Free a tunnel for the new connection. The oldest stays to show whether the app keeps them alive.
        if len(pool.idle) > (0 if self._app_keeps_alive else 1):
            pool.idle.pop().stream.close()
        return None
