"""Flow control: how many bytes may be in flight for each connection, each session and the process.

A fixed window either wastes memory or limits a slow link: 2 MiB over 50 ms is 40 MB/s. So receive and send
windows both start small and grow on demand, and all growth comes out of one budget.
"""

import math
import threading

KIB, MIB = 1024, 1024 * 1024

# The credit that a connection starts with, each way. It is part of the protocol.
INITIAL_CREDIT = 64 * KIB
MIN_SEND_WINDOW = 256 * KIB
MAX_WINDOW = 16 * MIB

# A receive window grows if its reader clears the backlog within this time after the sender runs out of
# credit.
KEEPS_UP_SECONDS = 0.025
# A receive window shrinks if its reader takes longer than this to clear that backlog.
LAGS_SECONDS = 0.5
# A reader counts as proven once it has consumed this many bytes. A smaller amount does not show that the
# client is reading, because the kernel buffers megabytes for a client that never reads.
PROVEN_BYTES = 8 * MIB
# How much delay a download may add by queuing data in the tunnel. Other connections wait behind that queue.
QUEUE_SECONDS = 0.005
# Replaces QUEUE_SECONDS when the session has only one connection. A longer queue lets every hop work in
# larger pieces, which is at least a tenth faster, and it delays only the first answer of the next connection.
LONE_QUEUE_SECONDS = 0.04


class WindowBudget:
    """The bytes by which the windows of one process may grow, all together."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self._lock = threading.Lock()  # each blocking or asyncio `connect()` has a thread of its own

    @property
    def free(self) -> int:
        return max(self.size - self.used, 0)

    def resize(self, window: int, wanted: int, *, is_proven: bool = True) -> int:
        """Resize a window toward `wanted`, and return its new size.

        A window grows by at most half of what is left. Half of the budget is reserved for proven readers (see
        `PROVEN_BYTES`), so that downloads which stall at their start cannot use it up.
        """
        with self._lock:
            spare = self.free if is_proven else max(self.free - self.size // 2, 0)
            granted = min(wanted, MAX_WINDOW, window + spare // 2)
            self.used += granted - window
        return granted


class SessionBudget(WindowBudget):
    """One session's part of the relay's budget: half of what the other sessions leave.

    Credit cannot be taken back from a stalled connection, so room for the next client must be kept free.
    """

    def __init__(self, whole: WindowBudget) -> None:
        super().__init__(0)
        self._whole = whole

    def resize(self, window: int, wanted: int, *, is_proven: bool = True) -> int:
        self.size = (self._whole.free + self.used) // 2
        granted = super().resize(window, wanted, is_proven=is_proven)
        self._whole.used += granted - window
        return granted


class ReceiveWindow:
    """One connection's receive window.

    Its size is the sender's remaining credit, plus the bytes that it has sent and not yet been credited for.
    """

    __slots__ = ("_blocked_at", "_budget", "_consumed", "_owed", "credit", "size")

    def __init__(self, budget: WindowBudget) -> None:
        self.size = self.credit = INITIAL_CREDIT
        self._budget = budget
        self._consumed = 0
        self._owed = 0  # consumed, and not yet credited
        self._blocked_at: float | None = None

    def note_blocked(self, now: float) -> None:
        self._blocked_at = now

    def consume(self, amount: int, now: float) -> int:
        """Record that the reader has consumed `amount` bytes, and return the credit to grant the sender.

        Credit is granted in batches of at least a quarter of the window, so the result is often 0.
        """
        self._consumed += amount
        self._owed += amount
        if self._blocked_at is not None and self.credit + self._owed == self.size:
            took, self._blocked_at = now - self._blocked_at, None
            if took < KEEPS_UP_SECONDS:
                self._resize(self.size * 4)
            elif took > LAGS_SECONDS:
                self._resize(self.size // 2)
        if self._owed < self.size // 4:
            return 0
        given, self._owed = self._owed, 0
        self.credit += given
        return given

    def take_back(self, amount: int) -> None:
        """Record that the sender has returned `amount` of unused credit, and shrink the window.

        The window shrinks by `amount` plus any credit that we still owe, but not below `INITIAL_CREDIT`.
        """
        self.credit -= amount
        self._owed += amount
        self._resize(INITIAL_CREDIT)

    def release(self) -> None:
        self.size = self._budget.resize(self.size, INITIAL_CREDIT)

    def _resize(self, wanted: int) -> None:
        """Resize the window.

        Granted credit cannot be revoked, so the window shrinks at most by the credit that we still owe.
        """
        wanted = max(wanted, INITIAL_CREDIT, self.size - self._owed)
        size = self._budget.resize(self.size, wanted, is_proven=self._consumed > PROVEN_BYTES)
        self._owed += size - self.size
        self.size = size


class SendWindow:
    """Limits a session's unacknowledged bytes.

    That bounds both the link's queue and the data kept for resending. The window aims at twice the link's
    bandwidth-delay product, so it doubles in each round trip until the delay rises.
    """

    def __init__(self, budget: WindowBudget) -> None:
        self.size = MIN_SEND_WINDOW
        self._budget = budget
        self._shortest = math.inf

    def forget_delay(self) -> None:
        """Forget the shortest round trip seen, since the path to the peer may have become slower."""
        self._shortest = math.inf

    def adjust(
        self, round_trip: float, delivered: int, backlog: int, *, is_full: bool, is_shared: bool
    ) -> None:
        """Adjust the window, given that `delivered` bytes were acknowledged in `round_trip` seconds.

        The window grows only when it is full. It may shrink at any time, because a sender that is short of
        credit never fills the window but can still queue too much.
        """
        self._shortest = min(self._shortest, round_trip)
        if not is_full and self.size == MIN_SEND_WINDOW:
            return
        aim = 2 * self._shortest + (QUEUE_SECONDS if is_shared else LONE_QUEUE_SECONDS)
        fitting = int(delivered * aim / max(round_trip, aim / 4))
        if is_full and fitting > self.size:
            self.resize(fitting)
        elif round_trip > aim:
            self.resize(min(self.size, max(fitting, self.size * 7 // 8, backlog)))

    def resize(self, wanted: int) -> None:
        self.size = self._budget.resize(self.size, max(wanted, MIN_SEND_WINDOW))
