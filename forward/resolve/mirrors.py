"""Local copies of the cluster's objects: one watch for each query, shared by all who look at it."""

import re
from collections.abc import Callable
from contextlib import suppress

import trio

from forward.errors import Forbidden, ForwardError, copy_error
from forward.kube.client import ApiClient, Object
from forward.kube.status import is_transient
from forward.kube.watch import Query, Watch

# Each watch is a TLS connection. Past this many on one collection, further queries share one of all of it.
MAX_NARROW_WATCHES = 8

_EQUALITIES = re.compile(r"[\w./-]+=[\w.-]*(,[\w./-]+=[\w.-]*)*")


class Pending(Exception):
    """The first list is not in yet."""


class _Mirror:
    def __init__(self) -> None:
        self.objects: list[Object] | None = None
        self.error: ForwardError | None = None
        self.views: set[View] = set()
        self.scope = trio.CancelScope()
        self._indexes: dict[str | None, dict[str | None, list[Object]]] = {}  # by label; None is the name

    def select(self, query: Query) -> list[Object]:
        """Answer a narrower query, for a name or for labels' values."""
        terms = [term.split("=") for term in query.labels.split(",")] if query.labels else []
        key, value = (None, query.name) if query.name else terms[0]
        if key not in self._indexes:
            index = self._indexes[key] = {}
            for item in self.objects or ():
                index.setdefault(_label(item, key) if key else item["metadata"]["name"], []).append(item)
        found = self._indexes[key].get(value, ())
        return [item for item in found if all(_label(item, key) == value for key, value in terms)]

    async def run(self, api: ApiClient, query: Query) -> None:
        watch = Watch(api, query, _trim)
        try:
            with self.scope:
                while True:
                    if await self._advance(watch):
                        for view in self.views:
                            view.on_change()
        finally:
            watch.close()

    async def _advance(self, watch: Watch) -> bool:
        try:
            changes = await watch.changes()
        except ForwardError as error:
            # The last answer stands while the apiserver is away: the objects, or the refusal that a rule
            # has found a way round.
            if isinstance(self.error, Forbidden) and is_transient(error):
                return False
            is_news, self.error = self.objects is None and repr(error) != repr(self.error), error
            return is_news
        if changes or self.objects is None:
            self.objects, self._indexes = list(watch.objects.values()), {}
            return True
        return False


class Mirrors:
    def __init__(self, api: ApiClient, nursery: trio.Nursery) -> None:
        self.api = api
        self._nursery = nursery
        self._mirrors: dict[Query, _Mirror] = {}

    def should_share(self, query: Query) -> bool:
        """Whether to answer `query` from a watch of its whole collection."""
        if query in self._mirrors or not (query.name or _EQUALITIES.fullmatch(query.labels or "")):
            return False
        return Query(query.path) in self._mirrors or (
            sum(other.path == query.path for other in self._mirrors) >= MAX_NARROW_WATCHES
        )

    def join(self, query: Query, view: "View") -> _Mirror:
        if (mirror := self._mirrors.get(query)) is None:
            mirror = self._mirrors[query] = _Mirror()
            self._nursery.start_soon(mirror.run, self.api, query)
        mirror.views.add(view)
        return mirror

    def leave(self, query: Query, view: "View") -> None:
        mirror = self._mirrors[query]
        mirror.views.remove(view)
        if not mirror.views:
            mirror.scope.cancel()
            del self._mirrors[query]


class View:
    """What one resolver looks at."""

    def __init__(self, mirrors: Mirrors, on_change: Callable[[], None]) -> None:
        self.on_change = on_change
        self._mirrors = mirrors
        self._joined: set[Query] = set()
        self._seen: set[Query] = set()
        self._answers: dict[Query, list[Object]] = {}

    def expect(self, query: Query) -> None:
        """Start on objects that will be asked for, so that two lists run side by side."""
        self._join(Query(query.path) if self._mirrors.should_share(query) else query)

    def objects(self, query: Query) -> list[Object]:
        """Raises `Pending` until the objects are known, or the error that keeps them from being."""
        objects = self._answers[query] = self._look_up(query)
        return objects

    def looked_at(self, path: str) -> list[Object]:
        """The objects of one collection that have been handed out since the last `drop_unseen`."""
        return [item for query, items in self._answers.items() if query.path == path for item in items]

    def drop_unseen(self) -> None:
        """Stop watching whatever was not looked at since the last call."""
        for query in self._joined - self._seen:
            self._mirrors.leave(query, self)
        self._joined, self._seen, self._answers = self._seen, set(), {}

    def close(self) -> None:
        self._seen = set()
        self.drop_unseen()

    def _look_up(self, query: Query) -> list[Object]:
        if self._mirrors.should_share(query):
            with suppress(Forbidden):  # a Role may name just some objects
                return self._synced(Query(query.path)).select(query)
        return self._synced(query).objects or []

    def _synced(self, query: Query) -> _Mirror:
        mirror = self._join(query)
        if mirror.objects is None:
            raise copy_error(mirror.error) if mirror.error else Pending
        return mirror

    def _join(self, query: Query) -> _Mirror:
        self._joined.add(query)
        self._seen.add(query)
        return self._mirrors.join(query, self)


def _label(item: Object, key: str) -> str | None:
    labels: dict[str, str] = item["metadata"].get("labels", {})
    return labels.get(key)


def _trim(item: Object) -> Object:
    """Keep what the rules read: a pod is some 20 KB of Python objects, and a target may have thousands."""
    trimmed = _only(item, "endpoints", "ports", "addressType")
    trimmed["metadata"] = _only(
        item["metadata"], "name", "uid", "resourceVersion", "labels", "deletionTimestamp"
    )
    spec, status = item.get("spec") or {}, item.get("status") or {}
    trimmed["spec"] = _only(spec, "selector", "ports", "type", "clusterIP", "hostNetwork", "hostname")
    if containers := [*spec.get("containers", ()), *spec.get("initContainers", ())]:
        trimmed["spec"]["ports"] = [port for container in containers for port in container.get("ports") or ()]
    trimmed["status"] = _only(status, "phase", "podIP", "addresses", "daemonEndpoints")
    trimmed["status"]["ready"] = any(
        condition.get("type") == "Ready" and condition.get("status") == "True"
        for condition in status.get("conditions") or ()
    )
    return trimmed


def _only(mapping: Object, *keys: str) -> Object:
    return {key: mapping[key] for key in keys if mapping.get(key) is not None}
