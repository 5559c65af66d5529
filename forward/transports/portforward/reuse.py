"""Idle HTTP connections over port-forward, which shows a pod's close a second late.

An idle connection may thus be dead unseen, and a request that is sent on it is lost.
"""

import trio

from forward.http.client import Connection
from forward.http.messages import Request
from forward.http.pool import ConnectionPool

# An app that keeps connections alive does not close one this soon after its last response.
JUST_USED_SECONDS = 0.02
CLOSE_SHOWS_SECONDS = 1.5


class WaryPool(ConnectionPool):
    _app_keeps_alive = False

    def take(self, request: Request) -> Connection | None:
        # A try on a closed connection costs a second, so after one the app must show that it keeps them.
        if request.stays_repeatable and (self._app_keeps_alive or not self.has_met_closed):
            return super().take(request)
        # Any other request is safe only on a connection that was used a moment ago, of such an app.
        if self._app_keeps_alive and (connection := self.take_recent(JUST_USED_SECONDS)):
            return connection
        # Free a tunnel for the new connection. The oldest stays to show whether the app keeps them alive.
        if len(self.idle) > (0 if self._app_keeps_alive else 1):
            self.idle.pop().stream.close()
        return None

    def put(self, connection: Connection) -> None:
        self._app_keeps_alive |= connection.responses > 1
        super().put(connection)

    def sweep(self, idle_seconds: float | None = None) -> None:
        super().sweep(idle_seconds)
        if self.idle and self.idle[0].idle_since < trio.current_time() - CLOSE_SHOWS_SECONDS:
            self._app_keeps_alive = True
