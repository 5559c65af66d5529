"""Serves a dialogue of small messages without waking a task for each.

Re-arming trio's one-shot poll and resuming a task through every layer costs as much as the relaying itself.
So a task can leave steps here, and sleep until one of them meets something unusual.
"""

import select
from collections.abc import Callable

import trio

Step = Callable[[], bool]
"""Runs when a socket is readable. It must not raise, and returns whether to go on."""

# A local client often has its next message in by the time that a step returns.
ROUNDS = 2


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._steps: dict[int, tuple[Step, Watch]] = {}

    async def run(self) -> None:
        with self._epoll:
            descriptor, poll, steps = self._epoll.fileno(), self._epoll.poll, self._steps
            while True:
                await trio.lowlevel.wait_readable(descriptor)
                for _ in range(ROUNDS):
                    if not (events := poll(0)):
                        break
                    for ready, _ in events:
                        if (entry := steps.get(ready)) and not entry[0]():
                            entry[1].end()

    def _add(self, descriptor: int, step: Step, watch: "Watch") -> None:
        self._epoll.register(descriptor, select.EPOLLIN)
        self._steps[descriptor] = step, watch

    def _remove(self, descriptor: int) -> None:
        del self._steps[descriptor]
        if not self._epoll.closed:
            self._epoll.unregister(descriptor)


class Watch:
    """One task's sleep while the poller runs its steps. Whatever ends one step ends them all."""

    def __init__(self, poller: Poller) -> None:
        self.has_ended = False
        self._poller = poller
        self._descriptors: list[int] = []
        self._on_end: list[Callable[[], None]] = []
        self._sleeper: trio.lowlevel.Task | None = None

    def add(self, descriptor: int, step: Step) -> None:
        """The watch must `end` before the socket is closed."""
        if self.has_ended:
            return
        try:
            self._poller._add(descriptor, step, self)
        except (OSError, ValueError):
            self.end()  # out of kernel memory, or the poller has ended: the task can wait in the usual way
        else:
            self._descriptors.append(descriptor)

    def on_end(self, callback: Callable[[], None]) -> None:
        if self.has_ended:
            callback()
        else:
            self._on_end.append(callback)

    def end(self) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        for descriptor in self._descriptors:
            self._poller._remove(descriptor)
        while self._on_end:
            self._on_end.pop()()
        if sleeper := self._sleeper:
            self._sleeper = None
            trio.lowlevel.reschedule(sleeper)

    async def wait(self) -> None:
        if not self.has_ended:
            self._sleeper = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._on_cancel)

    def _on_cancel(self, _raise_cancel: object) -> trio.lowlevel.Abort:
        self._sleeper = None
        self.end()
        return trio.lowlevel.Abort.SUCCEEDED
