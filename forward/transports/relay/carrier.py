"""Does the I/O for one end of a relay session.

A *session* is a set of connections between a client and the relay. A *link* is the stream that carries the
session for now. When a link breaks, the session continues on a new link.
"""

import math
from collections.abc import Callable, Collection

import trio

from forward.concurrency.nurseries import open_background
from forward.model.cuts import Cut
from forward.model.errors import ForwardError
from forward.net.budget import budget
from forward.net.stream import SLICE, Stream
from forward.transports.relay.stream import RelayStream
from forward.wire.relay.frames import Destination
from forward.wire.relay.greeting import Greeting, parse_greeting
from forward.wire.relay.session import HEARTBEAT_TICKS, SMALL, Session
from forward.wire.relay.windows import WindowBudget

# The client drops a link after this many seconds of silence. The peer sends a heartbeat every two seconds,
# and replacing a link loses no data.
SILENT_TICKS = 8
# The relay drops a link after this many seconds of silence. The limit is longer than the client's because the
# container runtime forwards an upload only in whole frames, so a slow link can look silent. Waiting costs
# nothing, since the client's new link replaces the old link anyway.
RELAY_SILENT_TICKS = 60
# After this many seconds of silence, OPEN frames on the link are no longer trusted. Such a frame may have
# been stuck on the way, so the client may have timed out since, or another pod may now have the address.
STALE_SECONDS = SILENT_TICKS - HEARTBEAT_TICKS
# How many control frames are handled before other tasks get a turn. One read can hold thousands of OPENs,
# and each costs the relay a task and a socket.
CONTROL_FRAMES_PER_TURN = 32

OnOpen = Callable[["Carrier", RelayStream], None]


def window_budget() -> int:
    """How many bytes the flow-control windows of all connections may grow by, in total.

    The figure is derived from the memory budget, so that users have only one memory setting.
    """
    return 2 * budget.limit


async def read_greeting(link: Stream) -> Greeting:
    """Read the peer's greeting from a new link. The caller bounds the wait."""
    data = b""
    while not (parsed := parse_greeting(data)):
        if not (more := await link.receive()):
            raise Cut("the link ended before its greeting")
        data += more
    link.unread(parsed[1])
    return parsed[0]


