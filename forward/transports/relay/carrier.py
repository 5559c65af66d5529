"""Runs one end of a session over one link after another."""

import math
from collections.abc import Callable, Collection

import trio

from forward.concurrency.nurseries import open_background
from forward.model.errors import Cut, ForwardError
from forward.net.budget import budget
from forward.net.stream import SLICE, Stream
from forward.transports.relay.stream import RelayStream
from forward.wire.relay.frames import Destination
from forward.wire.relay.greeting import Greeting, parse_greeting
from forward.wire.relay.session import HEARTBEAT_TICKS, SMALL, Session
from forward.wire.relay.windows import Budget

# In ticks of a second. The peer's heartbeat comes every two, and a link that is given up loses nothing.
SILENT_TICKS = 8
# The runtime passes an upload on only in whole frames, so to the relay a slow link seems silent for longer.
# It need not hurry: a new link evicts the old one.
RELAY_SILENT_TICKS = 60
# After a silence this long the peer may have left the link, and what arrives may have lain in a stuck hop.
# An OPEN among that may have timed out since, or be for an address that another pod has by now.
STALE_SECONDS = SILENT_TICKS - HEARTBEAT_TICKS
# How many control frames are handled before other tasks get a turn. One read can hold thousands of OPENs,
# and each costs the relay a task and a socket.
CONTROL_FRAMES_PER_TURN = 32

OnOpen = Callable[["Carrier", RelayStream], None]


def window_budget() -> int:
    """By how much all windows may grow. It follows the memory budget, so that a process has one setting."""
    return 2 * budget.limit


async def read_greeting(link: Stream) -> Greeting:
    """The caller bounds the wait."""
    data = b""
    while not (parsed := parse_greeting(data)):
        if not (more := await link.receive()):
            raise Cut("the link ended before its greeting")
        data += more
    link.unread(parsed[1])
    return parsed[0]


class Carrier:
    """Its owner calls `tick` every second, and `end`."""

    def __init__(
        self,
        windows: Budget,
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
        """How many it has had."""
        self._silent_ticks = self._last_talker = 0
        # Since the session last made progress: all ticks, and those without a link.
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
        """For how long it has had no working link. One that is greeted and carries nothing does not count."""
        return max(self._unlinked_ticks, self._stuck_ticks - SILENT_TICKS)

    def open(self, destination: Destination, name: str) -> RelayStream:
        stream = RelayStream(self, self.session.open(destination), name)
        self.streams[stream.connection.id] = stream
        self.flush()
        return stream

    def greeting(self) -> Greeting:
        """This end's for a new link, less what only its owner knows."""
        for stream in list(self.streams.values()):
            stream.before_greeting()
        return self.session.greeting()

    async def carry(self, link: Stream, on_linked: Callable[[], None] = lambda: None) -> str:
        """Use a link on which the session has just been resumed, and return why it is of no more use.

        It takes the place of any other. The caller closes it. A `ProtocolError` must end the session.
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
        """End the session at the peer too. `carry` returns once that has been written."""
        self._is_leaving = True
        self.session.say_goodbye()
        self.flush()

    def flush(self) -> None:
        """Send what the session has for the link, in one write with whatever this pass of the loop adds."""
        if self._idle_writer and self.session.has_outgoing:
            self._idle_writer.unpark_all()

    def flush_message(self, connection: int, size: int) -> None:
        """As `flush`, after a connection has written.

        Nothing is likely to join the message of one that talks alone, and waking the writer adds a tenth to
        its round trip. So that goes at once.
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
        """Whether it has had no working link for longer than that."""
        return self.seconds_without_link > seconds

    def end(self, why: str) -> None:
        """Reset the connections."""
        if not self.has_ended:
            self.has_ended = True
            self.drop_link(why)
            self.session.end(why)
            self._announce_changes()

    def _note_progress(self) -> None:
        """Progress is bytes that have arrived at either end, or a heartbeat while none are on their way."""
        session = self.session
        moved = session.received + session.acknowledged
        if moved != self._moved or (self._has_heard and session.acknowledged == session.written):
            self._stuck_ticks = self._unlinked_ticks = 0
        self._moved, self._has_heard = moved, False

    async def _read(self, link: Stream, scope: trio.CancelScope) -> None:
        """Never waits on a connection: credit bounds what each can be sent."""
        session = self.session
        heard_at = math.inf  # the first read is never stale, or a very slow link could open nothing
        while not session.peer_said_goodbye:
            if session.has_held_frames:
                data = b""
                await trio.lowlevel.checkpoint()
            else:
                data = await link.receive()
            if scope.cancel_called:
                return  # the count that the next link started from does not include this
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
                await link.drain()  # of what `flush_message` wrote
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
                connection.close()  # it opened with the session's last bytes, and may hold some of the budget
            elif self._on_open and connection.id in self.session.connections:
                stream = self.streams[connection.id] = RelayStream(self, connection, "the client")
                self._on_open(self, stream)
        for stream in self.awaiting_ack:
            stream.wake()
