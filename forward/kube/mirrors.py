"""Local copies of the cluster's objects, kept current by shared watches.

A *mirror* is the copy for one query, and has one watch. A *view* is one resolver's access to the mirrors. A
*topic* is the part of a mirror that a view reads, such as the pods labelled `app=web`. When an object
changes, only the views whose topic contains that object are notified.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import trio

from forward.kube.client import ApiClient
from forward.kube.queries import Object, Query
from forward.kube.quota import OverQuota
from forward.kube.trim import trim
from forward.kube.watch import Event, Watch
from forward.model.errors import Forbidden, ForwardError, copy_error

# The most filtered watches on one collection, since each is a TLS connection. Further queries share one watch
# of the whole collection.
MAX_NARROW_WATCHES = 8

_EQUALITIES = re.compile(r"[\w./-]+=[\w.-]*(,[\w./-]+=[\w.-]*)*")
_NAMESPACED = re.compile(r"(.+)/namespaces/([^/]+)/([^/]+)")

_ByName = dict[str, Object]
_Texts = tuple[str | None, ...]


class _Topic(NamedTuple):
    """The objects in a mirror whose labels `keys` have the given `values`.

    For example, the selector `app=web` is `keys=("app",)` and `values=("web",)`.
    """

    keys: _Texts = ()
    """Label names. A key of None stands for the object's name. With no keys, every object matches."""
    values: _Texts = ()

    @classmethod
    def of(cls, query: Query) -> "_Topic":
        terms = [term.split("=") for term in query.labels.split(",")] if query.labels else []
        return cls(*zip(*terms, *([(None, query.name)] if query.name else []), strict=True))


class Pending(Exception):
    """The apiserver has not answered the query's first list request yet."""


class _Mirror:
    def __init__(self) -> None:
        self.objects: _ByName | None = None
        self.error: ForwardError | None = None
        self.views: dict[_Topic, set[MirrorView]] = {}
        self.scope = trio.CancelScope()
        self.watch: Watch | None = None
        self.indexes: dict[_Texts, dict[_Texts, _ByName]] = {}  # by a topic's keys, then by its values

    def select(self, topic: _Topic) -> list[Object]:
        if topic.keys not in self.indexes:
            index = self.indexes[topic.keys] = {}
            for name, item in (self.objects or {}).items():
                index.setdefault(_values(item, topic.keys), {})[name] = item
        return list(self.indexes[topic.keys].get(topic.values, {}).values())

    async def run(self, api: ApiClient, query: Query) -> None:
        watch = self.watch = Watch(api, query, trim)
        try:
            with self.scope:
                while True:
                    for topic in await self._advance(watch):
                        for view in self.views.get(topic, ()):
                            view.on_change()
        finally:
            watch.close()

    async def _advance(self, watch: Watch) -> set[_Topic]:
        """Wait for changes or an error, and return the topics whose views must be notified."""
        try:
            changes = await watch.changes()
        except OverQuota as error:  # the watch has dropped its objects, and will list them again
            self.objects, self.indexes, self.error = None, {}, error
            return set(self.views)
        except ForwardError as error:
            # While the apiserver is unreachable, keep its last answer. That may be the objects, or a
            # Forbidden error that made the resolver choose another kind of lookup.
            if isinstance(self.error, Forbidden) and error.is_transient:
                return set()
            is_news, self.error = self.objects is None and repr(error) != repr(self.error), error
            return set(self.views) if is_news else set()
        if self.objects is None:
            self.objects = {_full_name(item): item for item in watch.objects.values()}
            return set(self.views)
        return {topic for change in changes for topic in self._apply(self.objects, change)}

    def _apply(self, objects: _ByName, change: Event) -> Iterator[_Topic]:
        name, new = _full_name(change.object), None if change.type == "DELETED" else change.object
        old = objects.get(name)
        _put(objects, name, new)
        for keys, index in self.indexes.items():
            current = _values(new, keys) if new else None
            for values in {_values(item, keys) for item in (old, new) if item}:
                _put(index.setdefault(values, {}), name, new if values == current else None)
                if not index[values]:
                    del index[values]
                yield _Topic(keys, values)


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

    def join(self, query: Query, topic: _Topic, view: "MirrorView") -> _Mirror:
        if (mirror := self._mirrors.get(query)) is None:
            mirror = self._mirrors[query] = _Mirror()
            self._nursery.start_soon(mirror.run, self.api, query)
        mirror.views.setdefault(topic, set()).add(view)
        return mirror

    def recheck(self, query: Query) -> None:
        if watch := self._mirrors[query].watch:
            watch.recheck()

    def leave(self, query: Query, topic: _Topic, view: "MirrorView") -> None:
        mirror = self._mirrors[query]
        mirror.views[topic].remove(view)
        if not mirror.views[topic]:
            del mirror.views[topic]
        if not any(other.keys == topic.keys for other in mirror.views):
            mirror.indexes.pop(topic.keys, None)
        if not mirror.views:
            mirror.scope.cancel()
            del self._mirrors[query]


