"""`forward gateway`: one local port for every target."""

import signal
from contextlib import AsyncExitStack
from difflib import get_close_matches
from typing import Any

import click
import trio

from forward.cli import options
from forward.cli.arguments import KubectlCommand
from forward.cli.process import memory_budget_option, run_server, unless_signalled
from forward.cli.stdout import announce
from forward.credentials.cache import context_names
from forward.dial.dialers import open_dialers
from forward.engine import open_engine
from forward.forwarders.gateway.policy import gateway_transports
from forward.model.errors import ConfigError, printable
from forward.model.spec import ClusterSpec, ForwardSpec, Listen, Shutdown, Timeouts


@click.command(cls=KubectlCommand)
@click.option("--listen", default="127.0.0.1:8001", show_default=True, help="PORT, HOST:PORT or unix:PATH.")
@click.option(
    "--allow-namespace",
    multiple=True,
    shell_complete=options.complete_namespace,
    help="Reach only the namespaces given this way. Default: all.",
)
@click.option(
    "--allow-context",
    multiple=True,
    shell_complete=options.complete_context,
    help="A kubeconfig context that X-Cluster-ID may name.",
)
@click.option("--allow-nodes", is_flag=True, help="Also reach nodes and hostNetwork pods.")
@click.option("--token-file", type=click.Path(), help="What clients must send. Required off loopback.")
@options.transport_option(gateway_transports())
@click.option("--access-log", is_flag=True, help="Log a line for each request.")
@options.duration_option("--connect-timeout", Timeouts.connect, "Each request's wait for a ready pod.")
@memory_budget_option
@options.cluster_options
def gateway(cluster: ClusterSpec, **flags: Any) -> None:
    """Reach any Service through one port: HTTP proxy, SOCKS5, kubectl proxy's paths, or a browser.

    \b
    Examples:
      forward gateway --allow-namespace default
      curl -x 127.0.0.1:8001 http://web.default.svc/
      curl http://web.default.localhost:8001/
    """
    if cluster.namespace is not None:
        raise click.UsageError("each request names its namespace; to narrow them, use --allow-namespace")
    namespaces = [name.strip() for names in flags["allow_namespace"] for name in names.split(",")]
    spec = ForwardSpec(
        "gateway",
        listen=Listen.parse(flags["listen"]),
        protocol="gateway",
        timeouts=Timeouts(connect=flags["connect_timeout"]),
        options={
            "allowNamespaces": namespaces or None,
            "allowClusters": flags["allow_context"],
            "allowDefaultCluster": True,  # the user chose that context too
            "allowNodes": flags["allow_nodes"],
            "tokenFile": flags["token_file"],
            "transport": flags["transport"],
            "accessLog": flags["access_log"],
        },
    )
    clusters = {None: cluster, **{name: _other_context(cluster, name) for name in flags["allow_context"]}}
    run_server(_serve, spec, clusters)


def _other_context(cluster: ClusterSpec, name: str) -> ClusterSpec:
    """Impersonation carries over. A --server or --token does not: it belongs to one cluster."""
    if name not in (names := context_names(cluster)):
        near = get_close_matches(name, names, n=1)
        cure = f"did you mean {near[0]}?" if near else f"there are: {', '.join(names) or 'none'}"
        raise ConfigError(printable(f"the kubeconfig has no context {name!r}; {cure}"))
    impersonation = {key: value for key, value in vars(cluster).items() if key.startswith("as_")}
    return ClusterSpec(cluster.kubeconfig, name, **impersonation)


async def _serve(spec: ForwardSpec, clusters: dict[str | None, ClusterSpec]) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with AsyncExitStack() as stack:
            dialers = {
                name: await stack.enter_async_context(open_dialers(cluster))
                for name, cluster in clusters.items()
            }
            engine = await stack.enter_async_context(open_engine(dialers.__getitem__))
            forward = await engine.add(spec)
            if await unless_signalled(signals, dialers[None].api.credentials.current) is None:
                return
            announce([f"Starting to serve on {at}" for at in forward.listener.addresses])
            engine.stop(Shutdown.drain, patient=await anext(signals) == signal.SIGTERM)
            await unless_signalled(signals, engine.wait_drained)
