"""Runs `forward tcp`, `http` and `gateway`: starts the forwards, announces them, serves, and drains."""

import signal
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from forward.cli.interrupts import STOP_SIGNALS
from forward.cli.process import interruptibly, run_child, unless_signalled
from forward.cli.stdout import announce
from forward.concurrency.signals import receive_signals
from forward.dial.clusters import ClusterSpecs
from forward.engine import Engine, open_engine
from forward.model.spec import Shutdown


async def serve_forwards(
    clusters: ClusterSpecs,
    start: Callable[[Engine], Awaitable[list[str]]],
    command: Sequence[str] | None = None,
    drain: float = Shutdown.drain,
) -> int:
    """Serve until a signal comes, or until `command` ends, and return the exit status.

    `start` adds the forwards, waits until they work, and returns the lines to print.
    """
    # Without a command, a signal is the normal way to stop, so the exit status is 0. With a command, a signal
    # must give a failure status, or a script could believe that the command had run.
    wait_for = interruptibly if command else unless_signalled
    with receive_signals(*STOP_SIGNALS) as signals:
        async with open_engine(clusters) as engine:
            lines = await wait_for(signals, partial(start, engine))
            status, graceful = 0, False
            # A signal during the start also leads to the stop below, since the ports may have clients.
            if lines is not None:
                announce(lines, err=command is not None)
                if command:
                    status = await run_child(command, port_variables(engine), signals)
                else:
                    graceful = await anext(signals) == signal.SIGTERM
            engine.stop(drain, graceful=graceful)
            await wait_for(signals, engine.wait_drained)
    return status or int(engine.has_lost_upload)


def port_variables(engine: Engine) -> dict[str, str]:
    """Return the environment variables that tell a child command which local TCP ports the forwards have."""
    ports = [str(each.listener.port) for each in engine.forwards.values() if each.spec.listen.path is None]
    return {"FORWARD_LOCAL_PORT": "".join(ports[:1]), "FORWARD_LOCAL_PORTS": " ".join(ports)}
