"""One TCP connection to a pod, on a borrowed tunnel.

This module does the I/O, and `state` and `receipts` make the decisions. The package's docstring defines
*tunnel*, *receipt* and *verdict*.
"""

from typing import Protocol

import trio

from forward.kube.endpoint import Endpoint
from forward.model.cuts import ClientCut, Cut, TunnelLost
from forward.model.errors import ForwardError, Refused, copy_error
from forward.net.poller import Registration, Step
from forward.net.sockets import LARGEST_READ
from forward.net.stream import REPLAY_LIMIT, Data, Stream
from forward.transports.portforward.failures import classify
from forward.transports.portforward.receipts import BULK, MAX_RECEIPTS, SLOW_FRAME, Upload
from forward.transports.portforward.state import ChannelEvent, ClientState, PodState
from forward.transports.portforward.tunnel import INBOX_LIMIT, UNREAD_LIMIT, Tunnel
from forward.wire import spdy

# `deliver` gives up if the pod reads none of the upload for this many seconds.
DELIVERY_SECONDS = 60
# While `deliver` waits, it discards what the pod sends. It gives up after discarding this many bytes, since a
# pod that only sends may never read the upload.
MAX_DISCARDED = 64 * 1024 * 1024
# How many seconds we wait, after the data has ended, for the runtime to say whether it ended cleanly.
VERDICT_TICKS = 5
# Every runtime that we know takes half a second or more to report a pod's close. An end that comes sooner
# than this many seconds after the open is therefore a failure to connect.
QUICKEST_CLOSE = 0.4
# cri-dockerd accepts data while it is still starting socat, and Teleport accepts data while it is still
# contacting the kubelet. With either of them, a refusal can arrive up to this many seconds after the receipt.
REFUSAL_LAG = 0.1

