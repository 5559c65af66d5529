"""Spares a server that is down the retries of everyone who waits for it."""

import trio

from forward.model.errors import ForwardError

PROBE_SECONDS = 0.5


class CircuitBreaker:
    """While it is open, its user lets one probe go ahead at a time, and fails the others with `cause`."""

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
