"""`forward inject`."""

import gc
import re
from collections.abc import Callable
from functools import cache
from typing import BinaryIO

import click

from forward.cli.arguments import KubectlCommand
from forward.model.errors import ConfigError, printable
from forward.model.spec import ClusterSpec, parse_quantity
from forward.model.words import DNS_LABEL

_EXAMPLE = """\b
Example:
  forward inject app.yaml -f forward.yaml --image "$IMAGE" | kubectl apply -f -"""


def _parse_secrets(_context: object, _option: object, values: tuple[str, ...]) -> list[tuple[str, str]]:
    secrets = []
    for value in values:
        if not (match := re.fullmatch(r"([a-z0-9][-a-z0-9.]*):(/[^:]*[^:/])/*", value)):
            raise click.BadParameter(f"{value!r} is not a Secret's name and a folder, as in prod:/etc/prod")
        secrets.append((match[1], match[2]))
    return secrets


def _parse_image(_context: object, _option: object, value: str) -> str:
    if not re.fullmatch(r"[\w\[][\w.:/@\[\]-]*", value, re.ASCII):
        raise click.BadParameter(f"{value!r} is not an image's name; `make image` builds one")
    return value


def _parse_config(_context: object, _option: object, values: tuple[str, ...]) -> str:
    if len(values) > 1:
        raise click.BadParameter("give it once, for the config; the manifest is the argument, with no -f")
    return values[0]


def _parse_amounts(_context: object, _option: object, values: tuple[str, ...]) -> dict[str, str]:
    amounts = {}
    for pair in (pair for value in values for pair in value.split(",")):
        name, _, amount = map(str.strip, pair.partition("="))
        if name not in ("cpu", "memory", "ephemeral-storage"):
            raise click.BadParameter(f"{pair!r} is not cpu=, memory= or ephemeral-storage= and an amount")
        try:
            parse_quantity(amount)
        except ConfigError as error:
            raise click.BadParameter(str(error)) from None
        amounts[name] = amount
    return amounts


def _amounts_option(name: str, help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(name, metavar="NAME=AMOUNT,...", multiple=True, callback=_parse_amounts, help=help)


@click.command(cls=KubectlCommand, epilog=_EXAMPLE)
@click.argument("manifest", type=click.File("rb"))
@click.option(
    "-f",
    "--file",
    "config",
    required=True,
    multiple=True,
    type=click.Path(),
    callback=_parse_config,
    help="The sidecar's config file.",
)
@click.option("--image", required=True, callback=_parse_image, help="The image that the sidecar runs.")
@click.option(
    "-n",
    "--namespace",
    help="Write this namespace into every object that needs one and names none.",
)
@click.option("--only", metavar="[KIND/]NAME", multiple=True, help="Inject just this workload. Repeatable.")
@_amounts_option("--requests", "The sidecar's requests.  [default: cpu=50m,memory=64Mi]")
@_amounts_option("--limits", "Its limits.  [default: those that the app has, sized for the config]")
@click.option(
    "--secret",
    "secrets",
    metavar="NAME:FOLDER",
    multiple=True,
    callback=_parse_secrets,
    help="Mount a Secret in the sidecar, such as another cluster's kubeconfig. Repeatable.",
)
@click.option("--pass-proxy-env", is_flag=True, help="Hand down HTTP_PROXY, HTTPS_PROXY and NO_PROXY.")
@click.option("--allow-nodes", is_flag=True, help="Grant the rights that a node target needs.")
@click.option("--no-rbac", is_flag=True, help="Make no service account, Role or binding.")
def inject(
    manifest: BinaryIO,
    config: str,
    image: str,
    namespace: str | None,
    only: tuple[str, ...],
    requests: dict[str, str],
    limits: dict[str, str],
    secrets: list[tuple[str, str]],
    pass_proxy_env: bool,
    allow_nodes: bool,
    no_rbac: bool,
) -> None:
    """Print MANIFEST (- for stdin) with the sidecar added to its workloads."""
    # Import these only now, so that `--help` and completion do not wait for the YAML parser to load.
    from forward.manifests.bundle import load_bundle
    from forward.manifests.documents import read_manifests
    from forward.manifests.inject import Injection, inject_sidecar
    from forward.net.proxy_env import read_proxy_vars_from_env

    if namespace is not None and not re.fullmatch(DNS_LABEL, namespace):
        raise click.BadParameter(f"{namespace!r} is not a namespace's name", param_hint="--namespace")
    injection = Injection(
        bundle=load_bundle(config),
        image=image,
        default_namespace=cache(_current_namespace),
        namespace=namespace,
        only=only,
        resources={"requests": requests, "limits": limits},
        env=read_proxy_vars_from_env() if pass_proxy_env else (),
        secrets=secrets,
        rbac=not no_rbac,
        allow_nodes=allow_nodes,
        warn=lambda line: click.echo(f"warning: {printable(line)}", err=True),
    )
    gc.disable()  # everything parsed lives to the end, so collecting would only waste time
    click.get_current_context().call_on_close(gc.enable)
    source = getattr(manifest, "name", "<stdin>")
    text, newline = read_manifests(manifest, source)
    click.echo(inject_sidecar(text, source, injection).replace("\n", newline).encode(), nl=False)


def _current_namespace() -> str:
    from forward.credentials.kubeconfig import Kubeconfig

    try:
        return Kubeconfig(ClusterSpec()).select().namespace
    except ConfigError as error:
        raise ConfigError(
            "to grant rights in another namespace, the workload's own must be known, and no kubeconfig"
            " gives it",
            cure="pass --namespace, or set metadata.namespace",
        ) from error
