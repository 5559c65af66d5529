"""Tunes a process for many connections.

The settings affect the whole process, so only our own commands use this module. The library must not change
the process of the program that imports it.
"""

import gc
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import trio

from forward.concurrency.nurseries import open_background
from forward.system import heap
from forward.system.processes import raise_descriptor_limit

# Each trim walks the whole heap, which an idle process should not do often.
TRIM_SECONDS = 10

T = TypeVar("T")
Args = TypeVarTuple("Args")


def run_server(main: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Tune the process for many connections, and then run `main` as `trio.run` does."""

    async def run() -> T:
        async with open_background() as nursery:
            nursery.start_soon(_return_freed_memory)
            return await main(*args)

    # A connection takes two descriptors, and the usual soft limit is 1,024 or less.
    raise_descriptor_limit()
    gc.freeze()  # imported modules are never freed, so the collector can skip them
    gc.set_threshold(10_000)  # with the default, a few dozen busy connections trigger collections constantly
    return trio.run(run)


async def _return_freed_memory() -> None:
    for _ in heap.trims():
        await trio.sleep(TRIM_SECONDS)
