"""The process-wide memory budget for bytes that wait for slow readers.

A connection buffers at most one read in each direction, so the budget is enforced by making reads smaller.
Every connection may always make a read of the smallest size, which is not counted.
"""

import threading

from forward.model.spec import MEMORY_BUDGET

# One read may take at most 1/_SHARES of the remaining budget.
_SHARES = 8
# A stream counts as proven once we have received this many bytes from it. That is more than the socket
# buffers hold, so the client at the other end must be reading. Half of the budget is reserved for proven
# streams, so that a running download stays fast however many others stalled at their start.
_PROVEN = 32 * 1024 * 1024


class MemoryBudget:
    def __init__(self) -> None:
        self.limit = MEMORY_BUDGET
        self.held = 0
        self._lock = threading.RLock()  # each blocking or asyncio `connect()` has a thread of its own

    def share(self, received: int) -> int:
        """Return the largest read allowed from a stream that has delivered `received` bytes so far."""
        return max((self.limit if received > _PROVEN else self.limit // 2) - self.held, 0) // _SHARES

    def add(self, size: int) -> None:
        with self._lock:
            self.held += size


budget = MemoryBudget()
