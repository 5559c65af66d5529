"""`forward discover` and `forward hosts`: a namespace's Services on this machine, under their own names."""

import logging
import os
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path

import click
import trio

from forward.cli import options
from forward.cli.arguments import KubectlCommand
from forward.model.errors import ConfigError, printable
from forward.model.names import address_for, host_aliases
from forward.model.spec import ClusterSpec

log = logging.getLogger("forward")

MAX_NAME = 63


@click.command(cls=KubectlCommand)
@click.option("-l", "--selector", help="Only the Services with these labels of their own.")
@options.cluster_options
def discover(selector: str | None, cluster: ClusterSpec) -> None:
    """Print a config for all Services of a namespace.

    \b
    Examples:
      forward discover -n data > forward.yaml
      forward discover -n shop -l tier=backend
    """
    found = trio.run(_survey, cluster, selector or None)
    click.echo("\n".join(["forwards:", *_forwards(found)]))


@click.command(cls=KubectlCommand)
@click.option("-f", "--file", required=True, type=click.Path(), help="The config file, YAML or JSON.")
@click.option("--write", type=click.Path(), help="Put them in this hosts file, in place of its earlier ones.")
@click.option("--remove", type=click.Path(), help="Take them out of this hosts file.")
@options.verbose_option
def hosts(file: str, write: str | None, remove: str | None) -> None:
    """Print the lines that a config needs in /etc/hosts, or put them there.

    \b
    Examples:
      forward hosts -f forward.yaml
      sudo forward hosts -f forward.yaml --write /etc/hosts
      sudo forward hosts -f forward.yaml --remove /etc/hosts
    """
    # Not at the top, since `forward --help` imports this module.
    from forward.cli.hosts_file import write_block
    from forward.daemon.source import Source

    if remove is not None:
        if write is not None:
            raise click.UsageError("give --write or --remove, not both")
        if not write_block(remove, file, []):  # the config may be gone by now, so it is not read
            log.warning("%s has no block of %s", printable(remove), printable(os.path.abspath(file)))
        return
    if not (aliases := host_aliases(Source(file).load().forwards)):
        raise ConfigError(f"no forward in {printable(file)} has hostnames; add some, or see forward discover")
    lines = [" ".join([address, *names]) for address, names in aliases.items()]
    if write is None:
        click.echo("\n".join(lines))
    else:
        write_block(write, file, lines)
        _warn_of_rivals(write, aliases)


def _warn_of_rivals(path: str, aliases: Mapping[str, list[str]]) -> None:
    from forward.daemon.missing import read_hosts

    ours = {name: address for address, names in aliases.items() for name in names}
    if rivals := sorted(
        {name for address, name in read_hosts(Path(path)) if ours.get(name, address) != address}
    ):
        log.warning("other lines of %s give another address to %s", printable(path), ", ".join(rivals))


async def _survey(cluster: ClusterSpec, selector: str | None) -> dict[str, list[int]]:
    from forward.dial.dialers import open_dialers
    from forward.resolve.survey import survey

    async with open_dialers(cluster) as dialers:
        return await survey(dialers.api, await dialers.api.default_namespace(), selector)


def _forwards(found: Mapping[str, list[int]]) -> Iterator[str]:
    taken: set[str] = set()
    for host, ports in found.items():
        address = own = address_for(host)
        while address in taken:
            address = address_for(address)
        taken.add(address)
        for port in ports:
            listen = port if address == own else f'"{address}:{port}"'
            yield f"  - {{name: {_name(host, port)}, listen: {listen}, hostnames: [{host}]}}"


def _name(host: str, port: int) -> str:
    name = f"{host.rsplit('.', 2)[0]}-{port}"
    if len(name) <= MAX_NAME:
        return name
    end = f"-{sha256(host.encode()).hexdigest()[:6]}-{port}"
    return name[: MAX_NAME - len(end)] + end
