"""The scripted apiserver's store: objects, their history, selectors, and the EndpointSlice controller."""

import copy
import itertools
import re
import uuid
from collections import defaultdict
from dataclasses import dataclass

import trio

SLICE_SIZE = 100  # as the real controller's


@dataclass(frozen=True)
class Resource:
    plural: str
    kind: str
    api_version: str = "v1"
    short_names: tuple = ()
    namespaced: bool = True


RESOURCES = [
    Resource("pods", "Pod", short_names=("po",)),
    Resource("services", "Service", short_names=("svc",)),
    Resource("configmaps", "ConfigMap", short_names=("cm",)),
    Resource("secrets", "Secret"),
    Resource("namespaces", "Namespace", short_names=("ns",), namespaced=False),
    Resource("nodes", "Node", short_names=("no",), namespaced=False),
    Resource("deployments", "Deployment", "apps/v1", ("deploy",)),
    Resource("statefulsets", "StatefulSet", "apps/v1", ("sts",)),
    Resource("daemonsets", "DaemonSet", "apps/v1", ("ds",)),
    Resource("replicasets", "ReplicaSet", "apps/v1", ("rs",)),
    Resource("jobs", "Job", "batch/v1"),
    Resource("endpointslices", "EndpointSlice", "discovery.k8s.io/v1"),
    Resource("ingresses", "Ingress", "networking.k8s.io/v1", ("ing",)),
]


def labels_match(selector, labels):
    for term in filter(None, map(str.strip, re.split(r",(?![^(]*\))", selector))):
        if match := re.fullmatch(r"(\S+)\s+(in|notin)\s*\((.*)\)", term):
            holds = (labels.get(match[1]) in map(str.strip, match[3].split(","))) == (match[2] == "in")
        elif match := re.fullmatch(r"([^!=\s]+)\s*(!=|==?)\s*(\S*)", term):
            holds = (labels.get(match[1]) == match[3]) == (match[2] != "!=")
        else:
            holds = (term.removeprefix("!") in labels) != term.startswith("!")
        if not holds:
            return False
    return True


def fields_match(selector, object):
    def field(path):
        value = object
        for key in path.split("."):
            value = value.get(key, "") if isinstance(value, dict) else ""
        return str(value)

    return labels_match(selector, {path: field(path) for path in re.findall(r"([\w.]+)!?=", selector)})


def is_ready(pod):
    return {"type": "Ready", "status": "True"} in pod.get("status", {}).get("conditions", [])


class Store:
    def __init__(self):
        self.resources = {resource.plural: resource for resource in RESOURCES}  # add to it for a CRD
        self.history = []  # (plural, old, new); the entry at index i made version i + 1
        self.changed = trio.Event()
        self._objects = defaultdict(dict)
        self._shard_of = {}
        self._shards = defaultdict(list)

    @property
    def version(self):
        return len(self.history)

    def get(self, plural, name, namespace="default"):
        """A copy of the object, or None."""
        return copy.deepcopy(self._objects[plural].get(self._key(plural, name, namespace)))

    def list(self, plural):
        return [object for _, object in sorted(self._objects[plural].items())]

    def put(self, object):
        """Create or replace an object, and tell the watchers."""
        resource = next(each for each in self.resources.values() if each.kind == object["kind"])
        new = {"apiVersion": resource.api_version, **copy.deepcopy(object)}
        metadata = new["metadata"]
        if resource.namespaced:
            metadata.setdefault("namespace", "default")
        key = self._key(resource.plural, metadata["name"], metadata.get("namespace"))
        old = self._objects[resource.plural].get(key)
        metadata.setdefault("uid", old["metadata"]["uid"] if old else str(uuid.uuid4()))
        metadata["resourceVersion"] = str(self.version + 1)
        self._objects[resource.plural][key] = new
        self._announce(resource.plural, key, old, new)
        return copy.deepcopy(new)

    def delete(self, plural, name, namespace="default"):
        key = self._key(plural, name, namespace)
        self._announce(plural, key, self._objects[plural].pop(key), None)

    def wake_watchers(self):
        self.changed.set()
        self.changed = trio.Event()

    def _key(self, plural, name, namespace):
        return (namespace if self.resources[plural].namespaced else "", name)

    def _announce(self, plural, key, old, new):
        self.history.append((plural, old, new))
        self.wake_watchers()
        if plural == "services":
            for each in self.list("endpointslices"):
                metadata = each["metadata"]
                owner = (metadata["namespace"], metadata.get("labels", {}).get("kubernetes.io/service-name"))
                if owner == key and new is None:
                    self.delete("endpointslices", metadata["name"], metadata["namespace"])
            for shard in {0, *self._shards} if new else ():
                self._write_slices(new, shard)
        elif plural == "pods":
            # A pod keeps its shard, so that a change costs one slice however many pods there are.
            if key not in self._shard_of:
                self._shard_of[key] = len(self._shard_of) // SLICE_SIZE
                self._shards[self._shard_of[key]].append(key)
            for service in self.list("services"):
                if any(pod and _selects(service, pod) for pod in (old, new)):
                    self._write_slices(service, self._shard_of[key])

    def _write_slices(self, service, shard):
        """One slice for each set of port numbers among the shard's pods."""
        if not service["spec"].get("selector"):
            return
        name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
        groups = defaultdict(list)
        for pod in filter(None, map(self._objects["pods"].get, self._shards[shard])):
            if _selects(service, pod):
                groups[tuple(_ports(service, pod))].append(_endpoint(pod))
        contents = [*groups.items()] or ([((), [])] if shard == 0 else [])
        for index, (ports, endpoints) in enumerate(contents):
            labels = {"kubernetes.io/service-name": name}
            self.put(
                {
                    "kind": "EndpointSlice",
                    "metadata": {"name": f"{name}-{shard}-{index}", "namespace": namespace, "labels": labels},
                    "addressType": "IPv4",
                    "ports": [{"name": n, "port": port, "protocol": "TCP"} for n, port in ports] or None,
                    "endpoints": endpoints or None,  # null when empty, as the real one
                }
            )
        for index in itertools.count(len(contents)):
            if (namespace, f"{name}-{shard}-{index}") not in self._objects["endpointslices"]:
                return
            self.delete("endpointslices", f"{name}-{shard}-{index}", namespace)


def _selects(service, pod):
    selector = service["spec"].get("selector")
    same_namespace = service["metadata"]["namespace"] == pod["metadata"]["namespace"]
    return selector and same_namespace and selector.items() <= pod["metadata"].get("labels", {}).items()


def _ports(service, pod):
    named = {p.get("name"): p["containerPort"] for c in pod["spec"]["containers"] for p in c.get("ports", [])}
    for port in service["spec"].get("ports", []):
        target = port.get("targetPort", port["port"])
        if number := named.get(target) if isinstance(target, str) else target:
            yield port.get("name", ""), number


def _endpoint(pod):
    metadata, terminating = pod["metadata"], "deletionTimestamp" in pod["metadata"]
    return {
        "addresses": [pod["status"]["podIP"]],
        "conditions": {
            "ready": is_ready(pod) and not terminating,
            "serving": is_ready(pod),
            "terminating": terminating,
        },
        "targetRef": {"kind": "Pod", **{key: metadata[key] for key in ("name", "namespace", "uid")}},
    }
