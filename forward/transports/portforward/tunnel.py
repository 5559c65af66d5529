"""One SPDY session with a pod's container runtime, carrying one connection at a time.

A tunnel has no reader task. Whichever task needs something from the tunnel reads it. The receiving task reads
for data, the sending task reads for the answers to its PINGs, and the pool reads an idle tunnel. That saves
handing each payload from one task to another. The *link* is the stream to the apiserver that carries the
session.
"""

from dataclasses import dataclass, field

import trio

from forward.model.cuts import Cut
from forward.net.poller import Registration, Step
from forward.net.sockets import socket_under
from forward.net.stream import Data, Stream
from forward.transports.portforward.receipts import MAX_RECEIPTS, Receipts, Reuse
from forward.transports.portforward.state import ChannelEvent, ClientState, Ending
from forward.wire import spdy

# The answers to the sending task's PINGs may be queued behind the pod's data. To reach those answers, the
# sending task buffers up to this many bytes for the receiving task.
INBOX_LIMIT = 256 * 1024
# With this many bytes from the pod unread, a PING's answer may be stuck behind them. A missing answer then
# does not mean that the tunnel is dead.
UNREAD_LIMIT = 16 * 1024
MAX_ERROR_TEXT = 4096

# How many seconds pass between PINGs on a quiet tunnel. A tunnel that has died silently may still be lent to
# a new connection for this long, and one second more.
PING_TICKS = 3
# After this many seconds of silence, a tunnel counts as dead.
DEAD_TICKS = 11
# Replaces `DEAD_TICKS` after a stalled download. During a stall, the full sockets along the way drop packets,
# and TCP doubles its pause before each resend, up to two minutes. So when the client reads again, a live
# tunnel can stay silent while one hop after another waits for its next resend.
RECOVERY_TICKS = 300
# If more bytes than this are unacknowledged, they are an upload and not just PINGs.
MAX_PING_BYTES = 1024

_OPEN = ClientState.OPEN


@dataclass(slots=True)
class Pair:
    """What has arrived on one connection's two streams."""

    error_id: int
    data_id: int
    inbox: list[memoryview] = field(default_factory=list)
    inbox_size: int = 0
    received: int = 0
    spoke_last: bool = False
    error: bytes = b""
    ending: Ending = field(default_factory=Ending)
    ended_at: float = 0
    """When the FIN on the data stream arrived."""


