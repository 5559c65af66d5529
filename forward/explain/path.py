"""Follows a target's name or labels to the matching objects, their ports and their pods, ready or not."""

from contextlib import closing, suppress

from forward.explain.report import Match, Path, Pod
from forward.kube.client import ApiClient
from forward.kube.queries import Object, Query, collection
from forward.kube.watch import Watch
from forward.model.errors import ForwardError, NotFound
from forward.model.target import Target
from forward.resolve.lookups import pod_selector
from forward.resolve.pods import owned_pods
from forward.resolve.ports import find_port, number_of

# The most matching objects whose pods are listed. A selector can match thousands of objects, and each costs a
# request.
MAX_MATCHES = 10


async def follow(api: ApiClient, target: Target, path: Path) -> None:
    """Look the target up, and record the matching objects or the error in `path`.

    `path` is filled step by step, so a caller that times out keeps what was already found.
    """
    if target.kind == "host":
        return
    try:
        found = await _list(
            api, Query(collection(target.kind, target.namespace), target.name, target.selector)
        )
    except ForwardError as error:
        path.error = str(error)
        return
    if not found:
        path.error = f"no {target.kind} matches"
    elif target.kind == "pod":
        pods = [_pod(pod, target.port) for pod in found]
        path.matches.append(Match("pod", target.name or "", selector=target.selector, pods=pods))
    else:
        for item in found[:MAX_MATCHES]:
            namespace = item["metadata"]["namespace"] if target.all_namespaces else None
            path.matches.append(match := Match(target.kind, item["metadata"]["name"], namespace=namespace))
            if target.kind != "node":
                await _fill(api, target, item, match)
        if len(found) > MAX_MATCHES:
            path.error = f"{len(found) - MAX_MATCHES} more match, and are not shown"


async def _fill(api: ApiClient, target: Target, owner: Object, match: Match) -> None:
    wanted = target.port
    if owner["spec"].get("type") == "ExternalName":
        match.error = f"it is an alias of {owner['spec'].get('externalName')}"
        return
    if target.kind == "service":
        ports = owner["spec"].get("ports") or ()
        match.ports = [_describe_port(port) for port in ports]
        try:
            port = find_port(match.name, ports, wanted)
            wanted = port.get("targetPort") or port["port"]
        except NotFound:
            wanted = wanted if owner["spec"].get("clusterIP") == "None" else None
    try:
        match.selector = pod_selector(target, owner)
        pods = await _list(
            api, Query(collection("pod", owner["metadata"].get("namespace")), labels=match.selector)
        )
    except ForwardError as error:
        match.error = str(error)
    else:
        match.pods = [_pod(pod, wanted) for pod in owned_pods(match.kind, match.name, pods)]


async def _list(api: ApiClient, query: Query) -> list[Object]:
    # Use a `Watch`, because unlike a plain list it also works for a user who may only `get` a named object.
    with closing(Watch(api, query)) as watch:
        await watch.changes()
        return list(watch.objects.values())


def _describe_port(port: Object) -> str:
    name = f" ({port['name']})" if port.get("name") else ""
    protocol = "" if port.get("protocol", "TCP") == "TCP" else f"/{port['protocol']}"
    return f"{port['port']}{protocol}{name} -> {port.get('targetPort') or port['port']}"


def _pod(pod: Object, wanted: int | str | None) -> Pod:
    name, spec, status = pod["metadata"]["name"], pod.get("spec") or {}, pod.get("status") or {}
    number = wanted if isinstance(wanted, int) else None
    if isinstance(wanted, str):
        containers = [*spec.get("containers", ()), *spec.get("initContainers", ())]
        with suppress(NotFound):
            declared = [port for container in containers for port in container.get("ports") or ()]
            number = number_of(find_port(name, declared, wanted))
    state = _state(pod["metadata"], status)
    return Pod(name, state == "ready", state, status.get("podIP"), number)


def _state(metadata: Object, status: Object) -> str:
    conditions = {each.get("type"): each for each in status.get("conditions") or ()}
    if "deletionTimestamp" in metadata:
        return "terminating"
    if conditions.get("Ready", {}).get("status") == "True":
        return "ready"
    if (scheduled := conditions.get("PodScheduled", {})).get("status") == "False":
        return f"not scheduled: {scheduled.get('message') or scheduled.get('reason')}"
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        state = container.get("state") or {}
        stuck = state.get("waiting") or state.get("terminated")
        if stuck and not container.get("ready"):
            return f"container {container.get('name')}: {stuck.get('reason') or 'not running'}"
    phase = status.get("phase", "Pending")
    return "running, but its readiness probe has not passed" if phase == "Running" else str(phase).lower()
