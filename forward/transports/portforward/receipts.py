"""What the runtime is known to have taken, and so whether a tunnel may be reused. No I/O and no clock.

The runtime has no flow control. It deals frames to five workers, and a worker that holds a DATA frame which
the pod does not read answers nothing more. PINGs go to each worker in turn. So five answered PINGs, a
*receipt*, prove that all earlier frames were taken, and that the tunnel is fit for another connection.

`Receipts` keeps the account of a tunnel, and `Upload` that of one connection on it. A method that returns
bytes returns PINGs, which the caller must send next.
"""

from collections import deque
from enum import Enum, auto

from forward.net.stream import REPLAY_LIMIT
from forward.transports.portforward.state import Ending, PodState
from forward.wire import spdy

WORKERS = 5
# The runtime keeps about 6 KB for each connection until the session ends.
MAX_CONNECTIONS = 1000
# If more than this arrives after a connection has ended, it is an aborted download. The runtime would go on
# sending it for another second, so the tunnel is closed.
STALE_LIMIT = 64 * 1024

# If a pod closes while more than 50 frames are queued for it, the runtime leaks its socket and that data. So
# an upload asks for a receipt after each window, and pauses while `MAX_RECEIPTS` are due.
WINDOW_FRAMES = 16
WINDOW_BYTES = 2 * 1024 * 1024
MAX_RECEIPTS = 2
# A stuck worker's queue holds 50 frames, and one more stops the session. Two windows of an upload
# take 32 places, the rest of its last write 3, and our FIN 1. That leaves room for this many PINGs.
MAX_UNANSWERED = 12

# A tunnel that says nothing for 11 s counts as dead, and a slow link takes minutes to reach a window's
# receipt. So a PING follows each `SLOW_FRAME` of bytes, unless `FAST_UPLOAD` has gone in about two seconds.
SLOW_FRAME = WINDOW_BYTES // WINDOW_FRAMES
FAST_UPLOAD = 4 * WINDOW_BYTES
# An upload this large may still be in the pod's socket, where a reset would destroy it.
BULK = 256 * 1024


class Reuse(Enum):
    """When a tunnel may carry another connection, after one has ended."""

    AFTER_RECEIPTS = auto()
    AFTER_VERDICT = auto()  # and after the receipts
    NEVER = auto()


class Receipts:
    """One tunnel's PINGs, and what its past connections have left behind."""

    def __init__(self) -> None:
        self.due = 0
        """How many receipts were asked for and have not come."""
        self.connections = 0
        self._next_ping = 1
        self._unanswered: set[int] = set()
        self._last_pings: deque[int] = deque()  # of each receipt that is due
        self._stale = 0  # bytes that came for a connection which had ended
        self._awaited_verdict: int | None = None  # the error stream of a past connection
        self._is_retired = False

    @property
    def oldest_ping(self) -> int:
        """The id of the oldest unanswered PING. It rises as the runtime takes frames."""
        return min(self._unanswered, default=self._next_ping)

    @property
    def has_room(self) -> bool:
        """Whether another PING would fit into the queue of a worker that is stuck."""
        return len(self._unanswered) < MAX_UNANSWERED

    @property
    def is_overdue(self) -> bool:
        """Whether the last two PINGs are unanswered. One stuck worker swallows only every fifth."""
        return {self._next_ping - 2, self._next_ping - 4} <= self._unanswered

    @property
    def is_spent(self) -> bool:
        """Whether the tunnel will never take another connection."""
        return self._is_retired or self._stale > STALE_LIMIT or self.connections >= MAX_CONNECTIONS

    @property
    def allows_reuse(self) -> bool:
        """Whether the tunnel may take another connection now."""
        return not (self.due or self._awaited_verdict or self.is_spent)

    def ping(self) -> bytes:
        self._unanswered.add(self._next_ping)
        self._next_ping += 2
        return spdy.ping(self._next_ping - 2)

    def ask(self) -> bytes:
        pings = b"".join([self.ping() for _ in range(WORKERS)])
        self._last_pings.append(self._next_ping - 2)
        self.due += 1
        return pings

    def note_answer(self, ping_id: int) -> None:
        self._unanswered.discard(ping_id)
        while self.due and self._last_pings[0] < self.oldest_ping:
            self._last_pings.popleft()
            self.due -= 1

    def note_begin(self) -> None:
        self.connections += 1
        self._stale = 0

    def note_end(self, reuse: Reuse, error_id: int, *, unread: int, is_stalled: bool) -> None:
        """`is_stalled` means that a download waits in the kernel, ahead of any next connection's bytes."""
        self._awaited_verdict = error_id if reuse is Reuse.AFTER_VERDICT else None
        self._is_retired |= is_stalled or reuse is Reuse.NEVER
        self._stale = unread

    def note_stale(self, stream_id: int, size: int, *, is_last: bool) -> None:
        """A frame has come for a connection that has ended."""
        self._stale += size
        if is_last and stream_id == self._awaited_verdict:
            self._awaited_verdict = None


