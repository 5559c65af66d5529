"""A nursery for background tasks, which run until the block that started them ends."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from forward.model.errors import ungrouped


@asynccontextmanager
async def open_background() -> AsyncIterator[trio.Nursery]:
    """Open a nursery whose tasks are cancelled when the block ends.

    Errors are not wrapped in an `ExceptionGroup`.
    """
    with ungrouped():
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
