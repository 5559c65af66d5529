"""Port-forward over warm tunnels, each lent to one connection at a time.

On a shared tunnel one slow reader stalls all, and a tunnel for each connection costs a TLS handshake and
three hops. A borrowed one costs a single round trip, and TCP's own window is its backpressure.
"""

from collections import deque
from dataclasses import dataclass, field

import trio

from forward.errors import ForwardError, PodGone, as_forward_error, copy_error
from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.kube.status import is_transient
from forward.net.heap import Heap
from forward.transports.portforward.channel import Channel
from forward.transports.portforward.tunnel import Tunnel
from forward.transports.portforward.upgrade import Upgrader

# For each pod. An idle tunnel costs the control plane about 300 KB and five descriptors.
MAX_IDLE = 64
SPARES = 2
# How many are opened at once. One takes as long as ten short connections, so the number grows only while new
# tunnels are all that a queue gets, and falls back when one that was lent returns to serve it.
MIN_OPENING = 4
MAX_OPENING = 32
# Connections that come closer together than this are a stream of them.
DEMAND_SECONDS = 0.01
# For each cluster: how many pods have spares kept open.
MAX_WARM_PODS = 16

# In ticks of a second: how long a surplus tunnel is kept, how long one gets to show its last receipt, and
# how long no spare is opened after a refusal that will not pass by itself.
IDLE_TICKS = 30
RECEIPT_TICKS = 3
REFUSAL_TICKS = 30
# While a pod's tunnels fail to open, one try follows another by this much, and other borrowers fail at once.
PROBE_SECONDS = 0.5
# How long that is remembered of a pod that nobody asks for.
OUTAGE_SECONDS = 5


class PortForward:
    """One cluster's tunnels. Its owner calls `tick` every second, and `close`."""

    def __init__(self, api: ApiClient, nursery: trio.Nursery) -> None:
        self.upgrader = Upgrader(api)
        self._nursery = nursery
        self._pools: dict[str, _Pool] = {}
        self._warm: dict[str, set[object]] = {}  # by pod UID: on whose behalf
        self._heap = Heap()

    @property
    def idle(self) -> int:
        return sum(len(pool.idle) for pool in self._pools.values())

    @property
    def lent(self) -> int:
        return sum(len(pool.channels) for pool in self._pools.values())

    async def open(self, pod: Endpoint, half_close: float) -> Channel:
        """Nothing is sent yet, so a refusal comes later, from the stream. The caller bounds the wait."""
        pool = self._pool(pod)
        return pool.lend(await pool.borrow(), pod, half_close)

    def open_warm(self, pod: Endpoint, half_close: float) -> Channel | None:
        """As `open`, if a tunnel is at hand."""
        pool = self._pool(pod)
        tunnel = pool.borrow_idle()
        return pool.lend(tunnel, pod, half_close) if tunnel else None

    async def check(self, pod: Endpoint) -> None:
        """Have a tunnel open, without connecting to anything in the pod."""
        pool = self._pool(pod)
        pool.give_back(await pool.borrow())

    def keep_warm(self, owner: object, pods: tuple[Endpoint, ...]) -> None:
        """Replace the pods to which `owner` wants spare tunnels."""
        for uid, owners in list(self._warm.items()):
            owners.discard(owner)
            if not owners:
                del self._warm[uid]
                self._pools[uid].spares = 0
        for pod in pods:
            if pod.uid in self._warm or len(self._warm) < MAX_WARM_PODS:
                self._warm.setdefault(pod.uid, set()).add(owner)
                pool = self._pool(pod)
                pool.spares = SPARES
                pool.top_up()

    def forget(self, uid: str) -> None:
        """Close the idle tunnels to a pod that is going: they would answer PINGs for ever."""
        if (pool := self._pools.get(uid)) and not pool.spares:
            pool.close_idle()

    def tick(self) -> None:
        self._heap.note(self.idle + self.lent)
        for uid, pool in list(self._pools.items()):
            pool.tick()
            if pool.is_unused:
                del self._pools[uid]

    def close(self) -> None:
        for pool in self._pools.values():
            for channel in list(pool.channels):
                channel.close()
            pool.close_idle()

    def _pool(self, pod: Endpoint) -> "_Pool":
        if (pool := self._pools.get(pod.uid)) is None:
            pool = self._pools[pod.uid] = _Pool(pod, self.upgrader, self._nursery)
        return pool


@dataclass(eq=False, slots=True)
class _Borrower:
    served: trio.Event = field(default_factory=trio.Event)
    result: Tunnel | ForwardError | None = None