class Tunnel:
    def __init__(self, link: Stream) -> None:
        self.pair: Pair | None = None
        self.receipts = Receipts()
        self.failure: str | None = None
        self.is_lost = False
        """Whether the tunnel broke, rather than being closed by us."""
        self.is_awaited = False
        """Whether a task is waiting on the link, and so will read whatever arrives."""
        self.idle_ticks = 0
        self.is_in_demand = False
        """Whether another connection is likely to follow the present one at once."""
        self.open_port: int | str | None = None
        """A port on which the pod is known to have taken a connection."""
        self._deferred = b""
        self._link, self._socket = link, socket_under(link)
        self._encoder, self._decoder = spdy.Encoder(), spdy.Decoder()
        self._followers = trio.lowlevel.ParkingLot()
        self._quiet_ticks = self._received_at_tick = 0
        self._unsent = self._acknowledged = 0
        self._ping_after_stall = 0  # the id of the first PING that follows the latest stall

    @property
    def is_spent(self) -> bool:
        return bool(self.failure) or self.receipts.is_spent

    @property
    def is_ready(self) -> bool:
        """Whether the tunnel can take a connection now.

        A tunnel with an overdue PING may be dead, so it is not offered.
        """
        return self.receipts.allows_reuse and not (self.failure or self._quiet_ticks > PING_TICKS)

    @property
    def is_recovering(self) -> bool:
        """Whether a download has stalled, and no PING has made the round trip since."""
        return self.receipts.newest_answer < self._ping_after_stall

    @property
    def _is_resting(self) -> bool:
        """Whether the tunnel is idle and expects no frame, so that a tick can skip its system calls."""
        return self.pair is None and self.receipts.expects_nothing

    def begin(self, port: int) -> tuple[Pair, bytes]:
        """Start a connection. Return its state, and the frames that open it, to be sent with its first bytes.

        We send FIN on an error stream only when the next connection starts. Teleport before July 2025 answers
        that FIN by ending the stream at once, which would lose the runtime's error text.
        """
        error_id = 4 * self.receipts.connections + 1
        self.receipts.note_begin()
        self.idle_ticks = 0
        self._socket.bytes_received = 0  # the memory budget looks at each connection's own count
        self.pair = Pair(error_id, error_id + 2)
        request_id = b"%d" % self.receipts.connections
        headers = {b"port": b"%d" % port, b"requestid": request_id, b"streamtype": b"error"}
        opening = spdy.data_header(error_id - 4, 0, fin=True) if error_id > 1 else b""
        opening += self._encoder.syn_stream(error_id, headers)
        headers[b"streamtype"] = b"data"
        return self.pair, opening + self._encoder.syn_stream(error_id + 2, headers)

    def end(self, reuse: Reuse) -> None:
        """End the current connection. Any frames that arrive for that connection later are dropped."""
        if pair := self.pair:
            is_stalled = pair.received >= UNREAD_LIMIT and self.unread() >= UNREAD_LIMIT
            self.receipts.note_end(reuse, pair.error_id, unread=pair.inbox_size, is_stalled=is_stalled)
            pair.inbox.clear()
        self.pair = None
        self.wake()

    def write(self, frames: Data) -> None:
        if self._deferred:
            frames, self._deferred = self._deferred + frames, b""
        if not self.failure:
            try:
                self._link.write(frames)
            except Cut as error:
                self.fail(str(error))

    def write_soon(self, frames: bytes) -> None:
        """Write frames that are not urgent.

        During a burst of connections, the frames are held until the next connection's first write or the next
        tick. That saves a packet in each direction on every hop.
        """
        if self.is_in_demand:
            self._deferred += frames
        else:
            self.write(frames)

    async def drain(self) -> None:
        try:
            await self._link.drain()
        except (Cut, trio.ClosedResourceError) as error:
            self.fail(str(error))

    async def wait(self) -> None:
        """Wait until the link is readable, or until another task that was waiting for it has woken."""
        if self.failure:
            await trio.lowlevel.checkpoint()
        elif self.is_awaited:
            await self._followers.park()
        else:
            self.is_awaited = True
            try:
                await self._link.readable()
            except trio.ClosedResourceError:
                pass  # `wake` or `close` has interrupted the wait
            finally:
                self._stop_waiting()

    def register(self, registration: Registration, step: Step) -> None:
        """Have the poller call `step` whenever the link is readable, in place of a task that calls `wait`."""

        def as_reader() -> bool:
            self.is_awaited = False
            go_on = step()
            self.is_awaited = not registration.has_ended
            return go_on

        if self.is_awaited or registration.has_ended:
            registration.end()
        else:
            self.is_awaited = True
            registration.on_end.append(self._stop_waiting)
            self._link.register(registration, as_reader)

    def wake(self) -> None:
        """End every `wait`, since the connection's state has changed."""
        if self.is_awaited:
            self._socket.wake()

    def unread(self) -> int:
        """Roughly how many bytes have arrived for the current connection and have not been read yet."""
        return self.pair.inbox_size + self._socket.waiting() if self.pair else 0

    def is_drained(self) -> bool:
        return self.receipts.due < MAX_RECEIPTS and self._link.is_drained()

    def poll(self, *, is_ahead: bool = False) -> None:
        """Decode the frames that have arrived.

        This does nothing while another task waits on the socket, because that task would never wake if we
        took the data. Callers other than the receiving task set `is_ahead`. The socket is then read in small
        pieces, because the data stays in memory until the receiving task asks for it.
        """
        if self.is_awaited or self.failure:
            return
        if is_ahead:
            self._socket.shrink_reads()
        try:
            if (data := self._link.read()) is None:
                return
            if not data:
                raise Cut("the apiserver closed it")
            self._quiet_ticks = 0
            for frame in self._decoder.feed(data):
                if type(frame) is spdy.Data:
                    self._on_data(*frame)
                else:
                    self._on_control(frame)
        except (Cut, spdy.ProtocolError) as error:
            self.fail(str(error))

    def tick(self) -> None:
        """Called once a second, to send keep-alives and to fail the tunnel if the link has gone silent."""
        if self._deferred:
            self.write(b"")
        # A download that nobody reads is left in the kernel, where it costs us no memory.
        is_unread = self.unread() >= UNREAD_LIMIT
        if not (is_unread or self._is_resting):
            self.poll(is_ahead=True)
        # More than MAX_RECEIPTS are due only if a download lies unread, and the runtime may then be blocked.
        is_stalled = is_unread or self.receipts.due > MAX_RECEIPTS
        self._follow_stall(is_stalled)
        self._quiet_ticks += 1
        if not self._is_resting and self._is_backlog_moving():
            self._quiet_ticks = 0
        elif is_stalled or not (self.receipts.has_room or self.receipts.is_overdue):
            # Under backpressure a PING would get no answer.
            if self.pair and self._quiet_ticks >= PING_TICKS:
                self._quiet_ticks = 0
                self._write_empty_frame()
        elif self._quiet_ticks >= self._longest_silence():
            self.fail(f"it has been silent for {self._quiet_ticks} s")
        elif self._quiet_ticks % PING_TICKS == 0:
            if self.receipts.has_room:
                self.write(self.receipts.ping())
            else:
                self._write_empty_frame()

    def fail(self, why: str) -> None:
        if not self.failure:
            self.is_lost = True
            self._link.abort()
            self.close(why)

    def close(self, why: str = "it was closed") -> None:
        if not self.failure:
            self.failure = why
            self._link.close()
            if self.pair:
                self.pair.ending.handle(ChannelEvent.TUNNEL_LOST)

    def _write_empty_frame(self) -> None:
        """Keep load balancers from closing the link as idle, when no PING can be sent."""
        if self.pair and not self._unsent:
            self.write(spdy.data_header(self.pair.error_id, 0))

    def _longest_silence(self) -> int:
        # If the next hop does not even acknowledge our few PINGs, then no stall is to blame.
        is_out_of_reach = 0 < self._unsent <= MAX_PING_BYTES
        return RECOVERY_TICKS if self.is_recovering and not is_out_of_reach else DEAD_TICKS

    def _follow_stall(self, is_stalled: bool) -> None:
        """Note a download that stands still. When it moves again, send the PING that ends the recovery."""
        before, self._received_at_tick = self._received_at_tick, self._socket.bytes_received
        if is_stalled and before == self._received_at_tick:
            self._ping_after_stall = self.receipts.next_ping
        elif self._ping_after_stall == self.receipts.next_ping and self.receipts.has_room:
            self.write(self.receipts.ping())

    def _is_backlog_moving(self) -> bool:
        """Whether the peer is acknowledging our queued upload.

        On a slow link a PING waits behind the upload, so this progress is the only sign that the link is
        alive.
        """
        unsent, acknowledged = self._unsent, self._acknowledged
        self._unsent = self._socket.unsent()
        self._acknowledged = self._socket.bytes_sent - self._unsent
        return min(unsent, self._acknowledged - acknowledged) > MAX_PING_BYTES

    def _stop_waiting(self) -> None:
        self.is_awaited = False
        if self._followers:
            self._followers.unpark_all()

    def _on_data(self, stream_id: int, payload: memoryview, fin: bool) -> None:
        pair = self.pair
        if pair and stream_id == pair.data_id:
            if payload:
                pair.inbox.append(payload)
                pair.inbox_size += len(payload)
                pair.received += len(payload)
                pair.spoke_last = True
                if pair.ending.client is not _OPEN:
                    pair.ending.handle(ChannelEvent.DATA)
            if fin:
                pair.ended_at = trio.current_time()
                pair.ending.handle(ChannelEvent.DATA_FIN)
        elif pair and stream_id == pair.error_id:
            if payload:
                pair.error = (pair.error + payload)[:MAX_ERROR_TEXT]
                pair.ending.handle(ChannelEvent.ERROR_TEXT)
            if fin:
                pair.ending.handle(ChannelEvent.ERROR_FIN)
        else:
            self.receipts.note_stale(stream_id, len(payload), is_last=fin)

    def _on_control(self, frame: spdy.Frame) -> None:
        if isinstance(frame, spdy.GoAway):
            raise Cut("the container runtime ended it")
        if isinstance(frame, spdy.Reset):
            if (pair := self.pair) and frame.stream_id in (pair.error_id, pair.data_id):
                pair.ending.handle(ChannelEvent.RESET)
            else:
                self.receipts.note_stale(frame.stream_id, 0, is_last=True)
        elif isinstance(frame, spdy.Ping) and frame.id % 2 == 0:
            self.write(spdy.ping(frame.id))
        elif isinstance(frame, spdy.Ping):
            self.receipts.note_answer(frame.id)