class Carrier:
    """Does the I/O for a `Session`. Its owner calls `tick` every second, and finally `end`."""

    def __init__(
        self,
        windows: WindowBudget,
        name: str,
        *,
        is_relay: bool = False,
        exposed: Collection[int] = (),
        on_open: OnOpen | None = None,
        on_draining: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_open` gets the connections that the peer opens. A client needs it if it has `exposed` ports."""
        clock = trio.lowlevel.current_clock().current_time
        self.session = Session(windows, clock, is_relay=is_relay, exposed=exposed)
        self.name = name
        self.streams: dict[int, RelayStream] = {}
        self.awaiting_ack: set[RelayStream] = set()
        self.has_ended = False
        self.links = 0
        """How many links the session has had so far."""
        self._silent_ticks = self._last_talker = 0
        # Ticks since the session last made progress. `_stuck_ticks` counts them all, and `_unlinked_ticks`
        # counts only the ticks without a link.
        self._stuck_ticks = self._unlinked_ticks = 0
        self._moved = 0
        self._has_heard = False
        self._on_open, self._on_draining = on_open, on_draining
        self._link: Stream | None = None
        self._link_scope: trio.CancelScope | None = None
        self._why_dropped = ""
        self._idle_writer = trio.lowlevel.ParkingLot()
        self._silence_limit = RELAY_SILENT_TICKS if is_relay else SILENT_TICKS
        self._is_leaving = False

    @property
    def is_linked(self) -> bool:
        return self._link_scope is not None

    @property
    def seconds_without_link(self) -> int:
        """How long the session has had no working link.

        A link that carries nothing does not count as working.
        """
        return max(self._unlinked_ticks, self._stuck_ticks - SILENT_TICKS)

    def open(self, destination: Destination, name: str) -> RelayStream:
        stream = RelayStream(self, self.session.open(destination), name)
        self.streams[stream.connection.id] = stream
        self.flush()
        return stream

    def greeting(self) -> Greeting:
        """Return this end's greeting for a new link. The caller adds fields such as the token."""
        for stream in list(self.streams.values()):
            stream.before_greeting()
        return self.session.greeting()

    async def carry(self, link: Stream, on_linked: Callable[[], None] = lambda: None) -> str:
        """Run the session on a link, until the link fails or is dropped. Returns the reason.

        The session must just have been resumed on this link, which replaces any other. The caller closes the
        link, and must end the session after a `ProtocolError`.
        """
        self.drop_link("a new link took its place")
        self._silent_ticks = 0
        self.links += 1
        try:
            async with open_background() as nursery:
                self._link, self._link_scope = link, nursery.cancel_scope
                nursery.start_soon(self._write, link, nursery.cancel_scope)
                self._announce_changes()
                on_linked()
                await self._read(link, nursery.cancel_scope)
        except ForwardError as error:
            return str(error)
        finally:
            if self._link_scope is nursery.cancel_scope:
                self._link = self._link_scope = None
        return self._why_dropped

    def drop_link(self, why: str) -> None:
        if self._link_scope:
            self._link_scope.cancel()
            self._link, self._link_scope, self._why_dropped = None, None, why

    def say_goodbye(self) -> None:
        """Tell the peer that the session is over. `carry` returns once the goodbye has been written."""
        self._is_leaving = True
        self.session.say_goodbye()
        self.flush()

    def flush(self) -> None:
        """Wake the writer task. Everything queued in this pass of the event loop goes out in one write."""
        if self._idle_writer and self.session.has_outgoing:
            self._idle_writer.unpark_all()

    def flush_message(self, connection: int, size: int) -> None:
        """Like `flush`, after a connection has written `size` bytes.

        With one active connection there is nothing to batch, so a small message is written at once. Waking
        the writer task would add a tenth to its round trip.
        """
        is_alone, self._last_talker = connection == self._last_talker, connection
        if is_alone and size <= SMALL and self._idle_writer and (link := self._link):
            try:
                link.write(self.session.outgoing())
            except ForwardError as error:
                self.drop_link(str(error))
            if not link.is_drained():
                self._idle_writer.unpark_all()
        else:
            self.flush()

    def tick(self) -> None:
        self.session.tick()
        self.flush()
        for stream in [each for each in self.streams.values() if not each.connection.is_open]:
            stream.check_deadline()
        self._note_progress()
        self._silent_ticks += 1
        self._stuck_ticks += 1
        if not self.is_linked:
            self._unlinked_ticks += 1
        elif self._silent_ticks > self._silence_limit:
            self.drop_link(f"it has been silent for {self._silence_limit} s")

    def has_waited(self, seconds: float) -> bool:
        """Whether the session has had no working link for longer than `seconds`."""
        return self.seconds_without_link > seconds

    def end(self, why: str) -> None:
        """End the session: drop the link, and reset every connection with the reason `why`."""
        if not self.has_ended:
            self.has_ended = True
            self.drop_link(why)
            self.session.end(why)
            self._announce_changes()

    def _note_progress(self) -> None:
        """Reset the counts of stuck ticks if the session has made progress.

        Progress means that bytes have arrived at either end, or that a heartbeat came while none of our bytes
        were unacknowledged.
        """
        session = self.session
        moved = session.received + session.acknowledged
        if moved != self._moved or (self._has_heard and session.acknowledged == session.written):
            self._stuck_ticks = self._unlinked_ticks = 0
        self._moved, self._has_heard = moved, False

    async def _read(self, link: Stream, scope: trio.CancelScope) -> None:
        """Feed the link's bytes to the session.

        This never waits for a connection's slow reader, since flow control limits how much each connection
        can be sent.
        """
        session = self.session
        # The first read never counts as stale, or no OPEN could get through on a very slow link.
        heard_at = math.inf
        while not session.peer_said_goodbye:
            if session.has_held_frames:
                data = b""
                await trio.lowlevel.checkpoint()
            else:
                data = await link.receive()
            if scope.cancel_called:
                # Drop these bytes: the next link's greeting has not counted them, so the peer sends them
                # again.
                return
            if not (data or session.has_held_frames):
                raise Cut("it was closed")
            self._silent_ticks, self._has_heard, was_draining = 0, True, session.peer_is_draining
            if (now := session.clock()) > heard_at + STALE_SECONDS:
                session.distrust_link()
            heard_at = now
            session.receive(data, CONTROL_FRAMES_PER_TURN)
            self._announce_changes()
            self.flush()
            if session.peer_is_draining and not was_draining:
                self._on_draining()
            if session.needs_new_link:
                raise Cut("it brought a new connection after a long silence")
        self._why_dropped = "the peer said goodbye"

    async def _write(self, link: Stream, scope: trio.CancelScope) -> None:
        session = self.session
        while not scope.cancel_called:
            if not session.has_outgoing:
                if self._is_leaving:
                    self.drop_link("this end said goodbye")
                    return
                await self._idle_writer.park()
                await link.drain()  # finish any write that `flush_message` began
                continue
            data = memoryview(session.outgoing())
            for start in range(0, len(data), SLICE):
                link.write(data[start : start + SLICE])
                await link.drain()

    def _announce_changes(self) -> None:
        for connection in self.session.take_changed():
            if stream := self.streams.get(connection.id):
                stream.on_change()
            elif self.has_ended:
                connection.close()  # opened as the session ended; release its window
            elif self._on_open and connection.id in self.session.connections:
                stream = self.streams[connection.id] = RelayStream(self, connection, "the client")
                self._on_open(self, stream)
        for stream in self.awaiting_ack:
            stream.wake()
