"""Builds the Ingress that publishes the routes, and writes it to the cluster.

The chart's `ingress.yaml` must render the same Ingress.
"""

import json
from collections.abc import Iterable
from urllib.parse import quote

from forward.kube.client import ApiClient
from forward.kube.queries import Object
from forward.model.config import IngressSpec
from forward.model.errors import ConfigError, Conflict, NotFound
from forward.model.spec import ForwardSpec

MANAGED_BY, MANAGER = "app.kubernetes.io/managed-by", "forward"
# The annotation that names the Service that the Ingress is for. We leave another Service's Ingress alone.
OWNER = "kube-forward/service"
# The annotation that lists the annotations that we set from the config. Controllers and admission webhooks
# add annotations too, so we remove only those in this list.
ANNOTATIONS_SET = "kube-forward/annotations"
# The annotation that records that we set `ingressClassName`. Without this annotation, the class is taken to
# be the cluster's default, and we keep it unless the config names a class.
CLASS_SET = "kube-forward/class"

# How many times to try a write. Replicas race to make the same change, and a replica that loses the race must
# read the Ingress again.
ATTEMPTS = 4


def build_ingress(spec: IngressSpec, forwards: Iterable[ForwardSpec]) -> Object | None:
    """Build an Ingress with one rule for each host, or return None if no route has an external URL.

    The rules use each forward's listening port as the Service's port, so the Service that `spec` names must
    have those ports. Raises `ConfigError` if a published forward has no fixed port, or two publish the same
    URL.
    """
    ports: dict[str, dict[str, int]] = {}  # by host, then path
    secured = set()
    for forward in forwards:
        for route in forward.routes:
            if not (route.external_url and route.host):
                continue
            if not (port := forward.listen.port):
                raise ConfigError(f"to publish {route.external_url}, {forward.name} needs a fixed TCP port")
            if ports.setdefault(route.host, {}).setdefault(route.path, port) != port:
                raise ConfigError(f"two forwards publish {route.external_url}", cure="keep one")
            if route.external_url.startswith("https:"):
                secured.add(route.host)
    if not ports:
        return None
    rules = [
        {
            "host": host,
            "http": {"paths": [_path(*each, spec.service) for each in sorted(ports[host].items())]},
        }
        for host in sorted(ports)
    ]
    tls = [_present(hosts=sorted(secured), secretName=spec.secret_name)] if secured else None
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "Ingress",
        "metadata": _present(name=spec.name, namespace=spec.namespace, annotations=dict(spec.annotations)),
        "spec": _present(ingressClassName=spec.class_name, tls=tls, rules=rules),
    }


async def reconcile_ingress(api: ApiClient, spec: IngressSpec, forwards: Iterable[ForwardSpec]) -> str:
    """Make the cluster's Ingress match the routes.

    Returns `created`, `updated`, `unchanged`, `deleted` or `absent`. Raises `Conflict` if the Ingress belongs
    to someone else.
    """
    wanted = build_ingress(spec, forwards)
    collection = await collection_of(api, spec)
    path = f"{collection}/{quote(spec.name, safe='')}"
    attempts = ATTEMPTS
    while True:
        try:
            live = await api.call("GET", path)
        except NotFound:
            live = None
        if live and (marks := _marks(live)) != (MANAGER, spec.service):
            if wanted is None:
                return "absent"
            raise Conflict(
                f"the Ingress {spec.name} belongs to {_owner(*marks)}, so it is left as it is",
                409,
                cure="delete it, or choose another name",
            )
        try:
            return await _write(api, collection, path, live, wanted and _merged(live or {}, wanted, spec))
        except (Conflict, NotFound):
            if not (attempts := attempts - 1):
                raise


async def collection_of(api: ApiClient, spec: IngressSpec) -> str:
    namespace = spec.namespace or await api.default_namespace()
    return f"/apis/networking.k8s.io/v1/namespaces/{quote(namespace, safe='')}/ingresses"


def _path(path: str, port: int, service: str) -> Object:
    return {
        "path": path,
        "pathType": "Prefix",
        "backend": {"service": {"name": service, "port": {"number": port}}},
    }


def _present(**fields: object) -> Object:
    return {name: value for name, value in fields.items() if value}


async def _write(api: ApiClient, collection: str, path: str, live: Object | None, new: Object | None) -> str:
    """Create, update or delete the Ingress. The write fails if the object has changed since we read it."""
    if new == live:
        return "unchanged" if live else "absent"
    if live is None:
        await api.call("POST", collection, {"fieldManager": MANAGER}, body=json.dumps(new).encode())
        return "created"
    if new is None:
        seen = {key: live["metadata"][key] for key in ("uid", "resourceVersion")}
        await api.call("DELETE", path, body=json.dumps({"preconditions": seen}).encode())
        return "deleted"
    await api.call("PUT", path, {"fieldManager": MANAGER}, body=json.dumps(new).encode())
    return "updated"


def _merged(live: Object, wanted: Object, spec: IngressSpec) -> Object:
    """Return `wanted`, plus what others added to `live`: labels, annotations, status and a default class."""
    metadata = live.get("metadata", {})
    before = metadata.get("annotations") or {}
    ours = {ANNOTATIONS_SET, CLASS_SET, *before.get(ANNOTATIONS_SET, "").split(",")}
    marks = {
        OWNER: spec.service,
        ANNOTATIONS_SET: ",".join(sorted(spec.annotations)),
        CLASS_SET: spec.class_name,
    }
    annotations = {key: value for key, value in before.items() if key not in ours}
    annotations |= {**spec.annotations, **{key: value for key, value in marks.items() if value}}
    labels = (metadata.get("labels") or {}) | {MANAGED_BY: MANAGER}
    rules = wanted["spec"]
    if CLASS_SET not in before and (default := live.get("spec", {}).get("ingressClassName")):
        rules = {"ingressClassName": default} | rules
    metadata = metadata | wanted["metadata"] | {"labels": labels, "annotations": annotations}
    return live | wanted | {"metadata": metadata, "spec": rules}


def _owner(manager: str | None, service: str | None) -> str:
    if manager == MANAGER and service:
        return f"the forward behind the Service {service}"
    return manager or "someone else"


def _marks(live: Object) -> tuple[str | None, str | None]:
    metadata = live.get("metadata") or {}
    return (metadata.get("labels") or {}).get(MANAGED_BY), (metadata.get("annotations") or {}).get(OWNER)
