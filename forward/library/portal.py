"""The portal: a background thread that runs trio, and takes jobs from any other thread.

The modules `blocking` and `awaiting` start those jobs and wait for their results.
"""

import math
import os
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Generic, Self, TypeVar

import trio

from forward.calls.lifetime import ended
from forward.concurrency.threads import in_thread
from forward.model.errors import ConfigError

T = TypeVar("T")
Notify = Callable[[], object]


class Job(Generic[T]):
    """A piece of work that runs in the trio thread.

    `ready` becomes true when `result()` may be called, and `ended` when the work is over. The job calls
    `notify`, in the trio thread, whenever either has changed.
    """

    value: T

    def __init__(self, notify: Notify) -> None:
        self.ready = self.ended = False
        self._error: BaseException | None = None
        self._notify = notify
        self._scope = trio.CancelScope()
        self._started = False

    def result(self) -> T:
        self.check()
        if not hasattr(self, "value"):
            raise ended()
        return self.value

    def check(self) -> None:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # or the traceback keeps this job alive in a cycle

    async def work(self) -> None:
        raise NotImplementedError

    def cancel(self) -> None:
        """Cancel the job. Call this only in the trio thread; other threads use `Portal.cancel`."""
        self._scope.cancel()
        if not self._started:
            self._end()

    def _end(self, error: BaseException | None = None) -> None:
        self._error, self.ended, self.ready = error, True, True
        self._notify()


class CallJob(Job[T]):
    """Runs one async function.

    If the function returns although the caller has cancelled the job, its result is passed to
    `on_late_result`. That lets received bytes be put back, or a new stream be closed, instead of being lost.
    """

    def __init__(
        self, notify: Notify, function: Callable[[], Awaitable[T]], on_late_result: Callable[[T], None] | None
    ) -> None:
        super().__init__(notify)
        self._function, self._on_late_result = function, on_late_result

    async def work(self) -> None:
        self.value = await self._function()
        if self._scope.cancel_called:
            self._hand_back()

    def cancel(self) -> None:
        super().cancel()
        self._hand_back()

    def _hand_back(self) -> None:
        if self._on_late_result and hasattr(self, "value"):
            self._on_late_result(self.value)


class BlockJob(Job[T]):
    """Holds an `async with` block open. `ready` becomes true as soon as the block has been entered."""

    def __init__(self, notify: Notify, manager: AbstractAsyncContextManager[T]) -> None:
        super().__init__(notify)
        self._manager = manager
        self._left = trio.Event()

    async def work(self) -> None:
        async with self._manager as self.value:
            self.ready = True
            self._notify()
            await self._left.wait()

    def leave(self) -> None:
        """Exit the block. Call this only in the trio thread; other threads use `Portal.leave`."""
        self._left.set()


class Portal:
    def __init__(self) -> None:
        self._ended = False
        self.thread = threading.Thread(target=self._run, name="forward", daemon=True)
        self._process = os.getpid()
        self._lock = threading.RLock()  # a signal handler or a finalizer may call in
        self._early: list[Callable[[], object]] = []
        self._token: trio.lowlevel.TrioToken | None = None
        self._nursery: trio.Nursery | None = None
        self._jobs: set[Job[Any]] = set()
        self._stopped = trio.Event()
        self._crash: BaseException | None = None

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that has the thread."""
        return os.getpid() != self._process

    def soon(self, function: Callable[[], object]) -> bool:
        """Queue `function` to run in the trio thread. Returns False if this process has no such thread."""
        if self.is_inherited:
            return False
        with self._lock:
            if self._token is None:
                self._early.append(function)
                return not self._ended
        try:
            self._token.run_sync_soon(function)
        except trio.RunFinishedError:
            return False
        return True

    def catch_up(self) -> None:
        """Block until the task that the trio thread is running has reached its next checkpoint."""
        done = threading.Event()
        if threading.current_thread() is not self.thread and self.soon(done.set):
            done.wait()

    def start(self, job: Job[Any]) -> None:
        if self.is_inherited:
            raise ConfigError(
                "a cluster cannot be used after a fork", cure="connect again in the new process"
            )
        if not self.soon(partial(self._spawn, job)):
            job._end(self._crash)

    def cancel(self, job: Job[Any]) -> None:
        if not self.soon(job.cancel) and not job.ended:
            job._end()

    def leave(self, job: BlockJob[Any]) -> None:
        if not self.soon(job.leave) and not job.ended:
            job._end()

    def stop(self) -> None:
        """Cancel every job, and end the thread."""
        self.soon(self._stop)

    def _spawn(self, job: Job[Any]) -> None:
        if self._nursery:
            job._started = True
            self._jobs.add(job)
            self._nursery.start_soon(self._work_on, job)
        else:
            job._end(self._crash)

    async def _work_on(self, job: Job[Any]) -> None:
        error = None
        try:
            with job._scope:
                await job.work()
        except BaseException as failure:
            error = failure
        job._end(error)
        self._jobs.remove(job)

    def _stop(self) -> None:
        self._nursery = None
        for job in self._jobs:
            job._scope.cancel()
        self._stopped.set()

    def _run(self) -> None:
        try:
            trio.run(self._serve)
        except BaseException as error:  # out of descriptors, most likely
            self._crash = error
        with self._lock:
            self._ended = True
            for function in self._early:
                function()

    async def _serve(self) -> None:
        trio.socket.set_custom_hostname_resolver(_ThreadedDns())
        async with trio.open_nursery() as self._nursery:
            with self._lock:
                self._token = trio.lowlevel.current_trio_token()
                while self._early:
                    self._token.run_sync_soon(self._early.pop(0))
            await self._stopped.wait()


class _ThreadedDns(trio.abc.HostnameResolver):
    """Runs each DNS lookup in a thread that exits afterwards.

    trio's own resolver keeps idle threads for reuse, and those would outlive a closed cluster.
    """

    async def getaddrinfo(
        self, host: Any, port: Any, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> Any:
        lookup = partial(socket.getaddrinfo, host, port, family, type, proto, flags)
        return await in_thread(lookup, abandon_on_cancel=True)

    async def getnameinfo(self, sockaddr: Any, flags: int) -> tuple[str, str]:
        return await in_thread(partial(socket.getnameinfo, sockaddr, flags), abandon_on_cancel=True)


class BodyFeed:
    """A request body that trio reads from an iterator in the caller's thread.

    trio calls `ask` when it wants a chunk. The caller's thread must answer each call with exactly one `give`.
    """

    def __init__(self, portal: Portal, ask: Notify) -> None:
        self._portal, self._ask = portal, ask
        # The channel needs no limit, because an item is sent only in answer to an `ask`.
        self._sender, self._receiver = trio.open_memory_channel[Any](math.inf)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._ask()
        if isinstance(item := await self._receiver.receive(), BaseException):
            raise item
        return item

    def give(self, item: object) -> None:
        """Pass trio the next item: a chunk, an exception to raise, or `StopAsyncIteration()` at the end."""
        self._portal.soon(partial(self._sender.send_nowait, item))
