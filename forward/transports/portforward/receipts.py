"""Tracks which frames the container runtime has taken, to decide whether a tunnel may be reused.

The runtime has no flow control. It hands frames to five workers. A worker that holds a DATA frame which the
pod does not read is stuck, and answers no more PINGs. PINGs go to each worker in turn. So five answered
PINGs, which we call a *receipt*, prove that all earlier frames were taken and that the tunnel can carry
another connection.

`Receipts` tracks one tunnel, and `Upload` tracks one connection on that tunnel. Neither does I/O or reads a
clock. When a method returns bytes, they are PING frames, which the caller must send next.
"""

from collections import deque
from enum import Enum, auto

from forward.net.stream import REPLAY_LIMIT
from forward.transports.portforward.state import Ending, PodState
from forward.wire import spdy

WORKERS = 5
# A tunnel is retired after this many connections, because the runtime keeps about 6 KB for each past
# connection until the tunnel closes.
MAX_CONNECTIONS = 1000
# If more bytes than this arrive for a connection that has ended, they are an aborted download. The runtime
# would go on sending that download for another second, so the tunnel is closed.
STALE_LIMIT = 64 * 1024

# If a pod closes while more than 50 frames are queued for it, the runtime leaks the socket and the queued
# data. So an upload asks for a receipt after each *window*, which is at most this many frames.
WINDOW_FRAMES = 16
# A window also ends after this many bytes.
WINDOW_BYTES = 2 * 1024 * 1024
# An upload pauses while this many receipts are due.
MAX_RECEIPTS = 2
# The most PINGs that may be unanswered before keep-alive PINGs stop. A stuck worker's queue holds 50 frames,
# and one more frame blocks the whole tunnel. Two windows of an upload take 32 places, the rest of the last
# write takes 3, and our FIN takes 1. This many PINGs fit into the remaining places.
MAX_UNANSWERED = 12

# A tunnel that is silent for 11 s counts as dead, but on a slow link a window's receipt can take minutes. So
# a slow upload sends a PING after every this many bytes, and the answers show that the tunnel is alive.
SLOW_FRAME = WINDOW_BYTES // WINDOW_FRAMES
# An upload that has sent this many bytes in about the last two seconds is fast, and needs no extra PINGs.
FAST_UPLOAD = 4 * WINDOW_BYTES
# After an upload of this many bytes, some may still be unread in the pod's socket. A reset would destroy
# them.
BULK = 256 * 1024


class Reuse(Enum):
    """When a tunnel may carry another connection, after one has ended."""

    AFTER_RECEIPTS = auto()
    AFTER_VERDICT = auto()  # once the runtime has reported how the connection ended, and the receipts are in
    NEVER = auto()


