"""A home for tasks that serve a block of code, and have no end of their own."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from forward.model.errors import ungrouped


@asynccontextmanager
async def open_background() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks are cancelled when its block ends. An error comes out as itself."""
    with ungrouped():
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
