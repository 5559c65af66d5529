"""Runs the daemon: its start, background tasks, signal handling and shutdown."""

import logging
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from forward.concurrency.nurseries import open_background
from forward.concurrency.signals import Signals, receive_signals
from forward.concurrency.threads import in_thread
from forward.daemon.ingress import IngressKeeper
from forward.daemon.missing import report_missing_hostnames, report_missing_targets
from forward.daemon.monitor import monitor_clusters
from forward.daemon.reload import Reloader
from forward.daemon.rules import check_relay_rules
from forward.daemon.source import Source
from forward.daemon.state import State
from forward.daemon.status import unready_reasons
from forward.engine import open_engine
from forward.model.errors import ForwardError, Timeout
from forward.model.spec import ClusterSpec
from forward.system.processes import SIGHUP

log = logging.getLogger("forward")

Display = Callable[[State], Awaitable[None]]

READY_POLL_SECONDS = 0.05
# The limit on trio's worker threads. Each DNS lookup occupies a thread until the lookup ends. With trio's
# default of 40, one cluster whose name server hangs could block the lookups for all other clusters.
MAX_THREADS = 1024
_STDERR = 2


class Daemon:
    def __init__(self, source: Source, state: State, default: ClusterSpec) -> None:
        self.state = state
        self.reloader = Reloader(source, state, default)
        self._source = source
        self._signal: int | None = None

    async def run(self) -> None:
        """Serve until told to stop, and return once drained."""
        async with open_background() as nursery:
            nursery.start_soon(self._serve, nursery)
            await self.state.stopping.wait()
        engine, shutdown = self.state.engine, self.state.config.shutdown
        if self._signal == signal.SIGTERM and shutdown.delay:
            log.info("stopping; new connections are accepted for another %g s", shutdown.delay)
            await trio.sleep(shutdown.delay)
        engine.stop(shutdown.drain, graceful=self._signal not in (signal.SIGINT, SIGHUP))
        await engine.wait_drained()

    async def wait_ready(self, timeout: float) -> None:
        """Return once `/readyz` would answer 200.

        Raises `Timeout` after `timeout` seconds, unless `timeout` is 0. Raises `ForwardError` if the daemon
        is told to quit first.
        """
        started = trio.current_time()
        while reasons := unready_reasons(self.state):
            if self.state.stopping.is_set():
                raise ForwardError("told to quit before the required forwards were ready")
            if timeout and trio.current_time() - started > timeout:
                raise Timeout(f"not ready after {timeout:g} s: {'; '.join(reasons)}")
            await trio.sleep(READY_POLL_SECONDS)

    async def handle_signals(self, signals: Signals, everything: trio.CancelScope) -> None:
        had_terminal = os.isatty(_STDERR)
        async for number in signals:
            # SIGHUP normally asks for a reload, but a terminal also sends SIGHUP when it closes. In that case
            # the process stops, because nobody is left to press Ctrl-C.
            if number == SIGHUP and not (had_terminal and not os.isatty(_STDERR)):
                self.reloader.ask()
            elif self._signal is None:
                self._signal = number
                self.state.stopping.set()
            else:
                everything.cancel()

    async def _serve(self, nursery: trio.Nursery) -> None:
        await self.reloader.apply(await in_thread(self._source.load, abandon_on_cancel=True))
        nursery.start_soon(self.reloader.follow)
        nursery.start_soon(check_relay_rules, self.state)
        nursery.start_soon(report_missing_targets, self.state)
        nursery.start_soon(report_missing_hostnames, self.state)
        nursery.start_soon(monitor_clusters, self.state)
        nursery.start_soon(IngressKeeper(self.state).run)


@asynccontextmanager
async def open_daemon(source: Source, default: ClusterSpec) -> AsyncIterator[Daemon]:
    async with open_engine({None: default}) as engine:
        yield Daemon(source, State(source.path, engine), default)


async def serve(source: Source, default: ClusterSpec, display: Display | None = None) -> int:
    """Run the daemon until it is stopped, and return the exit status: 1 if an upload was lost, or else 0.

    A bad config raises `ConfigError` at the start. On a reload, the error is only logged.
    """
    trio.to_thread.current_default_thread_limiter().total_tokens = MAX_THREADS
    with receive_signals(signal.SIGTERM, signal.SIGINT, SIGHUP) as signals:
        async with open_daemon(source, default) as daemon, open_background() as nursery:
            nursery.start_soon(daemon.handle_signals, signals, nursery.cancel_scope)
            if display:
                nursery.start_soon(display, daemon.state)
            await daemon.run()
    return int(daemon.state.engine.has_lost_upload)
