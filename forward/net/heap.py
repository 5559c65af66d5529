"""Two nudges to glibc's allocator, which neither harm nor help with another."""

from contextlib import suppress
from functools import cache

# A busy tunnel's buffers take up to a megabyte.
BURST = 16


@cache
def expect_large_blocks() -> None:
    """glibc maps and unmaps each large block afresh, until it has seen a larger one freed.

    The page faults were a third of our time in a bulk transfer.
    """
    bytes(4 * 1024 * 1024)


class Heap:
    """Gives memory back to the system after a burst of tunnels, which glibc would keep for good."""

    def __init__(self) -> None:
        self._peak = 0

    def note(self, tunnels: int) -> None:
        self._peak = max(self._peak, tunnels)
        if tunnels <= min(self._peak - BURST, self._peak // 2):
            self._peak = tunnels
            with suppress(ImportError, OSError, AttributeError):  # other C libraries do it unasked
                import ctypes

                ctypes.CDLL(None).malloc_trim(0)
