"""One end of a session, as a state machine that takes bytes from the link and returns bytes to send.

All frames except ACK and PING form one stream in each direction, which arrives exactly once and in order even
if links break. So only `resume` has to deal with a broken link. It also drops the undelivered frames of
connections that this end opened and has since reset.

An end forgets a connection as soon as it has closed or reset it, and drops whatever else arrives for it.
"""

import math
from collections.abc import Callable, Collection

from forward.wire.relay import frames
from forward.wire.relay.frames import AMOUNT, COUNT, HEADER, Cause, Destination, ProtocolError, Reset
from forward.wire.relay.greeting import EXPOSE, FEATURES, MAX_GIVEN_UP, RECEIPTS, Greeting
from forward.wire.relay.ledger import Ledger
from forward.wire.relay.windows import (
    INITIAL_CREDIT,
    KIB,
    MAX_WINDOW,
    MIB,
    ReceiveWindow,
    SendWindow,
    WindowBudget,
)

# Send an ACK after receiving this many bytes, or else at the next tick. Each ACK costs a write at every hop.
ACK_AFTER = 64 * KIB
# The most that a connection sends in one turn, when several are waiting for the send window.
TURN = 128 * KIB
# A write of up to this many bytes is sent at once, without waiting for a turn, so that a short request is not
# delayed by a download.
SMALL = 4 * KIB
# How far such small writes, all together, may exceed the send window.
OVERDRAFT = 256 * KIB
# How far unacknowledged bytes may exceed the send window. Control frames ignore that window. Without this
# limit, a peer could make us send control frames forever and never acknowledge them, which would fill our
# memory.
MAX_CONTROL_BACKLOG = 4 * MIB
# We send an ACK as a heartbeat once in this many ticks. A tick is one call of `Session.tick`, once a second.
HEARTBEAT_TICKS = 2
# A window that has been idle for this many ticks shrinks, which returns its memory to the budget.
IDLE_TICKS = 2

# The ID of a connection that the relay opens has this bit set, so that the two ends never pick the same ID.
_RELAY_BIT = 0x8000_0000
_RECEIPT_KINDS = (frames.AWAIT, frames.RECEIPT)