# A download comes in frames of 32 KiB, and waking up for each frame costs more than copying it. So during a
# download we pause between reads, and each read gathers several frames.
# The pauses begin once the pod has sent this many bytes with no write from us.
GATHER_AFTER = 1024 * 1024
# Only a read of one of these sizes is followed by a pause.
GATHER_SIZES = range(16 * 1024, LARGEST_READ // 2)
# How long we pause before the next read, so that several frames of a download can arrive.
GATHER_SECONDS = 0.001


class Lender(Protocol):
    def note_lingering(self, channel: "Channel") -> None: ...
    def take_back(self, channel: "Channel") -> None: ...


class Channel(Stream):
    def __init__(self, tunnel: Tunnel, endpoint: Endpoint, half_close_timeout: float, lender: Lender) -> None:
        assert isinstance(endpoint.port, int)
        self.tunnel, self.endpoint = tunnel, endpoint
        self.pair, self._opening = tunnel.begin(endpoint.port)
        self.opened_at = trio.current_time()
        self._half_close_timeout, self._lender, self._ending = half_close_timeout, lender, self.pair.ending
        self._receipts, self._upload = tunnel.receipts, Upload(tunnel.receipts)
        self._received_at_tick = self._quiet_ticks = self._verdict_ticks = 0
        self._download_from = GATHER_AFTER
        self._is_confirmed = self._has_reported = self._has_discarded = self._lets_gather = False

    def _read(self) -> bytes | None:
        self._check_open()
        pair = self.pair
        if not (pair.inbox or self._opening):
            self._poll()
        if self._has_discarded:
            raise Cut(f"{self.endpoint} went on sending when nobody was to read it")
        if pair.inbox:
            data = b"".join(pair.inbox)
            pair.inbox.clear()
            pair.inbox_size = 0
            self._lets_gather = len(data) in GATHER_SIZES and pair.received > self._download_from
            return data
        if self._ending.outcome is None:
            return None
        if error := self._error():
            # Raising the local variable would make a reference cycle through this frame.
            raise copy_error(error)
        return b""

    async def _readable(self) -> None:
        if self._opening:
            self._send()  # the server may be the one to speak first
        if self.pair.inbox or self._ending.outcome or self.closed:
            await trio.lowlevel.checkpoint()
        elif self._lets_gather:
            self._lets_gather = False
            await trio.sleep(GATHER_SECONDS)
        else:
            await self.tunnel.wait()

    def write(self, data: Data) -> None:
        self._check_open()
        if not (self._ending.pod_listens and data):
            # The data is dropped, because a frame sent after the pod has closed would block one of the
            # runtime's workers. The next `drain` raises the error.
            return
        last: Data = b""
        if self._upload.size + len(data) > REPLAY_LIMIT and not (self.pair.received or self._is_confirmed):
            data, last = memoryview(data)[:-1], data[-1:]  # for the reason in `_confirm`
        if len(data) > SLOW_FRAME:
            size = LARGEST_READ if self._upload.is_fast else SLOW_FRAME
            for start in range(0, len(data), size):
                self._write_frame(memoryview(data)[start : start + size])
        elif data:
            self._write_frame(data)
        if last:
            self._write_frame(last)

    async def drain(self) -> None:
        tunnel, pair, ending = self.tunnel, self.pair, self._ending
        self._check_open()
        await tunnel.drain()
        if self._upload.size > REPLAY_LIMIT and not (pair.received or self._is_confirmed):
            await self._confirm()
        # The answers to our PINGs queue behind the pod's data. If nobody reads that data they cannot arrive,
        # so a full inbox ends this wait and the upload goes on.
        while self._receipts.due >= MAX_RECEIPTS and pair.inbox_size < INBOX_LIMIT and ending.pod_listens:
            await self._wait_and_poll()
        if not ending.pod_listens:
            while ending.outcome is None:
                await self._wait_and_poll()
            raise self._error() or Cut(f"{self.endpoint} has closed the connection")

    def is_drained(self) -> bool:
        is_sure = self._upload.size <= REPLAY_LIMIT or bool(self.pair.received) or self._is_confirmed
        return is_sure and self._ending.pod_listens and not self.closed and self.tunnel.is_drained()

    def register(self, registration: Registration, step: Step) -> None:
        if self._opening:
            self._send()  # the server may be the one to speak first
        if self._unread or self.pair.inbox or self.closed or not self._ending.pod_listens:
            registration.end()
        else:
            self.tunnel.register(registration, lambda: step() and self._ending.pod_listens)

    def _write_eof(self, *, maybe_closed: bool = False) -> None:
        self._ending.handle(ChannelEvent.CLOSE_OR_HALF_CLOSE if maybe_closed else ChannelEvent.HALF_CLOSE)
        self._send(self._upload.ask_last_receipt(self.pair.spoke_last))
        if maybe_closed:
            self._lender.note_lingering(self)

    def peer_has_left(self) -> bool:
        # This is called only after the pod has ended its data, and by then the runtime has closed both
        # directions.
        return True

    def evict(self) -> None:
        """Give up on a client that has sent FIN and has probably left.

        Nothing happens if data from the pod is waiting to be passed to that client.
        """
        if not self.pair.inbox:
            self._poll(is_ahead=True)
        if not self.pair.inbox:
            self._ending.handle(ChannelEvent.EVICT)
            self.tunnel.wake()

    def tick(self) -> None:
        """Called once a second, to keep the tunnel alive and to count timeouts."""
        tunnel, pair, ending = self.tunnel, self.pair, self._ending
        tunnel.tick()
        self._upload.tick()
        if not ending.pod_listens and ending.outcome is None and tunnel.is_awaited:
            self._verdict_ticks += 1
            if self._verdict_ticks > VERDICT_TICKS:
                tunnel.fail(f"the runtime did not say within {VERDICT_TICKS} s how the connection had ended")
        elif ending.is_lingering and self._half_close_timeout:
            is_unread = pair.inbox or tunnel.unread() >= UNREAD_LIMIT
            is_moving = pair.received != self._received_at_tick or is_unread or self._receipts.due
            self._received_at_tick = pair.received
            self._quiet_ticks = 0 if is_moving else self._quiet_ticks + 1
            if self._quiet_ticks >= self._half_close_timeout and not tunnel.is_recovering:
                ending.handle(ChannelEvent.TIMEOUT)
                tunnel.wake()
        self._send()

    async def deliver(self) -> None:
        """Wait until the runtime has taken the whole upload, since closing the tunnel would lose the rest.

        Data that the pod sends meanwhile is discarded. Raises if the pod refused the connection or the tunnel
        broke with part of the upload unconfirmed, unless an earlier call has reported that.
        """
        tunnel, pair, ending = self.tunnel, self.pair, self._ending
        if self.closed or not self._upload.frames:
            return
        is_quiet = not (pair.inbox or self._receipts.due)
        was_answered = pair.spoke_last and is_quiet and ending.client is ClientState.OPEN
        self._send(self._upload.ask_last_receipt(self.pair.spoke_last))
        await self._await_receipts()
        if not (pair.received or self._is_confirmed) and ending.pod_listens:
            self._send(self._receipts.ask())  # for the reason in `_confirm`
            await self._await_receipts()
            with trio.move_on_after(0 if tunnel.open_port == self.endpoint.port else REFUSAL_LAG):
                while ending.pod_listens and not pair.received:
                    await self._discard()
            tunnel.open_port = self.endpoint.port
        if self._upload.size >= BULK and not was_answered:
            await self._await_silence()
        while not (pair.received or ending.pod_listens or ending.outcome):
            await self._discard()
        if not self._has_reported and ending.outcome in (PodState.FAILED, PodState.LOST):
            error = self._error()
            if isinstance(error, Refused) or (error and tunnel.failure and self._receipts.due):
                raise error

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._ending.handle(ChannelEvent.CLOSE)
        self._send(self._upload.ask_last_receipt(self.pair.spoke_last))
        self.tunnel.end(self._upload.reuse(self._ending, self.pair.spoke_last))
        self._lender.take_back(self)

    def abort(self) -> None:
        """Close, and discard any queued upload. The runtime has no way to reset the pod's socket."""
        if not self.closed and self._upload.has_backlog:
            self.tunnel.close()
        self.close()

    def _write_frame(self, data: Data) -> None:
        pair = self.pair
        pings = self._upload.note_frame(len(data), pair.spoke_last)
        pair.spoke_last = False
        self._download_from = pair.received + GATHER_AFTER
        self._send(spdy.data_header(pair.data_id, len(data)), data, pings)

    async def _confirm(self) -> None:
        """Wait until the pod is known to have accepted the connection, or the connection has ended.

        This takes two receipts. containerd 2 frees its worker, and so answers PINGs, just before it reports
        that a pod is gone. The first receipt can therefore arrive before that report, but the second cannot.

        cri-dockerd accepts up to 64 KiB into a pipe before it has connected. So `write` sends the last byte
        as a separate frame, which the runtime can take only once it is connected.
        """
        for _ in range(2):
            self._send(self._upload.ask_receipt() or self._receipts.ask())
            while self._receipts.due and self._ending.pod_listens and not self.pair.received:
                await self._wait_and_poll()
            if self.pair.received or not self._ending.pod_listens:
                return
        self._is_confirmed = True

    async def _await_receipts(self) -> None:
        tunnel, pair, receipts = self.tunnel, self.pair, self._receipts
        limit = pair.received + MAX_DISCARDED
        while receipts.due and self._ending.pod_listens:
            oldest = receipts.oldest_ping
            with trio.move_on_after(DELIVERY_SECONDS) as wait:
                while receipts.due and receipts.oldest_ping == oldest and self._ending.pod_listens:
                    await self._discard()
                    if pair.received > limit:
                        tunnel.fail("the pod went on sending and did not read the upload")
            if wait.cancelled_caught:
                tunnel.fail(f"the pod did not read the upload for {DELIVERY_SECONDS} s")

    async def _await_silence(self) -> None:
        """Wait until the pod has been quiet for a second.

        A pod that writes while it reads would get a reset from our close, and the reset would destroy the
        part of the upload that it has not read yet.
        """
        pair = self.pair
        limit, heard = pair.received + INBOX_LIMIT, 0
        with trio.move_on_after(DELIVERY_SECONDS):
            while heard < pair.received < limit and self._ending.pod_listens:
                heard = pair.received
                with trio.move_on_after(1):
                    while pair.received == heard and self._ending.pod_listens:
                        await self._discard()

    async def _discard(self) -> None:
        self._has_discarded |= bool(self.pair.inbox)
        self.pair.inbox.clear()  # `inbox_size` is not reset, so the tunnel knows how much went unread
        await self._wait_and_poll()

    async def _wait_and_poll(self) -> None:
        await self.tunnel.wait()
        self._check_open()  # the tunnel may have another borrower by now
        self._poll(is_ahead=True)

    def _poll(self, *, is_ahead: bool = False) -> None:
        self.tunnel.poll(is_ahead=is_ahead)
        if self._ending.owes_fin:
            self._send()

    def _check_open(self) -> None:
        if self.closed:
            raise trio.ClosedResourceError("the stream is closed")

    def _send(self, *frames: Data) -> None:
        """Write `frames`.

        If the opening frames or our FIN are due and still unsent, they are written first.
        """
        lead, self._opening = self._opening, b""
        if self._ending.owes_fin:
            self._ending.note_fin_sent()
            lead += spdy.data_header(self.pair.data_id, 0, fin=True)
            if self.closed and not any(frames):
                self.tunnel.write_soon(lead)
                return
        if flight := b"".join((lead, *frames)):
            self.tunnel.write(flight)

    def _error(self) -> ForwardError | None:
        """The error to raise for the connection's outcome, or None if it ended cleanly."""
        pair, pod, self._has_reported = self.pair, self.endpoint, True
        match self._ending.outcome:
            case PodState.FAILED:
                return classify(pair.error, pod, has_answered=bool(pair.received))
            case PodState.LOST:
                return TunnelLost(f"the tunnel to {pod} broke: {self.tunnel.failure}")
            case ClientState.EVICTED:
                return ClientCut(f"the client sent FIN and has probably left; {pod} had no more to say")
            case ClientState.TIMED_OUT:
                what = "neither said more nor closed" if pair.spoke_last else "did not answer"
                return Cut(
                    f"{pod} {what} within {self._half_close_timeout:g} s after the client's half-close, which"
                    " port-forward cannot pass on",
                    cure="the relay can: add --temporary-relay, or --transport relay with --relay",
                )
            case PodState.ENDED_WITHOUT_VERDICT if (
                not pair.received and pair.ended_at < self.opened_at + QUICKEST_CLOSE
            ):
                text = (
                    f"{pod}: the connection ended at once; the port is closed, or the runtime cannot forward"
                )
                return Cut(text) if self._upload.frames else Refused(text)
        return None
