"""Many clusters tick from one task, and none of them can tell."""

from collections import Counter
from functools import partial

import pytest
import trio

from forward.dial.ticks import tick_forever


async def tick_for(seconds, tick):
    with trio.move_on_after(seconds):
        await tick_forever(tick)


async def test_ticks_go_on_when_the_task_that_made_them_leaves(autojump_clock):
    counts = Counter()
    async with trio.open_nursery() as nursery:
        for seconds in (2.5, 4.5, 9.5):
            nursery.start_soon(tick_for, seconds, partial(counts.update, [seconds]))
            await trio.sleep(0.01)
    assert counts == {2.5: 2, 4.5: 4, 9.5: 9}


@pytest.mark.parametrize("start", [0, 0.2, 0.25, 0.7, 0.99])
async def test_the_first_tick_comes_after_about_a_second(autojump_clock, start):
    times = []
    await trio.sleep(start)
    await tick_for(3.1, lambda: times.append(trio.current_time() - start))
    assert 0.75 <= times[0] <= 1
    assert times == pytest.approx([times[0], times[0] + 1, times[0] + 2])


@pytest.mark.parametrize("failing_first", [False, True])
async def test_an_error_reaches_only_the_task_whose_tick_raised_it(autojump_clock, failing_first):
    async def failing():
        with pytest.raises(ZeroDivisionError):
            await tick_forever(lambda: 1 / 0)

    ticks = []
    tasks = [partial(tick_for, 3.5, lambda: ticks.append(1)), failing]
    async with trio.open_nursery() as nursery:
        for task in tasks[::-1] if failing_first else tasks:
            nursery.start_soon(task)
            await trio.sleep(0.01)
    assert len(ticks) == 3


async def test_a_process_that_was_suspended_does_not_catch_up(autojump_clock):
    ticks = []
    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick_for, 100.9, lambda: ticks.append(1))
        await trio.sleep(0.5)
        autojump_clock.jump(100)
    assert len(ticks) == 1
