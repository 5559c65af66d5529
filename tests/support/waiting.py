"""Waiting for a condition rather than for the clock."""

import time

import trio


def wait_until(condition, deadline=30, *, what=None, ignore=(), longest_pause=0.25):
    """Return the first true result of `condition()`; fail after `deadline` seconds.

    Exceptions of the types in `ignore` count as "not yet".
    """
    end, pause = time.monotonic() + deadline, min(0.01, longest_pause)
    while True:
        try:
            if last := condition():
                return last
        except ignore as error:
            last = error
        if time.monotonic() > end:
            raise AssertionError(f"waited {deadline} s for {what or condition.__name__}; last saw {last!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, longest_pause)


async def until(condition):
    with trio.fail_after(10):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)
