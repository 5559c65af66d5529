"""Decides from the findings which transport to use, or which fault to fix first."""

import ssl
from collections import Counter
from collections.abc import Mapping

from forward.dial.fallback import calls_for_fallback
from forward.explain.report import Path
from forward.explain.trials import Outcome
from forward.model.cuts import Cut
from forward.model.errors import Forbidden, NeedsRelay, NoEndpoint, Refused, Timeout
from forward.model.plan import plan
from forward.model.target import Target

Outcomes = Mapping[str, list[Outcome]]

_ON_POD_IP = "the app listens on its pod IP only, and port-forward connects to the pod's loopback"


def decide(target: Target, protocol: str, path: Path, outcomes: Outcomes) -> tuple[str | None, str]:
    """Return the transport to use and the reason, or None and the fault to fix.

    `outcomes` is keyed by transport, in order of preference. For `tcp` it may include /proxy, which cannot
    carry TCP and is there only to help find the fault.
    """
    first = next(iter(outcomes))
    if first == "relay" and "portforward" in outcomes:
        return _decide_after_temporary_relay(target, protocol, path, outcomes)
    error = outcomes[first][0].error
    if _works(outcomes[first]):
        return first, plan(target, http=protocol == "http").why + _some_fail(outcomes[first])
    assert error is not None
    if (relayed := outcomes.get("relay")) and first != "relay" and calls_for_fallback(error, "relay"):
        if _works(relayed):
            return (
                "relay",
                f"port-forward failed: {error.fact if isinstance(error, NeedsRelay) else _ON_POD_IP}",
            )
        if isinstance(error, NeedsRelay):
            return None, str(relayed[0].error)
    proxied = outcomes.get("proxy", []) if first != "proxy" else []
    # A `Cut` also shows that the app listens: an app that does not speak HTTP accepts the connection from
    # /proxy, and then breaks it.
    listens = _works(proxied) or any(isinstance(each.error, Cut) for each in proxied)
    cause = str(error)
    if type(error) is Refused and listens:
        cause = _ON_POD_IP
        if protocol == "http" and (passed_over := plan(target, http=True).passed_over):
            return None, f"{cause}; bind it to 0.0.0.0, since {passed_over}"
        if protocol == "tcp" or not _works(proxied):
            by_relay = (
                f"the relay fails too: {relayed[0].error}"
                if relayed
                else "--temporary-relay would reach it too"
            )
            return None, f"{cause}; bind it to 0.0.0.0, or use forward http if it speaks HTTP; {by_relay}"
    elif type(error) is Refused and first == "portforward":
        is_closed = any(type(each.error) is Refused for each in proxied)
        cause += ", nor on its IP" * is_closed + "; check the app's port and address, and that it is up"
    if _works(proxied):
        fallback = (
            ""
            if calls_for_fallback(error, "proxy")
            else "; auto does not fall back for that: use --transport proxy"
        )
        return "proxy", f"port-forward failed: {cause}{fallback}"
    if isinstance(error, NoEndpoint):
        cause += _why_no_pod(path)
    elif isinstance(error, Forbidden):
        # For the relay, keep the error's own advice, which points to the Role that the relay's chart
        # installs. For other transports, the Role in the report replaces that advice.
        cause = f"{cause if first == 'relay' else error.fact}; the Role below would do"
    elif (
        isinstance(error, Cut | Timeout)
        and not isinstance(error.__cause__, ssl.SSLError)  # a TLS alert shows that the port does speak TLS
        and protocol == "http"
        and outcomes[first][0].trial.endpoint
    ):
        other = "http" if target.scheme == "https" else "https"
        cause += f"; the port may not speak {target.scheme}: try --scheme {other} or --protocol tcp"
    return None, cause


def _decide_after_temporary_relay(
    target: Target, protocol: str, path: Path, outcomes: Outcomes
) -> tuple[str | None, str]:
    if _works(relayed := outcomes["relay"]):
        return "relay", plan(target, http=True, relay_first=True).why + _some_fail(relayed)
    if _works(outcomes["portforward"]):
        return "portforward", f"the relay failed: {relayed[0].error}"
    return decide(target, protocol, path, {"portforward": outcomes["portforward"], **outcomes})


def _works(outcomes: list[Outcome]) -> bool:
    return any(outcome.trial.works for outcome in outcomes)


def _some_fail(outcomes: list[Outcome]) -> str:
    failed = [str(outcome.trial.endpoint) for outcome in outcomes if outcome.error]
    return f"; but it fails for {', '.join(failed)}" if failed else ""


def _why_no_pod(path: Path) -> str:
    if not path.matches or any(match.error for match in path.matches):
        return ""
    pods = [pod for match in path.matches for pod in match.pods]
    if not pods:
        selectors = " or ".join(str(match.selector) for match in path.matches)
        return f": no pod has the labels {selectors}; check that selector, and the number of replicas"
    if any(pod.ready and pod.port is None for pod in pods):
        return ": the ready pods declare no port with the name that targetPort gives"
    states = Counter(pod.state for pod in pods)
    return "; its pods are: " + ", ".join(f"{state} ({count})" for state, count in states.most_common(3))
