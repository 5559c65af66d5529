"""`forward run`: the forwards of a config file, in one process."""

import click
import trio

from forward.cli import logs, options
from forward.cli.process import prepare_to_serve
from forward.errors import printable
from forward.spec import ClusterSpec


@click.command(cls=options.KubectlCommand)
@click.option("-f", "--file", required=True, type=click.Path(), help="The config file, YAML or JSON.")
@click.option("--check", is_flag=True, help="Validate the file and exit. Needs no cluster.")
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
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
    from forward.sidecar.serve import serve
    from forward.sidecar.source import Source

    source = Source(file)
    if check:
        click.echo(f"{printable(file)} is valid: {len(source.load().forwards)} forward(s)")
        return
    if log_format == "json":
        logs.handler.setFormatter(logs.JsonFormatter())
    prepare_to_serve()
    trio.run(serve, source, cluster)
