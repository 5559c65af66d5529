"""Adds the sidecar, its ConfigMap and its RBAC objects to every workload in a file of manifests."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forward.forwarders.registry import is_built_in, is_installed
from forward.kube.rights import EVERYWHERE, Right
from forward.manifests import companions, container, fit
from forward.manifests.bundle import Bundle
from forward.manifests.documents import Document, join_documents, split_documents
from forward.manifests.objects import dig, is_list, objects_in, set_namespace
from forward.manifests.rbac import forward_rights, ingress_rights, tenant_rights, tenants_of
from forward.manifests.tree import MAX_BYTES
from forward.manifests.workload import (
    OPT_OUT,
    WORKLOADS,
    Workload,
    has_opted_out,
    holds_pods,
    is_workload,
    title,
)
from forward.model.errors import ConfigError
from forward.model.names import host_aliases
from forward.text.mistakes import no_break_space_hint

Object = dict[str, Any]

# The most workloads in one file. Injecting one takes about 60 KB of memory.
MAX_WORKLOADS = 10_000


@dataclass(frozen=True, kw_only=True)
class Injection:
    bundle: Bundle
    image: str
    default_namespace: Callable[[], str]
    """Returns the namespace in which a workload will run if its manifest names none.

    This is called only when an RBAC permission is for a named namespace or the whole cluster, since the
    binding must then name the service account's namespace.
    """
    namespace: str | None = None
    """A namespace to write into every namespaced object that has none."""
    only: Sequence[str] = ()
    """The workloads to inject, as `NAME` or `KIND/NAME`. Default: all."""
    env: Sequence[Mapping[str, str]] = ()
    secrets: Sequence[tuple[str, str]] = ()
    """Secrets to mount, each with its folder."""
    resources: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The resource amounts that the user chose for the sidecar, under the keys `requests` and `limits`."""
    rbac: bool = True
    allow_nodes: bool = False
    warn: Callable[[str], object] = lambda _: None


class _Warnings:
    """Gathers warnings, so that a warning that applies to many workloads is printed only once."""

    def __init__(self) -> None:
        self._titles: dict[str, list[str]] = {}

    def add(self, workload_title: str, *warnings: str) -> None:
        for warning in warnings:
            self._titles.setdefault(warning, []).append(workload_title)

    def lines(self) -> Iterator[str]:
        for warning, titles in self._titles.items():
            more = f" and {len(titles) - 3:,} more" if len(titles) > 3 else ""
            yield f"{', '.join(titles[:3])}{more}: {warning}"


def inject_sidecar(text: str, source: str, injection: Injection) -> str:
    """Return the manifests with the sidecar added. What an earlier injection added is replaced."""
    documents = split_documents(text, source)
    with no_break_space_hint({source: text}):
        parts = _injected(documents, source, injection)
    return join_documents(parts, as_list=len(documents) == 1 < len(parts))


def _injected(documents: list[Document], source: str, injection: Injection) -> list[Document | Object]:
    """Edit the documents, and return them with the new objects between them."""
    objects = [each for document in documents for each in objects_in(document.value)]
    if injection.namespace:
        set_namespace(objects, injection.namespace)
    by_identity = {companions.identity(each): each for each in objects}
    chosen = _chosen(objects, source, injection.only)
    if len(chosen) * sum(map(len, injection.bundle.files.values())) > MAX_BYTES:
        raise ConfigError(
            f"{len(chosen):,} copies of the config would be larger than the limit of {MAX_BYTES >> 20} MiB",
            cure=f"split {source}",
        )
    warnings = _Warnings()
    made = {
        id(each): _inject_into(workload, injection, by_identity, warnings)
        for each in chosen
        if (workload := _if_injectable(each, injection, warnings))
    }
    for line in (*warnings.lines(), *(fit.advice(injection.bundle) if made else ())):
        injection.warn(line)
    is_outdated = companions.outdated(by_identity, [each for some in made.values() for each in some])

    parts: list[Document | Object] = []
    for document in documents:
        if is_list(document.value):
            kept = [each for each in document.value["items"] if not is_outdated(each)]
            document.value["items"] = [new for each in kept for new in (*made.get(id(each), ()), each)]
        if not is_outdated(document.value):
            parts += [*made.get(id(document.value), ()), document]
    return parts


def _chosen(objects: list[Object], source: str, only: Sequence[str]) -> list[Object]:
    candidates = [each for each in objects if holds_pods(each) and not has_opted_out(each)]
    if not candidates:
        raise ConfigError(f"{source} holds no {', '.join(WORKLOADS)} without the annotation {OPT_OUT}: false")
    for name in only:
        if not any(_is_named(each, name) for each in candidates):
            known = ", ".join(map(title, candidates))
            raise ConfigError(f"--only {name}: {source} has no such workload to inject; it has {known}")
    chosen = [each for each in candidates if not only or any(_is_named(each, name) for name in only)]
    if len(chosen) > MAX_WORKLOADS:
        raise ConfigError(f"{source} has more workloads than the limit of {MAX_WORKLOADS:,}", cure="split it")
    return chosen


