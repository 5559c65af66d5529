"""Tunes a process for many connections. Only a program may do that, and never the library."""

import gc
import resource
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

import trio

from forward.concurrency import heap
from forward.concurrency.nurseries import open_background

T = TypeVar("T")
Args = TypeVarTuple("Args")

WANTED_DESCRIPTORS = 65536


def run_server(main: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """As `trio.run`, in a process that is tuned for many connections."""

    async def run() -> T:
        async with open_background() as nursery:
            nursery.start_soon(heap.return_freed_memory)
            return await main(*args)

    # A connection takes two descriptors, and the usual soft limit is 1,024 or less.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    ceiling = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, WANTED_DESCRIPTORS)
    for wanted in (min(ceiling, 10240), ceiling):  # macOS refuses more than the first
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    gc.freeze()  # the modules are here to stay, so no collection need walk them
    gc.set_threshold(10_000)  # by default, a few dozen connections in flight set off one after another
    return trio.run(run)
