"""Holds an `async with` block open across calls, so that a cluster or port can be closed like a file."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, Generic, TypeVar

import trio

from forward.calls.lifetime import ended
from forward.library.portal import CallJob, Portal
from forward.model.errors import ConfigError

T = TypeVar("T")

# The open clusters. This set keeps them alive, so that only `close` or the interpreter's exit ends one, and
# never the garbage collector.
_clusters: set["Kept[Any]"] = set()


class Kept(Generic[T]):
    """An `async with` block that is held open by a job in the portal (the background trio thread).

    The `owner` of a port or an exposed Service is its cluster. A cluster has no owner. When a cluster is
    closed, it first closes the blocks that it owns, then leaves its own block, and then stops the portal.
    """

    value: T

    def __init__(
        self,
        portal: Portal,
        make_block: Callable[[], AbstractAsyncContextManager[T]],
        owner: "Kept[Any] | None" = None,
    ) -> None:
        self.portal, self.owner = portal, owner
        self._make_block = make_block
        self._job = CallJob(self._on_end, self._hold, None)
        self._owned: set[Kept[Any]] = set()
        self._settled, self._leaving, self._ended = trio.Event(), trio.Event(), trio.Event()

    def closes_unattended(self) -> bool:
        """Whether the caller must skip waiting for `close`, because that wait would never end.

        That is so after a fork, during interpreter shutdown, once the portal's thread has ended, and inside
        that thread. In the last case, this method also starts the close in the background.
        """
        if self.portal.is_inherited or sys.is_finalizing() or not self.portal.thread.is_alive():
            return True
        if threading.current_thread() is not self.portal.thread:
            return False
        self.portal.soon(self._leaving.set)  # the collector is running a program's `__del__` in that thread
        return True

    @contextmanager
    def closing(self) -> Iterator[None]:
        """Wrap a caller's wait for `close` or `abort`. For a cluster, this also ends the portal's thread."""
        try:
            yield
        except ConfigError:
            if not self._job.ended:  # else another caller has closed the cluster first
                raise
        finally:
            if not self.owner:
                self.portal.stop()
                self.portal.thread.join()

    async def open(self) -> None:
        """Enter the block. If this is cancelled, call `abort`, or the block may still open and stay open."""
        if self.owner and self.owner._leaving.is_set():
            raise ended()
        self._siblings.add(self)
        self.portal.start(self._job)
        await self._settled.wait()
        if self._job.ended:
            self._job.check()
            raise ended()

    async def close(self) -> None:
        """Leave the block normally, which delivers pending uploads. Cancelling this call aborts the block."""
        self._leaving.set()
        try:
            await self._ended.wait()
        finally:
            await self.abort()
        self._job.check()

    async def abort(self) -> None:
        """Cancel the block, and wait for its end."""
        if not self._job.ended:
            self._job.cancel()
        with trio.CancelScope(shield=True):
            await self._ended.wait()

    @property
    def _siblings(self) -> set["Kept[Any]"]:
        return self.owner._owned if self.owner else _clusters

    async def _hold(self) -> None:
        async with self._make_block() as self.value:
            self._settled.set()
            try:
                await self._leaving.wait()
                for each in self._owned:
                    each._leaving.set()
                for each in list(self._owned):
                    if each._settled.is_set():  # a block that is still opening has no uploads yet
                        await each._ended.wait()
            finally:
                self._leaving.set()
                for each in list(self._owned):
                    await each.abort()

    def _on_end(self) -> None:
        self._siblings.discard(self)
        self._settled.set()
        self._ended.set()
        if not self.owner:
            self.portal.stop()


def is_interruption(kind: type[BaseException] | None) -> bool:
    """Whether an exception of type `kind` should abort a block without delivering its uploads.

    That is so for Ctrl-C and cancellation, but not for ordinary exceptions or `SystemExit`.
    """
    return kind is not None and not issubclass(kind, Exception | SystemExit)


@atexit.register
def _close_clusters() -> None:
    """Close the open clusters at exit.

    Their threads are daemons, so they would otherwise die with uploads unfinished and a relay's session open.
    """
    clusters = list(_clusters)
    for kept in clusters:
        kept.portal.soon(kept._leaving.set)
    for kept in clusters:
        kept.portal.thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clusters.clear)
