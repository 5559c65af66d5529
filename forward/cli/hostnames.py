"""`forward hosts`: the lines of /etc/hosts that point a config's host names at its forwards."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import click

from forward.cli import options
from forward.cli.arguments import KubectlCommand
from forward.model.errors import ConfigError, printable
from forward.model.names import host_aliases

log = logging.getLogger("forward")


@click.command(cls=KubectlCommand)
@click.option("-f", "--file", required=True, type=click.Path(), help="The config file, YAML or JSON.")
@click.option("--write", type=click.Path(), help="Put them in this hosts file, in place of its earlier ones.")
@click.option("--remove", type=click.Path(), help="Take them out of this hosts file.")
@options.cluster_domain_option
@options.verbose_option
def hosts(file: str, write: str | None, remove: str | None, cluster_domain: str | None) -> None:
    """Print the lines that a config needs in /etc/hosts, or put them there.

    \b
    Examples:
      forward hosts -f forward.yaml
      sudo forward hosts -f forward.yaml --write /etc/hosts
      sudo forward hosts -f forward.yaml --remove /etc/hosts
    """
    # Import these only now. `forward --help` imports this module, and should not wait for them to load.
    from forward.cli.hosts_file import write_block
    from forward.daemon.source import Source

    if remove is not None:
        if write is not None:
            raise click.UsageError("give --write or --remove, not both")
        if not write_block(remove, file, []):  # the config may be gone by now, so it is not read
            log.warning("%s has no block of %s", printable(remove), printable(os.path.abspath(file)))
        return
    if not (aliases := host_aliases(Source(file, cluster_domain).load().forwards)):
        raise ConfigError(
            f"no forward in {printable(file)} has hostnames", cure="add some, or see forward discover"
        )
    lines = [" ".join([address, *names]) for address, names in aliases.items()]
    if write is None:
        click.echo("\n".join(lines))
    else:
        write_block(write, file, lines)
        _warn_of_conflicts(write, aliases)


def _warn_of_conflicts(path: str, aliases: Mapping[str, list[str]]) -> None:
    from forward.daemon.missing import read_hosts

    ours = {name: address for address, names in aliases.items() for name in names}
    if conflicts := sorted(
        {name for address, name in read_hosts(Path(path)) if ours.get(name, address) != address}
    ):
        log.warning("other lines of %s give another address to %s", printable(path), ", ".join(conflicts))
