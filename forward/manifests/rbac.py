"""The smallest rights that forwards need. The chart's `_rbac.tpl` follows the same rules."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from forward.spec import ForwardSpec, IngressSpec
from forward.target import KINDS, Target

LOOKUP = ("list", "watch")
PROXY = ("get", "create", "update", "patch", "delete")
"""The apiserver authorizes a proxied request by its HTTP method."""

EVERYWHERE = "*"
"""In place of a namespace: it takes a ClusterRole."""


@dataclass(frozen=True)
class Right:
    group: str
    resource: str
    verbs: tuple[str, ...]
    name: str | None = None
    """None for every object."""
    namespace: str | None = None
    """None for the caller's own namespace."""


def target_rights(target: Target, protocol: str) -> list[Right]:
    """What it takes to reach `target` by its transport."""
    if target.kind == "url":
        return []
    transports = _transports(target, protocol)
    namespace = EVERYWHERE if target.kind == "node" else target.namespace
    rights = [] if transports == {"proxy"} and _is_fully_named(target) else _lookups(target, transports)
    if "portforward" in transports:
        rights.append(
            Right("", "pods/portforward", ("create",), target.name if target.kind == "pod" else None)
        )
    if "proxy" in transports:
        kind = target.kind if target.kind in ("service", "node") else "pod"
        rights.append(Right("", f"{kind}s/proxy", PROXY, _proxy_id(target)))
    return [Right(each.group, each.resource, each.verbs, each.name, namespace) for each in rights]


def forward_rights(forward: ForwardSpec) -> list[Right]:
    """What a forward needs in the default cluster. Other clusters come with credentials of their own."""
    if forward.protocol == "gateway":
        return _gateway_rights(forward)
    local = [target for target in forward.targets if target.cluster is None]
    return [right for target in local for right in target_rights(target, forward.protocol)]


def ingress_rights(ingress: IngressSpec) -> list[Right]:
    """What it takes to keep the Ingress. A new object has no name yet for RBAC to check."""
    kept = ("get", "list", "watch", "update", "delete")
    return [
        Right("networking.k8s.io", "ingresses", ("create",), None, ingress.namespace),
        Right("networking.k8s.io", "ingresses", kept, ingress.name, ingress.namespace),
    ]


def role_rules(rights: Iterable[Right]) -> list[dict[str, Any]]:
    """The `rules` of one Role that grants these rights, whatever their namespace."""
    names: dict[tuple[str, str, tuple[str, ...]], set[str | None]] = {}
    for right in rights:
        names.setdefault((right.group, right.resource, right.verbs), set()).add(right.name)
    return [
        {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}
        | ({} if None in some else {"resourceNames": sorted(map(str, some))})
        for (group, resource, verbs), some in sorted(names.items())
    ]


def _transports(target: Target, protocol: str) -> set[str]:
    if target.transport != "auto":
        return {target.transport}
    if target.kind == "node":
        return {"proxy"}
    # `auto` never sends a target that is to be verified through the apiserver's proxy, which does not verify.
    return {"portforward", "proxy"} if protocol == "http" and not target.tls else {"portforward"}


def _is_fully_named(target: Target) -> bool:
    """Whether the proxy's URL can be written without a lookup."""
    ports: dict[str, bool] = {
        "service": target.port is not None,
        "pod": isinstance(target.port, int),
        "node": True,
    }
    return target.name is not None and ports.get(target.kind, False)


def _lookups(target: Target, transports: set[str]) -> list[Right]:
    rights = [Right(KINDS[target.kind][0], f"{target.kind}s", LOOKUP, target.name)]
    if target.kind == "service" and transports != {"proxy"}:
        rights.append(Right("discovery.k8s.io", "endpointslices", LOOKUP))
    if target.kind not in ("service", "pod", "node"):
        rights.append(Right("", "pods", LOOKUP))
    return rights


def _proxy_id(target: Target) -> str | None:
    """RBAC takes the URL's whole `scheme:name:port` segment for the object's name."""
    if not _is_fully_named(target):
        return None
    if target.scheme == "https":
        return f"https:{target.name}:{target.port or ''}"
    return f"{target.name}:{target.port}" if target.port else target.name


def _gateway_rights(forward: ForwardSpec) -> list[Right]:
    needs: dict[str, tuple[str, ...]] = {"services": LOOKUP, "pods": LOOKUP}
    transport = str(forward.options.get("transport")).lower()
    allows_nodes = str(forward.options.get("allowNodes")).lower() in ("true", "yes", "on")
    if transport != "proxy":
        needs["pods/portforward"] = ("create",)
    if transport != "portforward":
        needs["pods/proxy"] = PROXY
        if allows_nodes:  # with no pod to rule out, the apiserver picks one
            needs["services/proxy"] = PROXY
    rights = [
        Right("", resource, verbs, None, str(namespace))
        for namespace in forward.options.get("allowNamespaces") or [EVERYWHERE]
        for resource, verbs in needs.items()
    ]
    if allows_nodes:
        rights.append(Right("", "nodes/proxy", PROXY, None, EVERYWHERE))
    return rights
