"""The flags that several commands share, kubectl's among them, each declared once."""

import functools
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

import click

from forward.errors import ConfigError, ForwardError
from forward.plan import TRANSPORTS
from forward.spec import ClusterSpec, parse_duration

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Duration(click.ParamType[float]):
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_duration(value)
        except ConfigError as error:
            self.fail(str(error), param, ctx)


class KubectlCommand(click.Command):
    """Also takes what Go's flags allow (`-n=x`, `--flag=true`, `-v=6`), and keeps what follows `--` apart."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[end + 1 :] if "--" in args else None
        switches = {name for p in self.params if isinstance(p, click.Option) and p.is_flag for name in p.opts}
        plain: list[str] = []
        for arg in args[:end]:
            name, _, value = arg.partition("=")
            if re.fullmatch(r"--?v=\d+|-v\d+", arg) or (
                plain[-1:] in (["-v"], ["--v"]) and re.fullmatch(r"\d", arg)
            ):
                plain = [*(word for word in plain if word != "--v"), "-v"]
            elif name in switches and value.lower() in ("true", "t", "1", "false", "f", "0"):
                plain += [name] * (value.lower() in ("true", "t", "1"))
            else:
                plain += [name, value] if re.fullmatch(r"-[nlsfo]=.*", arg) else [arg]
        return super().parse_args(ctx, plain)


def combine(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


def one_of(*words: str) -> click.Choice[str]:
    return click.Choice(list(dict.fromkeys(words)), case_sensitive=False)


def duration_option(name: str, default: float | str, help: str) -> Decorator:
    shown = default if isinstance(default, str) else f"{default:g}s"
    return click.option(name, type=Duration(), default=shown, show_default=True, help=help)


def _be_verbose(ctx: click.Context, param: click.Parameter, value: int) -> None:
    if value:
        logging.getLogger("forward").setLevel(logging.DEBUG)


def complete_context(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from forward.credentials.cache import context_names

    try:
        names = context_names(ClusterSpec(ctx.params.get("kubeconfig")))
    except ForwardError:
        return []
    return [name for name in names if name.startswith(typed)]


def complete_namespace(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from forward.cli import completion

    return completion.namespaces(ctx, typed)


def _complete_target(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from forward.cli import completion

    return completion.targets(ctx, typed)


target_argument: Decorator = click.argument("target", shell_complete=_complete_target)
optional_target_argument: Decorator = click.argument(
    "target", required=False, shell_complete=_complete_target
)

verbose_option: Decorator = click.option(
    "-v",
    "--verbose",
    count=True,
    expose_value=False,
    is_eager=True,
    callback=_be_verbose,
    help="Log more, and show tracebacks.",
)

selector_option: Decorator = click.option(
    "-l", "--selector", help="Find the target by its own labels; TARGET is then a kind."
)

scheme_option: Decorator = click.option(
    "--scheme", type=one_of("http", "https"), default="http", help="What the backend speaks."
)


def transport_option(names: Iterable[str] = TRANSPORTS) -> Decorator:
    return click.option(
        "--transport", type=one_of("auto", *names), default="auto", help="The way to the target."
    )


_CLUSTER_FLAGS = combine(
    click.option("-n", "--namespace", shell_complete=complete_namespace, help="Default: the context's."),
    click.option("--context", shell_complete=complete_context, help="The kubeconfig context."),
    click.option(
        "--kubeconfig", type=click.Path(), help="Default: $KUBECONFIG, ~/.kube/config, the pod's account."
    ),
    click.option("-s", "--server", help="The apiserver's URL. kubectl's other connection flags work too."),
    click.option("--token", help="A bearer token for the apiserver."),
    click.option("--as", "as_user", help="A user to impersonate."),
    click.option("--as-group", "as_groups", multiple=True, hidden=True),
    click.option("--insecure-skip-tls-verify", is_flag=True, hidden=True),
    *(
        click.option(f"--{name}", hidden=True)
        for name in (
            *("as-uid", "cluster", "user", "username", "password", "tls-server-name"),
            *("certificate-authority", "client-certificate", "client-key"),
        )
    ),
    # These mean nothing here, and are taken so that a kubectl command line works as it is.
    *(
        click.option(f"--{name}", hidden=True, expose_value=False)
        for name in ("request-timeout", "cache-dir")
    ),
    *(
        click.option(f"--{name}", is_flag=True, hidden=True, expose_value=False)
        for name in ("disable-compression", "match-server-version", "warnings-as-errors")
    ),
    verbose_option,
)


def cluster_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add kubectl's connection flags, and pass them to `command` as one `cluster: ClusterSpec`."""

    @functools.wraps(command)
    def with_cluster(**params: Any) -> Any:
        flags = {field.name: params.pop(field.name) for field in fields(ClusterSpec) if field.name in params}
        return command(cluster=ClusterSpec(**flags), **params)

    return _CLUSTER_FLAGS(with_cluster)
