"""Which pods a target means, and which of them come first."""

from collections.abc import Iterator

from forward.kube.endpoint import Endpoint, Readiness
from forward.kube.queries import Object
from forward.model.errors import NoEndpoint
from forward.model.target import Target
from forward.resolve.lookups import View, each_with, matching, name_of, selected_pods
from forward.resolve.ports import find_port, number_of, port_wanted, refuse_udp

_MAX_NAME = 253
_NEVER = "~"  # sorts after every timestamp


def pod_endpoints(target: Target, pods: list[Object]) -> Iterator[Endpoint]:
    is_named = target.kind == "pod" and target.name is not None
    for pod, port in each_with(admitted(target, pods), lambda pod: _pod_port(target, pod)):
        metadata, status = pod["metadata"], pod["status"]
        state = readiness(
            ready=status["ready"],
            serving=status["ready"] or is_named,
            terminating="deletionTimestamp" in metadata,
        )
        if state is not None and status.get("phase") == "Running":
            address = status.get("podIP", "")
            yield Endpoint("pod", name_of(pod), port, str(target.namespace), metadata["uid"], address, state)


def _pod_port(target: Target, pod: Object) -> int:
    owner, ports = f"pod/{name_of(pod)}", (*pod["spec"]["ports"], *pod["spec"]["initPorts"])
    if isinstance(wanted := port_wanted(target, ports), int):
        refuse_udp(owner, ports, wanted)
        return wanted
    return number_of(find_port(owner, ports, wanted))


def admitted(target: Target, pods: list[Object], subdomain: str | None = None) -> list[Object]:
    """If the target names a single pod by its hostname, such as `db-0.db`, keep only that pod.

    As in DNS, a pod's hostname counts for a Service only if the pod's `subdomain` is that Service's name.
    """

    def hostname(pod: Object) -> str | None:
        return pod["spec"].get("hostname") if subdomain in (None, pod["spec"].get("subdomain")) else None

    if target.hostname:
        pods = [pod for pod in pods if target.hostname in (hostname(pod), name_of(pod))]
    return pods


def workload_pods(target: Target, view: View) -> list[Object]:
    return [
        pod
        for workload in matching(target, view)
        for pod in owned_pods(target.kind, name_of(workload), selected_pods(target, workload, view))
    ]


def owned_pods(kind: str, name: str, pods: list[Object]) -> list[Object]:
    """Return the pods that the workload owns. If the workload owns none of `pods`, return them all."""
    return [pod for pod in pods if _is_owner(kind, name, pod["metadata"])] or pods


def _is_owner(kind: str, name: str, metadata: Object) -> bool:
    if kind == "deployment":
        # The pod's owner is a ReplicaSet, which is named after its Deployment. Comparing names means that the
        # user needs no RBAC permission to read ReplicaSets.
        suffix = f"-{(metadata.get('labels') or {}).get('pod-template-hash')}"
        kind, name = "replicaset", name[: _MAX_NAME - len(suffix)] + suffix
    owners = metadata.get("ownerReferences") or ()
    return any((owner["kind"].lower(), owner["name"]) == (kind, name) for owner in owners)


def readiness(*, ready: bool, serving: bool, terminating: bool) -> Readiness | None:
    """Combine an EndpointSlice's three conditions. None means terminating and no longer serving."""
    if terminating:
        return Readiness.TERMINATING if serving else None
    return Readiness.READY if ready else Readiness.UNREADY


def usable(target: Target, endpoints: list[Endpoint]) -> list[Endpoint]:
    """Return the endpoints that the target may use, without duplicates and with the ready ones first.

    Raises `NoEndpoint` if pods are running but all of them are excluded for being unready.
    """
    best: dict[tuple[str, int | str | None], Endpoint] = {}
    # A pod is listed once for each matching Service and each address family. We keep its first address.
    for each in sorted(endpoints, key=lambda each: (each.readiness, each.service)):
        best.setdefault((each.uid or each.address, each.port), each)
    # A pod that is named explicitly is used for as long as it runs, ready or not.
    if target.include_unready or (target.kind == "pod" and target.name):
        return list(best.values())
    # As kube-proxy does, turn to the pods that are draining only if none is ready.
    for state in (Readiness.READY, Readiness.TERMINATING):
        if found := [endpoint for endpoint in best.values() if endpoint.readiness is state]:
            return found
    if best:
        running = "1 pod runs but is" if len(best) == 1 else f"{len(best)} pods run but are"
        raise NoEndpoint(
            f"{target} has no ready pod in namespace {target.namespace}: {running} not ready; "
            "--include-unready or includeUnready takes such pods too"
        )
    return []


def in_kubectl_order(endpoints: list[Endpoint], pods: list[Object]) -> list[Endpoint]:
    """Sort so that the pod which `kubectl port-forward` would pick comes first.

    Endpoints that are missing from `pods` come last, in order of name.
    """
    ranks = {pod["metadata"]["name"]: _rank(pod) for pod in pods}
    return sorted(
        endpoints, key=lambda each: (each.readiness, each.name not in ranks, ranks.get(each.name), each.name)
    )


def _rank(pod: Object) -> tuple[object, ...]:
    """A sort key that follows kubectl's `ActivePods` order, reversed.

    Running pods come first, then ready pods. Among equals, the pod that has been ready for longest wins, then
    the pod with the fewest restarts, and then the oldest pod.
    """
    status = pod["status"]
    return (
        status.get("phase") != "Running",
        not status["ready"],
        status["readySince"] or _NEVER,
        status["restarts"],
        pod["metadata"].get("creationTimestamp", _NEVER),
    )
