"""`forward discover`: prints a config that makes Services reachable here under their cluster DNS names."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING

import click
import trio

from forward.cli import options
from forward.cli.arguments import KubectlCommand
from forward.model.dns import CLUSTER_DOMAIN, parse_hostname
from forward.model.errors import ConfigError
from forward.model.names import address_for
from forward.model.spec import ClusterSpec

if TYPE_CHECKING:
    from forward.resolve.survey import Record

log = logging.getLogger("forward")

MAX_NAME = 63


@click.command(cls=KubectlCommand)
@click.option(
    "-n",
    "--namespace",
    "namespaces",
    multiple=True,
    shell_complete=options.complete_namespace,
    help="May be repeated. Default: the context's.",
)
@click.option("-A", "--all-namespaces", is_flag=True, help="Every namespace.")
@click.option("-l", "--selector", help="Only the Services with these labels of their own.")
@options.connection_options
def discover(
    namespaces: tuple[str, ...], all_namespaces: bool, selector: str | None, cluster: ClusterSpec
) -> None:
    """Print a config for all Services of some namespaces.

    \b
    Examples:
      forward discover -n data > forward.yaml
      forward discover -n shop -n data -l tier=backend
    """
    named = sorted({name.strip() for names in namespaces for name in names.split(",")} - {""})
    if all_namespaces and named:
        raise click.UsageError("give -A or -n, not both")
    context, records = trio.run(_survey, cluster, [None] if all_namespaces else named, selector or None)
    if cluster.server or cluster.cluster:
        flag, context = "--server" if cluster.server else "--cluster", None
        log.warning("a config cannot name this cluster, so give forward run the same %s", flag)
    forwards = _forwards(records, context, is_one_namespace=not all_namespaces and len(named) <= 1)
    click.echo("\n".join([*_settings(cluster, context), "forwards:", *forwards]))


async def _survey(
    cluster: ClusterSpec, namespaces: Sequence[str | None], selector: str | None
) -> tuple[str | None, list["Record"]]:
    """Return the name of the kubeconfig context that was used, and the namespaces' DNS records.

    The name is None when the credentials are those of a pod's service account.
    """
    # Import these only now. `forward --help` imports this module, and should not wait for them to load.
    from forward.dial.dialers import open_dialers
    from forward.resolve.survey import survey

    async with open_dialers(cluster) as dialers:
        access = await dialers.api.credentials.current()
        return access.context, await survey(dialers.api, namespaces or [access.namespace], selector)


def _settings(cluster: ClusterSpec, context: str | None) -> Iterator[str]:
    yield "admin: {}  # for forward wait, status and quit"
    if cluster.cluster_domain != CLUSTER_DOMAIN:
        yield f"clusterDomain: {_scalar(cluster.cluster_domain)}"
    if context:
        yield from ("clusters:", f"  {_cluster_name(context)}:", f"    context: {_quoted(context)}")
        if isinstance(cluster.kubeconfig, str) and cluster.kubeconfig:
            yield f"    kubeconfig: {_quoted(os.path.abspath(os.path.expanduser(cluster.kubeconfig)))}"
            yield "    trusted: true"
    if cluster.relay:
        yield f"{'    ' if context else ''}relay: {_scalar(cluster.relay)}"


def _forwards(records: list["Record"], context: str | None, *, is_one_namespace: bool) -> Iterator[str]:
    addresses: set[str] = set()
    # A forward with the host name `a.b.svc` also answers to `a.b`, so no other forward may use `a.b`.
    implied = {str(record.name).removesuffix(".svc") for record in records}
    for name, ports in records:
        hostnames, label = [str(name)], str(name).removesuffix(".svc")
        if is_one_namespace:
            label = label.rpartition(".")[0]
            if label not in implied:
                with suppress(ConfigError):  # skip a short name that is not allowed, such as `localhost`
                    hostnames.append(parse_hostname(label))
        address = own = address_for(hostnames[0])
        while address in addresses:
            address = address_for(address)
        addresses.add(address)
        for port, service_port in sorted(ports.items()):
            listen = port if address == own else f'"{address}:{port}"'
            keys = [
                f"name: {_scalar(_forward_name(label, port))}",
                f"listen: {listen}",
                f"hostnames: [{', '.join(map(_scalar, hostnames))}]",
            ]
            target = [f"cluster: {_cluster_name(context)}"] if context else []
            if service_port != port:
                target.append(f"port: {service_port}")
            if target:
                keys.append(f"target: {{{', '.join(target)}}}")
            yield f"  - {{{', '.join(keys)}}}"


def _forward_name(label: str, port: int) -> str:
    name = f"{label}-{port}"
    if len(name) <= MAX_NAME:
        return name
    end = f"-{sha256(label.encode()).hexdigest()[:6]}-{port}"
    return name[: MAX_NAME - len(end)] + end


def _cluster_name(context: str) -> str:
    """Make a valid cluster name from a context's name, which may be anything, such as an ARN."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", context).lstrip("-_.")
    return _scalar(name[:MAX_NAME] or "cluster")


def _quoted(text: str) -> str:
    import yaml

    return str(yaml.safe_dump(text, default_style='"', width=sys.maxsize)).strip()


def _scalar(name: str) -> str:
    """Quote a name if YAML might read it as a number, a boolean or null."""
    return (
        json.dumps(name) if re.fullmatch(r"[0-9].*|null|true|false|yes|no|on|off|y|n", name, re.I) else name
    )
