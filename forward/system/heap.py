"""Tunes glibc's allocator. That affects the whole process, so only our own programs may do it.

The library runs in a user's process, and must not call these functions.
"""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import suppress

TRIM_ABOVE = 4 * 1024 * 1024


def expect_large_blocks() -> None:
    """Allocate and free one large block, so that glibc reuses its heap for smaller ones.

    Otherwise it maps and unmaps each large block, and the page faults take a third of a bulk transfer's time.
    """
    bytes(4 * 1024 * 1024)


def trims() -> Iterator[None]:
    """At each step, make glibc return freed memory to the system, if we use more than at the first step."""
    if sys.platform != "linux":
        return
    with suppress(OSError, AttributeError), open("/proc/self/statm", "rb", 0) as statm:
        trim, start = ctypes.CDLL(None).malloc_trim, None  # only glibc has or needs `malloc_trim`
        while True:
            statm.seek(0)
            resident = int(statm.read(100).split()[1]) * mmap.PAGESIZE
            if resident > (start := start or resident) + TRIM_ABOVE:
                trim(0)
            yield
