"""The open tunnels to one pod. Each carries one connection at a time, and is then reused.

If connections shared a tunnel, one slow reader would stall them all. If each opened its own, it would pay for
a TLS handshake and three hops. A connection on a reused tunnel costs a single round trip, and TCP's own
window gives it backpressure.
"""

from collections import deque
from dataclasses import dataclass, field

import trio

from forward.concurrency.breaker import CircuitBreaker
from forward.kube.endpoint import Endpoint
from forward.model.errors import ForwardError, PodGone, as_forward_error, copy_error
from forward.transports.portforward.channel import Channel
from forward.transports.portforward.lingering import Lingering
from forward.transports.portforward.tunnel import Tunnel
from forward.transports.portforward.upgrade import Upgrader

# The most idle tunnels that are kept to each pod. An idle tunnel costs the control plane about 300 KB and
# five file descriptors.
MAX_IDLE = 64
# The initial limit on how many tunnels are being opened at once. Opening a tunnel takes as long as ten short
# connections, so it is usually quicker to wait for a busy tunnel to be returned.
MIN_OPENING = 4
# While connections wait and no tunnel is returned, the limit grows up to this. The limit drops back to
# `MIN_OPENING` when a usable tunnel is returned.
MAX_OPENING = 32
# Connections that open within this many seconds of each other count as a burst.
DEMAND_SECONDS = 0.01

# How many seconds an idle tunnel is kept, unless it is one of the pool's spares.
IDLE_TICKS = 30
# After this many seconds with no new connection, a pool keeps a single spare. That one serves the next client
# at once, and the pool then fills up again.
REST_TICKS = 60
# How many seconds a returned tunnel has to answer its last PINGs, before it is closed as stuck.
RECEIPT_TICKS = 3
# After a permanent error, such as a 403, no spare tunnel is opened for this many seconds.
REFUSAL_TICKS = 30
# An unused pool whose tunnels fail to open is kept for this long after its next try is due. Dropping the pool
# would drop its circuit breaker, and every new connection would try the apiserver again.
OUTAGE_SECONDS = 5


@dataclass(eq=False, slots=True)
class _Borrower:
    served: trio.Event = field(default_factory=trio.Event)
    result: Tunnel | ForwardError | None = None


class TunnelPool:
    """The tunnels to one pod. A waiting connection gets the first usable tunnel, whether new or returned."""

    def __init__(
        self, pod: Endpoint, upgrader: Upgrader, lingering: Lingering, nursery: trio.Nursery
    ) -> None:
        self.idle: list[Tunnel] = []
        self.channels: set[Channel] = set()
        self.spares = 0
        self._lent_at = float("-inf")
        self._pod, self._upgrader, self._lingering, self._nursery = pod, upgrader, lingering, nursery
        self._queue: deque[_Borrower] = deque()
        self._borrowers = 0
        self._opening = 0
        self._pace = MIN_OPENING
        self._ticks_without_spares = self._ticks_since_borrow = 0
        self._breaker = CircuitBreaker()

    @property
    def is_unused(self) -> bool:
        if self._breaker.cause and trio.current_time() < self._breaker.next_probe + OUTAGE_SECONDS:
            return False
        return not (self.idle or self.channels or self.spares or self._borrowers or self._opening)

    @property
    def _spares_wanted(self) -> int:
        return min(self.spares, 1) if self._ticks_since_borrow > REST_TICKS else self.spares

    async def borrow(self) -> Tunnel:
        """Take a tunnel, and wait for one if necessary.

        If an idle tunnel can be used, this is not a trio checkpoint. Raises the error of a failed attempt to
        open a tunnel, which during an outage may be an earlier attempt.
        """
        self._ticks_since_borrow = 0
        if tunnel := self._take():
            self.top_up()
            return tunnel
        if self._breaker.cause and (self._opening or not self._breaker.may_probe):
            raise copy_error(self._breaker.cause)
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
        channel = Channel(tunnel, pod, half_close, self)
        tunnel.is_in_demand = channel.opened_at < self._lent_at + DEMAND_SECONDS
        self._lent_at = channel.opened_at
        self.channels.add(channel)
        return channel

    def note_lingering(self, channel: Channel) -> None:
        self._lingering.add(channel)

    def take_back(self, channel: Channel) -> None:
        self._lingering.discard(channel)
        self.channels.discard(channel)
        # A lost tunnel may mean an outage, so open tunnels one at a time until an open succeeds.
        self._breaker.is_open |= channel.tunnel.is_lost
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
        spares = 0 if self._ticks_without_spares else max(self._spares_wanted - len(self.idle), 0)
        most = int(self._breaker.may_probe) if self._breaker.is_open else self._pace
        while self._opening < min(len(self._queue) + spares, most):
            self._opening += 1
            self._nursery.start_soon(self._open)

    def tick(self) -> None:
        for channel in self.channels:
            channel.tick()
        self._ticks_since_borrow += 1
        kept: list[Tunnel] = []
        for tunnel in reversed(self.idle):
            tunnel.tick()
            tunnel.idle_ticks += 1
            poisoned = tunnel.receipts.due and tunnel.idle_ticks > RECEIPT_TICKS
            surplus = tunnel.idle_ticks > IDLE_TICKS and len(kept) >= self._spares_wanted
            if tunnel.is_spent or poisoned or surplus:
                tunnel.close()
            else:
                kept.append(tunnel)
        self.idle = kept[::-1]
        self._ticks_without_spares = max(self._ticks_without_spares - 1, 0)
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
            self._ticks_without_spares = 1 if error.is_transient else REFUSAL_TICKS
            if error.is_transient or isinstance(error, PodGone):
                self._breaker.trip(copy_error(error))
            else:
                self._breaker.reset()
            while self._queue:
                self._serve(error)
            return
        finally:
            self._opening -= 1
        self._ticks_without_spares = 0
        self._breaker.reset()
        self._pace = min(self._pace + 2, MAX_OPENING) if self._queue else MIN_OPENING
        self.give_back(Tunnel(link))
        while self._queue and (tunnel := self._take()):  # idle tunnels whose receipts have arrived meanwhile
            self._serve(tunnel)
        self.top_up()
