"""Copies small messages in callbacks, without waking a task for each message.

Re-arming trio's one-shot poll and resuming a task through every layer costs as much as the copying itself. So
a task registers callbacks, called steps, and sleeps until one of them meets something that it cannot handle.
"""

import math
import select
from collections.abc import Callable

import trio

Step = Callable[[], bool]
"""A callback that runs when its socket is readable. It must not raise.

It returns True to stay registered, or False to end its registration and wake the task.
"""

# The poller lets other tasks run after this many steps. Under load some socket is always readable, so without
# a limit those tasks would starve.
STEPS_PER_TURN = 64
# How long a registration lasts after `end_soon`.
SOON_SECONDS = 0.05


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._steps: dict[int, tuple[Step, Registration]] = {}
        # The registrations that end soon. They share one timer, because a cancel scope for each
        # would be a large part of a short connection's cost.
        self._deadlines: dict[Registration, float] = {}
        self._timer = trio.CancelScope()

    async def run(self) -> None:
        with self._epoll:
            while True:
                with self._timer:
                    await self._run_steps()
                self._end_overdue()

    def _end_overdue(self) -> None:
        now = trio.current_time()
        for registration in [each for each, deadline in self._deadlines.items() if deadline <= now]:
            registration.end()
        self._timer = trio.move_on_at(min(self._deadlines.values(), default=math.inf))

    async def _run_steps(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._epoll.fileno())
            taken = 0
            while taken < STEPS_PER_TURN and (events := self._epoll.poll(0)):
                taken += len(events)
                for descriptor, _ in events:
                    if (entry := self._steps.get(descriptor)) and not entry[0]():
                        entry[1].end()
            entry = None  # otherwise this variable would keep the last connection's buffers alive


class Registration:
    """The steps that one task has registered. When any of them ends, all are removed and the task wakes."""

    def __init__(self, poller: Poller) -> None:
        self.has_ended = False
        self.on_end: list[Callable[[], None]] = []
        self._poller = poller
        self._descriptors: list[int] = []
        self._sleeper: trio.lowlevel.Task | None = None

    def add(self, descriptor: int, step: Step) -> None:
        """Call `step` whenever the socket is readable. The registration must `end` before the socket closes.

        Does nothing if the registration has already ended.
        """
        if self.has_ended:
            return
        try:
            self._poller._epoll.register(descriptor, select.EPOLLIN)
        except (OSError, ValueError):
            self.end()  # out of kernel memory, or the poller has ended: the task can wait in the usual way
        else:
            self._poller._steps[descriptor] = step, self
            self._descriptors.append(descriptor)

    def remove(self, descriptor: int) -> None:
        """Stop calling one socket's step. The other steps stay registered."""
        if descriptor in self._descriptors:
            self._descriptors.remove(descriptor)
            del self._poller._steps[descriptor]
            if not self._poller._epoll.closed:
                self._poller._epoll.unregister(descriptor)

    def end_soon(self) -> None:
        """End the registration after `SOON_SECONDS`, unless it has ended by then."""
        poller = self._poller
        if not self.has_ended:
            deadline = poller._deadlines.setdefault(self, trio.current_time() + SOON_SECONDS)
            if deadline < poller._timer.deadline:
                poller._timer.deadline = deadline

    def end(self) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        self._poller._deadlines.pop(self, None)
        while self._descriptors:
            self.remove(self._descriptors[0])
        while self.on_end:
            self.on_end.pop()()
        if sleeper := self._sleeper:
            self._sleeper = None
            trio.lowlevel.reschedule(sleeper)

    async def wait(self) -> None:
        """Sleep until the registration ends.

        Cancelling the task ends the registration at once. With a `trio.Event`, a step could still run before
        the cancelled task woke.
        """
        if not self.has_ended:
            self._sleeper = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._on_cancel)

    def _on_cancel(self, _raise_cancel: object) -> trio.lowlevel.Abort:
        self._sleeper = None
        self.end()
        return trio.lowlevel.Abort.SUCCEEDED
