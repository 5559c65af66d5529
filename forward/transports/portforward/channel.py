"""One TCP connection to a pod, on a borrowed tunnel. The container runtime's quirks end here."""

import re
from collections.abc import Callable

import trio

from forward.errors import Cut, ForwardError, PodGone, Refused, TunnelLost, printable
from forward.kube.endpoint import Endpoint
from forward.net.poller import Registration, Step
from forward.net.sockets import LARGEST_READ
from forward.net.stream import Data, Stream
from forward.transports.portforward.tunnel import INBOX_LIMIT, MAX_RECEIPTS, Tunnel
from forward.wire import spdy

# An upload asks for a receipt after this much, and pauses while two are due. Without that window, a pod that
# closes under a backed-up upload leaves the runtime with a socket and the queued data for good.
WINDOW_FRAMES = 16
WINDOW_BYTES = 2 * 1024 * 1024

# The runtime never passes a FIN on to the pod. It closes the whole connection a second later instead.
RUNTIME_GRACE = 0.9
# On closing: how long a pod may take over one window of the upload, and how much it may say meanwhile.
DELIVERY_SECONDS = 60
MAX_DISCARDED = 64 * 1024 * 1024
# An upload this large may still be in the pod's socket, where a reset would destroy it.
BULK = 256 * 1024