def _is_named(item: Object, name: str) -> bool:
    """Whether `name` refers to this workload. `name` may be `web`, `deployment/web` or `deploy/web`."""
    kind, _, own = title(item).lower().partition("/")
    short = WORKLOADS[item["kind"]].short_name if is_workload(item) else kind
    return name.lower() in (own, *(f"{each}/{own}" for each in (kind, f"{kind}s", short)))


def _if_injectable(item: Object, injection: Injection, warnings: _Warnings) -> Workload | None:
    workload = Workload(item) if is_workload(item) else None
    obstacle = fit.obstacle(workload, injection.bundle) if workload else "inject does not know this kind"
    if obstacle:
        warnings.add(title(item), f"it is left alone: {obstacle}")
    return None if obstacle else workload


def _inject_into(
    workload: Workload,
    injection: Injection,
    by_identity: Mapping[companions.Identity, Object],
    warnings: _Warnings,
) -> list[Object]:
    """Add the sidecar to the workload, and return the ConfigMap and RBAC objects that the sidecar needs."""
    bundle, name, namespace = injection.bundle, workload.companion_name, workload.namespace
    fit.check_ports(workload, bundle)
    warnings.add(workload.title, *fit.side_effects(workload, bundle))
    rights = _rights(injection)
    paths = {_config_map_key(path, index): path for index, path in enumerate(bundle.files)}
    objects = [companions.config_map(name, namespace, {key: bundle.files[paths[key]] for key in paths})]
    if earlier := workload.earlier_config_map:
        data = dig(by_identity.get(("ConfigMap", earlier, str(namespace))), "data")
        if data != objects[0]["data"]:
            verb = "was" if data else "may have been"
            warnings.add(workload.title, f"it {verb} injected with another config; this one replaces it")
    if rights and injection.rbac and workload.account == "default":
        workload.account = name
        if not workload.pod.get("imagePullSecrets"):
            warnings.add(
                workload.title,
                'it gets a new service account in place of "default"; '
                'if it pulls images with the secrets of "default", '
                "add them to imagePullSecrets in the pod spec",
            )
    if workload.account == name:
        objects.append(companions.service_account(name, namespace))
    if injection.rbac:
        reaches_out = any(right.namespace for right in rights)
        home = namespace or (injection.default_namespace() if reaches_out else None)
        objects += companions.grants(name, namespace, workload.account, rights, home)
    companions.follow_hooks(objects, workload)

    # A plug-in with no target may choose targets at run time, using RBAC permissions that the user grants by
    # hand. The sidecar then needs the service account's token, although `rights` is empty.
    may_pick_targets = any(
        not is_built_in(each.protocol) and not each.targets for each in bundle.config.forwards
    )
    needs_token = bool(rights or may_pick_targets or tenants_of(bundle.config))
    clusters = {Path(str(each.kubeconfig)): key for key, each in bundle.config.clusters.items()}
    volumes, mounts = container.sidecar_volumes(name, paths, injection.secrets, clusters, needs_token)
    for path in bundle.outside_paths:
        if not any(path.is_relative_to(mount["mountPath"]) for mount in mounts):
            mounts.append(workload.mount_holding(path, clusters.get(path)))
    resources = fit.resources(workload, bundle, injection.resources)
    sidecar = container.sidecar_container(
        injection.image, bundle.admin_port, injection.env, mounts, resources
    )
    workload.add(sidecar, volumes)
    workload.set_host_aliases(host_aliases(bundle.config.forwards))
    workload.allow_ports_from(min(bundle.ports))
    warnings.add(workload.title, *fit.effects_of_resources(workload, resources))
    return objects


def _rights(injection: Injection) -> list[Right]:
    config = injection.bundle.config.with_relay(None)
    rights = ingress_rights(config.ingress) if config.ingress else []
    if granted := tenant_rights(config):
        rights += granted
    elif injection.rbac and tenants_of(config):
        injection.warn(
            "clusterSecrets.namespace differs for each cluster, so no right to those Secrets is granted; "
            "let the pod's account list and watch each one"
        )
    for forward in config.forwards:
        needed = forward_rights(forward, config.relay)
        rights += needed
        if injection.rbac and not is_installed(forward.protocol):
            injection.warn(
                f"the plug-in {forward.protocol} is not installed here, so the forward {forward.name} gets "
                "only the rights for its target; install it to grant what it declares"
            )
        for right in needed if injection.rbac else ():
            if right.namespace == EVERYWHERE and right.name is None:
                raise ConfigError(
                    f"the forward {forward.name} needs {right.resource} in the whole cluster",
                    cure="name its node or its namespace, or set allowNamespaces, or grant the rights"
                    " yourself and pass --no-rbac",
                )
            if right.resource.partition("/")[0] == "nodes" and not injection.allow_nodes:
                raise ConfigError(
                    f"the forward {forward.name} reaches a node, and nodes/proxy amounts to running"
                    " commands there",
                    cure="pass --allow-nodes to grant it",
                )
    return rights


def _config_map_key(path: str, index: int) -> str:
    return path if re.fullmatch(r"[-\w][-\w.]{0,252}", path, re.ASCII) else f"file-{index}"
