"""How the sidecar fits into one pod: whether it can run there, its resources, and its side effects."""

from collections.abc import Iterator, Mapping
from typing import Any

from forward.manifests import container
from forward.manifests.bundle import Bundle
from forward.manifests.objects import dig
from forward.manifests.workload import Workload
from forward.model.errors import ConfigError
from forward.model.spec import parse_quantity


def obstacle(workload: Workload, bundle: Bundle) -> str | None:
    """Return the reason why the sidecar cannot run in this pod, or None if it can."""
    pod = workload.pod
    if "windows" in (dig(pod, "os", "name"), dig(pod, "nodeSelector", "kubernetes.io/os")):
        return "it runs on Windows, and the sidecar on Linux"
    if workload.is_on("hostNetwork") and (port := min(bundle.ports)) < container.FIRST_OPEN_PORT:
        return f"port {port} needs a sysctl, which a pod with hostNetwork cannot have"
    return None


def check_ports(workload: Workload, bundle: Bundle) -> None:
    """Raise `ConfigError` if the app declares a TCP port that the sidecar also listens on.

    The sidecar starts first, so the app would fail to bind that port on all addresses.
    """
    for each in workload.own_containers:
        for declared in workload.listed(each, "ports"):
            port = declared.get("containerPort")
            if declared.get("protocol") in (None, "TCP") and isinstance(port, int) and port in bundle.ports:
                raise workload.error(
                    f"its container {each.get('name')} uses port {port}, {bundle.ports[port]}"
                )


def advice(bundle: Bundle) -> Iterator[str]:
    """Yield the warnings that apply to every pod with this config."""
    if ports := sorted({forward.listen.port for forward in bundle.config.forwards if forward.hostnames}):
        yield (
            "hostnames are written into the pod, so a new name needs a new pod; and an app that itself "
            f"listens on all addresses cannot have port {', '.join(map(str, ports))}"
        )


def side_effects(workload: Workload, bundle: Bundle) -> Iterator[str]:
    if workload.is_on("hostNetwork"):
        ports = ", ".join(map(str, sorted(bundle.ports)))
        yield (
            f"with hostNetwork the sidecar takes the node's ports {ports}; "
            "all on the node can use the forwards, and no second such pod can run there"
        )
    for key in filter(workload.is_on, ("shareProcessNamespace", "hostPID")):
        yield f"with {key} the app sees the sidecar's process, and may be able to read its credentials"


def resources(workload: Workload, bundle: Bundle, chosen: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
    """Return the sidecar's resource requests and limits.

    The user's `chosen` amounts override those of a previously injected sidecar, which override the defaults.
    The sidecar gets a limit for each resource that the app limits, because a ResourceQuota on limits rejects
    a pod unless every container has one. Raises `ConfigError` if a chosen request is above its limit.
    """
    result = dict(_resources(workload.earlier_sidecar) or {"requests": container.REQUESTS})
    requests, limits = (_amounts(result, key) | dict(chosen.get(key, {})) for key in ("requests", "limits"))
    limited = {name for each in workload.own_containers for name in _amounts(_resources(each), "limits")}
    for name, amount in container.default_limits(bundle.config).items():
        if name in limited:
            limits.setdefault(name, max(amount, requests.get(name, "0"), key=parse_quantity))
    for name in requests.keys() & limits.keys():
        if parse_quantity(requests[name]) > parse_quantity(limits[name]):
            if name in chosen.get("requests", {}):
                raise ConfigError(
                    f"the sidecar's request of {name} is above its limit, {limits[name]}", cure="set --limits"
                )
            requests[name] = limits[name]
    return result | {key: some for key, some in {"requests": requests, "limits": limits}.items() if some}


def effects_of_resources(workload: Workload, resources: Mapping[str, Any]) -> Iterator[str]:
    if workload.pod.get("resources"):
        yield "the sidecar counts against the pod's own resources; leave room for it there"
    elif all(map(_is_guaranteed, map(_resources, workload.own_containers))) and not _is_guaranteed(resources):
        yield "its QoS class falls from Guaranteed to Burstable, unless --requests and --limits are equal"


def _is_guaranteed(resources: Mapping[str, Any]) -> bool:
    limits = _amounts(resources, "limits")
    requests = limits | _amounts(resources, "requests")
    return all(
        name in limits and parse_quantity(requests[name]) == parse_quantity(limits[name])
        for name in ("cpu", "memory")
    )


def _resources(of_container: Any) -> dict[str, Any]:
    found = dig(of_container, "resources")
    return found if isinstance(found, dict) else {}


def _amounts(resources: Mapping[str, Any], key: str) -> dict[str, Any]:
    amounts = resources.get(key)
    return {name: amount for name, amount in amounts.items() if amount} if isinstance(amounts, dict) else {}
