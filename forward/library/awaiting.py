"""Lets an asyncio task run a job in the portal (the background trio thread) and wait for the result.

Cancelling the task cancels the job.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TypeVar

from forward.calls.call import Call
from forward.library.kept import Kept
from forward.library.portal import BlockJob, BodyFeed, CallJob, Portal
from forward.model.cuts import Cut
from forward.model.errors import ConfigError

T = TypeVar("T")


class _Bell:
    """Lets the trio thread wake an asyncio task."""

    def __init__(self) -> None:
        self._loop, self._rung = asyncio.get_running_loop(), asyncio.Event()

    def ring(self) -> None:
        with suppress(RuntimeError):  # the program closed its event loop before it closed the cluster
            self._loop.call_soon_threadsafe(self._rung.set)

    async def wait(self) -> None:
        await self._rung.wait()
        self._rung.clear()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.wait()

    async def until_shielded(self, condition: Callable[[], bool]) -> None:
        """Like `until`, but a cancellation is put off until the wait is over. This is for brief clean-ups."""
        cancelled = None
        while not condition():
            try:
                await self.wait()
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled


async def open_kept(kept: Kept[T]) -> None:
    try:
        if not kept.owner:
            kept.portal.thread.start()
        await run(kept.portal, kept.open)
    except BaseException:
        await close_kept(kept, abort=True)
        raise


async def close_kept(kept: Kept[T], *, abort: bool = False) -> None:
    if kept.closes_unattended():
        return
    with kept.closing():
        await run(kept.portal, kept.abort if abort else kept.close)


async def run(
    portal: Portal, function: Callable[[], Awaitable[T]], on_late_result: Callable[[T], None] | None = None
) -> T:
    bell = _Bell()
    job = CallJob(bell.ring, function, on_late_result)
    portal.start(job)
    try:
        await bell.wait()
    except BaseException as error:
        portal.cancel(job)
        if not isinstance(error, GeneratorExit):
            await bell.until_shielded(lambda: job.ended)
        raise
    return job.result()


@asynccontextmanager
async def enter(portal: Portal, manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
    bell = _Bell()
    job = BlockJob(bell.ring, manager)
    portal.start(job)
    try:
        await bell.until(lambda: job.ready)
        yield job.result()
        portal.leave(job)
        await bell.until(lambda: job.ended)
    except BaseException:
        portal.cancel(job)
        await bell.until_shielded(lambda: job.ended)
        raise
    job.check()


@asynccontextmanager
async def feed_body(portal: Portal, call: Call, content: object) -> AsyncIterator[BodyFeed | None]:
    """Feed the caller's async iterator to the trio thread as a request body.

    The iterator runs in the caller's own event loop, in a task that ends with the block.
    """
    if call.content is not None:
        yield None
        return
    if not isinstance(content, AsyncIterable):
        raise ConfigError("content takes bytes, text or an async iterator of bytes")
    wanted, finished = _Bell(), _Bell()
    feed = BodyFeed(portal, wanted.ring)

    async def supply() -> None:
        await wanted.wait()
        try:
            async for chunk in content:
                feed.give(chunk)
                await wanted.wait()
        except Exception as error:
            feed.give(error)
        except BaseException:
            feed.give(Cut("the request's body was interrupted"))
            raise
        else:
            feed.give(StopAsyncIteration())

    task = asyncio.create_task(supply(), name="forward upload")
    task.add_done_callback(lambda _: finished.ring())
    try:
        yield feed
    finally:
        task.cancel()
        await finished.until_shielded(task.done)
