"""A limit on where a target may lead, for a forwarder whose clients choose their own targets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from forward.model.errors import ConfigError
from forward.model.target import Target


@dataclass(frozen=True, kw_only=True)
class PodPort:
    """One port of one pod, as it is shown to a filter before a transport may connect to it."""

    pod: str
    namespace: str
    labels: Mapping[str, str]
    host_network: bool
    """Whether the pod shares its node's network."""
    number: int
    names: frozenset[str]
    """What the pod's containers and the target's Service call the port."""
    is_declared: bool
    """Whether a container declares the port, or the target's Service leads to it."""
    transport: str
    """The transport's name. It is never `auto`: the filter is called for each transport that `auto` tries."""

    def __str__(self) -> str:
        return f"port {self.number} of pod/{self.pod}"


Objection = Callable[[PodPort], str | None]
"""Returns why the port must not be used, or None if it may be."""

DefaultPort = Callable[[Target, Mapping[int, str | None]], int | None]
"""Picks a port for a target that names none, given the declared TCP ports and their names.

Returns None if it has no choice to offer.
"""


class Filter(NamedTuple):
    """Restricts a target to some ports of some pods.

    A filtered target leads only to pods, never through an ExternalName or to a hand-written endpoint address.
    Targets with equal filters share lookups and connections, so reuse the same functions across requests.
    """

    objection: Objection
    default_port: DefaultPort | None = None
    needs_pods: bool = True
    """If false, /proxy may let the apiserver choose the pod. That needs no RBAC permission to read pods."""


@dataclass(frozen=True, kw_only=True)
class _FilteredTarget(Target):
    filter: Filter


def with_filter(target: Target, filter: Filter, **changes: Any) -> Target:
    """A copy of the target that carries the filter, with any other `changes` to its fields."""
    if target.kind in ("node", "host", "url"):
        raise ConfigError(f"{target} has no pods, so it cannot be restricted to some")
    if filter_of(target):
        raise ConfigError(f"{target} is restricted already")
    return _FilteredTarget(**vars(target) | changes, filter=filter)


def filter_of(target: Target) -> Filter | None:
    return target.filter if isinstance(target, _FilteredTarget) else None


def needs_pods(target: Target) -> bool:
    """Whether the target has a filter that must see each Pod before anything is sent to it."""
    return isinstance(target, _FilteredTarget) and target.filter.needs_pods
