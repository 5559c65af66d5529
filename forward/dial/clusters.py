"""The clusters of a process. Each opens with its first reference, and closes with its last."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import trio

from forward.dial.dialers import Dialers, open_dialers
from forward.model.errors import ConfigError
from forward.model.spec import ClusterSpec

ClusterSpecs = Mapping[str | None, ClusterSpec]
"""What each cluster's name stands for. None is the name of the default cluster."""


@dataclass(eq=False)
class OpenCluster:
    """Shared by all who have acquired it. Each of them calls `release` once."""

    name: str | None
    spec: ClusterSpec
    dialers: Dialers
    references: int = 1
    unused: trio.Event = field(default_factory=trio.Event)

    def release(self) -> None:
        self.references -= 1
        if not self.references:
            self.unused.set()


class Clusters:
    def __init__(self, specs: ClusterSpecs, nursery: trio.Nursery) -> None:
        self.specs = specs
        """A reload replaces this. A cluster that is open keeps the spec that it was opened with."""
        self._nursery = nursery
        # One name has several while the forwards of an earlier config drain.
        self._open: dict[str | None, list[OpenCluster]] = {}
        self._opening = trio.Lock()

    async def acquire(self, name: str | None, specs: ClusterSpecs | None = None) -> OpenCluster:
        """Take a reference to the cluster that `name` stands for in `specs`, by default the ones in force.

        This waits for no network, since a cluster loads its credentials on first use.
        """
        # A cancellation between the opening and the return would lose the reference.
        with trio.CancelScope(shield=True):
            async with self._opening:
                if (spec := (self.specs if specs is None else specs).get(name)) is None:
                    raise ConfigError(f"there is no cluster {name!r}; add it under clusters")
                if cluster := self._find(name, spec):
                    cluster.references += 1
                else:
                    cluster = await self._nursery.start(self._keep_open, name, spec)
        assert cluster
        return cluster

    def current(self) -> dict[str | None, Dialers]:
        """The open clusters, without those that only the forwards of an earlier config still use."""
        found = (self._find(name, spec) for name, spec in self.specs.items())
        return {cluster.name: cluster.dialers for cluster in found if cluster}

    def _find(self, name: str | None, spec: ClusterSpec) -> OpenCluster | None:
        return next(
            (each for each in self._open.get(name, ()) if each.references and each.spec == spec), None
        )

    async def _keep_open(
        self, name: str | None, spec: ClusterSpec, *, task_status: trio.TaskStatus[OpenCluster]
    ) -> None:
        async with open_dialers(spec) as dialers:
            cluster = OpenCluster(name, spec, dialers)
            self._open.setdefault(name, []).append(cluster)
            task_status.started(cluster)
            await cluster.unused.wait()
            self._open[name].remove(cluster)
            if not self._open[name]:
                del self._open[name]
