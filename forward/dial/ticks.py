"""Lets the clusters, which each tick once a second, share a few timers."""

import trio
from trio.lowlevel import ParkingLot, RunVar

# The ticks of one second fall on this many moments, so that many tasks do not all run in one long pass.
PHASES = 4

_followers: RunVar[dict[float, ParkingLot]] = RunVar("forward ticks")


async def next_tick() -> None:
    """Sleep for about a second.

    A timer of its own is a large part of what an idle cluster costs. So the first task that waits for a given
    moment sets the timer, and the others wait for that task.
    """
    due = round(PHASES * (trio.current_time() + 1)) / PHASES
    lots = _followers.get({})
    _followers.set(lots)
    while trio.current_time() < due:
        if due in lots:
            await lots[due].park()
            continue
        lots[due] = ParkingLot()
        try:
            await trio.sleep_until(due)
        finally:
            lots.pop(due).unpark_all()  # after a cancellation, one of the others sets the timer again
