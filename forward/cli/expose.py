"""`forward expose`: a Service whose connections arrive at local ports."""

import signal
import sys
from collections.abc import Mapping, Sequence
from functools import partial

import click

from forward.cli import options
from forward.cli.arguments import CommandRunner
from forward.cli.interrupts import STOP_SIGNALS
from forward.cli.process import interruptibly, run_child, unless_signalled
from forward.cli.stdout import announce
from forward.concurrency.nurseries import open_background
from forward.concurrency.signals import receive_signals
from forward.concurrency.tuning import run_server
from forward.dial.dialers import open_dialers
from forward.expose.exposure import Exposure
from forward.expose.local import LOCALHOST, LocalAddress, local_address, port_number
from forward.model.errors import ConfigError
from forward.model.spec import ClusterSpec, Shutdown


@click.command(cls=CommandRunner)
@click.argument("name")
@click.argument("ports", nargs=-1, required=True, metavar="[PORT:]LOCAL...")
@click.option("--to", metavar="HOST", default=LOCALHOST, show_default=True, help="Where the local ports are.")
@options.duration_option(
    "--drain-timeout", Shutdown.drain, "The time that open connections get after SIGTERM."
)
@options.memory_budget_option
@options.cluster_options
def expose(name: str, ports: tuple[str, ...], to: str, drain_timeout: float, cluster: ClusterSpec) -> None:
    """Create a Service whose connections arrive at local ports. Any pod can then reach those.

    It starts a temporary relay, and deletes that and the Service when it ends.

    \b
    Examples:
      forward expose hook 443:9443
      forward expose web 8000 -- python -m http.server -b 127.0.0.1 8000
    """
    command = click.get_current_context().meta["command"]
    sys.exit(run_server(_serve, cluster, name, _parse_ports(ports, to), command, drain_timeout))


def _parse_ports(pairs: Sequence[str], host: str) -> dict[int, LocalAddress]:
    addresses: dict[int, LocalAddress] = {}
    for pair in pairs:
        if pair.count(":") > 1:
            raise ConfigError(f"{pair!r} is not [PORT:]LOCAL", cure="give the host with --to")
        exposed, colon, local = pair.rpartition(":")
        port, address = port_number(exposed if colon else local), local_address(host, local)
        if addresses.setdefault(port, address) != address:
            raise ConfigError(f"port {port} cannot lead to both {addresses[port]} and {address}")
    return addresses


async def _serve(
    cluster: ClusterSpec,
    name: str,
    addresses: Mapping[int, LocalAddress],
    command: Sequence[str] | None,
    drain: float,
) -> int:
    """Serve until a signal comes, or until `command` ends, and return the exit status."""
    wait_for = interruptibly if command else unless_signalled
    with receive_signals(*STOP_SIGNALS) as signals:
        async with open_dialers(cluster) as dialers, open_background() as nursery:
            exposure = Exposure(dialers.api, name, addresses)
            if not await wait_for(signals, partial(nursery.start, exposure.run)):
                return 0
            host = f"{name}.{exposure.namespace}.svc"
            announce([f"Exposing {host}:{port} -> {to}" for port, to in addresses.items()], err=bool(command))
            status, drain_seconds = 0, 0.0
            if command:
                ports = [str(address.port) for address in addresses.values()]
                variables = {"FORWARD_LOCAL_PORT": ports[0], "FORWARD_LOCAL_PORTS": " ".join(ports)}
                status = await run_child(command, variables, signals)
            elif await anext(signals) == signal.SIGTERM:
                drain_seconds = drain
            is_delivered = await wait_for(signals, partial(exposure.ports.stop, drain_seconds))
    return status or int(is_delivered is False)
