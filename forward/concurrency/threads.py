"""Runs blocking jobs in threads. Use this module instead of `trio.to_thread`.

`trio.to_thread` keeps an idle thread for ten seconds, so the thread would outlive the library's `connect()`
block. The threads started here end with their job. Nothing limits their number, so each caller must run only
a few at a time.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import trio

T = TypeVar("T")


def is_exiting() -> bool:
    """Whether the program's main thread has come to its end."""
    return not threading.main_thread().is_alive()


def start_thread(job: Callable[[], T], deliver: Callable[[T | BaseException], object], name: str) -> None:
    """Run `job` in a new thread.

    When that thread has ended, `deliver` is called in the trio thread with the job's result or exception. If
    the trio loop has finished by then, the result is dropped.
    """
    token = trio.lowlevel.current_trio_token()

    def run() -> None:
        result: T | BaseException
        try:
            result = job()
        except BaseException as error:
            result = error
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(finish, result)

    def finish(result: T | BaseException) -> None:
        if thread.ident:
            thread.join()  # this is instant, since scheduling `finish` was the thread's last step
        deliver(result)

    thread = threading.Thread(target=run, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        if not is_exiting():
            raise
        # Python 3.12 cannot start a thread while it exits, but an unfinished upload may still need
        # credentials then. So the job runs in this thread.
        run()


class SharedJob:
    """Runs a job in a thread, one run at a time, for all the tasks that need its result."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._done: trio.Event | None = None
        self._on_abandoned: Callable[[], object] | None = None
        self._waiting = 0

    @property
    def is_running(self) -> bool:
        return self._done is not None

    def start(
        self,
        job: Callable[[], T],
        deliver: Callable[[T | BaseException], object],
        on_abandoned: Callable[[], object] | None = None,
    ) -> None:
        """Start a run, with the arguments of `start_thread`. No other run may be in progress.

        `on_abandoned` is called if the last task that waits for this run is cancelled.
        """
        assert self._done is None
        done = trio.Event()

        def finish(result: T | BaseException) -> None:
            self._done, self._waiting = None, 0
            done.set()
            deliver(result)

        start_thread(job, finish, self._name)
        self._done, self._on_abandoned = done, on_abandoned

    async def wait(self) -> None:
        """Wait until the current run's result has been delivered.

        If nothing is running, this returns at once and is not a trio checkpoint.
        """
        if (done := self._done) is None:
            return
        self._waiting += 1
        try:
            await done.wait()
        finally:
            if not done.is_set():
                self._waiting -= 1
                if not self._waiting and self._on_abandoned:
                    self._on_abandoned()


async def in_thread(job: Callable[[], T], *, abandon_on_cancel: bool = False) -> T:
    """Run `job` in a new thread, and return its result or raise its exception.

    As with `trio.to_thread.run_sync`, a cancellation waits for the job unless `abandon_on_cancel` is set.
    """
    results: list[T | BaseException] = []
    done = trio.Event()

    def deliver(result: T | BaseException) -> None:
        results.append(result)
        done.set()

    await trio.lowlevel.checkpoint_if_cancelled()
    start_thread(job, deliver, "forward worker")
    with trio.CancelScope(shield=not abandon_on_cancel):
        await done.wait()
    if isinstance(result := results.pop(), BaseException):
        raise result
    return result
