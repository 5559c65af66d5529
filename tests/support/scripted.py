"""The library on the scripted apiserver. With the fixture `mock_clock`, waits take no real time."""

import contextlib
import fcntl
import os
import socket
import sys
import termios
import threading

import trio
import trio.testing

import forward
from tests.support.apiserver import Apiserver

WEB = forward.Target.service("web", port=80)
FOR_EVER = 1200


@contextlib.asynccontextmanager
async def cluster_of(*handlers, **options):
    """One pod for each handler, behind the Service `WEB`. None refuses. `options` are the apiserver's."""
    async with Apiserver(**options).running() as api:
        for number, handler in enumerate(handlers):
            api.add_pod(f"web-{number}", {8080: handler} if handler else {}, labels={"app": "web"})
        api.add_service("web", {"app": "web"}, {80: 8080})
        skip_waits()
        with trio.fail_after(FOR_EVER):
            async with forward.connect(kubeconfig=api.kubeconfig()) as cluster:
                yield api, cluster


def skip_waits():
    """From now on, if the clock is a mock one."""
    if isinstance(clock := trio.lowlevel.current_clock(), trio.testing.MockClock):
        trio.lowlevel.spawn_system_task(_skip_waits, clock, set(threading.enumerate()))


async def _skip_waits(clock, other_threads):
    """Jump to the next deadline once all is at rest. trio's own autojump sees no thread and no socket."""
    unsent, watchdog = {}, _Watchdog()
    trio.lowlevel.add_instrument(watchdog)
    while True:
        watchdog.passes = 0
        await trio.testing.wait_all_tasks_blocked(0.001 if unsent or sys.platform != "linux" else 0)
        before, unsent = unsent, _unsent_bytes()
        for thread in (threads := set(threading.enumerate()) - other_threads):
            thread.join(0.01)
        now = trio.lowlevel.current_statistics()
        if unsent == before and not threads and not now.run_sync_soon_queue_size:
            clock.jump(min(max(now.seconds_to_next_deadline, 0), 1))


class _Watchdog(trio.abc.Instrument):
    """A task that spins stops that clock, and with it every deadline. So it ends the run instead."""

    passes = 0

    def before_io_wait(self, timeout):
        self.passes += 1
        if self.passes == 30_000:
            trio.lowlevel.spawn_system_task(self._fail)

    async def _fail(self):
        raise AssertionError("the event loop has not come to rest: some task is spinning")


def _unsent_bytes():
    """By TCP socket, on Linux. It also sends the ACKs that the kernel is delaying by its own clock."""
    unsent = {}
    for descriptor in map(int, os.listdir("/proc/self/fd") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError):
            sock = socket.socket(fileno=descriptor)
            try:
                if any(count := fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4))):
                    unsent[descriptor] = count
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            finally:
                sock.detach()
    return unsent
