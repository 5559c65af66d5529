"""One forward while it runs: its connections, their limits, and its end."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import trio

from forward.dial.affinity import client_socket
from forward.dial.dialer import TargetStatus
from forward.engine.binding import Binding
from forward.forwarders.context import Context, Forwarder
from forward.model.cuts import ClientCut, Cut
from forward.model.errors import ForwardError, Overloaded, Timeout, copy_error
from forward.model.spec import Listen
from forward.model.target import Target
from forward.net.listen import Listener
from forward.net.poller import Poller
from forward.net.sockets import SMALLEST_READ, SocketStream

if TYPE_CHECKING:
    from forward.engine.handshakes import Handshakes
    from forward.net.tls_server import ServerTlsStream

log = logging.getLogger("forward")

# Once `maxConnections` is reached, at most this many clients at a time are sent an error that says so. The
# rest are just reset.
MAX_REFUSING = 128
# A remote client is one whose socket we cannot inspect, so we cannot tell its close from a half-close. If it
# has sent FIN it has most likely left, so up to this many such clients do not count toward the limit.
MAX_DEPARTED = 256
# Once `maxConnections` is exceeded by this many, each new client evicts the oldest client that seems to have
# left. The remaining room up to MAX_DEPARTED gives evicted connections time to deliver their uploads.
EVICT_FROM = MAX_DEPARTED // 2
# Check a connection for a reset each time it has been idle for this many ticks, which are a second apart.
# Nothing reads from a client whose upload is stalled, so its reset would otherwise go unnoticed.
RESET_TICKS = 5
# During a drain, a remote client that got an answer and sent FIN is presumed gone after this many idle ticks.
DEPARTED_TICKS = 5
# The most bytes that a departed client can have left in the socket buffers. A client from which we receive
# more than this after the stop must still be connected.
MAX_LEFT_BEHIND = 32 * 1024 * 1024
# How long an upload may make no progress after the drain has ended. The limit is long because buffers on the
# way free up megabytes at a time, so a slow pod causes long pauses.
STANDSTILL_SECONDS = 60
# If almost nothing arrives from a local client for this long, it has no more data queued for us.
SILENCE_SECONDS = 0.05


@dataclass(slots=True)
class _ClientConnection:
    secured: ServerTlsStream | None
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    moved: int = 0
    still_ticks: int = 0
    outlasts_drain: bool = False
    """Whether this connection stays open past the drain, with a deadline that follows its upload's progress.
    """
    has_upload: bool = False
    """Whether the forward has stopped, and was last seen waiting for this client's upload."""
    unread: int = 0
    """How many bytes of the upload were unread in the client's socket at the last check."""

    @property
    def loss(self) -> str:
        """The end of an error message, which says how much of the upload is lost."""
        return f"; at least {self.unread} bytes are lost" if self.unread else "; its last bytes are lost"

    def has_sent(self, client: SocketStream) -> bool:
        """Whether the client has sent any bytes, read or not. A TCP probe, for example, sends none."""
        return bool(client.bytes_received or self.unread)

    def wait_for_upload(self, client: SocketStream) -> None:
        self.outlasts_drain, self.unread = True, client.waiting()
        self.has_upload = bool(self.unread or client.is_delivering)
        self.scope.relative_deadline = STANDSTILL_SECONDS


