"""The door between the engine and a forwarder, built in or plugged in."""

import logging
from collections.abc import Callable
from time import perf_counter
from typing import Protocol

import trio

from forward.dial.dialer import Dialer
from forward.dial.dialers import Dialers
from forward.errors import ConfigError, ForwardError, printable
from forward.forwarders.stats import Stats
from forward.net.pump import ClientCut
from forward.net.stream import Stream
from forward.spec import ForwardSpec
from forward.target import Target

log = logging.getLogger("forward")

DialersFor = Callable[[str | None], Dialers]
"""From a cluster's name, or None for the default one. Raises `ConfigError` for an unknown name."""

# An outage fails every connection, and the log should not grow with the load.
LOG_LINES = 20
LOG_SECONDS = 10


class Context:
    """What a forward's connections can use."""

    def __init__(self, spec: ForwardSpec, dialers_for: DialersFor, stats: Stats) -> None:
        self.spec = spec
        self.draining = False
        """Whether the forward is ending, so that a connection should close when that is convenient."""
        self._dialers_for, self._stats = dialers_for, stats
        self._held: dict[int, Dialer] = {}  # by the id of one of the spec's targets, whose hash is slow
        self._log_renews_at = 0.0
        self._logged = 0

    async def open_stream(self, target: Target | None = None) -> trio.abc.HalfCloseableStream:
        """Connect to the forward's target, or to another."""
        return await self._open_stream(target)

    def report(self, error: ForwardError) -> None:
        """Count and log a failure that was handled. One that leaves `handle` is reported for you."""
        if isinstance(error, ClientCut):
            log.debug("%s: %s", self.spec.name, error)
            return
        self._stats.failed(error)
        if (now := trio.current_time()) >= self._log_renews_at:
            self._log_renews_at, self._logged = now + LOG_SECONDS, 0
        self._logged += 1
        if self._logged <= LOG_LINES:
            more = f" (no more is logged for up to {LOG_SECONDS} s)" if self._logged == LOG_LINES else ""
            extra = {"forward": self.spec.name, "reason": error.reason}
            log.warning("%s: %s%s", self.spec.name, printable(str(error)), more, extra=extra)

    async def _open_stream(self, target: Target | None = None) -> Stream:
        started = perf_counter()
        stream = await self._dialer(target).open_stream(self.spec.timeouts)
        self._stats.connect_seconds.observe(perf_counter() - started)
        return stream

    def _dialer(self, target: Target | None = None) -> Dialer:
        if (target := target or self.spec.target) is None:
            raise ConfigError(f"the forward {self.spec.name} has no target")
        return self._held.get(id(target)) or self._dialers_for(target.cluster).get(target)

    def _hold_targets(self) -> None:
        for target in (self.spec.target, *(route.target for route in self.spec.routes)):
            if target and id(target) not in self._held:
                dialer = self._held[id(target)] = self._dialer(target)
                dialer.hold()

    def _release_targets(self) -> None:
        while self._held:
            self._held.popitem()[1].release()


class Forwarder(Protocol):
    """A class that is registered under its protocol's name in the entry-point group `forward.forwarders`.

    Two more methods are used if they exist: `tick()`, once a second while there are connections, and
    `async refuse(client, error)`, to tell a client that is over the limit so in the protocol's own words.
    """

    def __init__(self, spec: ForwardSpec) -> None:
        """Check `spec.options`, and raise `ConfigError` if they are wrong. Runs in a worker thread."""

    async def handle(self, client: trio.abc.HalfCloseableStream, context: Context) -> None:
        """Serve one connection. It is closed on return, and reset on an exception."""