class RelayConnection:
    """One connection in a session.

    Its attributes record what the peer has sent, and its methods send frames.
    """

    __slots__ = (
        *("_ends_after_outbox", "_inbox", "_session", "_taken", "_window", "_written_at_tick"),
        *("credit", "destination", "id", "is_open", "outbox", "peer_closed", "peer_ended", "reset"),
        *("arrived", "awaited", "delivered", "is_ours", "opened_until", "sent_until", "written"),
    )

    def __init__(self, session: "Session", id_: int, destination: Destination) -> None:
        self.id, self.destination = id_, destination
        self.is_ours = session._is_ours(id_)
        """Whether this end opened the connection.

        The end that did not open it connects to the destination.
        """
        self.is_open = False
        """Whether the destination has been reached."""
        self.peer_ended = False
        """The peer will send no more."""
        self.peer_closed = False
        """The peer will neither send nor read any more."""
        self.reset: Reset | None = None
        self.credit = INITIAL_CREDIT
        self.outbox: list[memoryview] = []
        """Data that has been written, and is waiting for credit or for this connection's turn."""
        self.sent_until = 0
        """The position in the session's stream at which this connection's last DATA frame ends."""
        self.opened_until = 0
        """The position in the session's stream at which this connection's OPEN frame ends."""
        self.written = self.arrived = 0
        """`written` counts the bytes that this end has written. `arrived` counts those from the peer."""
        self.awaited = self.delivered = 0
        """Both count the bytes sent by the end that opened the connection.

        `awaited` is how many of them that end wants a receipt for. `delivered` is how many the destination
        has acknowledged, according to the receipts so far.
        """
        self._session = session
        self._window = ReceiveWindow(session.budget)
        self._inbox: bytes | bytearray = b""
        self._taken = 0
        self._ends_after_outbox = False
        self._written_at_tick = 0

    @property
    def has_unread(self) -> bool:
        return bool(self._inbox)

    @property
    def room(self) -> int:
        """How many bytes the next write could send at once. Any more would only wait in memory."""
        return min(self.credit, self._session._send_window.size // (len(self._session._turns) + 1))

    def read(self) -> bytes:
        """Return the bytes that have arrived, or `b""` if there are none.

        The peer gets no new credit for these bytes until `settle` or the next `read` is called.
        """
        if self._taken:
            self.settle()
        data, self._inbox = bytes(self._inbox), b""
        self._taken = len(data)
        return data

    def settle(self) -> None:
        """Note that the last `read` has been passed on, so that the peer can get new credit."""
        taken, self._taken = self._taken, 0
        if self.peer_ended or self.reset:
            return
        if credit := self._window.consume(taken, self._session.clock()):
            self._say(frames.CREDIT, AMOUNT.pack(credit))

    def write(self, data: bytes | memoryview) -> None:
        """Send `data`, or queue it in `outbox`.

        `outbox` has no limit, so the caller must wait for it to empty before writing more. If the peer has
        closed the connection, or either end has closed or reset it, `data` is dropped and nothing is raised.
        The caller learns of that from `peer_closed` and `reset`.
        """
        session = self._session
        if not data or self.peer_closed or self.reset:
            return
        self._written_at_tick = session._ticks
        self.written += len(data)
        if len(data) <= SMALL and len(data) < self.credit and not self.outbox and session._room > -OVERDRAFT:
            self._send(data)
        else:
            self.outbox.append(memoryview(data))
            session._give_turn(self)

    def confirm(self) -> None:
        self.is_open = True
        self._say(frames.OPENED)

    def ask_for_receipt(self) -> bool:
        """Ask the peer to send receipts until `delivered` covers all the bytes written so far.

        Returns False, and sends nothing, if the peer opened this connection or does not support receipts.
        """
        if not (self.is_ours and RECEIPTS in self._session.features):
            return False
        self.awaited = self.written
        self._say(frames.AWAIT, COUNT.pack(self.awaited))
        return True

    def give_receipt(self, delivered: int) -> None:
        """Tell the peer that the destination has acknowledged `delivered` bytes in total."""
        if delivered > self.delivered:
            self.delivered = delivered
            self._say(frames.RECEIPT, COUNT.pack(delivered))

    def end(self) -> None:
        """Half-close."""
        if self.outbox:
            self._ends_after_outbox = True
        else:
            self._say(frames.END)

    def close(self) -> None:
        if self.outbox:
            self.abort(Reset(Cause.BROKEN))  # part of what was written will never arrive
        else:
            self._say(frames.CLOSE)
            self._forget()

    def abort(self, reset: Reset) -> None:
        self._say(frames.RESET, reset.encode())
        if self.is_ours and not (self.peer_closed or self.reset):
            self._session._given_up[self.id] = self._session.written
        self.reset = self.reset or reset
        self._forget()

    def _say(self, kind: int, payload: bytes = b"") -> None:
        if not (self.peer_closed or self.reset):
            self._session._ledger.add(frames.frame(kind, self.id, payload))

    def _send(self, data: bytes | memoryview) -> None:
        self.credit -= len(data)
        ledger = self._session._ledger
        ledger.add(HEADER.pack(len(data), self.id))  # DATA is kind 0
        ledger.add(data)
        self.sent_until = ledger.written

    def _take_turn(self) -> None:
        data, size = self.outbox[0], min(self.credit, TURN)
        self._send(data[:size])
        if len(data) > size:
            self.outbox[0] = data[size:]
        else:
            del self.outbox[0]
        if not self.credit:
            self._say(frames.BLOCKED)
        if self._ends_after_outbox and not self.outbox:
            self._say(frames.END)

    def _return_credit(self) -> None:
        if (surplus := self.credit - INITIAL_CREDIT) > 0:
            self.credit = INITIAL_CREDIT
            self._say(frames.RETURN, AMOUNT.pack(surplus))

    def _stop_sending(self) -> None:
        self.outbox.clear()
        self._session._turns.pop(self, None)
        self._session._grown.discard(self)

    def _forget(self) -> None:
        self.reset = self.reset or Reset(Cause.BROKEN)  # so that it sends no more frames
        self._stop_sending()
        self._inbox = b""
        self._window.release()
        self._session.connections.pop(self.id, None)

    def _on_data(self, payload: bytes) -> None:
        self.arrived += len(payload)
        self._window.credit -= len(payload)
        if self._window.credit < 0 or self.peer_ended:
            raise ProtocolError("it sent data after its end" if self.peer_ended else "it ignored its credit")
        if not self._inbox:
            self._inbox = payload
        elif isinstance(self._inbox, bytearray):
            self._inbox += payload  # a list of tiny frames would take many times their size
        else:
            self._inbox = bytearray(self._inbox)
            self._inbox += payload

    def _on_control(self, kind: int, payload: bytes) -> None:
        session = self._session
        match kind:
            case frames.OPENED:
                self.is_open = True
            case frames.END | frames.CLOSE if self.is_ours and not self.is_open:
                self.abort(Reset(Cause.BROKEN, "it was ended before it had opened"))
            case frames.END:
                self.peer_ended = True
            case frames.CLOSE:
                self.peer_ended = self.peer_closed = True
                self._stop_sending()
            case frames.RESET:
                self.reset = Reset.decode(payload)
                self._stop_sending()
            case frames.CREDIT:
                self.credit += frames.unpack(AMOUNT, payload)[0]
                if self.credit > MAX_WINDOW:
                    raise ProtocolError("it gave too much credit")
                if self.credit > INITIAL_CREDIT:
                    session._grown.add(self)
                session._give_turn(self)
            case frames.BLOCKED:
                self._window.note_blocked(session.clock())
                if not self._taken:
                    self.settle()  # the reader may already have consumed all that arrived
            case frames.RETURN:
                (amount,) = frames.unpack(AMOUNT, payload)
                if amount > self._window.credit:
                    raise ProtocolError("it returned credit that it never had")
                self._window.take_back(amount)
            case frames.AWAIT if not self.is_ours:
                (self.awaited,) = frames.unpack(COUNT, payload)
            case frames.RECEIPT if self.is_ours:
                (self.delivered,) = frames.unpack(COUNT, payload)


class Session:
    """One end of a session.

    After calling any other method, the owner must write `outgoing()` to the link. It must also call `tick`
    once a second.
    """

    def __init__(
        self,
        budget: WindowBudget,
        clock: Callable[[], float],
        *,
        is_relay: bool,
        exposed: Collection[int] = (),
    ) -> None:
        """`exposed` are the only ports for which the relay may open a connection to the client."""
        self.budget, self.clock = budget, clock
        self.connections: dict[int, RelayConnection] = {}
        self.peer_is_draining = False
        """The relay asks that new connections go elsewhere."""
        self.peer_said_goodbye = False
        self.features: Collection[str] = ()
        """The features that the peer listed in its greeting."""
        self.is_two_way = False
        """Whether both ends have exposed ports, so that the relay may open connections."""
        self._is_relay, self._exposed = is_relay, exposed
        self._takes_opens = is_relay
        self._decoder = frames.Decoder()
        self._ledger = Ledger()
        self._send_window = SendWindow(budget)
        self._turns: dict[RelayConnection, None] = {}  # a queue of the connections that have data and credit
        self._grown: set[RelayConnection] = set()  # the connections with more than their initial credit
        # Maps each connection that we opened and then reset to the position at which its RESET frame ends.
        self._given_up: dict[int, int] = {}
        self._changed: dict[RelayConnection, None] = {}
        self._reported = 0  # the count in our last ACK
        self._owes_ack = self._wants_ack = False
        self._last_id = self._ticks = self._full_at_tick = 0

    @property
    def received(self) -> int:
        return self._decoder.count

    @property
    def written(self) -> int:
        return self._ledger.written

    @property
    def acknowledged(self) -> int:
        return self._ledger.acknowledged

    @property
    def has_outgoing(self) -> bool:
        return bool(self._ledger.queued or self._owes_ack or self._wants_ack or self._ledger.to_resend)

    @property
    def has_held_frames(self) -> bool:
        """Whether `receive` stopped at its limit, and should be called again with no new bytes."""
        return self._decoder.has_held_frames

    @property
    def needs_new_link(self) -> bool:
        """Whether `receive` has met an OPEN after `distrust_link`."""
        return self._decoder.has_stopped

    def distrust_link(self) -> None:
        """Accept no more OPEN frames from this link.

        On the next link, the peer resends the OPENs of the connections that it still wants.
        """
        self._decoder.stops_at_open = True

    def greeting(self) -> Greeting:
        """Return this end's greeting for a new link. The caller adds fields such as the token."""
        given_up = list(self._given_up)[:MAX_GIVEN_UP]
        features = [*FEATURES, EXPOSE] if self._exposed else FEATURES
        return Greeting(received=self.received, features=features, given_up=given_up)

    def resume(self, greeting: Greeting) -> None:
        """Continue the session on a new link, given the peer's greeting.

        If the peer's count of received bytes is impossible, this raises `ProtocolError` and changes nothing.
        """
        self._ledger.acknowledge(greeting.received)
        self.features = greeting.features
        if self._exposed and EXPOSE in greeting.features:
            self.is_two_way = self._takes_opens = True
        # Reset the connections that the peer has given up now, without waiting for their RESET frames. If the
        # old link broke in the middle of a DATA frame, the rest of that frame arrives before the RESET, and
        # must not reach the destination.
        for id_ in greeting.given_up:
            if (connection := self.connections.get(id_)) and not (connection.is_ours or connection.reset):
                connection._on_control(frames.RESET, Reset(Cause.BROKEN).encode())
                self._changed[connection] = None
        if self._given_up:
            self._take_back()
        self._ledger.rewind()
        self._decoder.change_link()
        self._send_window.forget_delay()
        self._wants_ack = True  # an earlier PING may be lost
        self._take_turns()

    def open(self, destination: Destination) -> RelayConnection:
        """Open a connection to `destination`. It can be written to at once, before the peer confirms it."""
        id_, payload = self._next_id(), destination.encode()
        connection = self.connections[id_] = RelayConnection(self, id_, destination)
        connection._say(frames.OPEN, payload)
        connection.opened_until = self._ledger.written
        return connection

    def announce_draining(self) -> None:
        self._ledger.add(frames.frame(frames.DRAINING))

    def say_goodbye(self) -> None:
        self._ledger.add(frames.frame(frames.GOODBYE))

    def ask_for_ack(self) -> None:
        """Have all that is written so far acknowledged without delay."""
        self._wants_ack = True

    def outgoing(self) -> bytes:
        """Return the next bytes to write to the link, or `b""` if there are none."""
        if self._ledger.to_resend:
            return self._ledger.to_resend.popleft()
        ack = b""
        # The end that accepts connections puts an ACK before the frames that it sends. The opener then knows
        # that its data has arrived, and can close without asking for an ACK.
        if self._owes_ack or (self._takes_opens and self._ledger.queued and self.received > self._reported):
            self._owes_ack, self._reported = False, self.received
            ack = frames.frame(frames.ACK, 0, COUNT.pack(self._reported))
        flight = self._ledger.take_flight(ack, self.clock())
        if self._wants_ack:
            self._wants_ack = False
            return flight + frames.frame(frames.PING)
        return flight

    def receive(self, data: bytes, max_control_frames: float = math.inf) -> None:
        """Process bytes from the link. After a `ProtocolError`, the caller must `end` the session."""
        for kind, id_, payload in self._decoder.feed(data, max_control_frames):
            if kind == frames.OPEN or (kind >= frames.DRAINING and kind not in _RECEIPT_KINDS):
                self._on_session_frame(kind, id_, payload)
            elif (connection := self.connections.get(id_)) and not connection.reset:
                self._changed[connection] = None
                if kind == frames.DATA:
                    connection._on_data(payload)
                else:
                    connection._on_control(kind, payload)
        if self._decoder.count - self._reported >= ACK_AFTER:
            self._owes_ack = True
        if self._takes_opens and self._room < -MAX_CONTROL_BACKLOG:
            raise ProtocolError("it does not acknowledge what it is sent")

    def take_changed(self) -> dict[RelayConnection, None]:
        """Return the connections that are new, got a frame or emptied their outbox since the last call."""
        changed, self._changed = self._changed, {}
        return changed

    def tick(self) -> None:
        self._ticks += 1
        self._given_up = {id_: end for id_, end in self._given_up.items() if end > self.acknowledged}
        self._owes_ack |= self.received > self._reported or self._ticks % HEARTBEAT_TICKS == 0
        idle_since = self._ticks - IDLE_TICKS
        for connection in [each for each in self._grown if each._written_at_tick <= idle_since]:
            if not connection.outbox:
                self._grown.remove(connection)
                connection._return_credit()
        if self._full_at_tick <= idle_since:
            self._send_window.resize(min(self._ledger.backlog, self._send_window.size))
            self._send_window.forget_delay()

    def end(self, why: str) -> None:
        """End the session and reset its connections.

        A connection that the peer has already closed is not reset, so its remaining bytes can still be read.
        """
        for connection in self.connections.values():
            if not (connection.peer_closed or connection.reset):
                connection.reset = Reset(Cause.BROKEN, why)
                connection._stop_sending()
                self._changed[connection] = None
        self._send_window.resize(0)

    @property
    def _room(self) -> int:
        return self._send_window.size - self._ledger.backlog

    def _is_ours(self, id_: int) -> bool:
        """Whether `id_` is in the range of IDs for connections that this end opens."""
        is_relays = self.is_two_way and id_ >= _RELAY_BIT
        return is_relays == self._is_relay

    def _next_id(self) -> int:
        while True:
            self._last_id = self._last_id % (_RELAY_BIT - 1) + 1
            if (id_ := self._last_id + _RELAY_BIT * self._is_relay) not in self.connections:
                return id_

    def _take_back(self) -> None:
        """Drop the undelivered frames of the connections that we have reset.

        Otherwise a request that was reported as failed could still reach its server on the new link. The
        RESET frames are kept, in case the peer already knows those connections. The remaining frames move to
        earlier positions in the stream, so the positions that we remember are updated.
        """
        ledger, unseen = self._ledger, self._ledger.take_unseen()
        for kind, id_, whole in unseen:
            if id_ in self._given_up and kind != frames.RESET:
                continue
            ledger.add(whole)
            if kind == frames.RESET and id_ in self._given_up:
                self._given_up[id_] = ledger.written
            elif kind == frames.DATA and id_ in self.connections:
                self.connections[id_].sent_until = ledger.written
            elif kind == frames.OPEN and id_ in self.connections:
                self.connections[id_].opened_until = ledger.written

    def _give_turn(self, connection: RelayConnection) -> None:
        if connection.outbox and connection.credit:
            self._turns[connection] = None
            self._take_turns()

    def _take_turns(self) -> None:
        while self._turns and self._room > 0:
            connection = next(iter(self._turns))
            del self._turns[connection]
            connection._take_turn()
            if not connection.outbox:
                self._changed[connection] = None
            elif connection.credit:
                self._turns[connection] = None
        if self._room < self._send_window.size // 2:
            self._full_at_tick = self._ticks

    def _on_session_frame(self, kind: int, id_: int, payload: bytes) -> None:
        match kind:
            case frames.ACK:
                self._on_ack(frames.unpack(COUNT, payload)[0])
            case frames.PING:
                self._owes_ack = True
            case frames.OPEN if not self._is_ours(id_) and id_ not in self.connections:
                self._on_open(id_, Destination.decode(payload))
            case frames.DRAINING:
                self.peer_is_draining = True
            case frames.GOODBYE:
                self.peer_said_goodbye = True
            case _:
                raise ProtocolError(f"it sent a frame of kind {kind} out of place")

    def _on_open(self, id_: int, destination: Destination) -> None:
        if not self._is_relay and destination.port not in self._exposed:
            raise ProtocolError(f"it asked for port {destination.port}, which is not exposed")
        connection = self.connections[id_] = RelayConnection(self, id_, destination)
        self._changed[connection] = None

    def _on_ack(self, count: int) -> None:
        if flight := self._ledger.acknowledge(count):
            self._send_window.adjust(
                self.clock() - flight.sent_at,
                count - flight.acknowledged,
                self._ledger.backlog,
                is_full=bool(self._turns),
                is_shared=len(self.connections) > 1,
            )
        self._take_turns()
