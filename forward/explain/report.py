"""The findings of `forward explain`. The fields are the keys of `forward explain -o json`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Apiserver:
    url: str | None = None
    context: str | None = None
    version: str | None = None
    user: str | None = None
    seconds: float | None = None
    error: str | None = None


@dataclass
class Pod:
    name: str
    ready: bool
    state: str
    address: str | None
    port: int | None
    """The port on the pod that a connection would go to, or None if no such port was found."""


@dataclass
class Match:
    """An object with the target's name or labels."""

    kind: str
    name: str
    ports: list[str] = field(default_factory=list)
    selector: str | None = None
    pods: list[Pod] = field(default_factory=list)
    error: str | None = None
    namespace: str | None = None
    """The object's namespace. Set only when the target is looked for in all namespaces."""


@dataclass
class Path:
    matches: list[Match] = field(default_factory=list)
    error: str | None = None


@dataclass
class Permission:
    resource: str
    name: str | None
    transports: list[str]
    """The transports that need this RBAC permission."""
    held: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """The verbs for which the apiserver did not answer the access review."""
    namespace: str | None = None
    """The namespace in which the permission is needed.

    None for the target's namespace or the whole cluster.
    """


@dataclass
class Trial:
    transport: str
    endpoint: str | None
    """The endpoint that was tried, or None if the trial failed before it found an endpoint."""
    works: bool
    seconds: float
    detail: str
    reason: str | None = None
    """The `ForwardError.reason`, if the trial failed."""


@dataclass
class Certificate:
    owner: str
    """`client` for our own certificate, or else the endpoint that presented the certificate."""
    subject: str
    names: list[str]
    issuer: str
    expires: str
    valid: bool
    """Whether the certificate's validity period includes now. Only the trials show whether it is trusted."""


@dataclass
class Report:
    target: str
    namespace: str | None
    port: int | str | None
    protocol: str
    apiserver: Apiserver = field(default_factory=Apiserver)
    path: Path = field(default_factory=Path)
    rights: list[Permission] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    certificates: list[Certificate] = field(default_factory=list)
    choice: str | None = None
    """The transport to use, or None if none works."""
    why: str = ""
    role: dict[str, Any] = field(default_factory=dict)
    second_role: dict[str, Any] | None = None
    """A Role for a second namespace, or None if `role` is enough.

    The second namespace is that of the relay, or that of a node target's TLS Secret.
    """
