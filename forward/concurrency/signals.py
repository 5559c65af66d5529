"""Signals, for the commands. A signal that the process was started to ignore stays ignored."""

import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import trio

from forward.system.processes import SIGBREAK

Signals = AsyncIterator[int]


class _BreakAsSigterm(Signals):
    def __init__(self, signals: Signals) -> None:
        self._signals = signals

    async def __anext__(self) -> int:
        number = await anext(self._signals)
        return signal.SIGTERM if number == SIGBREAK else number


def is_ignored(number: int) -> bool:
    """`nohup` and a script's `&` ignore signals. A handler would undo that, for child processes too."""
    return signal.getsignal(number) is signal.SIG_IGN


@contextmanager
def receive_signals(*numbers: int | None) -> Iterator[Signals]:
    """As `trio.open_signal_receiver`, for those of the signals that exist here and are not ignored."""
    if signal.SIGTERM in numbers:
        numbers += (SIGBREAK,)
    if wanted := [number for number in numbers if number and not is_ignored(number)]:
        with trio.open_signal_receiver(*wanted) as signals:
            yield _BreakAsSigterm(signals)
    else:
        sender, never = trio.open_memory_channel[int](0)
        with sender, never:
            yield never
