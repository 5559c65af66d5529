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


def start_thread(job: Callable[[], T], deliver: Callable[[T | BaseException], object], name: str) -> None:
    """`deliver` gets what `job` returned or raised. It runs in the trio thread, once the other is gone."""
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
        thread.join()  # it has nothing left to do
        deliver(result)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()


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
