"""Finds a workload's pod template, and puts the sidecar into that template."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forward.manifests import container
from forward.manifests.objects import dig, group_and_kind
from forward.model.errors import ConfigError
from forward.model.names import address_for
from forward.model.spec import BOOLEANS

OPT_OUT = "kube-forward/inject"


class _Kind(NamedTuple):
    group: str
    short_name: str
    template: tuple[str, ...] = ("spec", "template")
    """The keys that lead from the object to its pod template."""


WORKLOADS = {
    "Pod": _Kind("", "po", ()),
    "Deployment": _Kind("apps", "deploy"),
    "StatefulSet": _Kind("apps", "sts"),
    "DaemonSet": _Kind("apps", "ds"),
    "ReplicaSet": _Kind("apps", "rs"),
    "ReplicationController": _Kind("", "rc"),
    "Job": _Kind("batch", "job"),
    "CronJob": _Kind("batch", "cj", ("spec", "jobTemplate", "spec", "template")),
}

_OUR_VOLUME = re.compile(r"forward-(config|token|secret-[0-9]+)")
_LOW_PORTS = "net.ipv4.ip_unprivileged_port_start"


def is_workload(item: Any) -> bool:
    group, kind = group_and_kind(item)
    return kind in WORKLOADS and WORKLOADS[kind].group == group


def holds_pods(item: Any) -> bool:
    """Whether `item` is a known workload, or another kind with a list of `containers` anywhere in it."""
    return is_workload(item) or _lists_containers(item)


def _lists_containers(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_lists_containers, value))
    return isinstance(value, dict) and (
        isinstance(value.get("containers"), list) or any(map(_lists_containers, value.values()))
    )


def has_opted_out(item: Any) -> bool:
    kind = WORKLOADS.get(str(item.get("kind")), WORKLOADS["Deployment"])
    answers = [dig(item, *way, "metadata", "annotations", OPT_OUT) for way in ((), kind.template)]
    return any(str(answer).lower() == "false" for answer in answers)


def title(item: Any) -> str:
    """Return the object's `KIND/NAME`, such as `Deployment/web`."""
    name = dig(item, "metadata", "name") or dig(item, "metadata", "generateName") or ""
    return f"{item.get('kind')}/{str(name).rstrip('-.')}"


