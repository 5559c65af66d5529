"""The pool of idle HTTP connections over port-forward.

The runtime reports a pod's close a second late. An idle connection may therefore be closed without our
knowing, and a request sent on it would be lost.
"""

import trio

from forward.http.client import HttpConnection
from forward.http.messages import Request
from forward.http.pool import ConnectionPool

# An app that keeps connections alive does not close one this soon after its last response.
JUST_USED_SECONDS = 0.02
CLOSE_SHOWS_SECONDS = 1.5


class DelayedClosePool(ConnectionPool):
    _app_keeps_alive = False

    def take(self, request: Request) -> HttpConnection | None:
        # Trying a connection that the app has closed wastes a second. Once that has happened, idle
        # connections are reused only after the app has shown that it keeps connections alive.
        if request.stays_repeatable and (self._app_keeps_alive or not self.has_met_closed):
            return super().take(request)
        # A request that cannot be repeated may use only a connection that answered a moment ago, and only if
        # the app keeps connections alive.
        if self._app_keeps_alive and (connection := self.take_recent(JUST_USED_SECONDS)):
            return connection
        # Close an idle connection, so that the new connection can have its tunnel. Until we know whether the
        # app keeps connections alive, the oldest connection is left open to find that out.
        if len(self.idle) > (0 if self._app_keeps_alive else 1):
            self.idle.pop().stream.close()
        return None

    def put(self, connection: HttpConnection) -> None:
        self._app_keeps_alive |= connection.responses > 1
        super().put(connection)

    def sweep(self, idle_seconds: float | None = None) -> None:
        super().sweep(idle_seconds)
        if self.idle and self.idle[0].idle_since < trio.current_time() - CLOSE_SHOWS_SECONDS:
            self._app_keeps_alive = True
