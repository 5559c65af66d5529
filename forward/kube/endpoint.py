"""Where a connection can go: what a resolver finds and a transport reaches."""

from typing import NamedTuple

from forward.target import join_host_port


class Endpoint(NamedTuple):
    kind: str
    """`pod`, `service` or `node`; or `host`, for an address with no object behind it."""
    name: str
    port: int | str | None
    """A number, except where the apiserver is left to find it."""
    namespace: str = ""
    uid: str = ""
    address: str = ""
    service: str = ""
    """The DNS name, `NAME.NAMESPACE.svc`, of the Service by which it was found."""
    scheme: str = ""
    """Set only for a URL's host."""

    def __str__(self) -> str:
        return f"{self.kind} {join_host_port(self.name, self.port)}"