# A download comes in frames of 32 KiB, and waking for each costs more than its bytes do. So once the pod has
# sent this much unprompted, a read of middling size is followed by a pause in which more can gather.
GATHER_AFTER = 1024 * 1024
GATHER_SIZES = range(16 * 1024, LARGEST_READ // 2)
GATHER_SECONDS = 0.001

_PREAMBLE = re.compile(
    r"^error forwarding port \d+ to pod [^:]*: |failed to execute portforward in network namespace \S+ "
)
_POD_GONE = re.compile(
    r"(failed to|could not) find sandbox|namespace for sandbox .* is closed|is not running"
)
_NOT_DIALLED = re.compile(r"failed to (connect to|dial) ")


class Channel(Stream):
    def __init__(
        self, tunnel: Tunnel, endpoint: Endpoint, patience: float, on_close: Callable[["Channel"], None]
    ) -> None:
        """`patience` is the half-close timeout."""
        assert isinstance(endpoint.port, int)
        self.tunnel = tunnel
        self._endpoint, self._patience, self._on_close = endpoint, patience, on_close
        self._pair, self._opening = tunnel.begin(endpoint.port)
        self._frames = self._bytes = 0
        self._frames_at_receipt = self._bytes_at_receipt = 0
        self._unanswered_frames = 0
        self._eof_received: int | None = None  # how much had arrived at `send_eof`
        self._last_received = self._quiet_ticks = 0
        self._fin: tuple[float, int] | None = None  # when ours left, and how much had arrived by then
        self._download_from = GATHER_AFTER
        self._reported = self._closing = self._lets_gather = False

    def _read(self) -> bytes | None:
        if self._closing:
            raise trio.ClosedResourceError("the stream is closed")
        pair = self._pair
        if not pair.inbox:
            if self._opening:
                return None
            self.tunnel.poll()
        if pair.inbox:
            data = b"".join(pair.inbox)
            pair.inbox.clear()
            pair.inbox_size = 0
            self._lets_gather = len(data) in GATHER_SIZES and pair.received > self._download_from
            return data
        if not (pair.ended or self.tunnel.failure):
            return None
        if error := self._verdict():
            raise error
        return b""

    async def _readable(self) -> None:
        if self._opening:
            self._send()  # the server may be the one to speak first
        if self._pair.inbox or self._pair.ended or self._closing:
            await trio.lowlevel.checkpoint()
        elif self._lets_gather:
            self._lets_gather = False
            await trio.sleep(GATHER_SECONDS)
        else:
            await self.tunnel.wait()

    def write(self, data: Data) -> None:
        pair = self._pair
        if self._closing:
            raise trio.ClosedResourceError("the stream is closed")
        if pair.data_ended or not data:
            return  # nothing would read the frame; `drain` says why
        self._unanswered_frames = 1 if pair.spoke_last else self._unanswered_frames + 1
        pair.spoke_last = False
        self._download_from = pair.received + GATHER_AFTER
        self._frames += 1
        self._bytes += len(data)
        # A pod that answers is reading, so a dialogue of small frames is spared the PINGs.
        full = (
            self._unanswered_frames >= WINDOW_FRAMES or self._bytes - self._bytes_at_receipt >= WINDOW_BYTES
        )
        self._send(spdy.data_header(pair.data_id, len(data)), data, self._ask_receipt() if full else b"")

    async def drain(self) -> None:
        tunnel, pair = self.tunnel, self._pair
        if not self._closing:
            await tunnel.drain()
        # Receipts cannot pass a download that nobody reads, and that must not hold up the upload.
        while tunnel.receipts_due >= MAX_RECEIPTS and pair.inbox_size < INBOX_LIMIT and self._is_live():
            await self._hear()
        if pair.data_ended or pair.error_ended or tunnel.failure or self._closing:
            while not (pair.ended or tunnel.failure or self._closing):
                await self._hear()
            if self._closing:
                raise trio.ClosedResourceError("the stream is closed")
            raise self._verdict() or Cut(f"{self._endpoint} has closed the connection")

    def register(self, registration: Registration, step: Step) -> None:
        if self._opening:
            self._send()  # the server may be the one to speak first
        if self._unread or self._pair.inbox or not self._is_live():
            registration.end()
        else:
            self.tunnel.register(registration, lambda: step() and self._is_live())

    def is_drained(self) -> bool:
        return self._is_live() and self.tunnel.is_drained()

    async def confirm(self) -> None:
        if self._pair.received:
            return
        self._send(self._ask_receipt())
        while self.tunnel.receipts_due and not self._pair.received and self._is_live():
            await self._hear()
        if not self._pair.received:
            await self.drain()

    async def send_eof(self) -> None:
        if self._is_live() or self.closed:
            await super().send_eof()
        else:
            await trio.lowlevel.checkpoint()  # the pod's own end is for the receiver to hear
            self._sent_eof = True

    def _write_eof(self) -> None:
        """Hold the FIN back, or an answer that takes over a second would be lost. `tick` lets it go."""
        self._eof_received = self._pair.received
        self._send(self._ask_receipt())

    def expect_no_answer(self) -> None:
        pair = self._pair
        if pair.spoke_last and pair.received == self._eof_received and self.tunnel.is_awaited:
            self._send_fin()

    def peer_has_left(self) -> bool:
        return True

    def tick(self) -> None:
        """Once a second."""
        self._send()
        self.tunnel.tick()
        if self._eof_received is None or not self._patience:
            return
        pair = self._pair
        moving = pair.received != self._last_received or pair.inbox or self.tunnel.receipts_due
        self._last_received = pair.received
        self._quiet_ticks = 0 if moving else self._quiet_ticks + 1
        if self._quiet_ticks >= self._patience / (3 if pair.spoke_last else 1):
            self._send_fin()

    async def deliver(self) -> None:
        """Closing a tunnel loses what the runtime has yet to take, so wait for the receipt."""
        if self._closing:
            return
        self._closing = True
        tunnel, pair = self.tunnel, self._pair
        if self._bytes >= BULK and not self._fin:
            await self._settle_bulk()
        self._finish(force_receipt=tunnel.is_awaited)  # which wakes a receiver, to find the stream closed
        await self._await_receipts()
        if pair.data_ended and not pair.received and not self._reported:
            with trio.move_on_after(DELIVERY_SECONDS):
                while not (pair.ended or tunnel.failure):
                    await self._discard()
        if not self._reported and self._frames and (pair.error or tunnel.failure):
            error = self._verdict()
            if isinstance(error, Refused) or (error and tunnel.failure and tunnel.receipts_due):
                raise error

    def close(self) -> None:
        if not self.closed:
            self.closed = self._closing = True
            self._finish()
            if self.tunnel.is_awaited or self._pair.error:
                self.tunnel.close()
            self.tunnel.end()
            self._on_close(self)

    def abort(self) -> None:
        """The runtime cannot reset a pod's connection, so this only spares it the rest of an upload."""
        if not self.closed and self._bytes_at_receipt >= BULK and self.tunnel.receipts_due:
            self.tunnel.close()
        self.close()

    async def _settle_bulk(self) -> None:
        """Keep the connection open while a pod that talks as it reads works through the upload."""
        pair = self._pair
        if pair.spoke_last and not pair.inbox and not self.tunnel.receipts_due and self._eof_received is None:
            return  # it has answered, and the answer was read
        self._send(self._ask_receipt())
        await self._await_receipts()
        limit, heard = pair.received + INBOX_LIMIT, 0
        with trio.move_on_after(DELIVERY_SECONDS):
            while heard < pair.received < limit and not self._is_over():
                heard = pair.received
                with trio.move_on_after(1):
                    while pair.received == heard and not self._is_over():
                        await self._discard()

    async def _await_receipts(self) -> None:
        tunnel, pair = self.tunnel, self._pair
        limit = pair.received + MAX_DISCARDED
        while (due := tunnel.receipts_due) and not self._is_over():
            with trio.move_on_after(DELIVERY_SECONDS) as wait:
                while tunnel.receipts_due == due and not self._is_over():
                    await self._discard()
                    if pair.received > limit:
                        tunnel.fail("the pod went on sending and did not read the upload")
            if wait.cancelled_caught:
                tunnel.fail(f"the pod did not read the upload for {DELIVERY_SECONDS} s")

    async def _discard(self) -> None:
        self._pair.inbox.clear()  # `inbox_size` stays, and tells the tunnel how much went unread
        if self.closed:
            raise trio.ClosedResourceError("the stream is closed")
        await self._hear()

    async def _hear(self) -> None:
        await self.tunnel.wait()
        if not self.closed:
            self.tunnel.poll()

    def _is_over(self) -> bool:
        return bool(self._pair.data_ended or self._pair.error_ended or self.tunnel.failure)

    def _is_live(self) -> bool:
        return not (self._is_over() or self._closing)

    def _send(self, *frames: Data) -> None:
        if flight := b"".join((self._opening, *frames)):
            self._opening = b""
            self.tunnel.write(flight)

    def _ask_receipt(self) -> bytes:
        if self._frames == self._frames_at_receipt:
            return b""
        self._frames_at_receipt, self._bytes_at_receipt = self._frames, self._bytes
        self._unanswered_frames = 0
        return self.tunnel.ask_receipt()

    def _send_fin(self, *then: bytes, may_wait: bool = False) -> None:
        fin = b"" if self._fin or self._pair.ended else spdy.data_header(self._pair.data_id, 0, fin=True)
        self._fin = self._fin or (trio.current_time(), self._pair.received)
        if may_wait:  # for the next connection's first flight, which saves every hop a packet each way
            self.tunnel.deferred += fin
        else:
            self._send(fin, *then)

    def _finish(self, *, force_receipt: bool = False) -> None:
        if force_receipt:
            self._send_fin(self._ask_receipt() or self.tunnel.ask_receipt())
        elif self._frames == 1 and self._pair.spoke_last:
            # One late frame does no harm, and this one was answered.
            self._send_fin(may_wait=self.tunnel.is_in_demand)
        else:
            self._send_fin(self._ask_receipt())

    def _verdict(self) -> ForwardError | None:
        """Once the connection is over: why, unless it ended in good order."""
        pair, self._reported = self._pair, True
        if pair.error:
            text = _PREAMBLE.sub("", printable(pair.error))
            if pair.received:
                return Cut(f"{self._endpoint}: {text}")
            if _POD_GONE.search(text):
                return PodGone(f"{self._endpoint} is gone")
            if _NOT_DIALLED.search(text):
                cause = "connection refused" if "refused" in text else text
                return Refused(
                    f"{self._endpoint}: {cause}; nothing listens on that port of the pod's localhost"
                )
            return Cut(f"{self._endpoint}: {text}")
        if not pair.ended:
            return TunnelLost(f"the tunnel to {self._endpoint} broke: {self.tunnel.failure}")
        if self._fin and trio.current_time() > self._fin[0] + RUNTIME_GRACE:
            if not pair.spoke_last:
                return Cut(
                    f"{self._endpoint} did not answer within {self._patience:g} s of the client's half-close,"
                    " which port-forward cannot pass on"
                )
            if pair.received > self._fin[1]:
                return Cut(
                    f"{self._endpoint} was still answering when the client's half-close ended the stream"
                )
        return None
