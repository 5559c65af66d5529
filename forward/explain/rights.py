"""Which rights each transport uses, whether the user holds them, and a Role that grants them."""

from collections.abc import Sequence
from dataclasses import replace

import trio

from forward.explain.report import Permission
from forward.kube.client import ApiClient, Object
from forward.kube.review import is_allowed
from forward.kube.rights import EVERYWHERE, Right
from forward.manifests.rbac import role_rules, target_rights
from forward.model.target import Target


async def review(
    api: ApiClient, target: Target, protocol: str, transports: Sequence[str]
) -> list[Permission]:
    permissions: dict[Right, Permission] = {}
    for transport in transports:
        for right in target_rights(
            replace(target, transport=transport), protocol, api.credentials.spec.relay
        ):
            resource = f"{right.resource}.{right.group}" if right.group else right.resource
            permission = Permission(resource, right.name, [], namespace=_elsewhere(right, target))
            permissions.setdefault(right, permission).transports.append(transport)
    async with trio.open_nursery() as nursery:
        for right, permission in permissions.items():
            nursery.start_soon(_ask, api, right, permission)
    return list(permissions.values())


def smallest_roles(target: Target, protocol: str, transport: str, relay: str | None) -> list[Object]:
    """One for each place where rights are needed. A ClusterRole would grant a Secret in every namespace."""
    rights = target_rights(replace(target, transport=transport), protocol, relay)
    name = f"forward-{target.name or target.kind}"[:253].rstrip("-.")
    roles = []
    if wide := [right for right in rights if right.namespace == EVERYWHERE]:
        roles.append(_role("ClusterRole", name, None, wide))
    if own := [right for right in rights if right.namespace == target.namespace]:
        roles.append(_role("Role", name, target.namespace, own))
    if others := [right for right in rights if _elsewhere(right, target)]:
        roles.append(_role("Role", "forward-relay-user", relay, others))
    return roles or [_role("Role", name, target.namespace, [])]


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
