"""Builds the JSON of `/status`, and decides whether `/readyz` passes."""

from datetime import UTC, datetime
from typing import Any

from forward.daemon.health import Health
from forward.daemon.state import State
from forward.dial.dialer import TargetStatus
from forward.dial.dialers import Dialers
from forward.engine import Forward
from forward.model.errors import ForwardError, printable
from forward.model.target import Target

Json = dict[str, Any]


def unready_reasons(state: State, *, with_causes: bool = True) -> list[str]:
    """Return the reasons why `/readyz` fails, or an empty list if it passes.

    An error's full message can name users and hosts. Without `with_causes`, only the error's one-word
    `reason` is included.
    """
    if state.stopping.is_set():
        return ["draining"]
    if state.loaded_at is None:
        return ["starting"]

    def cause(problem: ForwardError) -> str:
        return printable(str(problem)) if with_causes else problem.reason

    found = []
    for name, forward in state.engine.forwards.items():
        if not forward.spec.required:
            continue
        for cluster, health in state.health.items():
            if (problem := health.lasting_problem) and cluster in forward.context.needed_clusters:
                found.append(f"{name} needs {health.title}, which is down: {cause(problem)}")
        if forward.handshakes and not (certificates := forward.handshakes.certificates).is_usable:
            why = cause(certificates.problem) if certificates.problem else "it is being read"
            found.append(f"{name} has no certificate: {why}")
        for target, status in forward.targets().items():
            if not status.endpoints:
                why = cause(status.problem) if status.problem else "it is being looked up"
                found.append(f"{name} has no endpoint: {why}")
            elif status.transport == "relay" and target not in state.checked:
                found.append(f"{name} is waiting for the relay to check its rules")
    return found


def visible_forwards(state: State) -> list[Forward]:
    """Return the running and the draining forwards, but only the newest forward of each name.

    A forward that replaces another on a reload shares its counters, so listing both would count twice.
    """
    forwards = dict(state.engine.forwards)
    for forward in reversed(state.engine.draining):
        if not forward.ended.is_set():
            forwards.setdefault(forward.spec.name, forward)
    return list(forwards.values())


def describe(state: State) -> Json:
    ingress, reasons = state.config.ingress, unready_reasons(state)
    clusters = state.engine.clusters.current()
    return {
        "ready": not reasons,
        "reasons": reasons,
        "config": {
            "file": state.file,
            "loadedAt": _time(state.loaded_at),
            "reloads": dict(state.reloads),
            "error": state.reload_error,
        },
        "clusters": [
            _cluster(name, health) | {"relay": _relay(clusters.get(name))}
            for name, health in state.health.items()
        ],
        "forwards": [_forward(forward) for forward in visible_forwards(state)],
        "ingress": {
            "name": ingress and ingress.name,
            "result": state.ingress_result,
            "error": state.ingress_error,
        }
        if ingress or state.ingress_error
        else None,
    }


def _cluster(name: str | None, health: Health) -> Json:
    outage = health.outage
    return {
        "name": name,
        "up": health.is_up,
        "problem": str(outage.problem) if outage else None,
        "downSince": _time(outage.since if outage else None),
        "lastSuccessAt": _time(health.api.last_success),
    }


def _relay(dialers: Dialers | None) -> Json | None:
    if not (dialers and dialers.relay and (status := dialers.relay.status())):
        return None
    return vars(status) | {"problem": status.problem and str(status.problem)}


def _forward(forward: Forward) -> Json:
    spec, stats = forward.spec, forward.stats
    targets = [_target(*each) for each in forward.targets().items()]
    reachable = [bool(target["endpoints"]) for target in targets]
    if forward.context.draining:
        state = "draining"
    elif forward.handshakes and not forward.handshakes.certificates.is_usable:
        state = "waiting"
    else:
        state = "ready" if all(reachable) else "degraded" if any(reachable) else "waiting"
    return {
        "name": spec.name,
        "protocol": spec.protocol,
        "address": forward.listener.addresses[0],
        "addresses": list(forward.listener.addresses),
        "hostnames": list(spec.hostnames),
        "state": state,
        "required": spec.required,
        "endpoints": list(dict.fromkeys(each for target in targets for each in target["endpoints"])),
        "transport": ",".join(dict.fromkeys(target["transport"] for target in targets)) or None,
        "why": "; ".join(dict.fromkeys(target["why"] for target in targets)) or None,
        "targets": targets,
        "connections": {"active": stats.active, "total": stats.connections},
        "bytes": {"received": stats.bytes_received, "sent": stats.bytes_sent},
        "errors": dict(stats.errors),
        "lastError": stats.last_error,
        "lastErrorAt": _time(stats.last_error_at),
    }


def _target(target: Target, status: TargetStatus) -> Json:
    return {
        "target": str(target),
        "cluster": target.cluster,
        "endpoints": [str(endpoint) for endpoint in status.endpoints],
        "transport": status.transport,
        "why": status.why,
        "problem": status.problem and str(status.problem),
    }


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
