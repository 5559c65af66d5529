"""The `forward` command: finds the subcommand, and turns errors into a message and an exit status."""

import importlib
import logging
import signal
import sys
import traceback
from typing import Any

import click

from forward import __version__
from forward.cli import logs, stdout
from forward.cli.arguments import subcommand_first
from forward.cli.interrupts import Interrupted
from forward.cli.options import verbose_option
from forward.model.errors import ConfigError, ForwardError, printable
from forward.system import heap

# Each command's module in this package.
_COMMANDS = {
    "tcp": "ports",
    "http": "ports",
    "stdio": "stdio",
    "run": "run",
    "discover": "discover",
    "hosts": "hostnames",
    "gateway": "gateway",
    "request": "request",
    "expose": "expose",
    "explain": "explain",
    "inject": "inject",
    "relay": "relay",
    "status": "admin",
    "wait": "admin",
    "quit": "admin",
}


class _LazyGroup(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if len(args) > 1 and args[0].startswith("-"):
            tcp = self.get_command(ctx, "tcp")  # `tcp` has every flag of kubectl port-forward
            assert tcp is not None
            args = subcommand_first(args, tcp)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as error:
            click.echo("interrupted", err=True)
            sys.exit(128 + (error.number if isinstance(error, Interrupted) else signal.SIGINT))

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            if "/" in name and not ctx.resilient_parsing:
                ctx.fail(f"say how to forward it: forward tcp {printable(name)} ... or forward http ...")
            return None
        module = importlib.import_module(f"forward.cli.{_COMMANDS[name]}")
        return next(c for c in vars(module).values() if isinstance(c, click.Command) and c.name == name)


@click.group("forward", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
@verbose_option
def group() -> None:
    """Reach a Kubernetes service through the apiserver.

    \b
    Example:
      forward tcp service -l role=frontend 8080:80
    """


def run() -> None:
    logs.start()
    heap.expect_large_blocks()
    stdout.guard()
    try:
        # On Windows, click would otherwise expand a `*` in an argument into file names.
        group(windows_expand_args=False)
    except ForwardError as error:
        logs.flush()
        if logging.getLogger("forward").isEnabledFor(logging.DEBUG):
            traceback.print_exc()
        message = "\n".join(printable(line, 4000) for line in str(error).splitlines())
        click.echo(f"error: {message}", err=True)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    finally:
        logs.flush()