class Upload:
    """What one connection has sent. `is_answered` means that the pod has spoken since the last frame."""

    def __init__(self, receipts: Receipts) -> None:
        self.frames = self.size = 0
        self._receipts = receipts
        self._frames_at_receipt = self._size_at_receipt = self._size_a_while_ago = 0
        self._frames_at_answer = 0
        self._window_start = 0  # how many frames had gone at the last answer or the last receipt

    @property
    def is_fast(self) -> bool:
        return self.size - self._size_a_while_ago >= FAST_UPLOAD

    @property
    def has_backlog(self) -> bool:
        """Whether much of it may still be on its way, which only closing the tunnel would discard."""
        return self._size_at_receipt >= BULK and bool(self._receipts.due)

    def tick(self) -> None:
        """Once a second."""
        self._size_a_while_ago = (self._size_a_while_ago + self.size) // 2

    def note_frame(self, size: int, is_answered: bool) -> bytes:
        if is_answered:  # a pod that answers is reading, so a dialogue of small frames is spared the PINGs
            self._frames_at_answer = self._window_start = self.frames
        self.frames += 1
        self.size += size
        if self._receipts.due > MAX_RECEIPTS:
            return b""  # the answers wait behind a download that nobody reads, so PINGs would only pile up
        if (
            self.frames - self._window_start >= WINDOW_FRAMES
            or self.size - self._size_at_receipt >= WINDOW_BYTES
        ):
            return self.ask_receipt()
        if self.size % SLOW_FRAME < size and not self.is_fast:
            return self._receipts.ping()
        return b""

    def ask_receipt(self) -> bytes:
        """Asks for none if the last one covers every frame."""
        if self.frames == self._frames_at_receipt:
            return b""
        self._frames_at_receipt, self._size_at_receipt = self.frames, self.size
        self._window_start = self.frames
        return self._receipts.ask()

    def ask_last_receipt(self, is_answered: bool) -> bytes:
        """A single frame that was answered needs no receipt, since it cannot block a worker.

        The answer shows that the runtime was connected. It then takes one frame even if the pod has closed.
        """
        is_safe = self.frames == 1 and is_answered and self.size <= REPLAY_LIMIT
        return b"" if is_safe else self.ask_receipt()

    def reuse(self, ending: Ending, is_answered: bool) -> Reuse:
        """What the connection's end means for the tunnel."""
        if ending.pod in (PodState.FAILING, PodState.FAILED):
            return Reuse.NEVER
        if is_answered:
            return Reuse.AFTER_RECEIPTS
        if ending.pod_listens:
            # Teleport gives a receipt for an upload that it still holds, which the next connection could cut.
            return Reuse.AFTER_VERDICT if self.size >= BULK else Reuse.AFTER_RECEIPTS
        # A second frame after the pod's end blocks a worker, which Teleport's own receipt would not show.
        return Reuse.NEVER if self.frames - self._frames_at_answer > 1 else Reuse.AFTER_RECEIPTS
