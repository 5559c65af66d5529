"""Gives memory back to the system after a burst of tunnels, which glibc would keep for good."""

from contextlib import suppress

# A busy tunnel's buffers take up to a megabyte.
BURST = 16


class Heap:
    def __init__(self) -> None:
        self._peak = 0

    def note(self, tunnels: int) -> None:
        self._peak = max(self._peak, tunnels)
        if tunnels <= min(self._peak - BURST, self._peak // 2):
            self._peak = tunnels
            with suppress(ImportError, OSError, AttributeError):  # other C libraries do it unasked
                import ctypes

                ctypes.CDLL(None).malloc_trim(0)
