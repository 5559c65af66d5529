"""Add the sidecar, its ConfigMap and its rights to every workload in a file of manifests."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forward.errors import ConfigError
from forward.kube.rights import EVERYWHERE, Right
from forward.manifests import companions, container
from forward.manifests.bundle import Bundle
from forward.manifests.documents import join_documents, new_document, split_documents, styled
from forward.manifests.rbac import forward_rights, ingress_rights
from forward.manifests.workload import OPT_OUT, WORKLOADS, Workload, dig, is_workload

# Any other document passes through unread, however large or odd it is.
_WORTH_READING = re.compile(rf"""\bkind["']?\s*:\s*["']?({"|".join(WORKLOADS)}|\w*List)\b|-forward\b""")


@dataclass(frozen=True, kw_only=True)
class Injection:
    bundle: Bundle
    image: str
    default_namespace: Callable[[], str]
    """Where a workload that names no namespace will be applied. Asked only if rights reach beyond it."""
    env: Sequence[Mapping[str, str]] = ()
    secrets: Sequence[tuple[str, str]] = ()
    """Secrets to mount, each with its folder."""
    rbac: bool = True
    allow_nodes: bool = False


def inject_sidecar(text: str, source: str, injection: Injection) -> str:
    """Return the manifests with the sidecar added. What an earlier injection added is replaced."""
    documents = split_documents(text, source)
    values: list[Any] = [each.load() if _WORTH_READING.search(each.text) else None for each in documents]
    before = [repr(value) for value in values]
    items = [item for value in values for item in _items(value)]
    made = {id(item): _inject_into(Workload(item), injection) for item in items if is_workload(item)}
    if not made:
        raise ConfigError(f"{source} holds no {', '.join(WORKLOADS)} without the annotation {OPT_OUT}: false")
    is_outdated = _outdated(items, [each for objects in made.values() for each in objects])

    def renewed(old: list[Any]) -> list[Any]:
        return [
            new for item in old if not is_outdated(item) for new in (*styled(made.get(id(item), [])), item)
        ]

    texts: list[str] = []
    for document, value, original in zip(documents, values, before, strict=True):
        if _is_list(value):
            _replace_items(value["items"], renewed(value["items"]))
        elif is_outdated(value):
            continue
        elif document.is_json and len(documents) == 1:
            value = {"apiVersion": "v1", "kind": "List", "items": renewed([value])}
        else:
            texts += map(new_document, made.get(id(value), []))
        texts.append(document.text if repr(value) == original else document.dump(value))
    return join_documents(texts)


def _inject_into(workload: Workload, injection: Injection) -> list[dict[str, Any]]:
    """Change the workload, and return the objects that go with it."""
    bundle, name, namespace = injection.bundle, workload.companion_name, workload.namespace
    workload.check_ports(bundle)
    rights = _rights(injection)
    paths = {_config_map_key(path, index): path for index, path in enumerate(bundle.files)}
    objects = [companions.config_map(name, namespace, {key: bundle.files[paths[key]] for key in paths})]
    if rights and injection.rbac and workload.account == "default":
        workload.account = name
    if workload.account == name:
        objects.append(companions.service_account(name, namespace))
    if injection.rbac:
        reaches_out = any(right.namespace for right in rights)
        home = namespace or (injection.default_namespace() if reaches_out else None)
        objects += companions.grants(name, namespace, workload.account, rights, home)

    volumes, mounts = container.sidecar_volumes(name, paths, injection.secrets, with_token=bool(rights))
    for path in bundle.outside_paths:
        if not any(path.is_relative_to(mount["mountPath"]) for mount in mounts):
            mounts.append(workload.mount_holding(path))
    workload.add(
        container.sidecar_container(injection.image, bundle.admin_port, injection.env, mounts), volumes
    )
    return objects


def _rights(injection: Injection) -> list[Right]:
    config = injection.bundle.config
    rights = ingress_rights(config.ingress) if config.ingress else []
    for forward in config.forwards:
        needed = forward_rights(forward)
        rights += needed
        for right in needed if injection.rbac else ():
            if right.namespace == EVERYWHERE and right.name is None:
                raise ConfigError(
                    f"the forward {forward.name} needs {right.resource} in the whole cluster; name its node "
                    "or set allowNamespaces, or grant the rights yourself and pass --no-rbac"
                )
            if right.namespace == EVERYWHERE and not injection.allow_nodes:
                raise ConfigError(
                    f"the forward {forward.name} reaches a node, and nodes/proxy amounts to running commands "
                    "there; pass --allow-nodes to grant it"
                )
    return rights


def _config_map_key(path: str, index: int) -> str:
    return path if re.fullmatch(r"[-\w][-\w.]{0,252}", path, re.ASCII) else f"file-{index}"


def _outdated(items: list[Any], made: list[dict[str, Any]]) -> Callable[[Any], bool]:
    """Return a test for what an earlier injection made for the same workloads."""

    def identity(item: Any) -> tuple[str, ...]:
        return (str(dig(item, "kind")), *(str(dig(item, "metadata", key)) for key in ("name", "namespace")))

    def is_ours(item: Any) -> bool:
        return bool(dig(item, "metadata", "labels", companions.LABEL) == companions.MANAGER)

    identities = {identity(each) for each in made}
    for item in items:
        if identity(item) in identities and not is_ours(item):
            raise ConfigError(f"the sidecar needs the name of {'/'.join(identity(item)[:2])}; rename that")
    owners = {(name, namespace) for kind, name, namespace in identities if kind == "ConfigMap"}

    def is_outdated(item: Any) -> bool:
        _, name, namespace = identity(item)
        base, _, home = name.rpartition(".")
        return is_ours(item) and not owners.isdisjoint({(name, namespace), (base, home), (base, "None")})

    return is_outdated


def _is_list(value: Any) -> bool:
    return str(dig(value, "kind")).endswith("List") and isinstance(dig(value, "items"), list)


def _items(value: Any) -> list[Any]:
    return list(value["items"]) if _is_list(value) else [value]


def _replace_items(items: list[Any], wanted: list[Any]) -> None:
    """In place and with the fewest changes, since the list holds the comments on its items."""
    for index in reversed(range(len(items))):
        if items[index] not in wanted:
            del items[index]
    for index, item in enumerate(wanted):
        if items[index : index + 1] != [item]:
            if item in items[index:]:
                del items[index + items[index:].index(item)]
            items.insert(index, item)
