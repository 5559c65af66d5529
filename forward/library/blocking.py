"""Lets a blocking thread run a job in the portal (the background trio thread) and wait for the result.

Ctrl-C during the wait cancels the job.
"""

import io
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from forward.calls.call import Call
from forward.library.kept import Kept
from forward.library.portal import BlockJob, BodyFeed, CallJob, Job, Portal
from forward.model.errors import ConfigError
from forward.system.processes import LONGEST_WAIT

T = TypeVar("T")

Inbox = SimpleQueue[Callable[[], None] | None]
"""The queue on which a thread waits for a job.

An item of None only wakes the thread. An item that is a function is run by the waiting thread.
"""

_FILE_CHUNK = 256 * 1024


def open_kept(kept: Kept[T]) -> None:
    try:
        if not kept.owner:
            kept.portal.thread.start()
        run(kept.portal, kept.open)
    except BaseException:
        close_kept(kept, abort=True)
        raise


def close_kept(kept: Kept[T], *, abort: bool = False) -> None:
    if kept.closes_unattended():
        return
    with kept.closing():
        run(kept.portal, kept.abort if abort else kept.close)


def run(
    portal: Portal,
    function: Callable[[], Awaitable[T]],
    on_late_result: Callable[[T], None] | None = None,
    inbox: Inbox | None = None,
) -> T:
    inbox = inbox or Inbox()
    job = CallJob(partial(inbox.put, None), function, on_late_result)
    try:
        portal.start(job)
        _wait_ready(job, inbox)
    except BaseException:
        portal.cancel(job)
        _wait_ended(job, inbox)
        raise
    return job.result()


@contextmanager
def enter(portal: Portal, manager: AbstractAsyncContextManager[T], inbox: Inbox | None = None) -> Iterator[T]:
    inbox, ending = inbox or Inbox(), Inbox()

    def notify() -> None:
        inbox.put(None)
        # A thread that reads the response may take the wake-up from `inbox`, so the wait for the job's end
        # has a queue of its own.
        ending.put(None)

    job = BlockJob(notify, manager)
    try:
        portal.start(job)
        _wait_ready(job, inbox)
        yield job.result()
        portal.leave(job)
        _wait_ended(job, ending)
    except GeneratorExit:
        # Do not wait for the job. The garbage collector may be closing this generator inside the trio thread,
        # which would then wait for itself.
        portal.cancel(job)
        raise
    except BaseException:
        portal.cancel(job)
        _wait_ended(job, ending)
        raise
    job.check()


def feed_body(portal: Portal, call: Call, content: object, inbox: Inbox) -> BodyFeed | None:
    """Feed the caller's iterator to the trio thread as a request body.

    The iterator runs in the caller's own thread, while that thread waits on `inbox`. Returns None if `call`
    already holds the whole body.
    """
    if call.content is not None:
        return None
    if isinstance(content, io.BufferedIOBase):
        content = iter(partial(content.read1, _FILE_CHUNK), b"")  # iterating a file would read it by lines
    if not isinstance(content, Iterable):
        raise ConfigError("content takes bytes, text, a binary file or an iterator of bytes")
    chunks = iter(content)

    def supply() -> None:
        try:
            feed.give(next(chunks, StopAsyncIteration()))
        except BaseException as error:
            feed.give(error)
            if not isinstance(error, Exception):
                raise

    feed = BodyFeed(portal, partial(inbox.put, supply))
    return feed


def _take(inbox: Inbox) -> Callable[[], None] | None:
    """Wait for the inbox's next item. Returns None for a wake-up, and also if the wait times out."""
    with suppress(Empty):
        return inbox.get(timeout=LONGEST_WAIT)
    return None


def _wait_ready(job: Job[T], inbox: Inbox) -> None:
    while not job.ready:
        if callback := _take(inbox):
            callback()


def _wait_ended(job: Job[T], inbox: Inbox) -> None:
    callbacks = []
    while not job.ended:
        callbacks.append(_take(inbox))
    for callback in filter(None, callbacks):
        inbox.put(callback)
