"""`forward discover` and `forward hosts`: a namespace's Services on this machine, under their own names."""

from collections.abc import Iterator, Mapping
from hashlib import sha256

import click
import trio

from forward.cli import options
from forward.cli.arguments import KubectlCommand
from forward.model.errors import ConfigError, printable
from forward.model.names import address_for, host_aliases
from forward.model.spec import ClusterSpec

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
@options.verbose_option
def hosts(file: str) -> None:
    """Print the lines that a config needs in /etc/hosts.

    \b
    Example:
      forward hosts -f forward.yaml | sudo tee -a /etc/hosts
    """
    # Not at the top, since `forward --help` imports this module.
    from forward.daemon.source import Source

    if not (aliases := host_aliases(Source(file).load().forwards)):
        raise ConfigError(f"no forward in {printable(file)} has hostnames; add some, or see forward discover")
    click.echo("\n".join(" ".join([address, *names]) for address, names in aliases.items()))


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
