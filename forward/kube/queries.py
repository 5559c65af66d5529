"""What to ask the apiserver for, and at which path. `dial/scout.py` uses this without trio."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlencode

from forward.model.target import KINDS, Target

# Small enough that parsing a page does not hold up connections noticeably.
PAGE_SIZE = 250
SERVICE_LABEL = "kubernetes.io/service-name"
USER_AGENT = (b"User-Agent", b"kube-forward")
PORTFORWARD_PROTOCOL = b"portforward.k8s.io"
SPDY_UPGRADE = [
    (b"Connection", b"Upgrade"),
    (b"Upgrade", b"SPDY/3.1"),
    (b"X-Stream-Protocol-Version", PORTFORWARD_PROTOCOL),
    (b"Content-Length", b"0"),
]

Object = dict[str, Any]
Parameters = Mapping[str, str | int | None]


class Query(NamedTuple):
    """Some objects of one collection, such as `/api/v1/namespaces/default/pods`."""

    path: str
    name: str | None = None
    labels: str | None = None
    fields: str | None = None

    @property
    def parameters(self) -> dict[str, str | int | None]:
        fields = ",".join(filter(None, [self.fields, self.name and f"metadata.name={self.name}"]))
        return {"labelSelector": self.labels, "fieldSelector": fields or None}


def collection(kind: str, namespace: str | None) -> str:
    """The API path that lists objects of this kind. If `namespace` is None, it covers all namespaces."""
    group = KINDS[kind][0]
    base = f"/apis/{group}/v1" if group else "/api/v1"
    return (
        f"{base}/{kind}s" if kind == "node" or namespace is None else f"{base}/namespaces/{namespace}/{kind}s"
    )


def target_query(target: Target) -> Query:
    """The objects that have the target's name or labels."""
    return Query(collection(target.kind, target.namespace), target.name, target.selector)


def slices_query(namespace: str | None, names: list[str]) -> Query:
    """The EndpointSlices of the Services with these names."""
    labels = f"{SERVICE_LABEL}={names[0]}" if len(names) == 1 else f"{SERVICE_LABEL} in ({','.join(names)})"
    return Query(f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices", labels=labels)


def portforward_path(namespace: str, pod: str) -> str:
    return f"{collection('pod', namespace)}/{pod}/portforward"


def with_parameters(path: str, parameters: Parameters) -> str:
    """Append those parameters that are not None to a path."""
    given = {key: value for key, value in parameters.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path
