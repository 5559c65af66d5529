"""Works out the fewest RBAC permissions ("rights") that forwards need.

The chart's `_rbac.tpl` must follow the same rules.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from forward.forwarders.registry import needs_of
from forward.kube.rights import EVERYWHERE, Right, is_fully_named, picks_pods
from forward.model.config import Config, IngressSpec
from forward.model.plan import plan
from forward.model.secrets import ANY_CLUSTER
from forward.model.spec import ForwardSpec
from forward.model.target import KINDS, Target
from forward.transports.interface import transport_class

LOOKUP = ("list", "watch")


def target_rights(target: Target, protocol: str, relay: str | None = None) -> list[Right]:
    """Return the rights needed to look `target` up, and to reach it by each transport that may be tried."""
    secret = target.tls and target.tls.secret
    rights = [Right("", "secrets", LOOKUP, secret, target.namespace)] if secret else []
    if target.kind == "url":
        return rights
    planned = plan(target, http=protocol == "http", relay=bool(relay))
    transports = planned.transports or plan(target, http=True).transports
    rights += _lookups(target, picks_pods(target) or any(spec.carries_bytes for spec in transports))
    rights += [right for spec in transports for right in transport_class(spec).rights(target, relay)]
    if target.all_namespaces:
        return [replace(right, namespace=right.namespace or EVERYWHERE) for right in rights]
    return rights


def forward_rights(forward: ForwardSpec, relay: str | None = None) -> list[Right]:
    """Return the rights that a forward needs in the default cluster.

    Other clusters are left out, because they are reached with their own kubeconfigs' credentials.
    """
    needs = needs_of(forward)
    rights = list(needs.rights)
    if forward.tls and forward.tls.secret:
        rights.append(Right("", "secrets", LOOKUP, forward.tls.secret))
    for target in forward.targets:
        if target.cluster is None:
            rights += target_rights(target, forward.protocol, relay)
    for target in needs.targets:
        # We cannot tell whether the forwarder opens streams or sends HTTP requests to this target. So ask for
        # the rights for HTTP, which include the rights for streams.
        for right in target_rights(target, "http", relay) if target.cluster is None else ():
            if right.namespace is None and needs.namespaces:
                rights += [replace(right, namespace=each) for each in needs.namespaces]
            else:
                rights.append(right)
    return list(dict.fromkeys(rights))


def tenants_of(config: Config) -> list[str]:
    """Return the tenants that the forwards use: the clusters that are loaded through `clusterSecrets`.

    The name `*` in the result means that clients may choose any tenant.
    """
    names: set[str | None] = set()
    for forward in config.forwards if config.cluster_secrets else ():
        needs = needs_of(forward)
        names |= {*needs.clusters_with(forward.targets), *needs.optional_clusters}
    return sorted(name for name in names if name and name not in config.clusters)


def tenant_rights(config: Config) -> list[Right]:
    """Return the rights needed to read the Secrets that hold the tenants' kubeconfigs.

    Returns an empty list if the Secrets' namespace contains `{cluster}`. The namespace then differs for each
    tenant, and a single grant would have to cover the Secrets of every namespace.
    """
    if not ((secret := config.cluster_secrets) and secret.has_fixed_namespace):
        return []
    names = [None if tenant == ANY_CLUSTER else secret.of(tenant).name for tenant in tenants_of(config)]
    return [Right("", "secrets", LOOKUP, name, secret.namespace) for name in names]


def ingress_rights(ingress: IngressSpec) -> list[Right]:
    """Return the rights needed to maintain the Ingress.

    `create` is granted for any Ingress in the namespace, because RBAC cannot restrict that verb to one name.
    """
    kept = ("get", "list", "watch", "update", "delete")
    return [
        Right("networking.k8s.io", "ingresses", ("create",), None, ingress.namespace),
        Right("networking.k8s.io", "ingresses", kept, ingress.name, ingress.namespace),
    ]


def role_rules(rights: Iterable[Right]) -> list[dict[str, Any]]:
    """Return the `rules` of a Role that grants these rights. The rights' namespaces are ignored."""
    names: dict[tuple[str, str, tuple[str, ...]], set[str | None]] = {}
    for right in rights:
        names.setdefault((right.group, right.resource, tuple(right.verbs)), set()).add(right.name)
    return [
        {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}
        | ({} if None in some else {"resourceNames": sorted(map(str, some))})
        for (group, resource, verbs), some in sorted(names.items())
    ]


def _lookups(target: Target, needs_pods: bool) -> list[Right]:
    if target.kind == "host" or (is_fully_named(target) and not needs_pods):
        return []
    namespace = EVERYWHERE if target.kind == "node" else target.namespace
    rights = [Right(KINDS[target.kind][0], f"{target.kind}s", LOOKUP, target.name, namespace)]
    if target.kind == "service" and needs_pods:
        rights.append(Right("discovery.k8s.io", "endpointslices", LOOKUP, None, namespace))
    if target.kind not in ("service", "pod", "node"):
        rights.append(Right("", "pods", LOOKUP, None, namespace))
    return rights
