"""The interface between the engine and a forwarder, which is the same for built-in ones and plug-ins."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, MutableMapping
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol, Unpack

import trio

from forward.dial.clusters import Clusters, ClusterSpecs, OpenCluster
from forward.dial.dialer import Dialer
from forward.dial.dialers import Dialers
from forward.forwarders.needs import Needs
from forward.forwarders.stats import Stats
from forward.http.messages import MAX_SIZE
from forward.model.cuts import ClientCut
from forward.model.errors import ConfigError, ForwardError, Overloaded, printable
from forward.model.filter import DefaultPort, Filter, Objection, with_filter
from forward.model.secrets import ANY_CLUSTER
from forward.model.spec import ForwardSpec
from forward.model.target import Target
from forward.net.stream import Stream, confirmed

# Only plug-ins call `request` and `stream`. `forward.calls` is imported on their first call, so that other
# processes need not load it.
if TYPE_CHECKING:
    from forward.calls.call import Content, Options
    from forward.calls.exchange import StreamResponse
    from forward.calls.response import Response

log = logging.getLogger("forward")

# A forward logs at most LOG_LINES failures in each period of LOG_SECONDS. Without a limit, an outage would
# flood the log with a line for every connection.
LOG_LINES = 20
LOG_SECONDS = 10
# The fraction of a forward's `max_connections` that may be waiting for one named cluster. This keeps a slow
# cluster from taking every slot and locking out the clients of other clusters.
CLUSTER_SHARE = 0.75


class Context:
    """What a forward's connections can use. The engine makes one for each forward."""

    def __init__(self, spec: ForwardSpec, needs: Needs, clusters: Clusters, stats: Stats) -> None:
        self.spec, self.stats, self._all_clusters = spec, stats, clusters
        self.clusters: dict[str | None, OpenCluster] = {}
        """The clusters to which the forward holds a reference."""
        self.needed_clusters = needs.clusters_with(spec.targets)
        """The clusters that must be reachable for the forward to report itself as ready."""
        self.picked_clusters: set[str | None] = {*needs.optional_clusters}
        """The optional clusters: those that the forwarder has declared so, or that a connection has used."""
        self.draining = False
        """Whether the forward is shutting down. If so, close each connection at its next natural pause."""
        self._held: dict[Target, Dialer] = {}
        self._closed = False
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
        async with lifetime.open_lifetime(await self._dialers(target)) as scope:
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
            lifetime.open_lifetime(await self._dialers(target)) as scope,
            exchange.stream(scope, prepared, content) as reader,
        ):
            yield exchange.StreamResponse(reader)

    @property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose lines go to the process's log, with the forward's name."""
        return _ForwardLog(log.getChild("plugin"), {"forward": self.spec.name})

    def report(self, error: ForwardError) -> None:
        """Count and log an error that you handled. An error raised from `handle` is reported for you."""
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

    def restrict(
        self,
        target: Target,
        objection: Objection,
        *,
        default_port: DefaultPort | None = None,
        needs_pods: bool = True,
    ) -> Target:
        """Return a copy of `target` that reaches only the pod ports that `objection` allows.

        `objection` is called with a `PodPort`. It returns None to allow that port, or the reason for
        refusing.
        """
        return with_filter(target, Filter(objection, default_port, needs_pods))

    async def open_stream(self, target: Target | None = None) -> Stream:
        """Connect to `target`, which defaults to the forward's own target."""
        started = perf_counter()
        dialer = await self.find_dialer(target) if target else self.dialer()
        stream = await dialer.open_stream(self.spec.timeouts)
        self.stats.connect_seconds.observe(perf_counter() - started)
        return stream

    async def open_confirmed(self, target: Target | None = None) -> Stream:
        """As `open_stream`, but wait for the endpoint to accept, if the transport can report that."""
        return await confirmed(await self.open_stream(target))

    def dialer(self, target: Target | None = None) -> Dialer:
        """Return the dialer that connects to `target`, which defaults to the forward's own target.

        The target's cluster must be in `self.clusters` already. If it may not be, use `find_dialer`.
        """
        if (target := target or self.spec.target) is None:
            raise ConfigError(f"the forward {self.spec.name} has no target")
        return self._held.get(target) or self.clusters[target.cluster].dialers.get(target)

    async def find_dialer(self, target: Target) -> Dialer:
        """Return the dialer that connects to `target`, opening the target's cluster if necessary.

        This is not a trio checkpoint if the forward already holds that cluster. Raises `Overloaded` if too
        many clients are waiting for the cluster.
        """
        if dialer := self._held.get(target):
            return dialer
        dialers, share = await self._dialers(target), self.spec.max_connections * CLUSTER_SHARE
        if target.cluster and self.stats.active > share and (waiting := dialers.waiting) >= share:
            raise Overloaded(f"{waiting} clients are waiting for the cluster {target.cluster} already")
        return dialers.get(target)

    async def hold_clusters(self, specs: ClusterSpecs) -> None:
        """Take a reference to each cluster that the forward uses, which keeps that cluster open.

        A cluster from `clusterSecrets` is held only if a target in the spec names it. Any other such cluster
        is opened when a client asks for it.
        """
        declared = self.needed_clusters | self.picked_clusters
        # A URL target is in no cluster, but its dialer is kept by the default cluster, which must be held.
        names = (declared - {ANY_CLUSTER}) & specs.keys() | {target.cluster for target in self.spec.targets}
        if self.spec.tls or (ANY_CLUSTER in specs and (declared | names) - (specs.keys() - {ANY_CLUSTER})):
            # The default cluster stores the listener's TLS Secret, and the Secrets of `clusterSecrets`.
            names.add(None)
        for name in names:
            self.clusters[name] = cluster = await self._all_clusters.acquire(name, specs)
            cluster.on_reopened[self] = partial(self._hold_again, name)

    def hold_targets(self) -> None:
        """Keep each target's pod list current and spare tunnels open, so that clients connect quickly."""
        for target in self.spec.targets:
            self._hold(target)

    def close(self) -> None:
        """Release the forward's targets and clusters."""
        self._closed = True
        while self._held:
            target, dialer = self._held.popitem()
            self.clusters[target.cluster].dialers.release(dialer)
        while self.clusters:
            _, cluster = self.clusters.popitem()
            cluster.on_reopened.pop(self, None)
            cluster.release()

    def _hold(self, target: Target) -> None:
        self._held[target] = self.clusters[target.cluster].dialers.get(target)
        self._held[target].hold(http=self.spec.protocol == "http")

    def _hold_again(self, cluster: str | None) -> None:
        for target in self._held:
            if target.cluster == cluster:
                self._hold(target)

    async def _dialers(self, target: Target) -> Dialers:
        """Return the dialers of the target's cluster.

        A cluster that the config lists under `clusters` is held open from its first use until the forward
        ends.
        """
        name = target.cluster
        while name not in self.clusters:
            if self._closed:
                raise ConfigError(f"the context was used after the forward {self.spec.name} ended")
            if name is not None and name not in (specs := self._all_clusters.specs) and ANY_CLUSTER in specs:
                return await self._all_clusters.visit(name, self.spec.timeouts.connect)
            cluster = await self._all_clusters.acquire(name)
            # While we waited, another connection may have acquired the cluster, the forward may have ended,
            # or a reload may have changed the cluster's spec.
            if name in self.clusters or self._closed or cluster.spec != self._all_clusters.specs.get(name):
                cluster.release()
            else:
                self.clusters[name] = cluster
        if name not in self.needed_clusters and target.kind != "url":
            self.picked_clusters.add(name)
        return self.clusters[name].dialers


class _ForwardLog(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: object, kwargs: MutableMapping[str, Any]) -> tuple[str, MutableMapping[str, Any]]:
        extra = {**(kwargs.get("extra") or {}), **(self.extra or {})}
        return f"{extra['forward']}: {msg}", {**kwargs, "extra": extra}


class Forwarder(Protocol):
    """A class that is registered under its protocol's name in the entry-point group `forward.forwarders`.

    Three more methods are used if they exist. The static `needs(spec)` returns its `Needs`. `tick()` is
    called once a second while there are connections. `async refuse(client, error)` tells a client, in the
    forwarder's protocol, that the connection limit is reached.
    """

    def __init__(self, spec: ForwardSpec) -> None:
        """Check `spec.options`, and raise `ConfigError` if they are wrong. Runs in a worker thread."""

    async def handle(self, client: trio.abc.HalfCloseableStream, context: Context) -> None:
        """Serve one connection.

        The engine closes `client` when this returns, and resets it if this raises.
        """
