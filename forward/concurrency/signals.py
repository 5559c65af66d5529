"""Signal handling for the commands. A signal that was ignored when the process started stays ignored."""

import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import trio

from forward.system.processes import SIGBREAK, is_ignored

Signals = AsyncIterator[int]


class _BreakAsSigterm(Signals):
    def __init__(self, signals: Signals) -> None:
        self._signals = signals

    async def __anext__(self) -> int:
        number = await anext(self._signals)
        return signal.SIGTERM if number == SIGBREAK else number


@contextmanager
def receive_signals(*numbers: int | None) -> Iterator[Signals]:
    """Like `trio.open_signal_receiver`, but skips the signals that are ignored.

    A number that is None stands for a signal that this platform lacks, and is skipped too. On Windows,
    Ctrl-Break is reported as SIGTERM.
    """
    if signal.SIGTERM in numbers:
        numbers += (SIGBREAK,)
    if wanted := [number for number in numbers if number and not is_ignored(number)]:
        with trio.open_signal_receiver(*wanted) as signals:
            yield _BreakAsSigterm(signals)
    else:
        sender, never = trio.open_memory_channel[int](0)
        with sender, never:
            yield never
