"""`forward relay`: the server that the relay's chart runs."""

import logging

import click

from forward.cli import logs, options
from forward.cli.arguments import KubectlCommand
from forward.concurrency.tuning import run_server
from forward.model.spec import Listen

_COUNT = click.IntRange(min=1)


@click.command(cls=KubectlCommand, context_settings={"show_default": True})
@click.option(
    "--allow",
    "rules",
    metavar="RULE",
    multiple=True,
    required=True,
    help="An address, a CIDR, a name or *.suffix, then perhaps :PORT. More rules may follow it.",
)
@click.argument("more_rules", nargs=-1, metavar="")
@click.option("--port", type=click.IntRange(0, 65535), default=9099, help="For clients, on 127.0.0.1.")
@click.option("--admin", metavar="[HOST:]PORT", help="Serve probes and metrics here.")
@options.duration_option("--resume-timeout", 120, "How long connections wait for a link that was lost.")
@options.duration_option("--drain-timeout", 120, "How long they may go on after SIGTERM.")
@click.option("--max-sessions", type=_COUNT, default=256, help="Clients at a time.")
@click.option("--max-connections", type=_COUNT, default=32768, help="In all. One client may have half.")
@options.memory_budget_option
@click.option("--access-log/--no-access-log", default=True, help="Log each connection as it ends.")
@click.option("--log-format", type=options.one_of("text", "json"), default="text")
@options.verbose_option
def relay(
    rules: tuple[str, ...],
    more_rules: tuple[str, ...],
    port: int,
    admin: str | None,
    resume_timeout: float,
    drain_timeout: float,
    max_sessions: int,
    max_connections: int,
    access_log: bool,
    log_format: str,
) -> None:
    """Be the relay: connect clients that come by port-forward to what the rules allow.

    \b
    It runs in a pod, and the chart forward-relay installs it. Example:
      forward relay --allow 10.20.30.0/24:5432 --allow '*.example.internal'
    """
    # Import these only now. `forward --help` imports this module, and should not wait for them to load.
    from forward.relay.destination import is_own
    from forward.relay.policy import Policy, Rule
    from forward.relay.serve import serve
    from forward.relay.server import Limits, connection_log

    policy = Policy(map(Rule.parse, rules + more_rules), is_own)
    limits = Limits(max_sessions, max_connections, resume_timeout)
    if not access_log:
        connection_log.setLevel(logging.WARNING)
    if log_format == "json":
        logs.handler.setFormatter(logs.JsonFormatter())
    run_server(serve, policy, limits, port, Listen.parse(admin) if admin else None, drain_timeout)
