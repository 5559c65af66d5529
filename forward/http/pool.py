"""Idle HTTP connections to one server."""

import math

import trio

from forward.http.client import HttpConnection
from forward.http.messages import Request

# The most idle connections kept to one pod, or to one server that is reached directly.
MAX_IDLE = 64
# Some load balancers drop a connection after 20 idle seconds, so we close ours sooner.
IDLE_SECONDS = 15
# A request that cannot be repeated reuses a direct connection only if it has been idle for less than this. A
# firewall may have dropped an older connection without telling us, and the request would then fail.
FRESH_SECONDS = 1


class ConnectionPool:
    def __init__(self) -> None:
        self.idle: list[HttpConnection] = []
        """The connection that has been idle longest comes first."""
        self.has_met_closed = False
        """Whether a request has gone out on a connection that the server had closed."""
        self._closed = False

    def take(self, request: Request) -> HttpConnection | None:
        """Take an idle connection that is safe for `request`, or return None.

        This base class accepts any open connection. Subclasses are stricter where a connection may be dead
        without our knowing.
        """
        return self.take_recent(math.inf)

    def take_recent(self, seconds: float) -> HttpConnection | None:
        """Take the most recently used open connection, or return None if none was used within `seconds`."""
        while self.idle and self.idle[-1].idle_since >= trio.current_time() - seconds:
            connection = self.idle.pop()
            if connection.is_usable():
                return connection
            connection.stream.close()
        return None

    def put(self, connection: HttpConnection) -> None:
        if self._closed or len(self.idle) >= MAX_IDLE:
            connection.stream.close()
        else:
            connection.idle_since = trio.current_time()
            self.idle.append(connection)

    def sweep(self, idle_seconds: float | None = None) -> None:
        """Close the connections that have expired, or that the server has closed."""
        if not self.idle:
            return
        oldest = trio.current_time() - (idle_seconds or IDLE_SECONDS)
        idle, self.idle = self.idle, []
        for connection in idle:
            if connection.idle_since > oldest and connection.is_usable():
                self.idle.append(connection)
            else:
                connection.stream.close()

    def close(self) -> None:
        """Close the idle connections. A connection that is in use is closed when it is `put` back."""
        self._closed = True
        while self.idle:
            self.idle.pop().stream.close()


class DirectPool(ConnectionPool):
    """For sockets that cross a network, where a firewall may drop an idle one without telling either end."""

    def take(self, request: Request) -> HttpConnection | None:
        return self.take_recent(math.inf if request.stays_repeatable else FRESH_SECONDS)
