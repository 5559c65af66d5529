"""Two nudges to glibc's allocator. They retune the whole process, so a library must not give them."""

import ctypes
import mmap
import sys
from contextlib import suppress

import trio

TRIM_SECONDS = 2
TRIM_ABOVE = 4 * 1024 * 1024


def expect_large_blocks() -> None:
    """glibc maps and unmaps each large block afresh, until it has seen a larger one freed.

    The page faults were a third of our time in a bulk transfer.
    """
    bytes(4 * 1024 * 1024)


async def return_freed_memory() -> None:
    """glibc keeps what a burst of connections has freed, so ask for it while we are above our start."""
    if sys.platform != "linux":
        return
    with suppress(OSError, AttributeError), open("/proc/self/statm", "rb", 0) as statm:  # noqa: ASYNC230
        trim, start = ctypes.CDLL(None).malloc_trim, None  # other C libraries do it unasked
        while True:
            statm.seek(0)
            resident = int(statm.read(100).split()[1]) * mmap.PAGESIZE
            if resident > (start := start or resident) + TRIM_ABOVE:
                trim(0)
            await trio.sleep(TRIM_SECONDS)
