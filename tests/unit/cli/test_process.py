"""Signals that come while a command is busy."""

import signal

import pytest
import trio
import trio.testing

from forward.cli.interrupts import Interrupted
from forward.cli.process import interruptibly, run_child, unless_signalled
from forward.concurrency.signals import receive_signals


@pytest.mark.parametrize("wait_for", [unless_signalled, interruptibly])
@pytest.mark.parametrize("passes", range(4))
async def test_a_signal_that_comes_as_the_work_ends_counts_or_is_left_for_later(wait_for, passes):
    sender, signals = trio.open_memory_channel(1)

    async def work():
        await trio.testing.wait_all_tasks_blocked()
        sender.send_nowait(signal.SIGTERM)
        for _ in range(passes):
            await trio.lowlevel.cancel_shielded_checkpoint()
        return "done"

    try:
        result = await wait_for(signals, work)
    except Interrupted:
        result = None
    assert (result, signals.statistics().current_buffer_used) in [(None, 0), ("done", 1)]


async def test_a_signal_that_comes_just_before_the_command_starts_reaches_it():
    with receive_signals(signal.SIGTERM) as signals:
        signal.raise_signal(signal.SIGTERM)
        assert await run_child(["sleep", "20"], {}, signals) == 128 + signal.SIGTERM
