"""The signals that stop a command, and the exception that says so."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from forward.system.processes import SIGHUP, is_ignored

# A terminal that closes sends SIGHUP. Dying of it would leave a temporary relay behind.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, SIGHUP)


class Interrupted(KeyboardInterrupt):
    """A signal ended a command before the command had done its work.

    The process exits with 128 plus the signal's number.
    """

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


@contextmanager
def interrupt_on_stop_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise `Interrupted` in the main thread, so that cleanup runs as on Ctrl-C."""

    def interrupt(number: int, _frame: object) -> None:
        raise Interrupted(number)

    numbers = [number for number in (signal.SIGTERM, SIGHUP) if number and not is_ignored(number)]
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
