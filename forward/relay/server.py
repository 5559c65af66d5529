"""The relay's server: it accepts links, keeps their sessions, and joins connections to destinations.

`forward.wire.relay` defines link, session and connection.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256

import trio

from forward.model.cuts import Cut
from forward.model.errors import ForwardError, NotAllowed, Overloaded, printable
from forward.model.target import join_host_port
from forward.net.poller import Poller
from forward.net.sockets import SocketStream
from forward.relay.destination import LookUp, dial
from forward.relay.lookups import SESSION_LOOKUPS, Lookups
from forward.relay.policy import Policy
from forward.system.processes import descriptor_limit
from forward.transports.relay.bridge import Bridge
from forward.transports.relay.carrier import Carrier, read_greeting, window_budget
from forward.transports.relay.destination import DestinationStream
from forward.transports.relay.stream import RelayStream
from forward.wire.relay import greeting
from forward.wire.relay.frames import ProtocolError
from forward.wire.relay.greeting import Greeting, VersionError
from forward.wire.relay.windows import SessionBudget, WindowBudget

log = logging.getLogger("forward")
connection_log = logging.getLogger("forward.connections")

# The most links that may be waiting to send their greeting. At this limit, each new link replaces the oldest.
MAX_GREETING = 256
GREETING_SECONDS = 10
# File descriptors that connections may not use, so that a full relay can still resume sessions and answer
# probes.
RESERVED_DESCRIPTORS = 768


@dataclass(frozen=True)
class Limits:
    sessions: int = 256
    connections: int = 32768
    """The limit for all sessions together. One session may have half."""
    resume_seconds: float = 120
    secret_digest: str = ""
    """If set, the relay serves only the client whose secret has this SHA-256, in hex."""
    exposed: tuple[int, ...] = ()
    """The ports for which the relay opens connections to that client."""


@dataclass
class Totals:
    connections: Counter[str] = field(default_factory=Counter)
    """The connections that have ended, by reason."""
    sessions: Counter[str] = field(default_factory=Counter)
    """The sessions that have ended, by reason."""
    resumptions: int = 0
    bytes_sent: int = 0
    """The bytes sent to destinations, by connections that have ended."""
    bytes_received: int = 0


class Server:
    """The caller passes each new link to `accept`, and calls `tick` every second."""

    def __init__(self, policy: Policy, limits: Limits, nursery: trio.Nursery, poller: Poller | None) -> None:
        self.sessions: dict[str, Carrier] = {}
        """The sessions, by the token with which a client resumes its session."""
        self._bridges: set[Bridge] = set()
        self.budget = WindowBudget(window_budget())
        self.totals = Totals()
        self.is_draining = False
        self.drained = trio.Event()
        """Set once the server is draining, and has no session or connection left."""
        self._policy, self._limits, self._nursery, self.poller = policy, limits, nursery, poller
        self._greeting: dict[SocketStream, trio.CancelScope] = {}
        self._lookups = Lookups()
        self._begun = self._drain_delays = 0
        descriptors = descriptor_limit()
        self._most = min(limits.connections, descriptors - min(RESERVED_DESCRIPTORS, descriptors // 2))
        self._is_stopping = False

    @property
    def connections(self) -> int:
        return len(self._bridges)

    @property
    def destinations(self) -> list[DestinationStream]:
        return [bridge.destination for bridge in self._bridges if bridge.destination]

    def accept(self, link: SocketStream) -> None:
        if len(self._greeting) >= MAX_GREETING:
            self._greeting.pop(next(iter(self._greeting))).cancel()
        scope = self._greeting[link] = trio.move_on_after(GREETING_SECONDS)
        self._nursery.start_soon(self._serve_link, link, scope)

    def drain(self) -> None:
        """Refuse new sessions, and ask each client to end its session once its connections have ended."""
        self.is_draining = True
        for carrier in self.sessions.values():
            carrier.session.announce_draining()
            carrier.flush()
        self._check_drained()

    @contextmanager
    def delaying_drain(self) -> Iterator[None]:
        """Keep a drain from finishing while the block runs.

        A connection to an exposed port may still be delivering bytes to its client after the session has
        ended.
        """
        self._drain_delays += 1
        try:
            yield
        finally:
            self._drain_delays -= 1
            self._check_drained()

    def stop(self) -> None:
        """End every session now. Each client is told, or it would keep trying to resume its session."""
        self.drain()
        self._is_stopping = True
        for bridge in self._bridges:
            bridge.cut(Cut("the relay has stopped"))
        for token, carrier in list(self.sessions.items()):
            carrier.say_goodbye()
            if not carrier.is_linked:
                self._end(token, "stopped", "the relay has stopped")

    def tick(self) -> None:
        for bridge in self._bridges:
            bridge.tick()
        for token, carrier in list(self.sessions.items()):
            carrier.tick()
            if carrier.has_waited(self._limits.resume_seconds):
                self._end(token, "expired", f"its client did not return in {self._limits.resume_seconds:g} s")
            elif self.is_draining and not (carrier.is_linked or carrier.streams):
                self._end(token, "stopped", "the relay has stopped")

    async def _serve_link(self, link: SocketStream, greeting_scope: trio.CancelScope) -> None:
        try:
            with greeting_scope:
                hello = await read_greeting(link)
            self._greeting.pop(link, None)
            if not greeting_scope.cancelled_caught:
                await self._serve_session(link, hello)
        except ProtocolError as error:
            log.warning("a link was turned down: %s", error)
            if isinstance(error, VersionError):
                with suppress(Cut):
                    link.write(Greeting(refusal=greeting.OTHER_VERSION).encode())
        except Cut:
            pass
        finally:
            self._greeting.pop(link, None)
            link.close()

    async def _serve_session(self, link: SocketStream, hello: Greeting) -> None:
        if refusal := self._refusal(hello):
            link.write(Greeting(refusal=refusal).encode())
            return
        token = hello.token or self._begin()
        carrier = self.sessions[token]
        # There is no trio checkpoint until the old link is dropped. So no more bytes can arrive on the old
        # link, and the count of received bytes in our greeting stays correct.
        answer = carrier.greeting()  # may reset connections, whose frames `resume` then drops
        carrier.session.resume(hello if hello.token else replace(hello, received=0))
        self.totals.resumptions += bool(hello.token)
        carrier.drop_link("a new link took its place")
        resume_ms = round(self._limits.resume_seconds * 1000)
        link.write(replace(answer, token=token, resume_ms=resume_ms).encode())
        try:
            why = await carrier.carry(link)
        except ProtocolError as error:
            self._end(token, "protocol", f"its client broke the protocol: {error}")
        except Exception as error:
            log.debug("it failed here", exc_info=error)
            self._end(token, "error", f"the relay failed: {error!r}")
        else:
            if carrier.session.peer_said_goodbye:
                self._end(token, "goodbye", "its client has left")
            elif self._is_stopping:
                self._end(token, "stopped", "the relay has stopped")
            elif not (carrier.is_linked or carrier.has_ended):
                log.info("%s has lost its link: %s", carrier.name, why)

    def _refusal(self, hello: Greeting) -> str:
        if self._limits.secret_digest not in ("", sha256(hello.secret.encode(errors="replace")).hexdigest()):
            return greeting.NOT_OWNER
        if hello.token:
            return "" if hello.token in self.sessions else greeting.UNKNOWN_SESSION
        if self.is_draining:
            return greeting.DRAINING
        if len(self.sessions) >= self._limits.sessions:
            # Evict a session that has no link, so that clients that were killed cannot keep new clients out.
            # Prefer a session with no connections, which has nothing to lose. Then prefer the session that
            # has been without a link for longest.
            unlinked = [
                (not each.streams, each.seconds_without_link, token)
                for token, each in self.sessions.items()
                if not each.is_linked
            ]
            if not unlinked:
                return greeting.FULL
            self._end(max(unlinked)[-1], "evicted", "the relay needs its place")
        return ""

    def _begin(self) -> str:
        self._begun += 1
        token, name = secrets.token_hex(16), f"session {self._begun}"
        look_up = partial(self._lookups.find, trio.Semaphore(SESSION_LOOKUPS))
        self.sessions[token] = Carrier(
            SessionBudget(self.budget),
            name,
            is_relay=True,
            exposed=self._limits.exposed,
            on_open=partial(self._on_open, look_up),
        )
        log.info("%s has begun", name)
        return token

    def _end(self, token: str, reason: str, why: str) -> None:
        if carrier := self.sessions.pop(token, None):
            self.totals.sessions[reason] += 1
            log.log(
                logging.INFO if reason == "goodbye" else logging.WARNING,
                "%s has ended: %s",
                carrier.name,
                why,
            )
            carrier.end(why)
            self._check_drained()

    def _check_drained(self) -> None:
        if self.is_draining and not (self.sessions or self.connections or self._drain_delays):
            self.drained.set()

    def _on_open(self, look_up: LookUp, carrier: Carrier, client: RelayStream) -> None:
        share = (self._limits.connections + 1) // 2
        if self.connections >= self._most or len(carrier.streams) > share:
            error = Overloaded(f"the relay takes {self._most} connections, and {share} from one client")
            client.refuse(error)
            self._record(carrier, client, None, error, 0)
        else:
            client.poller = self.poller
            self._bridges.add(bridge := Bridge(carrier, client, self._nursery))
            self._nursery.start_soon(self._serve_connection, bridge, look_up)

    async def _serve_connection(self, bridge: Bridge, look_up: LookUp) -> None:
        started, carrier, client = trio.current_time(), bridge.carrier, bridge.client
        failure: ForwardError | None = None
        try:
            await bridge.run(partial(dial, client.connection, self._policy, look_up))
        except ForwardError as error:
            failure = error
        except Exception as error:
            log.debug("it failed here", exc_info=error)
            failure = ForwardError(f"the relay failed: {error!r}")
        finally:
            client.refuse(failure or Cut("the relay has stopped"))  # a no-op if already closed
            self._bridges.remove(bridge)
        if failure and bridge.lost > 0:
            target = printable(join_host_port(*client.connection.destination[:2]))
            log.warning("%s to %s: %d bytes are lost: %s", carrier.name, target, bridge.lost, failure)
        self._record(carrier, client, bridge.destination, failure, trio.current_time() - started)
        self._check_drained()

    def _record(
        self,
        carrier: Carrier,
        client: RelayStream,
        destination: DestinationStream | None,
        failure: ForwardError | None,
        seconds: float,
    ) -> None:
        if client.connection.destination.timeout == 0 and not isinstance(failure, NotAllowed):
            return  # the client only asked whether the rules allow the destination
        sent, received = (destination.bytes_sent, destination.bytes_received) if destination else (0, 0)
        self.totals.bytes_sent += sent
        self.totals.bytes_received += received
        self.totals.connections[reason := failure.reason if failure else "ok"] += 1
        if connection_log.isEnabledFor(logging.INFO):
            target = join_host_port(*client.connection.destination[:2])
            connection_log.info(
                "%s to %s: sent %d bytes and received %d in %.3f s%s",
                *(carrier.name, target, sent, received, seconds, f": {failure}" if failure else ""),
                extra={
                    "target": target,
                    "reason": reason,
                    "bytes": sent + received,
                    "seconds": round(seconds, 3),
                },
            )
