"""`forward gateway`: one local port for every target."""

import sys
from functools import partial
from typing import Any

import click

from forward.cli import options
from forward.cli.arguments import CommandRunner
from forward.cli.serve import serve_forwards
from forward.concurrency.tuning import run_server
from forward.credentials.cache import context_names
from forward.engine import Engine
from forward.forwarders.gateway.policy import gateway_transports
from forward.model.errors import ConfigError, printable
from forward.model.spec import ClusterSpec, ForwardSpec, Listen, Timeouts
from forward.model.tls import ListenerTls
from forward.model.words import suggestion


@click.command(cls=CommandRunner)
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
@click.option("--token-file", type=click.Path(), help="What clients must send.")
@click.option("--tls-cert", type=click.Path(), help="Speak TLS, with this certificate.")
@click.option("--tls-key", type=click.Path(), help="That certificate's key.")
@click.option(
    "--tls-client-ca",
    type=click.Path(),
    help="Clients need a certificate from this authority. Off loopback, give this or --token-file.",
)
@options.transport_option(gateway_transports())
@click.option("--access-log", is_flag=True, help="Log a line for each request.")
@options.duration_option("--connect-timeout", Timeouts.connect, "Each request's wait for a ready pod.")
@options.memory_budget_option
@options.cluster_options
def gateway(cluster: ClusterSpec, **flags: Any) -> None:
    """Reach any Service through one port: HTTP proxy, SOCKS5, kubectl proxy's paths, or a browser.

    \b
    Examples:
      forward gateway --allow-namespace default
      curl -x 127.0.0.1:8001 http://web.default.svc/
      curl http://web.default.localhost:8001/
      forward gateway --listen 0 -- sh -c 'curl -x localhost:$FORWARD_LOCAL_PORT web.default.svc'
    """
    if cluster.namespace is not None:
        raise click.UsageError("each request names its namespace; to narrow them, use --allow-namespace")
    namespaces = [name.strip() for names in flags["allow_namespace"] for name in names.split(",")]
    spec = ForwardSpec(
        "gateway",
        listen=Listen.parse(flags["listen"]),
        tls=_listener_tls(flags["tls_cert"], flags["tls_key"], flags["tls_client_ca"]),
        protocol="gateway",
        timeouts=Timeouts(connect=flags["connect_timeout"]),
        domains={None: cluster.cluster_domain},
        options={
            "allowNamespaces": namespaces or None,
            "allowClusters": flags["allow_context"],
            "allowDefaultCluster": True,  # the user chose the default context, so clients may use it
            "allowNodes": flags["allow_nodes"],
            "tokenFile": flags["token_file"],
            "transport": flags["transport"],
            "accessLog": flags["access_log"],
        },
    )
    clusters = {None: cluster, **{name: _other_context(cluster, name) for name in flags["allow_context"]}}
    command = click.get_current_context().meta["command"]
    sys.exit(run_server(serve_forwards, clusters, partial(_start, spec), command))


def _listener_tls(cert: str | None, key: str | None, client_ca: str | None) -> ListenerTls | None:
    if cert is None and key is None and client_ca is None:
        return None
    if not cert:
        raise click.UsageError("for TLS the gateway needs its own certificate; give --tls-cert and --tls-key")
    return ListenerTls(cert_file=cert, key_file=key, client_ca_file=client_ca)


def _other_context(cluster: ClusterSpec, name: str) -> ClusterSpec:
    """Build the spec for another context of the same kubeconfig.

    The impersonation flags and the cluster domain are copied from `cluster`. Flags such as `--server` and
    `--token` are not copied, because they belong to one cluster. Raises `ConfigError` if there is no context
    `name`.
    """
    if name not in (names := context_names(cluster)):
        raise ConfigError(printable(f"the kubeconfig has no context {name!r}; {suggestion(name, names)}"))
    impersonation = {key: value for key, value in vars(cluster).items() if key.startswith("as_")}
    return ClusterSpec(cluster.kubeconfig, name, cluster_domain=cluster.cluster_domain, **impersonation)


async def _start(spec: ForwardSpec, engine: Engine) -> list[str]:
    forward = await engine.add(spec)
    await forward.context.clusters[None].dialers.start()
    return [f"Starting to serve on {at}" for at in forward.listener.addresses]
