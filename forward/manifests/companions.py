"""The objects that go with an injected sidecar: its ConfigMap, service account, Roles and bindings."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from forward.kube.rights import EVERYWHERE, Right
from forward.manifests.objects import dig
from forward.manifests.rbac import role_rules
from forward.manifests.workload import Workload
from forward.model.errors import ConfigError

LABEL, MANAGER = "app.kubernetes.io/managed-by", "forward-inject"

Identity = tuple[str, str, str]

_RBAC = "rbac.authorization.k8s.io"
_HELM_WEIGHT = "helm.sh/hook-weight"
_HOOKS = ("helm.sh/hook", "argocd.argoproj.io/hook", "argocd.argoproj.io/sync-wave")
# The annotations by which Helm and Argo CD decide when to delete a hook's objects. Each maps to the policy
# that deletes the previous run's object just before the hook runs again.
_DELETE_POLICIES = {
    "helm.sh/hook-delete-policy": "before-hook-creation",
    "argocd.argoproj.io/hook-delete-policy": "BeforeHookCreation",
}


def config_map(name: str, namespace: str | None, data: Mapping[str, str]) -> dict[str, Any]:
    return _object("v1", "ConfigMap", name, namespace, data=dict(data))


def service_account(name: str, namespace: str | None) -> dict[str, Any]:
    return _object("v1", "ServiceAccount", name, namespace)


def grants(
    name: str, namespace: str | None, account: str, rights: Iterable[Right], home: str | None
) -> list[dict[str, Any]]:
    """Build the Roles and RoleBindings that grant the RBAC permissions `rights` to the service `account`.

    Each namespace gets one pair, and cluster-wide permissions get a ClusterRole and its binding. `namespace`
    is the namespace written in the workload's manifest, if any. `home` is the namespace in which the workload
    will run, and is needed only if some permissions are outside that namespace.
    """
    by_namespace: dict[str, list[Right]] = {}
    for right in rights:
        by_namespace.setdefault("" if right.namespace == namespace else right.namespace or "", []).append(
            right
        )
    objects = []
    for where, some in sorted(by_namespace.items()):
        kind = "ClusterRole" if where == EVERYWHERE else "Role"
        # Outside the workload's namespace, a Role's name ends in `.{home}`. Otherwise two workloads with the
        # same name in different namespaces would overwrite each other's Role.
        title, subject_namespace = (f"{name}.{home}", home) if where else (name, namespace)
        place = None if where == EVERYWHERE else where or namespace
        subject = {"kind": "ServiceAccount", "name": account} | _in(subject_namespace)
        role = {"apiGroup": _RBAC, "kind": kind, "name": title}
        objects += [
            _object(f"{_RBAC}/v1", kind, title, place, rules=role_rules(some)),
            _object(f"{_RBAC}/v1", f"{kind}Binding", title, place, roleRef=role, subjects=[subject]),
        ]
    return objects


def follow_hooks(objects: Iterable[dict[str, Any]], workload: Workload) -> None:
    """Copy the workload's Helm and Argo CD hook annotations to `objects`, so that they are created in time.

    Otherwise a pre-install Job, for example, would start before its sidecar's ConfigMap exists.
    """
    given = {key: dig(workload.annotations, key) for key in (*_HOOKS, *_DELETE_POLICIES, _HELM_WEIGHT)}
    annotations = {key: str(value) for key, value in given.items() if value is not None}
    for key, policy in _DELETE_POLICIES.items():
        # A failed run leaves our objects behind. Without this policy, the next run could not create them.
        if key in annotations and policy not in annotations[key]:
            annotations[key] += f",{policy}"
    if "helm.sh/hook" in annotations:
        # Helm creates hooks of equal weight in the order of their names, and waits for each Job to finish. So
        # our objects need a lower weight, or Helm could wait for a Job that lacks its ConfigMap. Helm reads a
        # weight that is not a number as 0.
        weight = annotations.get(_HELM_WEIGHT, "")
        annotations[_HELM_WEIGHT] = str(int(weight) - 1 if re.fullmatch(r"[-+]?[0-9]{1,18}", weight) else -1)
    for each in objects if annotations else ():
        each["metadata"]["annotations"] = annotations


def identity(item: Any) -> Identity:
    """Return an object's kind, name and namespace. A missing part is returned as the string `None`."""
    return str(dig(item, "kind")), str(dig(item, "metadata", "name")), str(dig(item, "metadata", "namespace"))


def outdated(present: Mapping[Identity, Any], made: Iterable[dict[str, Any]]) -> Callable[[Any], bool]:
    """Return a predicate that matches the objects that an earlier injection made for the same workloads.

    `present` holds the objects in the input, and `made` holds the new objects of this injection. Raises
    `ConfigError` if one of the user's own objects has the same kind, name and namespace as a new object.
    """
    identities = [identity(each) for each in made]
    for each in identities:
        if each in present and not _is_ours(present[each]):
            raise ConfigError(f"the sidecar needs the name of {each[0]}/{each[1]}", cure="rename that")
    owners = {(name, namespace) for kind, name, namespace in identities if kind == "ConfigMap"}

    def is_outdated(item: Any) -> bool:
        _, name, namespace = identity(item)
        base, _, home = name.rpartition(".")
        return _is_ours(item) and not owners.isdisjoint({(name, namespace), (base, home), (base, "None")})

    return is_outdated


def _is_ours(item: Any) -> bool:
    return bool(dig(item, "metadata", "labels", LABEL) == MANAGER)


def _object(api_version: str, kind: str, name: str, namespace: str | None, **body: object) -> dict[str, Any]:
    metadata = {"name": name, **_in(namespace), "labels": {LABEL: MANAGER}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def _in(namespace: str | None) -> dict[str, str]:
    return {"namespace": str(namespace)} if namespace else {}
