"""Helpers for nurseries: background tasks that end with a block, and errors without an exception group."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager

import trio


@asynccontextmanager
async def open_background() -> AsyncIterator[trio.Nursery]:
    """Open a nursery whose tasks are cancelled when the block ends.

    Errors are not wrapped in an `ExceptionGroup`.
    """
    with ungrouped():
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()


class ungrouped(AbstractContextManager[None]):
    """Unwraps a nursery's exception group: raises its first error, with any others attached as notes."""

    def __exit__(self, _kind: object, group: BaseException | None, _traceback: object) -> None:
        if not isinstance(group, BaseExceptionGroup) or not (failures := group.split(trio.Cancelled)[1]):
            return
        # Unwrap only one level. A group that the caller's own code raised must reach the caller as a group.
        first, *others = failures.exceptions
        for other in others:
            first.add_note(f"at the same time: {other!r}")
        context = first.__context__
        try:
            raise first
        finally:
            first.__context__ = context  # undo `raise`, which made the group this error's context
            # The error's traceback refers to this frame, and these variables refer back to the error. That
            # cycle would keep the buffers of every frame in the traceback until the garbage collector ran.
            del first, failures, group, _traceback
