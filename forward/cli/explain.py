"""`forward explain`: why a target can or cannot be reached."""

import json
import math
import sys
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import click
import trio
from click.core import ParameterSource

from forward.cli import options
from forward.cli.arguments import KubectlCommand
from forward.cli.backend import backend_options, backend_settings
from forward.cli.interrupts import STOP_SIGNALS
from forward.cli.ports import parse_port_pair
from forward.cli.process import interruptibly
from forward.concurrency.signals import receive_signals
from forward.explain import Finding, Report, explain, explain_forwards
from forward.model.errors import printable
from forward.model.plan import plan
from forward.model.spec import ClusterSpec
from forward.model.target import Target

T = TypeVar("T")

MAX_PODS_SHOWN = 10

# A line of the report: its mark, such as `ok`, and its text.
Line = tuple[str, str]
_COLOURS = {"ok": "green", "FAIL": "red", "no": "red", "?": "yellow"}


@click.command("explain", cls=KubectlCommand)
@options.optional_target_argument
@click.argument("remote", required=False)
@click.option(
    "-f", "--file", type=click.Path(), help="Explain a config's forwards, or the one that TARGET names."
)
@options.selector_option
@options.pod_options
@click.option(
    "--protocol",
    type=options.one_of("tcp", "http"),
    help="tcp connects; http sends GET /. Default: tcp, unless the rest calls for http.",
)
@options.transport_option()
@backend_options
@options.duration_option("--timeout", 5, "For each step.")
@click.option("-o", "--output", type=options.one_of("text", "json"), default="text")
@options.cluster_options
def command(cluster: ClusterSpec, **flags: Any) -> None:
    """Show why a target can or cannot be reached. Exits 1 if no transport works.

    \b
    Examples:
      forward explain svc/postgres 5432
      forward explain service -l role=frontend 80 --protocol http -o json
      forward explain -f forward.yaml db
    """
    if flags["file"] is not None:
        sys.exit(_explain_file(cluster, flags))
    if flags["target"] is None:
        raise click.UsageError("Missing argument 'TARGET'.")
    target = Target.parse(
        flags["target"],
        selector=flags["selector"],
        namespace=options.target_namespace(cluster, flags),
        port=None if flags["remote"] is None else parse_port_pair(flags["remote"])[1],
        transport=flags["transport"],
        **options.pod_settings(flags),
        **backend_settings(flags),
    )
    http_only = not plan(target, http=False).transports
    calls_for_http = http_only or target.scheme == "https" or target.token_file
    protocol = flags["protocol"] or ("http" if calls_for_http else "tcp")
    report = trio.run(_until_signalled, explain, cluster, target, protocol, flags["timeout"] or math.inf)
    click.echo(json.dumps(asdict(report), indent=2) if flags["output"] == "json" else render(report))
    sys.exit(0 if report.choice else 1)


async def _until_signalled(work: Callable[..., Awaitable[T]], *arguments: object) -> T:
    """Run `work` so that a signal unwinds it, which deletes any temporary relay."""
    with receive_signals(*STOP_SIGNALS) as signals:
        return await interruptibly(signals, partial(work, *arguments))


def _explain_file(cluster: ClusterSpec, flags: dict[str, Any]) -> int:
    from forward.daemon.source import Source

    of_backend = [name for name in flags if name.startswith("backend_")]
    for name in (
        "remote",
        "selector",
        "protocol",
        "transport",
        "scheme",
        *options.pod_settings(flags),
        *of_backend,
    ):
        if click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT:
            written = "REMOTE" if name == "remote" else f"--{name.replace('_', '-')}"
            raise click.UsageError(f"{written} does not go with -f, where the config says what to reach")
    config = Source(flags["file"], options.given_cluster_domain()).load()
    findings = trio.run(
        _until_signalled, explain_forwards, config, cluster, flags["target"], flags["timeout"] or math.inf
    )
    if flags["output"] == "json":
        click.echo(json.dumps([asdict(finding) for finding in findings], indent=2))
    else:
        click.echo("\n\n".join(_render_findings(findings)))
    return 1 if any(finding.works is False for finding in findings) else 0


def _render_findings(findings: list[Finding]) -> Iterator[str]:
    """Yield each report in full, and then a summary.

    The summary comes last, so that long reports do not scroll it off the screen.
    """
    summary = [click.style("== Summary", bold=True)]
    for finding in findings:
        title = finding.forward + (f", in the cluster {finding.cluster}" if finding.cluster else "")
        if report := finding.report:
            yield f"{click.style(f'== {title}', bold=True)}\n{render(report)}"
        outcome = f"{report.target} by {report.choice}" if report and report.choice else finding.why
        summary.append(
            _format(({True: "ok", False: "FAIL", None: "?"}[finding.works], f"{title}: {outcome}"))
        )
    yield "\n".join(summary)


