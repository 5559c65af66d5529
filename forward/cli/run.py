"""`forward run`: the forwards of a config file, in one process."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

import click

from forward.cli import logs, options
from forward.cli.arguments import KubectlCommand
from forward.cli.process import run_server
from forward.model.errors import printable
from forward.model.spec import ClusterSpec

if TYPE_CHECKING:
    from forward.daemon.serve import Display


@click.command(cls=KubectlCommand)
@click.option("-f", "--file", required=True, type=click.Path(), help="The config file, YAML or JSON.")
@click.option("--check", is_flag=True, help="Validate the file and exit. Needs no cluster.")
@click.option(
    "--log-format",
    type=options.one_of("text", "json"),
    help="Log lines in this format. Default: a live table on a terminal, else text.",
)
@options.cluster_options
def run(file: str, check: bool, log_format: str | None, cluster: ClusterSpec) -> None:
    """Run the forwards of a config file, and follow its changes.

    \b
    Examples:
      forward run -f forward.yaml
      forward run -f forward.yaml --check
    """
    # Not at the top, since `forward --help` imports this module.
    from forward.daemon.source import Source

    source = Source(file)
    if check:
        config = source.load().with_relay(cluster.relay)
        click.echo(f"{printable(file)} is valid: {len(config.forwards)} forward(s)")
        return
    from forward.daemon.serve import serve

    if log_format == "json":
        logs.handler.setFormatter(logs.JsonFormatter())
    with _live_table() if log_format is None and _has_terminal() else nullcontext() as display:
        run_server(serve, source, cluster, display)


def _has_terminal() -> bool:
    """Not as a background job, whose table would draw over the shell's prompt."""
    with suppress(OSError):
        return os.isatty(1) and os.tcgetpgrp(2) == os.getpgrp() and os.environ.get("TERM", "dumb") != "dumb"
    return False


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
