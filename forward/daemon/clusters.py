"""The clusters of the running config, and the change from one set of them to the next."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio

from forward.dial.dialers import Dialers, open_dialers
from forward.engine import Engine, Forward
from forward.errors import ConfigError
from forward.spec import ClusterSpec, ForwardSpec


@dataclass(frozen=True)
class _Open:
    spec: ClusterSpec
    dialers: Dialers
    unused: trio.Event


class Clusters:
    def __init__(self, default_spec: ClusterSpec, default: Dialers, nursery: trio.Nursery) -> None:
        self._default_spec, self._default, self._nursery = default_spec, default, nursery
        self._named: dict[str, _Open] = {}

    def dialers(self, name: str | None) -> Dialers:
        if name is None:
            return self._default
        if name not in self._named:
            raise ConfigError(f"there is no cluster {name!r}; add it under clusters")
        return self._named[name].dialers

    def all(self) -> dict[str | None, Dialers]:
        return {None: self._default, **{name: each.dialers for name, each in self._named.items()}}

    @asynccontextmanager
    async def switching(self, specs: Mapping[str, ClusterSpec], engine: Engine) -> AsyncIterator[set[str]]:
        """Make `specs` the clusters, unless the block raises. Yields the names of those that are replaced.

        The block is to stop their forwards; they close once those have drained.
        """
        before = self._named
        kept = {name: each for name, each in before.items() if specs.get(name) == each.spec}
        opened: dict[str, _Open] = {}
        try:
            for name in specs.keys() - kept.keys():
                opened[name] = await self._nursery.start(self._keep_open, specs[name])
            self._named = before | opened
            yield before.keys() - kept.keys()
        except BaseException:
            self._named = before
            for each in opened.values():
                each.unused.set()
            raise
        self._named = kept | opened
        for name in before.keys() - kept.keys():
            users = [forward for forward in engine.draining if name in clusters_of(forward.spec)]
            self._nursery.start_soon(_close_after, before[name], users)

    async def _keep_open(self, spec: ClusterSpec, *, task_status: trio.TaskStatus[_Open]) -> None:
        async with open_dialers(spec.beside(self._default_spec)) as dialers:
            unused = trio.Event()
            task_status.started(_Open(spec, dialers, unused))
            await unused.wait()


def clusters_of(spec: ForwardSpec) -> set[str]:
    """The named clusters that a forward's connections may go to."""
    allowed = spec.options.get("allowClusters")
    names = {target.cluster for target in spec.targets if target.cluster}
    return names | set(map(str, allowed)) if isinstance(allowed, list) else names


def clusters_needed(spec: ForwardSpec) -> set[str | None]:
    """Those that it cannot do without. None is the default cluster."""
    targets = (target for target in spec.targets if target.kind != "url")
    needs_default = spec.protocol == "gateway" or any(target.cluster is None for target in targets)
    return {None, *clusters_of(spec)} if needs_default else {*clusters_of(spec)}


async def _close_after(cluster: _Open, users: Sequence[Forward]) -> None:
    for forward in users:
        await forward.ended.wait()
    cluster.unused.set()