def render(report: Report) -> str:
    where = f" in namespace {report.namespace}" if report.namespace else ""
    port = f"port {report.port}" if report.port else "its only port"
    parts = [f"{report.target}, {port}{where}, as {report.protocol}"]
    verdict = ("ok", f"{report.choice}: {report.why}") if report.choice else ("FAIL", report.why)
    for title, lines in {
        "Apiserver": [*_apiserver(report)],
        "Path": [*_path(report)],
        "Rights": [*_rights(report)],
        "Transports": [*_trials(report)],
        "Certificates": [*_certificates(report)],
        "Choice" if report.choice else "Nothing works": [verdict],
    }.items():
        if lines:
            parts.append("\n".join([click.style(title, bold=True), *map(_format, lines)]))
    roles = ["\n".join(_role(role)) for role in (report.role, report.second_role) if role]
    return "\n\n".join([*parts, "\n---\n".join(roles)])


def _format(line: Line) -> str:
    mark, text = line
    indent = " " * (len(text) - len(text.lstrip(" ")))
    return f"  {click.style(mark.ljust(4), fg=_COLOURS.get(mark))}  {indent}{printable(text, 2000)}"


def _apiserver(report: Report) -> Iterator[Line]:
    server = report.apiserver
    facts = [
        server.url or "no credentials",
        server.version,
        server.context and f"context {server.context}",
        server.user and f"user {server.user}",
        server.seconds and _milliseconds(server.seconds),
    ]
    yield "FAIL" if server.error else "ok", ", ".join(str(fact) for fact in facts if fact)


def _path(report: Report) -> Iterator[Line]:
    for match in report.path.matches:
        if match.kind != "pod":
            selects = f" selects {match.selector}" if match.selector else ""
            where = f" in namespace {match.namespace}" if match.namespace else ""
            yield "ok", f"{match.kind}/{match.name}{where}{selects}"
        if match.ports:
            yield "", f"  ports {', '.join(match.ports)}"
        if match.error:
            yield "?", f"  {match.error}"
        elif not match.pods and match.kind != "node":
            yield "no", "  no pod has those labels"
        for pod in sorted(match.pods, key=lambda pod: pod.ready)[:MAX_PODS_SHOWN]:
            at = f" at {pod.address}" if pod.address else ""
            port = f"port {pod.port}" if pod.port else "no such port"
            yield "ok" if pod.ready and pod.port else "no", f"  pod/{pod.name}{at}, {port}, {pod.state}"
        if len(match.pods) > MAX_PODS_SHOWN:
            yield "", f"  and {len(match.pods) - MAX_PODS_SHOWN} more pods"
    if report.path.error:
        yield "" if report.path.matches else "FAIL", report.path.error


def _rights(report: Report) -> Iterator[Line]:
    for right in report.rights:
        name = f" named {right.name}" if right.name else ""
        where = f" in namespace {right.namespace}" if right.namespace else ""
        what = f"{right.resource}{name}{where} (for {', '.join(right.transports)})"
        for mark, verbs in (("ok", right.held), ("no", right.missing), ("?", right.unknown)):
            if verbs:
                yield mark, f"{', '.join(verbs)} on {what}"


def _trials(report: Report) -> Iterator[Line]:
    for trial in report.trials:
        to = f" to {trial.endpoint}" if trial.endpoint else ""
        outcome = f"{trial.transport}{to}, {_milliseconds(trial.seconds)}: {trial.detail}"
        yield "ok" if trial.works else "FAIL", outcome


def _certificates(report: Report) -> Iterator[Line]:
    for each in report.certificates:
        names = f" (names: {', '.join(each.names)})" if each.names else ""
        validity = "expires" if each.valid else "not valid now; its end is"
        facts = f"{each.subject}{names}, issued by {each.issuer}, {validity} {each.expires}"
        yield "" if each.valid else "FAIL", f"{each.owner}: {facts}"


def _role(role: dict[str, Any]) -> Iterator[str]:
    """Yield a Role as lines of YAML, ready to be pasted."""
    yield click.style(f"# The smallest {role['kind']} that would do", bold=True)
    yield f"apiVersion: {role['apiVersion']}\nkind: {role['kind']}"
    yield f"metadata: {_flow(role['metadata'])}\nrules:"
    yield from (f"  - {_flow(rule)}" for rule in role["rules"])


def _flow(mapping: dict[str, Any]) -> str:
    return "{" + ", ".join(f"{key}: {json.dumps(value)}" for key, value in mapping.items()) + "}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms"
