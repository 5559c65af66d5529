"""Which pods a target means, and which of them come first."""

from forward.errors import NoEndpoint
from forward.kube.client import Object
from forward.kube.endpoint import Endpoint, Readiness
from forward.target import Target

_MAX_NAME = 253
_NEVER = "~"  # sorts after every timestamp


def owned_pods(kind: str, name: str, pods: list[Object]) -> list[Object]:
    """Those of the pods that a workload owns. If it owns none, all of them: its selector decides."""
    return [pod for pod in pods if _is_owner(kind, name, pod["metadata"])] or pods


def _is_owner(kind: str, name: str, metadata: Object) -> bool:
    if kind == "deployment":
        # The owner is a ReplicaSet, whose name tells its Deployment. So no right to read it is needed.
        suffix = f"-{(metadata.get('labels') or {}).get('pod-template-hash')}"
        kind, name = "replicaset", name[: _MAX_NAME - len(suffix)] + suffix
    owners = metadata.get("ownerReferences") or ()
    return any((owner["kind"].lower(), owner["name"]) == (kind, name) for owner in owners)


def readiness(*, ready: bool, serving: bool, terminating: bool) -> Readiness | None:
    """From an EndpointSlice's three conditions. None for a pod that is on its way out and serves no more."""
    if terminating:
        return Readiness.TERMINATING if serving else None
    return Readiness.READY if ready else Readiness.UNREADY


def usable(target: Target, endpoints: list[Endpoint]) -> list[Endpoint]:
    """The endpoints that the target may use, once each, the ready ones first."""
    best: dict[tuple[str, int | str | None], Endpoint] = {}
    # A pod is there again for each address family, and for each Service of a pool that selects it.
    for each in sorted(endpoints, key=lambda each: (each.readiness, each.service, ":" in each.address)):
        best.setdefault((each.uid or each.address, each.port), each)
    # Whoever names a pod wants that pod, for as long as it runs.
    if target.include_unready or (target.kind == "pod" and target.name):
        return list(best.values())
    ready = [endpoint for endpoint in best.values() if endpoint.readiness is Readiness.READY]
    if best and not ready:
        running = "1 pod runs but is" if len(best) == 1 else f"{len(best)} pods run but are"
        raise NoEndpoint(
            f"{target} has no ready pod in namespace {target.namespace}: {running} not ready; "
            "--include-unready or includeUnready takes such pods too"
        )
    return ready


def in_kubectl_order(endpoints: list[Endpoint], pods: list[Object]) -> list[Endpoint]:
    """First the one that `kubectl port-forward` would pick. Those whose pod is not given follow, by name."""
    ranks = {pod["metadata"]["name"]: _rank(pod) for pod in pods}
    return sorted(
        endpoints, key=lambda each: (each.readiness, each.name not in ranks, ranks.get(each.name), each.name)
    )


def _rank(pod: Object) -> tuple[object, ...]:
    """kubectl's `ActivePods`, reversed: running, ready, ready for longest, fewest restarts, oldest."""
    status = pod["status"]
    return (
        status.get("phase") != "Running",
        not status["ready"],
        status["readySince"] or _NEVER,
        status["restarts"],
        pod["metadata"].get("creationTimestamp", _NEVER),
    )
