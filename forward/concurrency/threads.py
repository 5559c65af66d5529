"""The one way to run a job in a thread.

`trio.to_thread` keeps a finished thread for ten seconds, so it would outlive the library's `connect()` block.
These threads end with their job. Nothing limits their number: a caller runs few at a time.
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

    When that thread has ended, `deliver` is called in the trio thread with the job's result or exception.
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
        run()  # Python 3.12 starts no thread during its exit, when uploads may still need credentials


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
        """As `start_thread`, for a job that is not running.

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
        """Wait until the present run has been delivered. Not a checkpoint if there is none."""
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
    """`start_thread`, and wait for the result, as with `trio.to_thread.run_sync`."""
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
