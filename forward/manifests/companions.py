"""The objects that go with an injected sidecar: its ConfigMap, service account, Roles and bindings."""

from collections.abc import Iterable, Mapping
from typing import Any

from forward.kube.rights import EVERYWHERE, Right
from forward.manifests.rbac import role_rules

LABEL, MANAGER = "app.kubernetes.io/managed-by", "forward-inject"

_RBAC = "rbac.authorization.k8s.io"


def config_map(name: str, namespace: str | None, data: Mapping[str, str]) -> dict[str, Any]:
    return _object("v1", "ConfigMap", name, namespace, data=dict(data))


def service_account(name: str, namespace: str | None) -> dict[str, Any]:
    return _object("v1", "ServiceAccount", name, namespace)


def grants(
    name: str, namespace: str | None, account: str, rights: Iterable[Right], home: str | None
) -> list[dict[str, Any]]:
    """A Role and its binding for each namespace that the rights are in.

    `namespace` is the workload's as it is written. `home` is where it will be, if rights reach beyond it.
    """
    by_namespace: dict[str, list[Right]] = {}
    for right in rights:
        by_namespace.setdefault("" if right.namespace == namespace else right.namespace or "", []).append(
            right
        )
    objects = []
    for where, some in sorted(by_namespace.items()):
        kind = "ClusterRole" if where == EVERYWHERE else "Role"
        # The suffix keeps apart workloads of one name in several namespaces.
        title, subject_namespace = (f"{name}.{home}", home) if where else (name, namespace)
        place = None if where == EVERYWHERE else where or namespace
        subject = {"kind": "ServiceAccount", "name": account} | _in(subject_namespace)
        role = {"apiGroup": _RBAC, "kind": kind, "name": title}
        objects += [
            _object(f"{_RBAC}/v1", kind, title, place, rules=role_rules(some)),
            _object(f"{_RBAC}/v1", f"{kind}Binding", title, place, roleRef=role, subjects=[subject]),
        ]
    return objects


def _object(api_version: str, kind: str, name: str, namespace: str | None, **body: object) -> dict[str, Any]:
    metadata = {"name": name, **_in(namespace), "labels": {LABEL: MANAGER}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def _in(namespace: str | None) -> dict[str, str]:
    return {"namespace": str(namespace)} if namespace else {}
