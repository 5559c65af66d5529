"""Process-level parts of the long-running commands: signals and the child command."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

import click
import trio

from forward.cli.interrupts import Interrupted
from forward.concurrency.nurseries import open_background
from forward.concurrency.signals import Signals, receive_signals
from forward.net.sockets import describe
from forward.system.processes import (
    SIGQUIT,
    SIGUSR1,
    SIGUSR2,
    as_shell_would_run,
    reaches_children,
    shell_status,
)

T = TypeVar("T")


async def unless_signalled(signals: Signals, work: Callable[[], Awaitable[T]]) -> T | None:
    """Return the result of `work`. If a signal comes first, cancel `work` and return None."""
    is_signalled = False

    async def cancel_on_signal() -> None:
        nonlocal is_signalled
        await anext(signals)
        is_signalled = True
        nursery.cancel_scope.cancel()

    async with open_background() as nursery:
        nursery.start_soon(cancel_on_signal)
        result = await work()
    # The signal may have come too late to cancel `work`. It has been taken anyway, and must not be lost.
    return None if is_signalled else result


async def interruptibly(signals: Signals, work: Callable[[], Awaitable[T]]) -> T:
    """Return the result of `work`. If a signal comes first, cancel `work` and raise `Interrupted`."""

    async def raise_on_signal() -> None:
        raise Interrupted(await anext(signals))

    async with open_background() as nursery:
        nursery.start_soon(raise_on_signal)
        return await work()


async def run_child(command: Sequence[str], environment: Mapping[str, str], stop_signals: Signals) -> int:
    """Run a command, pass signals on to it, and return its exit status as a shell would.

    `stop_signals` is the caller's receiver, which may hold a signal already.

    If the command cannot start, print an error and return 127 (not found) or 126 (any other cause).
    """

    async def pass_on(signals: Signals) -> None:
        async for number in signals:
            if not reaches_children(number):
                child.send_signal(number)

    with receive_signals(SIGQUIT, SIGUSR1, SIGUSR2) as other_signals:
        try:
            child = await trio.lowlevel.open_process(
                as_shell_would_run(command), env={**os.environ, **environment}
            )
        except OSError as error:
            click.echo(f"error: cannot run {command[0]!r}: {describe(error)}", err=True)
            return 127 if isinstance(error, FileNotFoundError) else 126
        async with open_background() as nursery:
            nursery.start_soon(pass_on, stop_signals)
            nursery.start_soon(pass_on, other_signals)
            status = await child.wait()
    return shell_status(status)
