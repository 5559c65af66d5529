"""One workload's pod template, and putting the sidecar into it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from forward.errors import ConfigError
from forward.manifests import container
from forward.manifests.bundle import Bundle
from forward.manifests.documents import styled

OPT_OUT = "kube-forward/inject"

# Each kind's API group, and the way from the object to its pod template.
WORKLOADS = {
    "Pod": ("", ()),
    "Deployment": ("apps", ("spec", "template")),
    "StatefulSet": ("apps", ("spec", "template")),
    "DaemonSet": ("apps", ("spec", "template")),
    "ReplicaSet": ("apps", ("spec", "template")),
    "Job": ("batch", ("spec", "template")),
    "CronJob": ("batch", ("spec", "jobTemplate", "spec", "template")),
}

_OUR_VOLUME = re.compile(r"forward-(config|token|secret-[0-9]+)")
_LOW_PORTS = "net.ipv4.ip_unprivileged_port_start"


def dig(value: Any, *keys: str) -> Any:
    """The value below these keys, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def is_workload(item: Any) -> bool:
    """Whether it is a built-in workload that has not opted out."""
    group, way = WORKLOADS.get(str(dig(item, "kind")), (None, ()))
    answers = [dig(item, *keys, "metadata", "annotations", OPT_OUT) for keys in ((), way)]
    opted_out = any(str(answer).lower() == "false" for answer in answers)
    return str(dig(item, "apiVersion")).rpartition("/")[0] == group and not opted_out


class Workload:
    def __init__(self, item: dict[str, Any]) -> None:
        name = str(dig(item, "metadata", "name") or dig(item, "metadata", "generateName") or "").rstrip("-.")
        way = (*WORKLOADS[item["kind"]][1], "spec")
        self._title = f"{item['kind']}/{name}"
        self._pod: dict[str, Any] = dig(item, *way)
        self.namespace: str | None = dig(item, "metadata", "namespace") or None
        self.companion_name = f"{name[:150].rstrip('-.')}-{item['kind'].lower()}-forward"
        if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", name):
            raise ConfigError(f"a {item['kind']} has no valid metadata.name; give it one")
        if not isinstance(self._pod, dict) or not self._listed("containers"):
            raise self.error(f"it has no {'.'.join(way)}.containers")

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._title}: {problem}")

    @property
    def account(self) -> str:
        return str(self._pod.get("serviceAccountName") or self._pod.get("serviceAccount") or "default")

    @account.setter
    def account(self, name: str) -> None:
        self._pod["serviceAccountName"] = name
        if "serviceAccount" in self._pod:  # the field's old name
            self._pod["serviceAccount"] = name

    def check_ports(self, bundle: Bundle) -> None:
        """Refuse a port that the sidecar could not bind, which would keep the pod from starting."""
        taken = {
            str(port.get("containerPort")): each.get("name")
            for each in self._own_containers()
            for port in self._listed("ports", each)
            if port.get("protocol") in (None, "TCP")
        }
        sysctls = self._listed("sysctls", self._pod.get("securityContext"))
        allows_low = any(each.get("name") == _LOW_PORTS for each in sysctls)
        for port in (bundle.admin_port, *(forward.listen.port for forward in bundle.config.forwards)):
            if str(port) in taken:
                raise self.error(f"its container {taken[str(port)]} uses port {port}; listen on another")
            if 0 < port < 1024 and not allows_low:
                raise self.error(
                    f"the sidecar is not root; listen above 1023, not on {port}, "
                    f'or set {_LOW_PORTS} to "0" in the pod\'s securityContext.sysctls'
                )

    def mount_holding(self, path: Path) -> dict[str, Any]:
        """The mount through which one of the pod's own containers sees `path`."""
        mounts = [mount for each in self._own_containers() for mount in self._listed("volumeMounts", each)]
        if holding := [mount for mount in mounts if path.is_relative_to(str(mount.get("mountPath")))]:
            return dict(max(holding, key=lambda mount: len(mount["mountPath"])))
        raise self.error(
            f"no volume holds {path}; pass --secret NAME:{path.parent}, or mount a volume there in the app"
        )

    def add(self, sidecar: dict[str, Any], volumes: list[dict[str, Any]]) -> None:
        """Put the sidecar first, so that other init containers can use it, or update it in place."""
        if any(each.get("name") == container.NAME for each in self._own_containers()):
            raise self.error(f"it has a container of its own named {container.NAME}; rename that")
        present = next(filter(self._is_sidecar, self._listed("initContainers")), None)
        old = [each for each in self._listed("volumes") if _OUR_VOLUME.fullmatch(str(each.get("name")))]
        if present is None and old:
            raise self.error(f"it has a volume of its own named {old[0]['name']}; rename that")
        if present is None:
            self._grown("initContainers").insert(0, styled(sidecar))
        else:
            _update(present, sidecar | {"resources": present.get("resources", sidecar["resources"])})
        wanted = {volume["name"]: volume for volume in volumes}
        for volume in old:
            if volume["name"] in wanted:
                _update(volume, wanted.pop(volume["name"]))
            else:
                self._pod["volumes"].remove(volume)
        self._grown("volumes").extend(styled(list(wanted.values())))

    def _own_containers(self) -> Iterable[dict[str, Any]]:
        others = [each for each in self._listed("initContainers") if not self._is_sidecar(each)]
        return [*self._listed("containers"), *others]

    def _is_sidecar(self, each: dict[str, Any]) -> bool:
        mounted = [mount.get("name") for mount in self._listed("volumeMounts", each)]
        return each.get("name") == container.NAME and container.CONFIG_VOLUME in mounted

    def _listed(self, key: str, parent: Any = ...) -> list[dict[str, Any]]:
        items = dig(self._pod if parent is ... else parent, key) or []
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise self.error(f"{key} must be a list of maps")
        return items

    def _grown(self, key: str) -> list[Any]:
        if not self._pod.get(key):
            self._pod[key] = []
        items: list[Any] = self._pod[key]
        return items


def _update(node: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Key by key, so that the comments on a key that stays the same stay too."""
    for key in node.keys() - wanted.keys():
        del node[key]
    for key, value in wanted.items():
        if isinstance(node.get(key), dict) and isinstance(value, dict):
            _update(node[key], value)
        elif node.get(key) != value:
            node[key] = styled(value)