class Forward:
    def __init__(
        self,
        forwarder: Forwarder,
        context: Context,
        resolved: Listen,
        nursery: trio.Nursery,
        poller: Poller | None,
    ) -> None:
        self.context, self.spec, self.stats = context, context.spec, context.stats
        self.binding = Binding(self.spec.name, self.spec.listen, resolved, self.accept)
        self.ended = trio.Event()
        """Set once the forward has been stopped and its last connection has closed."""
        self.has_lost_upload = False
        """Whether a client's upload was lost, in whole or in part, after `cut_connected`."""
        self._forwarder, self._nursery, self._poller = forwarder, nursery, poller
        self._connections: dict[SocketStream, _ClientConnection] = {}
        self._refusing = 0
        self._deadline = math.inf  # when the drain ends
        self.handshakes: Handshakes | None = None
        if self.spec.tls:
            from forward.engine import handshakes  # imported late, since most processes have no TLS listener

            self.handshakes = handshakes.Handshakes(self.spec.tls, context, nursery)

    @property
    def listener(self) -> Listener:
        return self.binding.listener

    def targets(self) -> dict[Target, TargetStatus]:
        """Return the status of each target. Do not call this after the forward has ended."""
        http = self.spec.protocol == "http"
        return {target: self.context.dialer(target).status(http=http) for target in self.spec.targets}

    def accept(self, client: SocketStream) -> None:
        if self.handshakes:
            self.handshakes.start(client, self._after_handshake)
        else:
            self._admit(client, None)

    def _after_handshake(self, secured: ServerTlsStream | None) -> None:
        if secured and not self.ended.is_set():
            self._admit(secured.inner, secured)
        elif secured:
            secured.abort()
        self._end_if_done()

    def _admit(self, client: SocketStream, secured: ServerTlsStream | None) -> None:
        if self.stats.active >= self.spec.max_connections + EVICT_FROM:
            self._evict_departed()
        if self._has_room():
            connection = self._connections[client] = _ClientConnection(secured)
            if self.context.draining:
                connection.scope.deadline = self._deadline
            (secured or client).poller = self._poller
            self.stats.opened(client)
            self._nursery.start_soon(self._serve, client, connection)
            return
        error = Overloaded(f"the limit of {self.spec.max_connections} connections is reached")
        self.context.report(error)
        if hasattr(self._forwarder, "refuse") and self._refusing < MAX_REFUSING:
            self._refusing += 1
            self._nursery.start_soon(self._refuse, secured or client, error)
        else:
            client.abort()

    def stop(self, drain: float) -> None:
        """Give the open connections `drain` seconds to finish. An earlier deadline stays in force.

        A client that has disconnected cannot be told that its upload was cut. So such an upload may continue
        past the deadline, unless `drain` is 0.
        """
        self.context.draining = True
        self._deadline = min(self._deadline, trio.current_time() + drain)
        if self.handshakes:
            self.handshakes.hurry(drain)
        if not drain:
            for connection in self._connections.values():
                connection.scope.cancel()
        elif self._connections:
            self._nursery.start_soon(self._end_drain)
        self._end_if_done()

    def resume(self) -> None:
        """Undo `stop`. The forward must not have ended yet."""
        self.context.draining, self._deadline = False, math.inf
        for connection in self._connections.values():
            connection.scope.deadline, connection.outlasts_drain = math.inf, False

    def cut_connected(self, *, flush: bool = False) -> None:
        """Reset the clients that are still connected, and finish the uploads of the clients that have left.

        With `flush`, the bytes that a connected client has already sent are delivered too, before it is
        reset.
        """
        if self.handshakes:
            self.handshakes.hurry(0)
        for client, connection in self._connections.items():
            left = client.closed or client.peer_has_left()
            if left is False and flush:
                connection.wait_for_upload(client)
                self._nursery.start_soon(self._flush_and_cut, client, connection)
            elif left is False:
                connection.scope.cancel()
            else:
                connection.wait_for_upload(client)
                self._nursery.start_soon(self._await_upload, client, connection, left is None)

    def tick(self) -> None:
        """Run the periodic checks, such as for idle timeouts and resets.

        The engine calls this once a second.
        """
        if self._connections and hasattr(self._forwarder, "tick"):
            try:
                self._forwarder.tick()
            except Exception as error:
                self._report(error)
        if self.handshakes:
            self.handshakes.tick()
            for connection in self._connections.values():
                if secured := connection.secured:
                    secured.is_outdated = not self.handshakes.is_current(secured.context)
        idle = self.spec.timeouts.idle
        for client, connection in self._connections.items():
            moved, connection.moved = connection.moved, client.bytes_received + client.bytes_sent
            connection.still_ticks = 0 if moved != connection.moved else connection.still_ticks + 1
            if not connection.still_ticks or connection.scope.cancel_called:
                continue
            is_overdue = self.context.draining and connection.still_ticks >= DEPARTED_TICKS
            if is_overdue and client.bytes_sent and client.seems_gone:
                client.presume_gone()
            # A connection's first tick may come just after it opens, so that tick is not counted as an idle
            # second.
            if 0 < idle <= connection.still_ticks - (not moved):
                self.context.report(Timeout(f"a connection was idle for {idle:g} s"))
                connection.scope.cancel()
            elif connection.still_ticks % RESET_TICKS == 0 and not client.has_ended and client.is_reset():
                connection.scope.cancel()

    def _evict_departed(self) -> None:
        """Close the oldest connection whose client seems to have left.

        The relay passes a client's FIN on as a half-close. If the server ignores half-closes, the connection
        would otherwise stay open and count toward the limit forever.
        """
        if oldest := next((client for client in self._connections if client.seems_gone), None):
            oldest.presume_gone()

    def _has_room(self) -> bool:
        if (excess := self.stats.active - self.spec.max_connections) < 0:
            return True
        departed = (client.has_ended and client.is_remote for client in self._connections)
        return excess < MAX_DEPARTED and excess < sum(departed)

    async def _end_drain(self) -> None:
        with trio.move_on_at(self._deadline):
            await self.ended.wait()
        if trio.current_time() < self._deadline:  # the forward has ended, or was resumed
            return
        for client, connection in self._connections.items():
            if connection.outlasts_drain:
                continue
            left = client.closed or client.peer_has_left()
            if left is not False and (client.is_delivering or (not client.closed and client.has_input())):
                connection.wait_for_upload(client)
                self._nursery.start_soon(self._await_upload, client, connection, left is None)
            else:
                connection.scope.cancel()

    async def _flush_and_cut(self, client: SocketStream, connection: _ClientConnection) -> None:
        """Wait until a client stops sending, and then cut its connection.

        The pump still delivers the bytes that the client has sent.
        """
        scope, limit = connection.scope, client.bytes_received + MAX_LEFT_BEHIND
        while True:
            before = client.bytes_received
            await trio.sleep(SILENCE_SECONDS)
            moved = client.bytes_received - before
            if client.closed or not (client.has_input() or moved >= SMALLEST_READ):
                break
            if client.bytes_received > limit:  # the client is still sending, so its upload is not complete
                scope.cancel()
                return
            if moved:
                scope.relative_deadline = STANDSTILL_SECONDS
        client.break_off("its process is exiting")
        await self._await_upload(client, connection, is_remote=False)

    async def _await_upload(
        self, client: SocketStream, connection: _ClientConnection, is_remote: bool
    ) -> None:
        """Keep a connection open past the drain's deadline, for as long as its upload makes progress.

        A remote client's FIN arrives only after its whole upload. So a remote client with unread bytes may
        already have left, and is treated as if it had.
        """
        scope, limit = connection.scope, client.bytes_received + MAX_LEFT_BEHIND
        has_told = False
        while client in self._connections:
            before = client.bytes_received
            await trio.sleep(1)
            moved, connection.unread = client.bytes_received - before, client.waiting()
            if not connection.has_sent(client):
                connection.has_upload = False
                scope.cancel()
                return
            # If input is waiting unread, even only a FIN, the pump is still busy passing earlier bytes on.
            is_held_up = not (client.closed or client.has_ended) and client.has_input()
            connection.has_upload = client.is_delivering or is_held_up
            if moved or client.is_delivering:  # a stalled delivery has its own timeout
                scope.relative_deadline = STANDSTILL_SECONDS
            if connection.has_upload and client in self._connections and not has_told:
                has_told = True
                log.info("%s: waiting for a pod to read what a client has sent", self.spec.name)
            if is_remote and not client.closed:
                client.presume_gone()
                if not (client.has_input() or moved >= SMALLEST_READ) or client.bytes_received > limit:
                    scope.cancel()
            elif not (moved or connection.has_upload) and trio.current_time() >= self._deadline:
                scope.cancel()

    async def _serve(self, client: SocketStream, connection: _ClientConnection) -> None:
        client_socket.set(client.socket)
        try:
            with connection.scope as scope:
                await self._forwarder.handle(connection.secured or client, self.context)
                if connection.secured:
                    await connection.secured.deliver()
                client.close()
            if scope.cancelled_caught and connection.has_upload:
                raise Cut("an upload is given up at the stop")
        except Exception as error:
            is_lost = (
                connection.has_upload and connection.has_sent(client) and not isinstance(error, ClientCut)
            )
            self.has_lost_upload |= is_lost
            # A transport names the loss itself if it fails while it delivers the end of the upload.
            is_named = client.is_delivering and not connection.scope.cancelled_caught
            if is_lost and isinstance(error, ForwardError) and not is_named:
                self._report(copy_error(error, connection.loss))
            else:
                self._report(error)
        except trio.Cancelled:  # for example, Ctrl-C while we wait for open connections after SIGTERM
            self.has_lost_upload |= connection.has_upload or client.is_delivering
            raise
        finally:
            if not client.closed:
                client.abort()
            self.stats.closed(client)
            del self._connections[client]
            self._end_if_done()

    async def _refuse(self, client: SocketStream | ServerTlsStream, error: Overloaded) -> None:
        try:
            with trio.move_on_after(1):
                await self._forwarder.refuse(client, error)  # type: ignore[attr-defined]
        except Exception as failure:
            self._report(failure)
        finally:
            client.close()
            self._refusing -= 1

    def _report(self, error: Exception) -> None:
        if isinstance(error, ExceptionGroup):
            for inner in error.exceptions:
                self._report(inner)
        elif isinstance(error, ForwardError):
            self.context.report(error)
        elif isinstance(error, trio.BrokenResourceError):
            self.context.report(Cut(str(error)))
        else:
            self.context.report(ForwardError(f"the {self.spec.protocol} forwarder failed: {error!r}"))
            log.debug("it failed here", exc_info=error)

    def _end_if_done(self) -> None:
        if self.context.draining and not self._connections:
            if self.handshakes:
                if self.handshakes.pending:
                    return
                self.handshakes.certificates.close()
            self.context.close()
            self.ended.set()
