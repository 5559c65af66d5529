"""The process-wide memory budget for bytes that wait for slow readers.

A connection buffers at most one read in each direction, so the budget is enforced by making reads smaller.
Every connection may always make a read of the smallest size, which is not counted.
"""

import threading

from forward.model.spec import MEMORY_BUDGET

# One read may take at most 1/_SHARES of the remaining budget.
_SHARES = 8
# 32 MiB is more than the socket buffers hold, so once a source has given that much, its client must be
# reading. Half of the budget is reserved for such sources, so that a running download stays fast however many
# others stalled at their start.
_PROVEN = 32 * 1024 * 1024


class MemoryBudget:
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


budget = MemoryBudget()
