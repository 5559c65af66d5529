"""The set of running forwards, and changes to it."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager

import trio

from forward.concurrency.nurseries import open_background
from forward.concurrency.threads import in_thread
from forward.dial.clusters import Clusters, ClusterSpecs, spec_of
from forward.engine.binding import Binding, rebind
from forward.engine.running import Forward
from forward.forwarders.context import Context
from forward.forwarders.registry import make_forwarder, needs_of
from forward.forwarders.stats import Stats
from forward.model.errors import ConfigError
from forward.model.spec import ForwardSpec, Shutdown
from forward.net.forks import close_in_forks
from forward.net.listen import resolve_hosts
from forward.net.poller import Poller
from forward.system.peer import reserve_lookup_socket
from forward.system.sockets import HAS_EPOLL

log = logging.getLogger("forward")


class Engine:
    def __init__(self, clusters: Clusters, nursery: trio.Nursery) -> None:
        self.clusters, self.nursery = clusters, nursery
        self.forwards: dict[str, Forward] = {}
        self.draining: list[Forward] = []
        """The forwards that were removed or replaced, and may still have connections."""
        self._stopped: set[Forward] = set()
        self.admin: Binding | None = None
        """The admin server's address.

        It is rebound in the same step as the forwards, since a reload may swap its port with a forward's.
        """
        self._poller = Poller() if HAS_EPOLL else None
        if self._poller:
            nursery.start_soon(self._poller.run)

    async def add(self, spec: ForwardSpec) -> Forward:
        """Start a forward, and return it once it is listening. If this raises, nothing has changed."""
        with ExitStack() as undo:
            [forward] = await self._build([spec], self.clusters.specs, undo)
            if spec.name in self.forwards:
                raise ConfigError(f"there is a forward named {spec.name} already")
            forward.context.hold_targets()
            rebind([], [forward.binding], self.nursery)
            undo.pop_all()
        self.forwards[spec.name] = forward
        return forward

    def remove(self, name: str, drain: float) -> Forward:
        """Close a forward's listener at once, and give its open connections `drain` seconds to finish."""
        forward = self.forwards.pop(name)
        forward.listener.close()
        forward.stop(drain)
        self.draining.append(forward)
        return forward

    async def apply(
        self,
        specs: Sequence[ForwardSpec],
        *,
        clusters: ClusterSpecs | None = None,
        admin: Binding | None = None,
        drain: float = Shutdown.drain,
    ) -> None:
        """Make `specs` the running forwards, or raise and change nothing. Calls must not overlap.

        An unchanged forward keeps its connections, even if it was draining. A changed forward keeps its
        listening socket if its address stays the same, and its old connections drain.
        """
        clusters = self.clusters.specs if clusters is None else clusters
        built: dict[str, Forward] = {}
        with ExitStack() as undo:
            # While we wait, a draining forward may end, or a running one may start to use a changed cluster.
            # Such a forward cannot be kept after all, so we look again after each wait.
            while True:
                ready = self._unchanged(specs, clusters) | built
                if not (missing := [spec for spec in specs if spec.name not in ready]):
                    break
                built |= {each.spec.name: each for each in await self._build(missing, clusters, undo)}
            # There is no trio checkpoint from here on, so no client can be accepted while the change is half
            # made.
            new = {spec.name: ready[spec.name] for spec in specs}
            for forward in built.values():
                forward.context.hold_targets()
            rebind(_bindings(self.forwards, self.admin), _bindings(new, admin), self.nursery)
            undo.pop_all()
        # Switch to the new forwards. Nothing below can fail, so nothing has to be undone.
        leaving = [forward for name, forward in self.forwards.items() if new.get(name) is not forward]
        self.draining = [each for each in self.draining if new.get(each.spec.name) is not each] + leaving
        self.forwards, self.admin, self.clusters.specs = new, admin, clusters
        for forward in leaving:
            forward.stop(drain)
        for forward in new.values():
            if forward.context.draining:
                forward.resume()

    def stop(self, drain: float, *, graceful: bool) -> None:
        """Remove every forward.

        If `graceful`, open connections get `drain` seconds. Otherwise connected clients are reset at once,
        and only the uploads of clients that have already left are still delivered.
        """
        for name in list(self.forwards):
            self.remove(name, drain)
        self._stopped.update(self.draining)
        for forward in self.draining:
            forward.stop(drain)
        if not graceful:
            for forward in self.draining:
                forward.cut_connected()
        elif active := sum(stats.active for stats in {forward.stats for forward in self.draining}):
            log.info("draining %d connection(s) for up to %g s; a second signal ends them", active, drain)

    @property
    def has_lost_upload(self) -> bool:
        """Whether any client's upload has been lost since `stop` was called.

        A client that has already disconnected cannot be told of the loss, so the exit status has to report
        it.
        """
        return any(forward.has_lost_upload for forward in self._stopped)

    async def wait_drained(self) -> None:
        for forward in list(self.draining):
            await forward.ended.wait()

    def _alive(self) -> list[Forward]:
        """Return the running and draining forwards that have not ended, the oldest first."""
        return [each for each in (*self.draining, *self.forwards.values()) if not each.ended.is_set()]

    def _unchanged(self, specs: Sequence[ForwardSpec], clusters: ClusterSpecs) -> dict[str, Forward]:
        """Return the forwards whose spec is among `specs`, and whose clusters are unchanged.

        Draining forwards count too. A reload of a half-written config file removes forwards, and the next
        reload brings them back with their connections intact.
        """
        wanted = {spec.name: spec for spec in specs}
        return {
            forward.spec.name: forward
            for forward in self._alive()
            if forward.spec == wanted.get(forward.spec.name)
            and all(spec_of(clusters, name) == held.spec for name, held in forward.context.clusters.items())
        }

    async def _build(
        self, specs: Sequence[ForwardSpec], clusters: ClusterSpecs, undo: ExitStack
    ) -> list[Forward]:
        """Make forwards that do not listen yet, each with a reference to its clusters.

        Callbacks that release those references are added to `undo`.
        """
        made = await in_thread(lambda: [(make_forwarder(spec), needs_of(spec)) for spec in specs])
        # A forward shares the counters of the one that it replaces.
        stats = {forward.spec.name: forward.stats for forward in self._alive()}
        forwards = []
        for spec, (forwarder, needs) in zip(specs, made, strict=True):
            context = Context(spec, needs, self.clusters, stats.get(spec.name) or Stats())
            undo.callback(context.close)
            await context.hold_clusters(clusters)
            resolved = await resolve_hosts(spec.listen)
            forwards.append(forward := Forward(forwarder, context, resolved, self.nursery, self._poller))
            if forward.handshakes:
                undo.callback(forward.handshakes.certificates.close)
                await forward.handshakes.load()
        return forwards

    async def _tick_forever(self) -> None:
        while True:
            await trio.sleep(1)
            self.draining = [forward for forward in self.draining if not forward.ended.is_set()]
            for forward in (*self.forwards.values(), *self.draining):
                forward.tick()


@asynccontextmanager
async def open_engine(clusters: ClusterSpecs) -> AsyncIterator[Engine]:
    """Leaving the block closes every listener, resets every connection, and then closes the clusters."""
    with reserve_lookup_socket() as lookup_socket:
        if lookup_socket:
            close_in_forks(lookup_socket)
        async with open_background() as cluster_tasks, open_background() as nursery:
            engine = Engine(Clusters(clusters, cluster_tasks), nursery)
            nursery.start_soon(engine._tick_forever)
            yield engine


def _bindings(forwards: dict[str, Forward], admin: Binding | None) -> list[Binding]:
    return [forward.binding for forward in forwards.values()] + ([admin] if admin else [])
