"""Where a connection can go: what a resolver finds and a transport reaches."""

from enum import IntEnum
from typing import NamedTuple

from forward.model.target import join_host_port


class Readiness(IntEnum):
    """In the order in which endpoints are preferred."""

    READY = 0
    UNREADY = 1
    TERMINATING = 2


class Endpoint(NamedTuple):
    kind: str
    """`pod`, `service` or `node`; or `host`, for an address with no object behind it."""
    name: str
    port: int | str | None
    """A number, except where the apiserver is left to find it."""
    namespace: str = ""
    uid: str = ""
    address: str = ""
    readiness: Readiness = Readiness.READY
    service: str = ""
    """The DNS name, `NAME.NAMESPACE.svc`, of the Service by which it was found."""
    affinity: int = 0
    """That Service's session affinity timeout in seconds, or 0 without `sessionAffinity: ClientIP`."""
    scheme: str = ""
    """Set only for a URL's host."""
    node: str = ""
    """The node that it is on. Set only for a Service's endpoints."""

    def __str__(self) -> str:
        return f"{self.kind} {join_host_port(self.name, self.port)}"
