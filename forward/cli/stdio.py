"""`forward stdio`: carries one connection over standard input and output, as for ssh's `ProxyCommand`."""

import sys
from contextlib import closing
from typing import Any

import click

from forward.cli import options
from forward.cli.arguments import KubectlCommand
from forward.cli.interrupts import interrupt_on_stop_signals
from forward.dial.head_start import HeadStart
from forward.model.errors import ConfigError
from forward.model.plan import TRANSPORTS
from forward.model.spec import ClusterSpec, Timeouts
from forward.model.target import Target


@click.command(cls=KubectlCommand)
@options.target_argument
@click.argument("remote", required=False)
@options.selector_option
@options.transport_option(name for name, spec in TRANSPORTS.items() if spec.carries_bytes)
@options.pod_options
@options.timeout_options
@options.cluster_options
def stdio(cluster: ClusterSpec, **flags: Any) -> None:
    """Join standard input and output to one connection. Exits 0 at a clean end, and 1 at a cut.

    \b
    Examples:
      forward stdio svc/git 22
      ssh -o ProxyCommand="forward stdio %h %p" git.tools.svc
    """
    if sys.__stdin__ is None or sys.__stdout__ is None:
        raise ConfigError("stdio needs standard input and output, and one of them is closed")
    timeouts = Timeouts(connect=flags["connect_timeout"], half_close=flags["half_close_timeout"])
    target = _parse_target(cluster, flags)
    with closing(HeadStart(cluster, target)) as head_start:
        # These imports are slow, so they are made while the login and the first requests are under way.
        with interrupt_on_stop_signals():
            from forward.cli.stdio_stream import carry
            from forward.concurrency.tuning import run_server

        sys.exit(0 if run_server(carry, head_start, cluster, target, timeouts) else 1)


def _parse_target(cluster: ClusterSpec, flags: dict[str, Any]) -> Target:
    return Target.parse(
        flags["target"],
        selector=flags["selector"],
        namespace=options.target_namespace(cluster, flags),
        port=flags["remote"],
        transport=flags["transport"],
        **options.pod_settings(flags),
    )
