"""Worker threads that end with their job."""

import threading

import pytest
import trio

from forward.concurrency.threads import in_thread


async def test_thread_is_gone_once_its_result_is_in():
    thread = await in_thread(threading.current_thread)
    assert thread not in threading.enumerate()
    with pytest.raises(ZeroDivisionError):
        await in_thread(lambda: 1 / 0)


async def test_cancelled_wait_may_abandon_its_thread():
    release = threading.Event()
    with trio.move_on_after(0.01) as scope:
        await in_thread(lambda: release.wait(10), abandon_on_cancel=True)
    release.set()
    assert scope.cancelled_caught
