"""An endpoint is one place that a connection can go, such as a port of a pod.

Resolvers find endpoints, and transports connect to them.
"""

from enum import IntEnum
from typing import NamedTuple

from forward.model.target import join_host_port


class Readiness(IntEnum):
    """An endpoint's state. Endpoints with a lower value are preferred."""

    READY = 0
    UNREADY = 1
    TERMINATING = 2


class Endpoint(NamedTuple):
    kind: str
    """`pod`, `service` or `node`; or `host`, for an address with no object behind it."""
    name: str
    port: int | str | None
    """A number, or else a port name or None that the apiserver's /proxy resolves."""
    namespace: str = ""
    uid: str = ""
    address: str = ""
    readiness: Readiness = Readiness.READY
    service: str = ""
    """The DNS name, `NAME.NAMESPACE.svc`, of the Service through which this endpoint was found."""
    affinity: int = 0
    """That Service's session affinity timeout in seconds, or 0 without `sessionAffinity: ClientIP`."""
    scheme: str = ""
    """The URL's scheme, if the target was given as a URL. Otherwise empty."""
    node: str = ""
    """The node that this endpoint is on. Set only for a Service's endpoints."""

    def __str__(self) -> str:
        return f"{self.kind} {join_host_port(self.name, self.port)}"
