"""Signals, for the commands. A signal that the process was started to ignore stays ignored."""

import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import trio

Signals = AsyncIterator[int]


def is_ignored(number: int) -> bool:
    """`nohup` and a script's `&` ignore signals. A handler would undo that, for child processes too."""
    return signal.getsignal(number) is signal.SIG_IGN


@contextmanager
def receive_signals(*numbers: int) -> Iterator[Signals]:
    """As `trio.open_signal_receiver`, for those of the signals that are not ignored."""
    if wanted := [number for number in numbers if not is_ignored(number)]:
        with trio.open_signal_receiver(*wanted) as signals:
            yield signals
    else:
        sender, never = trio.open_memory_channel[int](0)
        with sender, never:
            yield never
