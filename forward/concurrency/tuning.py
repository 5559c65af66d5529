"""Tunes a process for many connections. Only a program may do that, and never the library."""

import gc
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import trio

from forward.concurrency.nurseries import open_background
from forward.system import heap
from forward.system.processes import raise_descriptor_limit

T = TypeVar("T")
Args = TypeVarTuple("Args")


def run_server(main: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """As `trio.run`, in a process that is tuned for many connections."""

    async def run() -> T:
        async with open_background() as nursery:
            nursery.start_soon(heap.return_freed_memory)
            return await main(*args)

    # A connection takes two descriptors, and the usual soft limit is 1,024 or less.
    raise_descriptor_limit()
    gc.freeze()  # imported modules are never freed, so the collector can skip them
    gc.set_threshold(10_000)  # with the default, a few dozen busy connections trigger collections constantly
    return trio.run(run)
