"""Port-forward as a transport: a pool of tunnels for each pod of one cluster."""

from collections.abc import Sequence

import trio

from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.kube.rights import Right
from forward.model.spec import Timeouts
from forward.model.target import Target
from forward.transports.interface import StreamTransport
from forward.transports.portforward.channel import Channel
from forward.transports.portforward.lingering import Lingering
from forward.transports.portforward.pool import TunnelPool
from forward.transports.portforward.reuse import DelayedClosePool
from forward.transports.portforward.upgrade import Upgrader

# How many spare tunnels are kept open to a pod, so that a new connection need not wait for one to open.
SPARES = 2
# The most pods of one target that get spare tunnels.
WARM_PODS = 4
# The most pods of one cluster that get spare tunnels.
MAX_WARM_PODS = 16


class PortForward(StreamTransport):
    refuses_late = True  # the runtime never reports that it has connected to the pod
    http_pool = DelayedClosePool

    def __init__(self, api: ApiClient, nursery: trio.Nursery) -> None:
        super().__init__(api, nursery)
        self.upgrader = Upgrader(api)
        self._lingering = Lingering()
        self._pools: dict[str, TunnelPool] = {}
        self._warm: dict[str, set[object]] = {}  # for each pod's UID, the owners that want spares to it

    @property
    def idle(self) -> int:
        return sum(len(pool.idle) for pool in self._pools.values())

    @property
    def lent(self) -> int:
        return sum(len(pool.channels) for pool in self._pools.values())

    @staticmethod
    def rights(target: Target, relay: str | None) -> list[Right]:
        name = target.name if target.kind == "pod" else None
        return [Right("", "pods/portforward", ("create",), name, target.namespace)]

    async def open(self, endpoint: Endpoint, timeouts: Timeouts) -> Channel:
        pool = self._pool(endpoint)
        return pool.lend(await pool.borrow(), endpoint, timeouts.half_close)

    async def check(self, endpoint: Endpoint) -> None:
        pool = self._pool(endpoint)
        pool.give_back(await pool.borrow())

    def keep_warm(self, owner: object, endpoints: Sequence[Endpoint]) -> None:
        for uid, owners in list(self._warm.items()):
            owners.discard(owner)
            if not owners:
                del self._warm[uid]
                self._pools[uid].spares = 0
        for pod in endpoints[:WARM_PODS]:
            if pod.uid in self._warm or len(self._warm) < MAX_WARM_PODS:
                self._warm.setdefault(pod.uid, set()).add(owner)
                pool = self._pool(pod)
                pool.spares = SPARES
                pool.top_up()

    def forget(self, endpoint: Endpoint) -> None:
        """Close the pod's idle tunnels, unless a target still wants spare tunnels to that pod.

        The tunnels would never fail by themselves, since the runtime answers PINGs even for a dead pod.
        """
        if (pool := self._pools.get(endpoint.uid)) and not pool.spares:
            pool.close_idle()

    def tick(self) -> None:
        for uid, pool in list(self._pools.items()):
            pool.tick()
            if pool.is_unused:
                del self._pools[uid]
        self._lingering.make_way(channel for pool in self._pools.values() for channel in pool.channels)

    def close(self) -> None:
        for pool in self._pools.values():
            for channel in list(pool.channels):
                channel.close()
            pool.close_idle()

    def _pool(self, pod: Endpoint) -> TunnelPool:
        if (pool := self._pools.get(pod.uid)) is None:
            pool = self._pools[pod.uid] = TunnelPool(pod, self.upgrader, self._lingering, self.nursery)
        return pool
