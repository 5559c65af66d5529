"""Joins each connection that the relay opens to the local port for which it stands."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import NamedTuple

import trio

from forward.model.cuts import Cut
from forward.model.errors import ConfigError, ForwardError, Overloaded, Refused, Timeout, as_forward_error
from forward.model.spec import Shutdown
from forward.model.target import join_host_port
from forward.net.poller import Poller
from forward.net.sockets import SMALLEST_READ, SocketStream, connect_tcp
from forward.system.processes import descriptor_limit
from forward.system.sockets import reset_on_close
from forward.transports.relay.bridge import Bridge
from forward.transports.relay.carrier import Carrier
from forward.transports.relay.destination import DestinationStream
from forward.transports.relay.stream import RelayStream

log = logging.getLogger("forward")

LOCALHOST = "localhost"
CONNECT_SECONDS = 10
MAX_CONNECTIONS = 1024
# More than the socket buffers hold, so an app that sends this much after the stop has not left.
MAX_LEFT_BEHIND = 32 * 1024 * 1024


class LocalAddress(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return join_host_port("127.0.0.1" if self.host == LOCALHOST else self.host, self.port)

    async def connect(self) -> SocketStream:
        """Connect. For `localhost`, try both loopback addresses, since the app may have bound either."""
        if self.host != LOCALHOST:
            return await connect_tcp(self.host, self.port)
        try:
            return await connect_tcp("127.0.0.1", self.port)
        except Refused:
            with suppress(ForwardError):
                return await connect_tcp("::1", self.port)
            raise


def local_address(host: object, port: object) -> LocalAddress:
    """Validate a host and a port that a user gave."""
    name = host.removeprefix("[").removesuffix("]") if isinstance(host, str) else ""
    try:
        ip_address(name)
    except ValueError:
        if not re.fullmatch(r"[\w.-]{1,253}", name, re.ASCII):
            raise ConfigError(f"{host!r} is not a host: give a name or an address, with no port") from None
    return LocalAddress(name, port_number(port))


def port_number(port: object) -> int:
    if isinstance(port, str) and re.fullmatch(r"[0-9]{1,5}", port):
        port = int(port)
    if type(port) is not int or not 0 < port < 65536:
        raise ConfigError(f"{port!r} is not a port: give a number from 1 to 65535")
    return port


class _AppStream(DestinationStream):
    def peer_has_left(self) -> bool | None:
        """Whether the app has closed. Unlike with a pod, the kernel can tell that from a half-close."""
        return self.has_failed() or SocketStream.peer_has_left(self)


class LocalPorts:
    """Its owner hands it connections through `on_open`, and calls `tick` every second."""

    def __init__(
        self, name: str, addresses: Mapping[int, LocalAddress], nursery: trio.Nursery, poller: Poller | None
    ) -> None:
        """`addresses` says where each port of the Service leads. The relay has no say in that."""
        self.is_open = False
        """Whether connections are accepted. Otherwise they are reset."""
        self.last_error: ForwardError | None = None
        self._name, self._addresses, self._nursery, self._poller = name, addresses, nursery, poller
        self._bridges: set[Bridge] = set()
        self._idle = trio.Event()
        # Any pod may connect, and must not be able to take all of this process's descriptors.
        self._most = min(MAX_CONNECTIONS, descriptor_limit() // 2)

    def on_open(self, carrier: Carrier, client: RelayStream) -> None:
        if not self.is_open:
            client.refuse(Refused("the port is not exposed at the moment"))
        elif len(self._bridges) >= self._most:
            client.refuse(error := Overloaded(f"{self._most} connections are open, which is the limit"))
            self._report(error)
        else:
            client.poller = self._poller
            self._bridges.add(bridge := Bridge(carrier, client, self._nursery))
            self._nursery.start_soon(self._serve, bridge)

    def tick(self) -> None:
        for bridge in self._bridges:
            bridge.tick()

    async def stop(self, drain_seconds: float) -> bool:
        """Give open connections `drain_seconds` seconds, and then reset those that the app still has open.

        What it has sent on the others is delivered for as long as that moves. Returns False if any is lost.
        """
        self.is_open = False
        if drain_seconds and self._bridges:
            log.info("draining %d connection(s) for up to %g s", len(self._bridges), drain_seconds)
        await self._wait_idle(drain_seconds)
        for bridge in self._bridges:
            app = bridge.destination
            if app is None or (has_left := app.closed or app.peer_has_left()) is False:
                bridge.cut(Cut("it is no longer exposed"))
            elif has_left is None:
                self._nursery.start_soon(_cut_unless_leaving, bridge, app)
        while self._bridges:
            before = self._progress()
            await self._wait_idle(Shutdown.drain)
            if self._progress() == before:
                break
        if self._bridges:
            log.warning(
                "%s: %d answer(s) are given up, since nobody reads them", self._name, len(self._bridges)
            )
        return not self._bridges

    async def _wait_idle(self, seconds: float) -> None:
        if self._bridges:
            self._idle = trio.Event()
            with trio.move_on_after(seconds):
                await self._idle.wait()

    def _progress(self) -> int:
        return sum(bridge.client.connection.sent_until for bridge in self._bridges)

    async def _serve(self, bridge: Bridge) -> None:
        failure: ForwardError | None = None
        try:
            await bridge.run(partial(self._dial, bridge.client))
        except Exception as error:
            failure = as_forward_error(error)
            if bridge.lost > 0:
                self._report(Cut(f"{bridge.lost} bytes are lost: {failure}"))
            elif isinstance(failure, Cut):  # either side may reset, as on any network
                log.debug("%s: %s", self._name, failure)
            else:
                self._report(failure)
        finally:
            bridge.client.refuse(failure or Cut("it is no longer exposed"))  # unless the pump has closed it
            self._bridges.remove(bridge)
            if not self._bridges:
                self._idle.set()

    async def _dial(self, client: RelayStream) -> DestinationStream:
        address = self._addresses[client.connection.destination.port]
        with trio.move_on_after(CONNECT_SECONDS):
            connected = await address.connect()
            reset_on_close(connected.socket)  # so that this process's death never looks like an end
            self.last_error = None
            return _AppStream(connected.socket, client.connection)
        raise Timeout(f"{address} did not answer within {CONNECT_SECONDS} s")

    def _report(self, error: ForwardError) -> None:
        """A failure that repeats, as while the app is down, is logged once."""
        if str(error) != str(self.last_error):
            log.warning("%s: %s", self._name, error)
        self.last_error = error


async def _cut_unless_leaving(bridge: Bridge, app: DestinationStream) -> None:
    """Cut a remote app's connection once it stops sending, unless it has closed by then.

    We cannot inspect its socket, and its FIN may be queued behind an answer that we have not read yet.
    """
    limit = app.bytes_received + MAX_LEFT_BEHIND
    app.presume_gone()
    while True:
        before = app.bytes_received
        await trio.sleep(1)
        if app.closed or app.has_ended:
            return
        if (
            not (app.has_input() or app.bytes_received - before >= SMALLEST_READ)
            or app.bytes_received > limit
        ):
            bridge.cut(Cut("it is no longer exposed"))
            return
