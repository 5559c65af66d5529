"""Finds, in a view, the objects that a target names and the pods that they select."""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from forward.kube.queries import Object, Query, collection, target_query
from forward.model.errors import ConfigError, NotFound
from forward.model.target import Target

T = TypeVar("T")


class View(Protocol):
    """Where a rule reads the cluster's objects. `MirrorView` describes the members."""

    cluster_domain: str

    @property
    def node(self) -> str | None: ...
    def expect(self, query: Query) -> None: ...
    def objects(self, query: Query) -> list[Object]: ...


class Absent(NotFound):
    """Nothing has the target's name or labels."""


def matching(target: Target, view: View) -> list[Object]:
    if objects := view.objects(target_query(target)):
        return objects
    what = f"is named {target.name}" if target.name else f"has the labels {target.selector}"
    raise Absent(f"no {target.kind} {what}" + ("" if target.kind == "node" else f" in {scope_of(target)}"))


def scope_of(target: Target) -> str:
    """The words for where a target is looked up, such as "namespace web", for use in error messages."""
    return "any namespace" if target.all_namespaces else f"namespace {target.namespace}"


def selected_pods(target: Target, owner: Object, view: View) -> list[Object]:
    return view.objects(pods_query(target, owner))


def pods_query(target: Target, owner: Object) -> Query:
    return Query(collection("pod", target.namespace), labels=pod_selector(target, owner))


def pod_selector(target: Target, owner: Object) -> str:
    """The selector of a Service or a workload, in kubectl's syntax."""
    selector = owner["spec"].get("selector") or {}
    if target.kind in ("service", "replicationcontroller"):
        selector = {"matchLabels": selector}
    terms = [f"{key}={value}" for key, value in sorted((selector.get("matchLabels") or {}).items())]
    for term in selector.get("matchExpressions") or ():
        key, operator, values = term["key"], term["operator"], ",".join(term.get("values") or ())
        terms.append(
            {"Exists": key, "DoesNotExist": f"!{key}"}.get(operator, f"{key} {operator.lower()} ({values})")
        )
    if not terms:
        raise ConfigError(f"{target.kind}/{name_of(owner)} has no selector, so its pods cannot be found")
    return ",".join(terms)


def each_with(objects: Iterable[Object], find: Callable[[Object], T]) -> list[tuple[Object, T]]:
    """Pair each object with the result of calling `find` on it.

    An object is skipped if `find` raises `NotFound` or `ConfigError`. If every object is skipped, the first
    error is raised.
    """
    found, errors = [], []
    for item in objects:
        try:
            found.append((item, find(item)))
        except (NotFound, ConfigError) as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    return found


def name_of(item: Object) -> str:
    return str(item["metadata"]["name"])
