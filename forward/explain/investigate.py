"""The steps of an explanation, in order."""

import json
from contextlib import suppress
from dataclasses import replace
from time import perf_counter

import trio

from forward.dial.dialers import Dialers, open_dialers
from forward.explain.path import follow
from forward.explain.report import Apiserver, Report
from forward.explain.rights import TEMPORARY, review, smallest_roles
from forward.explain.trials import try_transport
from forward.explain.verdict import decide
from forward.kube.client import ApiClient
from forward.model.errors import (
    ConfigError,
    Forbidden,
    ForwardError,
    NeedsRelay,
    NotFound,
    Refused,
    Timeout,
    Unavailable,
)
from forward.model.spec import ClusterSpec
from forward.model.target import Target, join_host_port, with_transport

_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


async def explain(cluster: ClusterSpec, target: Target, protocol: str, timeout: float) -> Report:
    """Examine a target, allowing each step `timeout` seconds.

    Only a `ConfigError` is raised. Every other fault goes into the report.
    """
    planned = cluster.plan(target, http=protocol == "http")
    if not (transports := [spec.name for spec in planned.transports]):
        raise ConfigError(planned.why, cure="add --protocol http")
    report = Report(str(target), target.namespace, target.port, protocol)
    relay, ways = cluster.relay, transports
    async with open_dialers(cluster) as dialers:
        await _greet(dialers.api, report.apiserver, timeout)
        has_namespace = target.kind not in ("node", "host") or (target.tls and target.tls.secret)
        if report.apiserver.url and has_namespace and not target.all_namespaces:
            report.namespace = target.namespace or await dialers.api.default_namespace()
            target = replace(target, namespace=report.namespace)
        if report.apiserver.error:
            report.why = report.apiserver.error
        else:
            report.choice = await _examine(dialers, target, transports, report, timeout)
            if cluster.temporary_relay or (not relay and _fails_by(report, NeedsRelay, Refused)):
                relay = await dialers.api.default_namespace()
                ways = [TEMPORARY, *(name for name in transports if name != "relay")]
            report.rights = await review(dialers.api, target, protocol, ways, relay)
    # A temporary relay needs the RBAC permission to create Jobs, which lets a user run any pod. So the
    # suggested Role includes that permission only if the user asked for a temporary relay, or only a relay
    # can work.
    is_by_relay = cluster.temporary_relay or _fails_by(report, NeedsRelay)
    way = ways[0] if is_by_relay else report.choice or transports[0]
    report.role, *others = smallest_roles(target, protocol, way, relay)
    report.second_role = others[0] if others else None
    return report


def _fails_by(report: Report, *kinds: type[ForwardError]) -> bool:
    """Whether no transport works, and at least one trial failed with an error of these `kinds`."""
    reasons = [kind.reason for kind in kinds]
    return not report.choice and any(trial.reason in reasons for trial in report.trials)


async def log_in(cluster: ClusterSpec, timeout: float) -> Apiserver:
    """Log in to the apiserver, or raise the `ForwardError` that prevents it.

    This is the only check possible for a cluster with no known target, such as a gateway's cluster.
    """
    async with open_dialers(cluster) as dialers:
        await _ask_version(dialers.api, found := Apiserver(), timeout)
    return found


async def _ask_version(api: ApiClient, found: Apiserver, timeout: float) -> None:
    access = await api.credentials.current()
    scheme = "https" if access.tls else "http"
    found.url = f"{scheme}://{join_host_port(access.host, access.port)}{access.prefix}"
    found.context = access.context
    started = perf_counter()
    with suppress(Forbidden, NotFound):  # even a 403 or 404 proves that the apiserver is reachable
        found.version = (await api.call("GET", "/version", timeout=timeout)).get("gitVersion")
    found.seconds = round(perf_counter() - started, 4)


async def _greet(api: ApiClient, found: Apiserver, timeout: float) -> None:
    try:
        await _ask_version(api, found, timeout)
    except ConfigError:
        raise
    except ForwardError as error:
        is_away = isinstance(error, Unavailable | Timeout)
        found.error = str(error) + "; check the context, and any VPN or proxy on the way" * is_away
        return
    question = json.dumps({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}).encode()
    with suppress(ForwardError):
        answer = await api.call("POST", _WHO_AM_I, body=question, timeout=timeout)
        found.user = answer.get("status", {}).get("userInfo", {}).get("username")


async def _examine(
    dialers: Dialers, target: Target, transports: list[str], report: Report, timeout: float
) -> str | None:
    with trio.move_on_after(timeout) as limit:
        await follow(dialers.api, target, report.path)
    if limit.cancelled_caught:
        report.path.error = f"the lookup did not end within {timeout:g} s"
    if "relay" in transports:
        try:
            await dialers.start()
        except ConfigError:
            raise
        except ForwardError as error:
            report.why = str(error)
            return None
    outcomes = {
        transport: await try_transport(dialers, with_transport(target, transport), report.protocol, timeout)
        for transport in transports
    }
    report.trials = [outcome.trial for tried in outcomes.values() for outcome in tried]
    report.certificates = [each for outcome in outcomes[transports[0]] for each in outcome.certificates]
    refused = all(type(outcome.error) is Refused for outcome in outcomes[transports[0]])
    if refused and target.transport == "auto" and "proxy" not in outcomes:
        # Port-forward connects to the pod's loopback, and /proxy to the pod's IP. So trying /proxy shows
        # whether the port is closed, or the app listens only on the pod's IP.
        anonymous = replace(target, transport="proxy", tls=None, token_file=None)
        outcomes["proxy"] = await try_transport(dialers, anonymous, "http", timeout)
    choice, report.why = decide(target, report.protocol, report.path, outcomes)
    return choice
