"""The clusters of the running config, and the change from one set of them to the next."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import trio

from forward.dial.dialers import Dialers, open_dialers
from forward.engine import Engine, Forward
from forward.model.errors import ConfigError
from forward.model.spec import ClusterSpec, Config


@dataclass(frozen=True, eq=False)
class _Open:
    name: str | None
    spec: ClusterSpec
    dialers: Dialers
    unused: trio.Event


class Clusters:
    def __init__(self, default_spec: ClusterSpec, default: Dialers, nursery: trio.Nursery) -> None:
        self.default_spec, self.default, self._nursery = default_spec, default, nursery
        self._named: dict[str | None, _Open] = {}
        """The default cluster is among them if the config gives it a relay."""
        self._leaving: dict[_Open, trio.CancelScope] = {}  # each with the scope of its wait to be closed

    def dialers(self, name: str | None) -> Dialers:
        if name is None and None not in self._named:
            return self.default
        if name not in self._named:
            raise ConfigError(f"there is no cluster {name!r}; add it under clusters")
        return self._named[name].dialers

    def all(self) -> dict[str | None, Dialers]:
        return {None: self.default, **{name: each.dialers for name, each in self._named.items()}}

    @asynccontextmanager
    async def switching(self, config: Config, engine: Engine) -> AsyncIterator[None]:
        """Put the config's clusters in force, unless the block raises.

        The block is to stop the forwards of the others, which close once those have drained.
        """
        before = self._named
        wanted: dict[str | None, _Open] = {}
        specs: dict[str | None, ClusterSpec] = dict(config.clusters.items())
        if config.relay != self.default_spec.relay:
            specs[None] = replace(self.default_spec, relay=config.relay)
        try:
            for name, spec in specs.items():
                found = self._reuse(name, spec)
                wanted[name] = found or await self._nursery.start(self._keep_open, name, spec)
            self._named = before | wanted
            yield
            self._named = wanted
        except BaseException:
            self._named = before
            raise
        finally:
            for cluster in {*before.values(), *wanted.values()} - {*self._named.values()}:
                users = [each for each in engine.draining if cluster.dialers in each.clusters.values()]
                scope = self._leaving[cluster] = trio.CancelScope()
                self._nursery.start_soon(self._close_after, cluster, users, scope)

    def _reuse(self, name: str | None, spec: ClusterSpec) -> _Open | None:
        """The same cluster if it is open still, even if it was on its way out."""
        if name in self._named and self._named[name].spec == spec:
            return self._named[name]
        for cluster in self._leaving:
            if (cluster.name, cluster.spec) == (name, spec):
                self._leaving.pop(cluster).cancel()
                return cluster
        return None

    async def _close_after(self, cluster: _Open, users: Sequence[Forward], scope: trio.CancelScope) -> None:
        with scope:
            for forward in users:
                await forward.ended.wait()
        if not scope.cancel_called:
            del self._leaving[cluster]
            cluster.unused.set()

    async def _keep_open(
        self, name: str | None, spec: ClusterSpec, *, task_status: trio.TaskStatus[_Open]
    ) -> None:
        async with open_dialers(spec.beside(self.default_spec)) as dialers:
            unused = trio.Event()
            task_status.started(_Open(name, spec, dialers, unused))
            await unused.wait()
