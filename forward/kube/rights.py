"""A permission, as RBAC grants it."""

from collections.abc import Sequence
from dataclasses import dataclass

from forward.model.arguments import check_type, short_repr
from forward.model.filter import needs_pods
from forward.model.target import Target

EVERYWHERE = "*"
"""As a right's namespace, this means all namespaces, which needs a ClusterRole."""


@dataclass(frozen=True)
class Right:
    """One rule of a Role. The core API group is the empty string."""

    group: str
    resource: str
    verbs: Sequence[str]
    name: str | None = None
    """The name of the one object that the rule covers, or None for every object."""
    namespace: str | None = None
    """None for the caller's own namespace."""

    __repr__ = short_repr

    def __post_init__(self) -> None:
        check_type("verbs", self.verbs, list | tuple, "a list")
        object.__setattr__(self, "verbs", tuple(self.verbs))


def is_fully_named(target: Target) -> bool:
    """Whether the apiserver can find the target's port by itself, so that /proxy needs no lookup."""
    ports = {"service": target.port is not None, "pod": isinstance(target.port, int), "node": True}
    return target.name is not None and ports.get(target.kind, False) and not picks_pods(target)


def picks_pods(target: Target) -> bool:
    """Whether it matters which pod of a Service answers, so that /proxy must be given a pod."""
    needs_choice = target.hostname or needs_pods(target) or target.balance == "one" or target.include_unready
    return target.kind == "service" and bool(needs_choice)
