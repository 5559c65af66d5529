"""Declares the flags that several commands share, including kubectl's connection flags."""

import functools
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, cast, get_args

import click
from click.core import ParameterSource

from forward.model.dns import CLUSTER_DOMAIN, parse_domain
from forward.model.errors import ConfigError, ForwardError
from forward.model.plan import TRANSPORTS
from forward.model.spec import MEMORY_BUDGET, RELAY_IMAGE, ClusterSpec, Timeouts, parse_duration, parse_size
from forward.model.target import Balance
from forward.net.budget import budget

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Duration(click.ParamType):  # type: ignore[type-arg]  # click before 8.4 takes no type here
    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return parse_duration(str(value).removeprefix("+"))
        except ConfigError as error:
            self.fail(str(error), param, ctx)


def combine(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


def one_of(*words: str) -> "click.Choice[str]":
    return click.Choice(list(dict.fromkeys(words)), case_sensitive=False)


def duration_option(name: str, default: float | str, help: str) -> Decorator:
    shown = default if isinstance(default, str) else f"{default:g}s"
    return click.option(name, type=Duration(), default=shown, show_default=True, help=help)


def _be_verbose(ctx: click.Context, param: click.Parameter, value: int) -> None:
    if value:
        logging.getLogger("forward").setLevel(logging.DEBUG)


def _use_kuberc(ctx: click.Context, param: click.Parameter, path: str | None) -> None:
    """Store `--kuberc` in kubectl's variable `KUBERC`, since the flag applies to every cluster in the
    process.
    """
    if path:
        os.environ["KUBERC"] = os.path.abspath(os.path.expanduser(path))
        os.environ.pop("KUBECTL_KUBERC", None)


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


pod_options: Decorator = combine(
    click.option(
        "--balance",
        type=one_of(*get_args(Balance)),
        default="auto",
        help="one keeps to one pod, and spread uses all. "
        "auto obeys a Service's affinity; otherwise only tcp to a named target keeps to a pod.",
    ),
    click.option("--include-unready", is_flag=True, help="Use pods that run but are not ready, too."),
    click.option(
        "-A", "--all-namespaces", is_flag=True, help="Look for the labels of -l in every namespace."
    ),
)


def pod_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the values of the flags in `pod_options`, as keyword arguments for `Target`."""
    return {key: flags[key] for key in ("balance", "include_unready", "all_namespaces")}


def target_namespace(cluster: ClusterSpec, flags: dict[str, Any]) -> str | None:
    """Return the namespace from `-n`, or None if there is none. As in kubectl, `-A` overrules `-n`."""
    return None if flags["all_namespaces"] else cluster.namespace or None


timeout_options: Decorator = combine(
    duration_option("--connect-timeout", Timeouts.connect, "Each connection's wait for a ready pod."),
    duration_option(
        "--half-close-timeout", Timeouts.half_close, "The wait for a silent pod after a client's half-close."
    ),
)

cluster_domain_option: Decorator = click.option(
    "--cluster-domain",
    type=parse_domain,
    metavar="DOMAIN",
    help=f"What follows .svc in the cluster's DNS names. Default: {CLUSTER_DOMAIN}.",
)


def _set_budget(ctx: click.Context, param: click.Parameter, size: str) -> None:
    try:
        budget.limit = parse_size(size)
    except ConfigError as error:
        raise click.BadParameter(str(error)) from None


memory_budget_option = click.option(
    "--memory-budget",
    metavar="SIZE",
    default=f"{MEMORY_BUDGET >> 20}Mi",
    show_default=True,
    expose_value=False,
    callback=_set_budget,
    help="For bytes that wait for slow readers.",
)


def given_cluster_domain() -> str | None:
    """Return the value of `--cluster-domain`, or None if the flag was left out.

    The value replaces the `clusterDomain` of a config file.
    """
    return cast(str | None, click.get_current_context().params["cluster_domain"])


def _read_patch(ctx: click.Context, param: click.Parameter, path: str | None) -> object:
    if path is None or ctx.resilient_parsing:
        return None
    from forward.text.files import read_text
    from forward.text.yaml import load_like_kubectl

    patch = load_like_kubectl(read_text(os.path.expanduser(path)), path)
    return {} if patch is None else patch


def _choose_relay(flags: dict[str, Any]) -> None:
    """Refuse contradictory relay flags, and let `--temporary-relay` override `$FORWARD_RELAY`."""
    ctx = click.get_current_context()
    if flags["temporary_relay"]:
        if ctx.get_parameter_source("relay") is ParameterSource.COMMANDLINE:
            raise click.UsageError("give --temporary-relay or --relay, not both")
        flags["relay"] = None
    elif ctx.command.name != "expose":  # `expose` always starts a temporary relay
        for name in ("relay_image", "relay_pod"):
            if flags[name] is not None:
                raise click.UsageError(
                    f"--{name.replace('_', '-')} is for a temporary relay; add --temporary-relay"
                )


_CONNECTION_FLAGS = combine(
    click.option("--context", shell_complete=complete_context, help="The kubeconfig context."),
    click.option(
        "--kubeconfig", type=click.Path(), help="Default: $KUBECONFIG, ~/.kube/config, the pod's account."
    ),
    click.option("-s", "--server", help="The apiserver's URL. kubectl's other connection flags work too."),
    click.option("--token", help="A bearer token for the apiserver."),
    click.option(
        "--temporary-relay", is_flag=True, help="Start a relay of your own, for as long as this runs."
    ),
    click.option("--relay-image", metavar="IMAGE", help=f"Its image, with python3. Default: {RELAY_IMAGE}."),
    click.option(
        "--relay-pod",
        type=click.Path(),
        metavar="FILE",
        callback=_read_patch,
        help="A strategic merge patch for its pod.",
    ),
    click.option(
        "--relay",
        metavar="NAMESPACE",
        envvar="FORWARD_RELAY",
        shell_complete=complete_namespace,
        help="Where the chart's relay runs. Default: $FORWARD_RELAY.",
    ),
    cluster_domain_option,
    click.option("--as", "as_user", help="A user to impersonate."),
    click.option("--as-group", "as_groups", multiple=True, hidden=True),
    click.option("--as-user-extra", multiple=True, hidden=True),
    click.option("--kuberc", hidden=True, expose_value=False, callback=_use_kuberc),
    click.option("--insecure-skip-tls-verify", is_flag=True, hidden=True),
    *(
        click.option(f"--{name}", hidden=True)
        for name in (
            *("as-uid", "cluster", "user", "username", "password", "tls-server-name"),
            *("certificate-authority", "client-certificate", "client-key"),
        )
    ),
    # The remaining kubectl flags are accepted and ignored, so that a kubectl command line works unchanged.
    *(
        click.option(f"--{name}", hidden=True, expose_value=False)
        for name in (
            *("request-timeout", "cache-dir", "log-flush-frequency"),
            *("vmodule", "profile", "profile-output"),
        )
    ),
    *(
        click.option(f"--{name}", is_flag=True, hidden=True, expose_value=False)
        for name in ("disable-compression", "match-server-version", "warnings-as-errors")
    ),
    verbose_option,
)


def connection_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add kubectl's connection flags, except for `-n`, to `command`.

    `command` receives their values together, as the argument `cluster: ClusterSpec`.
    """

    @functools.wraps(command)
    def with_cluster(**params: Any) -> Any:
        flags = {field.name: params.pop(field.name) for field in fields(ClusterSpec) if field.name in params}
        _choose_relay(flags)
        given = {name: value for name, value in flags.items() if value is not None}
        return command(cluster=ClusterSpec(**given), **params)

    return _CONNECTION_FLAGS(with_cluster)


cluster_options: Decorator = combine(
    click.option("-n", "--namespace", shell_complete=complete_namespace, help="Default: the context's."),
    connection_options,
)