class _Pool:
    """The tunnels to one pod. A borrower gets whichever comes first: a new one, or one that is given back."""

    def __init__(self, pod: Endpoint, upgrader: Upgrader, nursery: trio.Nursery) -> None:
        self.idle: list[Tunnel] = []
        self.channels: set[Channel] = set()
        self.spares = 0
        self._lent_at = float("-inf")
        self._pod, self._upgrader, self._nursery = pod, upgrader, nursery
        self._queue: deque[_Borrower] = deque()
        self._borrowers = 0
        self._opening = 0
        self._pace = MIN_OPENING
        self._resting_ticks = 0
        self._outage: ForwardError | None = None
        self._next_probe = 0.0
        self._is_wary = False  # a tunnel broke or failed to open, so one goes ahead of the rest

    @property
    def is_unused(self) -> bool:
        if self._outage and trio.current_time() < self._next_probe + OUTAGE_SECONDS:
            return False
        return not (self.idle or self.channels or self.spares or self._borrowers or self._opening)

    def borrow_idle(self) -> Tunnel | None:
        if tunnel := self._take():
            self.top_up()
        return tunnel

    async def borrow(self) -> Tunnel:
        if tunnel := self.borrow_idle():
            return tunnel
        if self._outage and (self._opening or trio.current_time() < self._next_probe):
            raise copy_error(self._outage)
        borrower = _Borrower()
        self._queue.append(borrower)
        self._borrowers += 1
        self.top_up()
        try:
            await borrower.served.wait()
        except BaseException:
            if borrower.result is None:
                self._queue.remove(borrower)
            elif isinstance(borrower.result, Tunnel):
                self.give_back(borrower.result)
            raise
        finally:
            self._borrowers -= 1
        if isinstance(borrower.result, Tunnel):
            return borrower.result
        assert borrower.result is not None
        raise copy_error(borrower.result)

    def lend(self, tunnel: Tunnel, pod: Endpoint, half_close: float) -> Channel:
        now = trio.current_time()
        tunnel.is_in_demand, self._lent_at = now < self._lent_at + DEMAND_SECONDS, now
        channel = Channel(tunnel, pod, half_close, self._on_channel_closed)
        self.channels.add(channel)
        return channel

    def _on_channel_closed(self, channel: Channel) -> None:
        self.channels.discard(channel)
        self._is_wary |= channel.tunnel.is_lost
        if channel.tunnel.is_ready:
            self._pace = MIN_OPENING
        self.give_back(channel.tunnel)

    def give_back(self, tunnel: Tunnel) -> None:
        if self._queue and tunnel.is_ready:
            self._serve(tunnel)
        elif tunnel.is_spent or len(self.idle) >= MAX_IDLE:
            tunnel.close()
        else:
            self.idle.append(tunnel)

    def top_up(self) -> None:
        spares = 0 if self._resting_ticks else max(self.spares - len(self.idle), 0)
        most = int(trio.current_time() >= self._next_probe) if self._is_wary else self._pace
        while self._opening < min(len(self._queue) + spares, most):
            self._opening += 1
            self._nursery.start_soon(self._open)

    def tick(self) -> None:
        for channel in self.channels:
            channel.tick()
        kept: list[Tunnel] = []
        for tunnel in reversed(self.idle):
            tunnel.tick()
            tunnel.idle_ticks += 1
            poisoned = tunnel.receipts_due and tunnel.idle_ticks > RECEIPT_TICKS
            surplus = len(kept) >= self.spares and tunnel.idle_ticks > IDLE_TICKS
            if tunnel.is_spent or poisoned or surplus:
                tunnel.close()
            else:
                kept.append(tunnel)
        self.idle = kept[::-1]
        self._resting_ticks = max(self._resting_ticks - 1, 0)
        self.top_up()

    def close_idle(self) -> None:
        while self.idle:
            self.idle.pop().close()

    def _take(self) -> Tunnel | None:
        for index in reversed(range(len(self.idle))):
            tunnel = self.idle[index]
            tunnel.poll()
            if tunnel.is_ready:
                return self.idle.pop(index)
            if tunnel.is_spent:
                self.idle.pop(index).close()
        return None

    def _serve(self, result: Tunnel | ForwardError) -> None:
        borrower = self._queue.popleft()
        borrower.result = result
        borrower.served.set()

    async def _open(self) -> None:
        try:
            link = await self._upgrader.open_link(self._pod)
        except Exception as failure:
            error = as_forward_error(failure)
            self._resting_ticks = 1 if is_transient(error) else REFUSAL_TICKS
            self._is_wary = is_transient(error) or isinstance(error, PodGone)
            self._outage = copy_error(error) if self._is_wary else None
            self._next_probe = trio.current_time() + PROBE_SECONDS * self._is_wary
            while self._queue:
                self._serve(error)
            return
        finally:
            self._opening -= 1
        self._resting_ticks, self._outage, self._is_wary = 0, None, False
        self._pace = min(self._pace + 2, MAX_OPENING) if self._queue else MIN_OPENING
        self.give_back(Tunnel(link))
        while self._queue and (tunnel := self._take()):  # those whose receipts have come in since
            self._serve(tunnel)
        self.top_up()