class MirrorView:
    """One resolver's access to the mirrors. `on_change` is called when objects that it has read change."""

    def __init__(
        self, mirrors: Mirrors, on_change: Callable[[], None], *, all_namespaces: bool = False
    ) -> None:
        """With `all_namespaces`, the same query in many namespaces takes one watch of the whole cluster."""
        self.on_change, self._all_namespaces = on_change, all_namespaces
        self.cluster_domain = mirrors.api.credentials.spec.cluster_domain
        self._mirrors = mirrors
        self._joined: set[tuple[Query, _Topic]] = set()
        self._seen: set[tuple[Query, _Topic]] = set()
        self._answers: dict[Query, list[Object]] = {}

    @property
    def node(self) -> str | None:
        """The node of this cluster that the process runs on.

        None if the process runs elsewhere, and possibly before the first list has arrived.
        """
        return self._mirrors.api.credentials.node

    def expect(self, query: Query) -> None:
        """Start watching objects that will be asked for soon, so that several lists can load at once."""
        if self._mirrors.should_share(query):
            self._join(Query(query.path), _Topic.of(query))
        else:
            self._join(query, _Topic())

    def objects(self, query: Query) -> list[Object]:
        """Return the matching objects. Until the first list arrives, raises `Pending` or the list's error."""
        objects = self._answers[query] = self._look_up(query)
        return objects

    def looked_at(self, path: str) -> list[Object]:
        """The objects of one collection that `objects` has returned since the last `drop_unseen`."""
        return [item for query, items in self._answers.items() if query.path == path for item in items]

    def recheck(self) -> None:
        """Reopen this view's watches in case one has hung. `Watch.recheck` limits how often that happens."""
        for query, _ in self._joined:
            self._mirrors.recheck(query)

    def drop_unseen(self) -> None:
        """Stop watching whatever was not looked at since the last call."""
        for query, topic in self._joined - self._seen:
            self._mirrors.leave(query, topic, self)
        self._joined, self._seen, self._answers = self._seen, set(), {}

    def close(self) -> None:
        self._seen = set()
        self.drop_unseen()

    def _look_up(self, query: Query) -> list[Object]:
        if self._all_namespaces and not query.name and (match := _NAMESPACED.fullmatch(query.path)):
            group, namespace, plural = match.groups()
            with suppress(Forbidden):  # the user may have RBAC permission only in single namespaces
                everywhere = self._look_up(query._replace(path=f"{group}/{plural}"))
                return [item for item in everywhere if item["metadata"]["namespace"] == namespace]
        if self._mirrors.should_share(query):
            with suppress(Forbidden):  # a Role may allow only certain objects, by `resourceNames`
                return self._select(Query(query.path), _Topic.of(query))
        return self._select(query, _Topic())

    def _select(self, query: Query, topic: _Topic) -> list[Object]:
        mirror = self._join(query, topic)
        if mirror.objects is None:
            raise copy_error(mirror.error) if mirror.error else Pending
        return mirror.select(topic)

    def _join(self, query: Query, topic: _Topic) -> _Mirror:
        self._joined.add((query, topic))
        self._seen.add((query, topic))
        return self._mirrors.join(query, topic, self)


def _put(objects: _ByName, name: str, item: Object | None) -> None:
    if item:
        objects[name] = item
    else:
        objects.pop(name, None)


def _name(item: Object) -> str:
    return str(item["metadata"]["name"])


def _full_name(item: Object) -> str:
    return f"{item['metadata'].get('namespace')}/{_name(item)}"


def _values(item: Object, keys: _Texts) -> _Texts:
    labels: dict[str, str] = item["metadata"].get("labels", {})
    return tuple(labels.get(key) if key else _name(item) for key in keys)
