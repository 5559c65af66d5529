"""Idle HTTP connections to one server."""

import trio

from forward.http.client import Connection

MAX_IDLE = 64
# Under the 20 s after which the most impatient load balancers drop a connection.
IDLE_SECONDS = 15
# A connection that was read this recently is not looked at again, which under load saves a system call.
UNCHECKED_SECONDS = 0.002


class ConnectionPool:
    def __init__(self) -> None:
        self.idle: list[Connection] = []
        """The longest idle first."""
        self._closed = False

    def take(self, used_since: float = float("-inf")) -> Connection | None:
        """The connection that was used last, unless that was before `used_since`."""
        while self.idle and self.idle[-1].idle_since >= used_since:
            connection = self.idle.pop()
            if trio.current_time() < connection.idle_since + UNCHECKED_SECONDS or connection.is_usable():
                return connection
            connection.stream.close()
        return None

    def put(self, connection: Connection) -> None:
        if self._closed or len(self.idle) >= MAX_IDLE:
            connection.stream.close()
        else:
            connection.idle_since = trio.current_time()
            self.idle.append(connection)

    def sweep(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Close the connections that have expired, or that the server has closed."""
        oldest = trio.current_time() - idle_seconds
        idle, self.idle = self.idle, []
        for connection in idle:
            if connection.idle_since > oldest and connection.is_usable():
                self.idle.append(connection)
            else:
                connection.stream.close()

    def close(self) -> None:
        """Close the idle connections, and the others as they come back."""
        self._closed = True
        while self.idle:
            self.idle.pop().stream.close()
