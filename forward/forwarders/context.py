"""What the engine asks of a forwarder, and what it gives one, whether built in or plugged in."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, MutableMapping
from contextlib import asynccontextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol, Unpack

import trio

from forward.dial.dialer import Dialer
from forward.dial.dialers import Dialers
from forward.forwarders.stats import Stats
from forward.http.messages import MAX_SIZE
from forward.model.errors import ClientCut, ConfigError, ForwardError, printable
from forward.model.spec import ForwardSpec
from forward.model.target import Target
from forward.net.stream import Stream, confirmed

# No built-in forwarder uses the library, so it is imported when a plug-in first does.
if TYPE_CHECKING:
    from forward.calls.call import Content, Options
    from forward.calls.exchange import StreamResponse
    from forward.calls.response import Response

log = logging.getLogger("forward")

DialersFor = Callable[[str | None], Dialers]
"""From a cluster's name, or None for the default one. Raises `ConfigError` for an unknown name."""

# An outage fails every connection, and the log should not grow with the load.
LOG_LINES = 20
LOG_SECONDS = 10


class Context:
    """What a forward's connections can use. The engine makes one for each forward."""

    def __init__(self, spec: ForwardSpec, dialers_for: DialersFor, stats: Stats) -> None:
        self.spec, self.stats, self._dialers_for = spec, stats, dialers_for
        self.draining = False
        """Whether the forward is ending, so that a connection should close when that is convenient."""
        self._held: dict[Target, Dialer] = {}
        self._log_renews_at = 0.0
        self._logged = 0

    async def request(
        self,
        method: str,
        target: Target,
        path: str = "/",
        *,
        content: Content = None,
        max_size: int = MAX_SIZE,
        **options: Unpack[Options],
    ) -> Response:
        """As `Cluster.request`."""
        from forward.calls import call, exchange, lifetime

        prepared = call.prepare(method, target, path, content, **options)
        async with lifetime.open_lifetime(self._dialers_for(target.cluster)) as scope:
            return await exchange.request(scope, prepared, content, max_size)

    @asynccontextmanager
    async def stream(
        self,
        method: str,
        target: Target,
        path: str = "/",
        *,
        content: Content = None,
        **options: Unpack[Options],
    ) -> AsyncIterator[StreamResponse]:
        """As `Cluster.stream`."""
        from forward.calls import call, exchange, lifetime

        prepared = call.prepare(method, target, path, content, **options)
        async with (
            lifetime.open_lifetime(self._dialers_for(target.cluster)) as scope,
            exchange.stream(scope, prepared, content) as reader,
        ):
            yield exchange.StreamResponse(reader)

    @property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """Its lines go where the process's own do, and name the forward."""
        return _ForwardLog(log.getChild("plugin"), {"forward": self.spec.name})

    def report(self, error: ForwardError) -> None:
        """Count and log a failure that was handled. One that leaves `handle` is reported for you."""
        if isinstance(error, ClientCut):
            log.debug("%s: %s", self.spec.name, error)
            return
        self.stats.failed(error)
        if (now := trio.current_time()) >= self._log_renews_at:
            self._log_renews_at, self._logged = now + LOG_SECONDS, 0
        self._logged += 1
        if self._logged <= LOG_LINES:
            more = f" (no more is logged for up to {LOG_SECONDS} s)" if self._logged == LOG_LINES else ""
            extra = {"forward": self.spec.name, "reason": error.reason}
            log.warning("%s: %s%s", self.spec.name, printable(str(error)), more, extra=extra)

    async def open_stream(self, target: Target | None = None) -> Stream:
        """Connect to the forward's target, or to another."""
        started = perf_counter()
        stream = await self.dialer(target).open_stream(self.spec.timeouts)
        self.stats.connect_seconds.observe(perf_counter() - started)
        return stream

    async def open_confirmed(self, target: Target | None = None) -> Stream:
        """For a client that is to be told of a refusal, where the transport can learn of one beforehand."""
        return await confirmed(await self.open_stream(target))

    def dialer(self, target: Target | None = None) -> Dialer:
        if (target := target or self.spec.target) is None:
            raise ConfigError(f"the forward {self.spec.name} has no target")
        return self._held.get(target) or self._dialers_for(target.cluster).get(target)

    def hold_targets(self) -> None:
        for target in self.spec.targets:
            self._held[target] = self.dialer(target)
            self._held[target].hold()

    def release_targets(self) -> None:
        while self._held:
            self._held.popitem()[1].release()


class _ForwardLog(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: object, kwargs: MutableMapping[str, Any]) -> tuple[str, MutableMapping[str, Any]]:
        extra = {**(kwargs.get("extra") or {}), **(self.extra or {})}
        return f"{extra['forward']}: {msg}", {**kwargs, "extra": extra}


class Forwarder(Protocol):
    """A class that is registered under its protocol's name in the entry-point group `forward.forwarders`.

    Two more methods are used if they exist: `tick()`, once a second while there are connections, and
    `async refuse(client, error)`, to tell a client that is over the limit so in the protocol's own words.
    """

    def __init__(self, spec: ForwardSpec) -> None:
        """Check `spec.options`, and raise `ConfigError` if they are wrong. Runs in a worker thread."""

    async def handle(self, client: trio.abc.HalfCloseableStream, context: Context) -> None:
        """Serve one connection. It is closed on return, and reset on an exception."""
