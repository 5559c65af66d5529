"""Plain counters for one forward. The log, the metrics and the status all read these."""

import time
from bisect import bisect_left
from collections import Counter

from forward.model.errors import ForwardError, copy_error
from forward.net.sockets import SocketStream

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Histogram:
    """Counts durations by bucket.

    `counts[i]` counts the durations above `BUCKETS[i - 1]` and up to `BUCKETS[i]`. The extra count at the end
    is for durations above the largest bucket.
    """

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS) + 1)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        self.sum += seconds


class Stats:
    def __init__(self) -> None:
        self.connections = 0
        self.errors: Counter[str] = Counter()
        """The number of errors for each `ForwardError.reason`."""
        self.last_error: str | None = None
        self.last_error_at: float | None = None
        self.latest_connection_error: ForwardError | None = None
        """The most recent error. It is reset to None whenever a new client connects."""
        self.connect_seconds = Histogram()
        self.requests: Counter[tuple[str, int]] = Counter()
        """Counts by method and status. Unusual methods are counted as "other"."""
        self.request_seconds = Histogram()
        """The time from each request until its response's head."""
        self._clients: set[SocketStream] = set()
        self._received = self._sent = 0

    @property
    def active(self) -> int:
        return len(self._clients)

    @property
    def bytes_received(self) -> int:
        """The bytes received from all clients, both open and closed."""
        return self._received + sum(client.bytes_received for client in self._clients)

    @property
    def bytes_sent(self) -> int:
        return self._sent + sum(client.bytes_sent for client in self._clients)

    def opened(self, client: SocketStream) -> None:
        self.connections += 1
        self.latest_connection_error = None
        self._clients.add(client)

    def closed(self, client: SocketStream) -> None:
        self._clients.remove(client)
        self._received += client.bytes_received
        self._sent += client.bytes_sent

    def failed(self, error: ForwardError) -> None:
        self.errors[error.reason] += 1
        self.last_error, self.last_error_at = str(error), time.time()
        # Keep a copy without the traceback, whose frames would keep the connection's buffers in memory.
        self.latest_connection_error = copy_error(error)
