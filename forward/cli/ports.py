"""`forward tcp` and `forward http`: local ports for one target."""

import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import click

from forward.cli import options
from forward.cli.arguments import CommandRunner
from forward.cli.backend import backend_options, backend_settings
from forward.cli.interrupts import interrupt_on_stop_signals
from forward.dial.head_start import HeadStart
from forward.model.errors import ConfigError
from forward.model.plan import TRANSPORTS
from forward.model.spec import ClusterSpec, ForwardSpec, Listen, Shutdown, Timeouts
from forward.model.target import Target, like_kubectl, parse_port

_COMMON = options.combine(
    options.target_argument,
    click.argument("ports", nargs=-1, metavar="[[LOCAL:]REMOTE...]"),
    options.selector_option,
    options.pod_options,
    click.option(
        "--address", multiple=True, help="Local addresses, with commas between. Default: localhost."
    ),
    options.duration_option("--pod-running-timeout", "1m", "The wait for a ready pod at the start."),
    options.timeout_options,
    click.option(
        "--idle-timeout",
        type=options.Duration(),
        default=Timeouts.idle,
        help="Reset a connection that is idle this long. Default: never.",
    ),
    options.duration_option(
        "--drain-timeout", Shutdown.drain, "The time that open connections get after SIGTERM."
    ),
    click.option(
        "--max-connections",
        type=click.IntRange(1),
        default=ForwardSpec.max_connections,
        show_default=True,
        help="For each port; more are refused.",
    ),
    options.memory_budget_option,
    options.cluster_options,
)


@click.command(cls=CommandRunner)
@options.transport_option(name for name, spec in TRANSPORTS.items() if spec.carries_bytes)
@_COMMON
def tcp(**params: Any) -> None:
    """Forward local TCP ports. Takes the arguments of kubectl port-forward.

    \b
    Examples:
      forward tcp svc/postgres 5432
      forward tcp postgres.data.svc
      forward tcp service -l role=frontend 8080:80
      forward tcp deploy/redis :6379 -- sh -c 'redis-cli -p $FORWARD_LOCAL_PORT ping'
    """
    _forward("tcp", {}, **params)


@click.command(cls=CommandRunner)
@options.transport_option()
@backend_options
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="ORIGIN",
    help="Let the web pages of this origin use a port that adds a token or a client certificate.",
)
@click.option("--access-log", is_flag=True, help="Log a line for each request.")
@click.option("--forwarded-headers", is_flag=True, help="Add X-Forwarded-For, -Host and -Proto.")
@_COMMON
def http(access_log: bool, allow_origin: tuple[str, ...], forwarded_headers: bool, **params: Any) -> None:
    """Forward local HTTP ports, spreading the requests over all ready pods.

    \b
    Examples:
      forward http service -l role=frontend 8080:80
      forward http svc/hook 8443:443 --scheme https
      forward http svc/api 8080:443 --backend-secret api-client --backend-token-file token
    """
    settings = {"accessLog": access_log, "allowOrigins": allow_origin, "forwardedHeaders": forwarded_headers}
    _forward("http", settings, **params)


def parse_port_pair(text: str) -> tuple[int | None, int | str]:
    """Parse `[LOCAL:]REMOTE` into the local port and the remote port.

    The local port is 0 for `:80`, which asks for any free port. It is None for a port name alone, such as
    `http`, whose number the caller must look up. Raises `ConfigError` for an invalid port.
    """
    local, colon, remote = text.rpartition(":")
    port = parse_port(remote.removeprefix("+"))
    if not colon or local == remote:
        return port if isinstance(port, int) else None, port
    if local and not (local.isascii() and local.isdigit() and len(local) <= 5 and int(local) < 65536):
        raise ConfigError(
            f"{local!r} is not a local port: give a number up to 65535", cure="--address sets the host"
        )
    return int(local or 0), port


def _forward(protocol: str, settings: dict[str, Any], cluster: ClusterSpec, **flags: Any) -> None:
    command = click.get_current_context().meta["command"]
    target = Target.parse(
        flags["target"],
        selector=flags["selector"],
        namespace=options.target_namespace(cluster, flags),
        transport=flags["transport"],
        **options.pod_settings(flags),
        **backend_settings(flags),
    )
    if protocol == "tcp":
        target = like_kubectl(target)
    hosts = tuple(host.strip().strip("[]") for listed in flags["address"] for host in listed.split(","))
    template = ForwardSpec(
        "",
        listen=Listen(hosts=hosts or ("localhost",)),
        protocol=protocol,
        max_connections=flags["max_connections"],
        timeouts=Timeouts(flags["connect_timeout"], flags["idle_timeout"], flags["half_close_timeout"]),
        options=settings,
    )
    pairs: list[tuple[int | None, Target]] = [] if flags["ports"] else [(None, target)]
    for local, remote in map(parse_port_pair, flags["ports"]):
        pair = (local, replace(target, port=remote))
        if local == 0 or pair not in pairs:
            pairs.append(pair)
    with closing(HeadStart(cluster, pairs[0][1])) as head_start:
        # These imports are slow, so they are made while the login and the first requests are under way.
        with interrupt_on_stop_signals():
            from forward.cli.port_forwards import start_forwards
            from forward.cli.serve import serve_forwards
            from forward.concurrency.tuning import run_server

        start = partial(start_forwards, head_start, template, pairs, flags["pod_running_timeout"])
        sys.exit(run_server(partial(serve_forwards, {None: cluster}, start, command, flags["drain_timeout"])))
