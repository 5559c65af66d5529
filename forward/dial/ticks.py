"""Lets the clusters, which each tick once a second, share a few timers."""

import math
from collections.abc import Callable
from typing import NoReturn

import trio
from trio.lowlevel import RunVar

# The ticks of one second fall on this many moments, so that they do not all run in one long pass.
PHASES = 4

Tick = Callable[[], None]


class _Phase:
    """The ticks that fall on one moment of each second."""

    def __init__(self, offset: float) -> None:
        self.ticks: list[Tick] = []
        self._offset = offset
        self._timekeeper = trio.Lock()

    async def keep_time(self) -> NoReturn:
        """Run all the ticks. One caller does that at a time, and the next takes over when it is cancelled."""
        async with self._timekeeper:
            while True:
                await trio.sleep_until(math.floor(trio.current_time() - self._offset) + 1 + self._offset)
                for tick in list(self.ticks):
                    tick()


_phases: RunVar[list[_Phase]] = RunVar("forward ticks")


async def tick_forever(tick: Tick) -> NoReturn:
    """Have `tick` called once a second, and raise what it raises.

    Waking a task each second would be a large part of what an idle cluster costs. So one task makes the calls
    for many, and the others stay asleep.
    """
    failures: list[Exception] = []

    def guarded_tick() -> None:
        try:
            if not scope.cancel_called:
                tick()
        except Exception as error:  # it belongs to our caller, and not to the task that makes the calls
            failures.append(error)
            scope.cancel()

    _phases.set(phases := _phases.get([]) or [_Phase(index / PHASES) for index in range(PHASES)])
    phase = phases[int(trio.current_time() * PHASES) % PHASES]
    phase.ticks.append(guarded_tick)
    try:
        with trio.CancelScope() as scope:
            await phase.keep_time()
    finally:
        phase.ticks.remove(guarded_tick)
    raise failures.pop()
