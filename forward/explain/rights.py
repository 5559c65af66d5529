"""Checks the RBAC permissions ("rights") that each transport needs, and builds a Role that grants them."""

from collections.abc import Sequence
from dataclasses import replace

import trio

from forward.explain.report import Permission
from forward.kube.client import ApiClient
from forward.kube.queries import Object
from forward.kube.review import is_allowed
from forward.kube.rights import EVERYWHERE, Right
from forward.manifests.rbac import role_rules, target_rights
from forward.model.target import Target, with_transport
from forward.transports.relay.temporary.pods import RIGHTS

# The name under which a temporary relay is listed among the transports. A temporary relay has its own entry
# because it needs different RBAC permissions from an installed relay, such as creating Jobs.
TEMPORARY = "--temporary-relay"


async def review(
    api: ApiClient, target: Target, protocol: str, ways: Sequence[str], relay: str | None
) -> list[Permission]:
    """Find the RBAC permissions that `ways` need, and ask the apiserver whether the user has each.

    Each item of `ways` is a transport's name, or `TEMPORARY`. `relay` is the relay's namespace.
    """
    permissions: dict[Right, Permission] = {}
    for way in ways:
        for right in _rights(target, protocol, way, relay):
            resource = f"{right.resource}.{right.group}" if right.group else right.resource
            permission = Permission(resource, right.name, [], namespace=_elsewhere(right, target))
            permissions.setdefault(right, permission).transports.append(way)
    async with trio.open_nursery() as nursery:
        for right, permission in permissions.items():
            nursery.start_soon(_ask, api, right, permission)
    return list(permissions.values())


def smallest_roles(target: Target, protocol: str, way: str, relay: str | None) -> list[Object]:
    """Build a Role for each namespace in which permissions are needed, and a ClusterRole for the rest.

    A single ClusterRole would grant too much. For example, access to one Secret would become access to the
    Secret of that name in every namespace.
    """
    rights = _rights(target, protocol, way, relay)
    name = f"forward-{target.name or target.kind}"[:253].rstrip("-.")
    roles = []
    if wide := [right for right in rights if right.namespace == EVERYWHERE]:
        roles.append(_role("ClusterRole", name, None, wide))
    if own := [right for right in rights if right.namespace == target.namespace]:
        roles.append(_role("Role", name, target.namespace, own))
    if others := [right for right in rights if _elsewhere(right, target)]:
        roles.append(_role("Role", "forward-relay-user", relay, others))
    return roles or [_role("Role", name, target.namespace, [])]


def _rights(target: Target, protocol: str, way: str, relay: str | None) -> list[Right]:
    if way != TEMPORARY:
        return target_rights(with_transport(target, way), protocol, relay)
    lookups = target_rights(replace(target, transport="relay"), protocol)
    return lookups + [replace(right, namespace=relay) for right in RIGHTS]


def _role(kind: str, name: str, namespace: str | None, rights: list[Right]) -> Object:
    return {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": kind,
        "metadata": {"name": name} | ({"namespace": namespace} if namespace else {}),
        "rules": role_rules(rights),
    }


def _elsewhere(right: Right, target: Target) -> str | None:
    return None if right.namespace in (target.namespace, EVERYWHERE) else right.namespace


async def _ask(api: ApiClient, right: Right, permission: Permission) -> None:
    for index, verb in enumerate(right.verbs):
        if (is_held := await is_allowed(api, right, verb)) is None:
            permission.unknown += right.verbs[index:]
            return
        (permission.held if is_held else permission.missing).append(verb)
