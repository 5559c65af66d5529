"""Trims objects to the fields that we use. A whole pod takes some 20 KB, and there may be thousands."""

from forward.kube.queries import Object

_METADATA = (
    "name",
    "namespace",
    "uid",
    "resourceVersion",
    "labels",
    "creationTimestamp",
    "deletionTimestamp",
)
_SPEC = (
    *("selector", "ports", "type", "externalName", "clusterIP", "ipFamilies", "publishNotReadyAddresses"),
    *("sessionAffinity", "sessionAffinityConfig", "hostNetwork", "hostname", "subdomain"),
    *("internalTrafficPolicy", "nodeName"),
)


def trim(item: Object) -> Object:
    """Keep only what the resolvers read. A pod's containers and conditions are summarised in new keys."""
    spec, status = item.get("spec") or {}, item.get("status") or {}
    trimmed = _only(item, "endpoints", "ports", "addressType")
    trimmed["metadata"] = _only(item["metadata"], *_METADATA)
    trimmed["spec"] = _only(spec, *_SPEC)
    trimmed["status"] = _only(status, "phase", "podIP", "addresses", "daemonEndpoints")
    if "containers" in spec:
        _sum_up_pod(item, trimmed)
    return trimmed


def _sum_up_pod(pod: Object, trimmed: Object) -> None:
    spec, status = pod["spec"], pod.get("status") or {}
    init_containers = spec.get("initContainers") or ()
    sidecars = [each for each in init_containers if each.get("restartPolicy") == "Always"]
    ready: Object = next((each for each in status.get("conditions") or () if each.get("type") == "Ready"), {})
    trimmed["metadata"]["ownerReferences"] = [
        _only(owner, "kind", "name") for owner in pod["metadata"].get("ownerReferences") or ()
    ]
    trimmed["spec"] |= {
        "ports": _ports([*spec["containers"], *sidecars]),
        "initPorts": _ports([each for each in init_containers if each not in sidecars]),
    }
    trimmed["status"] |= {
        "ready": ready.get("status") == "True",
        "readySince": ready.get("lastTransitionTime") if ready.get("status") == "True" else None,
        "ips": tuple(entry["ip"] for entry in status.get("podIPs") or ()),
        "restarts": (
            _most_restarts(spec["containers"], status.get("containerStatuses")),
            _most_restarts(sidecars, status.get("initContainerStatuses")),
        ),
    }


def _ports(containers: list[Object]) -> tuple[Object, ...]:
    return tuple(port for container in containers for port in container.get("ports") or ())


def _most_restarts(containers: list[Object], statuses: list[Object] | None) -> int:
    names = {container.get("name") for container in containers}
    return max(
        (each.get("restartCount", 0) for each in statuses or () if each.get("name") in names), default=0
    )


def _only(mapping: Object, *keys: str) -> Object:
    return {key: mapping[key] for key in keys if mapping.get(key) is not None}
