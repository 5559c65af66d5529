"""One cluster's dialers, with the API client, watches and transports that they share."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, cast

import trio

from forward.concurrency.nurseries import open_background
from forward.credentials.cache import Credentials
from forward.dial.affinity import Pins
from forward.dial.dialer import Dialer
from forward.dial.head_start import FIRST_CONNECTIONS, HeadStart
from forward.dial.ticks import tick_forever
from forward.kube.client import ApiClient
from forward.kube.mirrors import Mirrors
from forward.kube.secrets import Secrets
from forward.model.errors import ConfigError, Overloaded
from forward.model.plan import TRANSPORTS, TransportSpec
from forward.model.spec import ClusterSpec
from forward.model.target import Target
from forward.transports.interface import Transport, transport_class
from forward.transports.portforward import PortForward

if TYPE_CHECKING:
    from forward.transports.relay.transport import Relay

# The most dialers that are kept for targets which no listener holds, such as those that a gateway's clients
# name.
MAX_TARGETS = 256
# A dialer that no listener holds is closed after this many idle seconds.
IDLE_TICKS = 60


class Dialers:
    def __init__(self, credentials: Credentials, nursery: trio.Nursery) -> None:
        self.api = ApiClient(credentials, nursery)
        self._transports: dict[str, Transport] = {}
        self._mirrors = Mirrors(self.api, nursery)
        self.secrets = Secrets(self.api, nursery)
        self._nursery = nursery
        self._dialers: dict[Target, Dialer] = {}
        # Each `balance` has its own table of pins. In a shared table, the pins of many clients could push out
        # the pin of a target with `balance: one`.
        self._pins: defaultdict[str, Pins] = defaultdict(Pins)
        self._closed = False
        self._ticks = 0

    @property
    def is_unused(self) -> bool:
        """Whether none of its targets has been asked for in the last `IDLE_TICKS`."""
        return not self._dialers and self._ticks > IDLE_TICKS

    @property
    def waiting(self) -> int:
        return sum(dialer.waiting for dialer in self._dialers.values())

    @property
    def tunnels(self) -> PortForward:
        return cast(PortForward, self.transport(TRANSPORTS["portforward"]))

    @property
    def relay(self) -> "Relay | None":
        """The relay transport, or None if nothing has needed it yet."""
        return cast("Relay | None", self._transports.get("relay"))

    def take_over(self, head_start: HeadStart) -> None:
        """Go on with a login and connections that have begun already. Call this before any request."""
        self.api.credentials.take_over(head_start.loader, head_start.commands, head_start.login.result)
        if head_start.server:
            self.api.connect_ahead(head_start.server, FIRST_CONNECTIONS, head_start.hellos)

    async def start(self) -> None:
        """Log in, and start the temporary relay if one is configured.

        Either step may take longer than a connection's timeout, so both are done ahead of the first
        connection.
        """
        await self.api.credentials.current()
        if self.api.credentials.spec.temporary_relay:
            await cast("Relay", self.transport(TRANSPORTS["relay"])).start()

    def transport(self, spec: TransportSpec) -> Transport:
        if spec.name not in self._transports:
            self._transports[spec.name] = transport_class(spec)(self.api, self._nursery)
        return self._transports[spec.name]

    def get(self, target: Target) -> Dialer:
        """Return the target's dialer, for immediate use. An idle dialer may be closed unless you `hold` it.

        Raises `Overloaded` if `MAX_TARGETS` other targets are busy, and `ConfigError` if the cluster is
        closed.
        """
        if self._closed:
            raise ConfigError("the cluster was used after its `connect()` block ended")
        if (dialer := self._dialers.get(target)) is None:
            self._make_room()
            pins = self._pins[target.balance]
            dialer = self._dialers[target] = Dialer(target, self.transport, self._mirrors, self.secrets, pins)
        dialer.idle_ticks = 0
        return dialer

    def release(self, dialer: Dialer) -> None:
        """Undo a `Dialer.hold`. If nothing else uses the dialer, it is closed at once and its watches end."""
        dialer.release()
        if not dialer.is_busy:
            self._dialers.pop(dialer.target).close()

    def _make_room(self) -> None:
        if (
            len(self._dialers) < MAX_TARGETS
            or sum(not d.holders for d in self._dialers.values()) < MAX_TARGETS
        ):
            return
        if not (idle := [dialer for dialer in self._dialers.values() if not dialer.is_busy]):
            raise Overloaded(f"{MAX_TARGETS} targets are in use at once, which is the limit")
        self._dialers.pop(max(idle, key=lambda dialer: dialer.idle_ticks).target).close()

    def _tick(self) -> None:
        if self._closed:
            return
        self._ticks += 1
        for dialer in list(self._dialers.values()):
            dialer.tick()
            if dialer.idle_ticks > IDLE_TICKS:
                self._dialers.pop(dialer.target).close()
        for transport in list(self._transports.values()):
            transport.tick()
        self.api.sweep()

    def _close_dialers(self) -> None:
        self._closed = True
        for dialer in self._dialers.values():
            dialer.close()

    def _close_transports(self) -> None:
        for transport in self._transports.values():
            transport.close()
        self.api.close()


@asynccontextmanager
async def open_dialers(spec: ClusterSpec, credentials: Credentials | None = None) -> AsyncIterator[Dialers]:
    """Open a cluster. This never fails or waits, since credentials are loaded on first use.

    Leaving the block closes every watch and tunnel.
    """
    dialers = None
    try:
        async with open_background() as nursery:
            dialers = Dialers(credentials or Credentials(spec), nursery)
            nursery.start_soon(tick_forever, dialers._tick)
            try:
                yield dialers
            finally:
                # Close idle connections before the relay's session ends, or the relay would log them as cut.
                dialers._close_dialers()
    finally:
        if dialers is not None:
            dialers._close_transports()
