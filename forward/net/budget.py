"""The process's one budget for bytes that wait for slow readers.

A connection holds at most one read for each direction, so it is reads that shrink as the budget is used up.
The smallest read is every connection's own, and is not counted.
"""

import threading

from forward.model.spec import MEMORY_BUDGET

# A read takes at most this part of what is left.
_SHARES = 8
# No kernel buffers this much, so a source that has given more has had a reader. Half of the budget is kept
# for those, and so a running download stays fast beside any number that stalled at their start.
_PROVEN = 32 * 1024 * 1024


class Budget:
    def __init__(self) -> None:
        self.limit = MEMORY_BUDGET
        self.held = 0
        self._lock = threading.RLock()  # each blocking or asyncio `connect()` has a thread of its own

    def share(self, received: int) -> int:
        """How much may be read at once from a source that has given `received` bytes so far."""
        return max((self.limit if received > _PROVEN else self.limit // 2) - self.held, 0) // _SHARES

    def add(self, size: int) -> None:
        with self._lock:
            self.held += size


budget = Budget()
