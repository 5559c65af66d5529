"""The Ingress that publishes the routes with an external URL. The chart's `ingress.yaml` renders the same."""

from collections.abc import Iterable
from typing import Any

from forward.errors import ConfigError
from forward.spec import ForwardSpec, IngressSpec


def build_ingress(spec: IngressSpec, forwards: Iterable[ForwardSpec]) -> dict[str, Any] | None:
    """One rule for each host, or None if no route has an external URL.

    The Service that `spec` names must offer each forward on the port that the forward listens on.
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
                raise ConfigError(f"two forwards publish {route.external_url}; keep one")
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


def _path(path: str, port: int, service: str) -> dict[str, Any]:
    return {
        "path": path,
        "pathType": "Prefix",
        "backend": {"service": {"name": service, "port": {"number": port}}},
    }


def _present(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