class Receipts:
    """Tracks one tunnel's PINGs, and anything from past connections that prevents the tunnel's reuse."""

    def __init__(self) -> None:
        self.due = 0
        """How many receipts were asked for and have not come."""
        self.connections = 0
        self.next_ping, self.newest_answer = 1, 0
        """The id that the next PING will have, and the highest id that has been answered."""
        self._unanswered: set[int] = set()
        self._last_pings: deque[int] = deque()  # the id of the last PING of each receipt that is due
        self._stale = 0  # bytes that came for a connection which had ended
        # The id of a past connection's error stream that must end before the tunnel is reused.
        self._awaited_verdict: int | None = None
        self._is_retired = False

    @property
    def oldest_ping(self) -> int:
        """The id of the oldest unanswered PING. It rises as the runtime takes frames."""
        return min(self._unanswered, default=self.next_ping)

    @property
    def has_room(self) -> bool:
        """Whether another PING would fit into the queue of a worker that is stuck."""
        return len(self._unanswered) < MAX_UNANSWERED

    @property
    def is_overdue(self) -> bool:
        """Whether the last two PINGs are both unanswered, which suggests that the link is dead.

        A single stuck worker cannot cause this, since it gets only every fifth PING.
        """
        return {self.next_ping - 2, self.next_ping - 4} <= self._unanswered

    @property
    def is_spent(self) -> bool:
        """Whether the tunnel will never take another connection."""
        return self._is_retired or self._stale > STALE_LIMIT or self.connections >= MAX_CONNECTIONS

    @property
    def allows_reuse(self) -> bool:
        """Whether the tunnel may take another connection now."""
        return not (self.due or self._awaited_verdict or self.is_spent)

    @property
    def expects_nothing(self) -> bool:
        """Whether every PING is answered, and no report on a past connection is awaited."""
        return not (self._unanswered or self._awaited_verdict)

    def ping(self) -> bytes:
        self._unanswered.add(self.next_ping)
        self.next_ping += 2
        return spdy.ping(self.next_ping - 2)

    def ask(self) -> bytes:
        pings = b"".join([self.ping() for _ in range(WORKERS)])
        self._last_pings.append(self.next_ping - 2)
        self.due += 1
        return pings

    def note_answer(self, ping_id: int) -> None:
        self._unanswered.discard(ping_id)
        self.newest_answer = max(self.newest_answer, ping_id)
        while self.due and self._last_pings[0] < self.oldest_ping:
            self._last_pings.popleft()
            self.due -= 1

    def note_begin(self) -> None:
        self.connections += 1
        self._stale = 0

    def note_end(self, reuse: Reuse, error_id: int, *, unread: int, is_stalled: bool) -> None:
        """Note that the current connection has ended, with `unread` bytes received and never read.

        `is_stalled` means that more of its download waits in the kernel, where it would delay the next
        connection's bytes.
        """
        self._awaited_verdict = error_id if reuse is Reuse.AFTER_VERDICT else None
        self._is_retired |= is_stalled or reuse is Reuse.NEVER
        self._stale = unread

    def note_stale(self, stream_id: int, size: int, *, is_last: bool) -> None:
        """Note a frame that has arrived for a connection which has already ended."""
        self._stale += size
        if is_last and stream_id == self._awaited_verdict:
            self._awaited_verdict = None


class Upload:
    """Tracks what one connection has sent.

    In the methods, `is_answered` means that the pod has sent data since our last frame.
    """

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
        """Whether much of the upload may still be in transit. Only closing the tunnel would discard it."""
        return self._size_at_receipt >= BULK and bool(self._receipts.due)

    def tick(self) -> None:
        """Called once a second, to update the estimate behind `is_fast`."""
        self._size_a_while_ago = (self._size_a_while_ago + self.size) // 2

    def note_frame(self, size: int, is_answered: bool) -> bytes:
        if is_answered:  # a pod that answers is reading, so an exchange of small messages needs no PINGs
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
        """Return the PINGs for a new receipt, or `b""` if the previous receipt already covers every frame."""
        if self.frames == self._frames_at_receipt:
            return b""
        self._frames_at_receipt, self._size_at_receipt = self.frames, self.size
        self._window_start = self.frames
        return self._receipts.ask()

    def ask_last_receipt(self, is_answered: bool) -> bytes:
        """Like `ask_receipt`, at the end of the upload.

        An upload of one small frame that the pod has answered needs no receipt, since that frame cannot block
        a worker. The answer shows that the runtime had connected, and a connected runtime takes one frame
        even if the pod has closed.
        """
        is_safe = self.frames == 1 and is_answered and self.size <= REPLAY_LIMIT
        return b"" if is_safe else self.ask_receipt()

    def reuse(self, ending: Ending, is_answered: bool) -> Reuse:
        """Decide when the tunnel may be reused, now that this connection has ended."""
        if ending.pod in (PodState.FAILING, PodState.FAILED):
            return Reuse.NEVER
        if is_answered:
            return Reuse.AFTER_RECEIPTS
        if ending.pod_listens:
            # Teleport answers PINGs itself, even while it still holds part of the upload. Starting the next
            # connection could cut that part off, so after a large upload we wait for the runtime's report.
            return Reuse.AFTER_VERDICT if self.size >= BULK else Reuse.AFTER_RECEIPTS
        # A second frame sent after the pod has closed blocks a worker. Behind Teleport, which answers PINGs
        # itself, a receipt would not reveal that.
        return Reuse.NEVER if self.frames - self._frames_at_answer > 1 else Reuse.AFTER_RECEIPTS