class Workload:
    def __init__(self, item: dict[str, Any]) -> None:
        self.title = title(item)
        kind, _, name = self.title.partition("/")
        way = (*WORKLOADS[kind].template, "spec")
        self.pod: dict[str, Any] = dig(item, *way)
        self.annotations = dig(item, "metadata", "annotations")
        self.namespace: str | None = dig(item, "metadata", "namespace") or None
        self.companion_name = f"{name[:150].rstrip('-.')}-{kind.lower()}-forward"
        if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", name):
            raise ConfigError(f"a {kind} has no valid metadata.name", cure="give it one")
        if not (containers := self.listed(self.pod, "containers")):
            raise self.error(f"it has no {'.'.join(way)}.containers")
        first = self.listed(self.pod, "initContainers")
        self.earlier_sidecar = next(filter(self._is_sidecar, first), None)
        self.own_containers = [*containers, *(each for each in first if each is not self.earlier_sidecar)]

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.title}: {problem}")

    def listed(self, parent: Any, key: str) -> list[dict[str, Any]]:
        items = dig(parent, key) or []
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise self.error(f"{key} must be a list of maps")
        return items

    def is_on(self, key: str) -> bool:
        return BOOLEANS.get(str(self.pod.get(key)).lower(), False)

    @property
    def account(self) -> str:
        return str(self.pod.get("serviceAccountName") or self.pod.get("serviceAccount") or "default")

    @account.setter
    def account(self, name: str) -> None:
        self.pod["serviceAccountName"] = name
        if "serviceAccount" in self.pod:  # the field's old name
            self.pod["serviceAccount"] = name

    @property
    def earlier_config_map(self) -> str | None:
        for volume in self.listed(self.pod, "volumes") if self.earlier_sidecar else ():
            if volume.get("name") == container.CONFIG_VOLUME:
                return str(dig(volume, "configMap", "name"))
        return None

    def mount_holding(self, path: Path, cluster: str | None) -> dict[str, Any]:
        """Return a copy of the volume mount through which one of the app's containers sees `path`.

        Raises `ConfigError` if no mount contains `path`. If `path` is a cluster's kubeconfig, `cluster` is
        that cluster's name, which the error's advice uses.
        """
        mounts = [mount for each in self.own_containers for mount in self.listed(each, "volumeMounts")]
        if holding := [mount for mount in mounts if path.is_relative_to(str(mount.get("mountPath")))]:
            return dict(max(holding, key=lambda mount: len(mount["mountPath"])))
        cure = f"pass --secret NAME:{path.parent}, or mount a volume there in the app"
        if cluster:
            cure += f"; for the pod's own cluster, delete clusters.{cluster} and each `cluster: {cluster}`"
        raise self.error(f"no volume holds {path}; {cure}")

    def add(self, sidecar: dict[str, Any], volumes: list[dict[str, Any]]) -> None:
        """Add the sidecar and its volumes to the pod, or update an earlier sidecar in place.

        A new sidecar becomes the first init container, so that the other init containers can use the
        forwards. Raises `ConfigError` if the pod's own containers or volumes use our names.
        """
        if any(each.get("name") == container.NAME for each in self.own_containers):
            raise self.error(f"it has a container of its own named {container.NAME}; rename that")
        present = self.listed(self.pod, "volumes")
        old = [each for each in present if _OUR_VOLUME.fullmatch(str(each.get("name")))]
        if old and not self.earlier_sidecar:
            raise self.error(f"it has a volume of its own named {old[0]['name']}; rename that")
        # If the pod runs as root, the sidecar would inherit that user, and its `runAsNonRoot` would stop it
        # from starting. So give the sidecar its own user.
        if dig(self.pod, "securityContext", "runAsUser") == 0:
            sidecar["securityContext"]["runAsUser"] = container.USER
        if self.earlier_sidecar:
            _update(self.earlier_sidecar, sidecar)
        else:
            self.pod["initContainers"] = [sidecar, *self.listed(self.pod, "initContainers")]
        self.pod["volumes"] = _renewed(present, old, volumes, "name")

    def set_host_aliases(self, aliases: Mapping[str, list[str]]) -> None:
        present = self.listed(self.pod, "hostAliases")
        old = [each for each in present if self.earlier_sidecar and _is_our_alias(each)]
        addresses = {name: address for address, names in aliases.items() for name in names}
        missing = dict(aliases)
        for alias in (each for each in present if each not in old):
            address, own = str(alias.get("ip")), _hostnames(alias)
            for name in map(str, own):
                if addresses.get(name.lower(), address) != address:
                    raise self.error(f"its hostAliases give {name} another address; remove it there")
            # Add our names to the pod's own entry for this address. `hostAliases` is keyed by address, so a
            # server-side apply would refuse a second entry with the same address.
            if new := [name for name in missing.pop(address, ()) if name not in own]:
                alias["hostnames"] = [*own, *new]
        wanted = [{"ip": address, "hostnames": names} for address, names in missing.items()]
        if renewed := _renewed(present, old, wanted, "ip"):
            self.pod["hostAliases"] = renewed
        elif old:
            del self.pod["hostAliases"]

    def allow_ports_from(self, port: int) -> None:
        """Set the sysctl that lets the sidecar, which is not root, bind `port` if that is below 1024.

        Raises `ConfigError` if the pod already sets the sysctl to a value that forbids the port.
        """
        if port >= container.FIRST_OPEN_PORT:
            return
        security = self.pod["securityContext"] = self.pod.get("securityContext") or {}
        if not isinstance(security, dict):
            raise self.error("securityContext must be a map")
        sysctls = self.listed(security, "sysctls")
        first = next((str(each.get("value")) for each in sysctls if each.get("name") == _LOW_PORTS), None)
        if first is None:
            security["sysctls"] = [*sysctls, {"name": _LOW_PORTS, "value": "0"}]
        elif not first.isdecimal() or int(first) > port:
            raise self.error(f'its sysctl {_LOW_PORTS} keeps the sidecar from port {port}; set it to "0"')

    def _is_sidecar(self, each: dict[str, Any]) -> bool:
        mounted = [mount.get("name") for mount in self.listed(each, "volumeMounts")]
        return each.get("name") == container.NAME and container.CONFIG_VOLUME in mounted


def _hostnames(alias: dict[str, Any]) -> list[Any]:
    names = alias.get("hostnames")
    return names if isinstance(names, list) else []


def _is_our_alias(alias: dict[str, Any]) -> bool:
    """Whether an earlier injection added this host alias.

    We recognise our aliases by their address, which `address_for` derives from one of their host names.
    """
    return any(address_for(str(name)) == alias.get("ip") for name in _hostnames(alias))


def _renewed(
    present: list[dict[str, Any]], old: list[dict[str, Any]], wanted: list[dict[str, Any]], key: str
) -> list[dict[str, Any]]:
    """Return `present` with its `old` items replaced by `wanted`.

    If an old item and a wanted item have the same value for `key`, the old item is updated where it stands.
    The other wanted items are appended.
    """
    missing = {each[key]: each for each in wanted}
    kept = []
    for each in present:
        if each in old:
            if each[key] not in missing:
                continue
            _update(each, missing.pop(each[key]))
        kept.append(each)
    return [*kept, *missing.values()]


def _update(item: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Replace the item's content in place.

    `splice` matches list items by identity, so this preserves the formatting of whatever has not changed.
    """
    item.clear()
    item.update(wanted)
