"""`forward run`: the forwards of a config file, in one process."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import click

from forward.cli import logs, options
from forward.cli.arguments import CommandRunner
from forward.cli.interrupts import STOP_SIGNALS
from forward.cli.process import interruptibly, run_child
from forward.concurrency.nurseries import open_background
from forward.concurrency.signals import receive_signals
from forward.concurrency.tuning import run_server
from forward.model.errors import printable
from forward.model.spec import ClusterSpec
from forward.system.processes import on_terminal

if TYPE_CHECKING:
    from forward.daemon.serve import Display
    from forward.daemon.source import Source


@click.command(cls=CommandRunner)
@click.option("-f", "--file", required=True, type=click.Path(), help="The config file, YAML or JSON.")
@click.option("--check", is_flag=True, help="Validate the file and exit. Needs no cluster.")
@click.option(
    "--log-format",
    type=options.one_of("text", "json"),
    help="Log lines in this format. Default: a live table on a terminal, else text.",
)
@options.duration_option("--pod-running-timeout", "1m", "How long COMMAND waits for the required forwards.")
@options.cluster_options
def run(
    file: str, check: bool, log_format: str | None, pod_running_timeout: float, cluster: ClusterSpec
) -> None:
    """Run the forwards of a config file, and follow its changes.

    \b
    Examples:
      forward run -f forward.yaml
      forward run -f forward.yaml --check
      forward run -f forward.yaml -- ./migrate
    """
    # Import this only now. `forward --help` imports this module, and should not wait for the YAML parser.
    from forward.daemon.source import Source

    source = Source(file, options.given_cluster_domain())
    command = click.get_current_context().meta["command"]
    if check:
        if command:
            raise click.UsageError("--check runs no command; drop one of the two")
        config = source.load().with_relay(cluster.relay, temporary=cluster.temporary_relay)
        click.echo(f"{printable(file)} is valid: {len(config.forwards)} forward(s)")
        return
    from forward.daemon.serve import serve

    if log_format == "json":
        logs.handler.setFormatter(logs.JsonFormatter())
    if command:
        sys.exit(run_server(_serve_command, source, cluster, command, pod_running_timeout))
    with _live_table() if log_format is None and _has_terminal() else nullcontext() as display:
        sys.exit(run_server(serve, source, cluster, display))


async def _serve_command(source: "Source", cluster: ClusterSpec, command: list[str], timeout: float) -> int:
    """Serve for as long as `command` runs, and return its status."""
    from forward.cli.serve import port_variables
    from forward.daemon.serve import open_daemon

    with receive_signals(*STOP_SIGNALS) as signals:
        async with open_daemon(source, cluster) as daemon:
            engine = daemon.state.engine
            async with open_background() as nursery:
                nursery.start_soon(daemon.run)
                await interruptibly(signals, partial(daemon.wait_ready, timeout))
                for dialers in engine.clusters.current().values():
                    if dialers.api.credentials.spec.temporary_relay:
                        await interruptibly(signals, dialers.start)
                status = await run_child(command, port_variables(engine), signals)
            daemon.state.stopping.set()
            engine.stop(daemon.state.config.shutdown.drain, graceful=False)
            await interruptibly(signals, engine.wait_drained)
    return status or int(engine.has_lost_upload)


def _has_terminal() -> bool:
    """Whether we run in a terminal's foreground. A background job's table would draw over the prompt."""
    return os.isatty(1) and on_terminal(2) and os.environ.get("TERM", "dumb") != "dumb"


@contextmanager
def _live_table() -> Iterator["Display"]:
    from forward.daemon.table import Table

    logger, table = logging.getLogger("forward"), Table(sys.stderr.fileno())
    table.setFormatter(logs.handler.formatter)
    logger.removeHandler(logs.handler)
    logger.addHandler(table)
    table.start()
    try:
        yield table.follow
    finally:
        table.close()
        logger.removeHandler(table)
        logger.addHandler(logs.handler)
