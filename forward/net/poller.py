"""Serves a dialogue of small messages without waking a task for each.

With many such connections, re-arming trio's one-shot poll and resuming a task through every layer costs as
much as the relaying itself. So a task can leave a step here, and sleep until that meets something unusual.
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
        self._watchers: dict[int, tuple[Step, trio.Event]] = {}

    async def run(self) -> None:
        with self._epoll:
            while True:
                await trio.lowlevel.wait_readable(self._epoll)
                for _ in range(ROUNDS):
                    if not (events := self._epoll.poll(0)):
                        break
                    for descriptor, _ in events:
                        if (watcher := self._watchers.get(descriptor)) and not watcher[0]():
                            self.forget(descriptor)

    async def watch(self, descriptor: int, step: Step) -> None:
        """Return once `step` says so or on `forget`, at the latest."""
        try:
            self._epoll.register(descriptor, select.EPOLLIN)
        except (OSError, ValueError):
            return  # out of kernel memory, or `run` has ended: the task can wait in the usual way
        done = trio.Event()
        self._watchers[descriptor] = step, done
        try:
            await done.wait()
        finally:
            if not done.is_set():
                self.forget(descriptor)

    def forget(self, descriptor: int) -> None:
        """Call before closing a socket that may be watched."""
        if watcher := self._watchers.pop(descriptor, None):
            watcher[1].set()
            if not self._epoll.closed:
                self._epoll.unregister(descriptor)
