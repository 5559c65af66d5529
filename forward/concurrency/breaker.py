"""A circuit breaker, so that a server which is down is not retried by every waiting client."""

import trio

from forward.model.errors import ForwardError

PROBE_SECONDS = 0.5


class CircuitBreaker:
    """Remembers a server's last failure, and when the next attempt (a *probe*) is allowed.

    While `is_open` is true, the caller should allow one attempt at a time, and fail the others with `cause`.
    """

    def __init__(self) -> None:
        self.is_open = False
        self.cause: ForwardError | None = None
        self.next_probe = 0.0

    @property
    def may_probe(self) -> bool:
        return trio.current_time() >= self.next_probe

    def trip(self, cause: ForwardError) -> None:
        pause = max(PROBE_SECONDS, cause.retry_after or 0)
        self.is_open, self.cause, self.next_probe = True, cause, trio.current_time() + pause

    def reset(self) -> None:
        self.is_open, self.cause, self.next_probe = False, None, 0.0
