"""The open clusters of a process, which are reference-counted.

A cluster opens when it is first acquired, and closes when its last reference is released. A *tenant* is a
cluster whose kubeconfig is in a Secret (see `clusterSecrets`).
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import trio

from forward.credentials.tenant import kubeconfig_text
from forward.dial.dialers import Dialers, open_dialers
from forward.dial.tenants import Directory, TenantCredentials
from forward.model.errors import ConfigError, Timeout, as_forward_error
from forward.model.secrets import ANY_CLUSTER, ClusterSecret
from forward.model.spec import ClusterSpec

log = logging.getLogger("forward")

ClusterSpecs = Mapping[str | None, ClusterSpec]
"""What each cluster's name stands for. None is the default cluster, and `*` is every name not listed."""

# If an answer from a tenant's apiserver crashes one of our tasks, nothing is sent to that tenant for this
# long. Otherwise the same answer would cause a tight loop of crashes.
FAULT_SECONDS = 5


def spec_of(specs: ClusterSpecs, name: str | None) -> ClusterSpec | None:
    return specs.get(name) or specs.get(ANY_CLUSTER)


@dataclass(eq=False)
class OpenCluster:
    """A cluster that is shared by all who have acquired it. Each holder calls `release` once."""

    name: str | None
    spec: ClusterSpec
    dialers: Dialers = field(init=False)
    references: int = 1
    unused: trio.Event = field(default_factory=trio.Event)
    is_visited: bool = False
    """Whether one of the references is held for the gateway clients who have asked for this cluster."""
    on_reopened: dict[object, Callable[[], None]] = field(default_factory=dict)
    """A callback for each holder, called after a tenant's `dialers` have been replaced."""

    def release(self) -> None:
        self.references -= 1
        if not self.references:
            self.unused.set()

    def note_reopened(self) -> None:
        for callback in self.on_reopened.values():
            callback()


class Clusters:
    def __init__(self, specs: ClusterSpecs, nursery: trio.Nursery) -> None:
        self.specs = specs
        """A config reload replaces this mapping. An open cluster keeps the spec that it was opened with."""
        self._nursery = nursery
        # A name maps to several clusters while the forwards of an earlier config drain.
        self._open: dict[str | None, list[OpenCluster]] = {}
        self._opening = trio.Lock()
        self._directory = Directory(nursery)

    async def acquire(self, name: str | None, specs: ClusterSpecs | None = None) -> OpenCluster:
        """Take a reference to the cluster that `name` stands for in `specs`, which defaults to `self.specs`.

        Raises `ConfigError` for an unknown name. This never waits for the network, since a cluster loads its
        credentials on first use.
        """
        specs = self.specs if specs is None else specs
        if (spec := spec_of(specs, name)) is None:
            raise ConfigError(f"there is no cluster {name!r}", cure="add it under clusters")
        secret = spec.secret and spec.secret.of(str(name))
        # A cancellation between the opening and the return would lose the reference.
        with trio.CancelScope(shield=True):
            async with self._opening:
                cluster = await self._share(name, spec, specs[None], secret)
        return cluster

    async def visit(self, name: str, timeout: float) -> Dialers:
        """Open a cluster from `clusterSecrets` that a client has asked for.

        The cluster stays open while it is in use. Raises if the cluster's Secret cannot be read within
        `timeout` seconds. A `timeout` of 0 means no limit.
        """
        specs = self.specs
        spec = specs[ANY_CLUSTER]
        if not ((cluster := self._find(name, spec)) and cluster.is_visited):
            assert spec.secret
            if cluster is None:
                secret = spec.secret.of(name)
                with trio.move_on_after(timeout or float("inf")) as limit:
                    await self._directory.confirm(secret, partial(self._read, secret, specs))
                if limit.cancelled_caught:
                    raise Timeout(f"{secret} could not be looked up within {timeout:g} s")
            cluster = await self.acquire(name, specs)
            if cluster.is_visited:
                cluster.release()
            cluster.is_visited = True
        return cluster.dialers

    def current(self) -> dict[str | None, Dialers]:
        """The open clusters, without those that only the forwards of an earlier config still use."""
        names = dict.fromkeys([*self.specs, *self._open])
        found = (self._find(name, spec_of(self.specs, name)) for name in names)
        return {cluster.name: cluster.dialers for cluster in found if cluster}

    async def _share(
        self, name: str | None, spec: ClusterSpec, default: ClusterSpec, secret: ClusterSecret | None = None
    ) -> OpenCluster:
        if cluster := self._find(name, spec):
            cluster.references += 1
            return cluster
        cluster = OpenCluster(name, spec)
        if secret:
            home = await self._share(None, default, default)
            await self._nursery.start(self._keep_tenant, cluster, secret, home)
        else:
            await self._nursery.start(self._keep_open, cluster)
        self._open.setdefault(name, []).append(cluster)
        self._nursery.start_soon(self._forget_unused, cluster)
        return cluster

    async def _forget_unused(self, cluster: OpenCluster) -> None:
        await cluster.unused.wait()
        self._open[cluster.name].remove(cluster)
        if not self._open[cluster.name]:
            del self._open[cluster.name]

    def _find(self, name: str | None, spec: ClusterSpec | None) -> OpenCluster | None:
        for each in self._open.get(name, ()):
            if each.references and (each.spec is spec or each.spec == spec):
                return each
        return None

    async def _read(self, secret: ClusterSecret, specs: ClusterSpecs) -> None:
        home = await self.acquire(None, specs)
        try:
            kubeconfig_text(
                secret, await home.dialers.secrets.read(secret.namespace, secret.name, secret.key)
            )
        finally:
            home.release()

    async def _keep_open(self, cluster: OpenCluster, *, task_status: trio.TaskStatus[None]) -> None:
        async with open_dialers(cluster.spec) as cluster.dialers:
            task_status.started()
            await cluster.unused.wait()

    async def _keep_tenant(
        self,
        cluster: OpenCluster,
        secret: ClusterSecret,
        home: OpenCluster,
        *,
        task_status: trio.TaskStatus[None],
    ) -> None:
        """Keep a tenant's cluster open, and reopen it if its Secret is deleted or names another server."""
        announce: Callable[[], None] = task_status.started
        not_before = float("-inf")
        while cluster.references:
            credentials = TenantCredentials(cluster.spec, secret, home.dialers.secrets, not_before)
            try:
                with closing(credentials):
                    async with open_dialers(cluster.spec, credentials) as cluster.dialers:
                        announce()
                        announce = cluster.note_reopened
                        await self._wait_outdated(cluster, secret, credentials)
            except Exception as error:
                # A tenant's apiserver may send any answer, and a crash that the answer causes must not close
                # the other tenants' clusters.
                log.error("the cluster %s is closed after a fault: %s", cluster.name, as_forward_error(error))
                cluster.dialers.api.cut()
                not_before = trio.current_time() + FAULT_SECONDS
        home.release()

    async def _wait_outdated(
        self, cluster: OpenCluster, secret: ClusterSecret, credentials: TenantCredentials
    ) -> None:
        while cluster.references and not credentials.is_outdated:
            with trio.move_on_after(1):
                await cluster.unused.wait()
            credentials.tick()
            if credentials.is_gone:
                self._directory.forget(secret)
            if cluster.is_visited and (credentials.is_gone or cluster.dialers.is_unused):
                cluster.is_visited = False
                cluster.release()
        if credentials.is_outdated:
            news = "is gone" if credentials.is_gone else "names another server"
            log.warning("the cluster %s is closed, since %s %s", cluster.name, secret, news)
            cluster.dialers.api.cut()
