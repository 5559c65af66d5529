"""Local copies of the cluster's objects: one watch for each query, shared by all who look at it."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import trio

from forward.errors import Forbidden, ForwardError, copy_error
from forward.kube.client import ApiClient, Object
from forward.kube.status import is_transient
from forward.kube.watch import Event, Query, Watch

# Each watch is a TLS connection. Past this many on one collection, further queries share one of all of it.
MAX_NARROW_WATCHES = 8

_EQUALITIES = re.compile(r"[\w./-]+=[\w.-]*(,[\w./-]+=[\w.-]*)*")

_ByName = dict[str, Object]
_Topic = tuple[str | None, str | None]
"""A label and its value, or None and a name. A change wakes only the views of the topics that it touches."""


class Pending(Exception):
    """The first list is not in yet."""


class _Mirror:
    def __init__(self) -> None:
        self.objects: _ByName | None = None
        self.error: ForwardError | None = None
        self.views: dict[_Topic | None, set[View]] = {}
        """By what they look at; None is every object."""
        self.scope = trio.CancelScope()
        self._indexes: dict[str | None, dict[str | None, _ByName]] = {}  # by a topic's label, then its value

    def select(self, query: Query) -> list[Object]:
        """Answer a narrower query, for a name or for labels' values."""
        terms = _terms(query)
        key, value = terms[0]
        if key not in self._indexes:
            index = self._indexes[key] = {}
            for name, item in (self.objects or {}).items():
                index.setdefault(_value(item, key), {})[name] = item
        found = self._indexes[key].get(value, {}).values()
        return [item for item in found if all(_value(item, key) == value for key, value in terms)]

    async def run(self, api: ApiClient, query: Query) -> None:
        watch = Watch(api, query, _trim)
        try:
            with self.scope:
                while True:
                    for topic in await self._advance(watch):
                        for view in self.views.get(topic, ()):
                            view.on_change()
        finally:
            watch.close()

    async def _advance(self, watch: Watch) -> set[_Topic | None]:
        """Wait for news, and return the topics that it touches."""
        try:
            changes = await watch.changes()
        except ForwardError as error:
            # The last answer stands while the apiserver is away: the objects, or the refusal that a rule
            # has found a way round.
            if isinstance(self.error, Forbidden) and is_transient(error):
                return set()
            is_news, self.error = self.objects is None and repr(error) != repr(self.error), error
            return set(self.views) if is_news else set()
        if self.objects is None:
            self.objects = {_name(item): item for item in watch.objects.values()}
            return set(self.views)
        return {topic for change in changes for topic in self._apply(self.objects, change)}

    def _apply(self, objects: _ByName, change: Event) -> Iterator[_Topic | None]:
        name, new = _name(change.object), None if change.type == "DELETED" else change.object
        old = objects.get(name)
        _put(objects, name, new)
        yield None
        for key, index in self._indexes.items():
            for value in {_value(item, key) for item in (old, new) if item}:
                _put(index.setdefault(value, {}), name, new if new and _value(new, key) == value else None)
                if not index[value]:
                    del index[value]
                yield key, value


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

    def join(self, query: Query, topic: _Topic | None, view: "View") -> _Mirror:
        if (mirror := self._mirrors.get(query)) is None:
            mirror = self._mirrors[query] = _Mirror()
            self._nursery.start_soon(mirror.run, self.api, query)
        mirror.views.setdefault(topic, set()).add(view)
        return mirror

    def leave(self, query: Query, topic: _Topic | None, view: "View") -> None:
        mirror = self._mirrors[query]
        mirror.views[topic].remove(view)
        if not mirror.views[topic]:
            del mirror.views[topic]
        if not mirror.views:
            mirror.scope.cancel()
            del self._mirrors[query]


class View:
    """What one resolver looks at."""

    def __init__(self, mirrors: Mirrors, on_change: Callable[[], None]) -> None:
        self.on_change = on_change
        self._mirrors = mirrors
        self._joined: set[tuple[Query, _Topic | None]] = set()
        self._seen: set[tuple[Query, _Topic | None]] = set()
        self._answers: dict[Query, list[Object]] = {}

    def expect(self, query: Query) -> None:
        """Start on objects that will be asked for, so that two lists run side by side."""
        if self._mirrors.should_share(query):
            self._join(Query(query.path), _terms(query)[0])
        else:
            self._join(query, None)

    def objects(self, query: Query) -> list[Object]:
        """Raises `Pending` until the objects are known, or the error that keeps them from being."""
        objects = self._answers[query] = self._look_up(query)
        return objects

    def looked_at(self, path: str) -> list[Object]:
        """The objects of one collection that have been handed out since the last `drop_unseen`."""
        return [item for query, items in self._answers.items() if query.path == path for item in items]

    def drop_unseen(self) -> None:
        """Stop watching whatever was not looked at since the last call."""
        for query, topic in self._joined - self._seen:
            self._mirrors.leave(query, topic, self)
        self._joined, self._seen, self._answers = self._seen, set(), {}

    def close(self) -> None:
        self._seen = set()
        self.drop_unseen()

    def _look_up(self, query: Query) -> list[Object]:
        if self._mirrors.should_share(query):
            with suppress(Forbidden):  # a Role may name just some objects
                return self._synced(Query(query.path), _terms(query)[0]).select(query)
        return list((self._synced(query, None).objects or {}).values())

    def _synced(self, query: Query, topic: _Topic | None) -> _Mirror:
        mirror = self._join(query, topic)
        if mirror.objects is None:
            raise copy_error(mirror.error) if mirror.error else Pending
        return mirror

    def _join(self, query: Query, topic: _Topic | None) -> _Mirror:
        self._joined.add((query, topic))
        self._seen.add((query, topic))
        return self._mirrors.join(query, topic, self)


def _terms(query: Query) -> list[_Topic]:
    pairs = [term.partition("=") for term in query.labels.split(",")] if query.labels else []
    labels: list[_Topic] = [(key, value) for key, _, value in pairs]
    return [(None, query.name), *labels] if query.name else labels


def _put(objects: _ByName, name: str, item: Object | None) -> None:
    if item:
        objects[name] = item
    else:
        objects.pop(name, None)


def _name(item: Object) -> str:
    return str(item["metadata"]["name"])


def _value(item: Object, key: str | None) -> str | None:
    labels: dict[str, str] = item["metadata"].get("labels", {})
    return labels.get(key) if key else _name(item)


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
