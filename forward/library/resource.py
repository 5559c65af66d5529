"""The verbs of the Kubernetes API, for any resource.

Results are dicts. An input is a dict, or one of the official client's models, such as `V1Pod`.
"""

from __future__ import annotations

import builtins
import copy
import logging
import math
import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from typing import Any, Literal, Self, TypeVar
from urllib.parse import quote

import trio

from forward.calls.call import encode_json
from forward.calls.lifetime import Lifetime, seconds
from forward.kube.discovery import ResourceType, parse_api_version
from forward.kube.queries import PAGE_SIZE, Object, Query
from forward.kube.watch import Event, Watch, list_all
from forward.model.arguments import Model, as_dict, check_text, check_type
from forward.model.errors import ConfigError, ForwardError, NotFound, Timeout, copy_error
from forward.model.target import Selector, parse_selector

log = logging.getLogger("forward")

T = TypeVar("T")
Manifest = Mapping[str, Any] | Model
Patch = Manifest | Sequence[Mapping[str, Any]]
Propagation = Literal["Background", "Foreground", "Orphan"]

FIELD_MANAGER = "kube-forward"
_APPLY = "application/apply-patch+yaml"
_SCALE = {"apiVersion": "autoscaling/v1", "kind": "Scale"}
_JSON_STRING = rb'("[^"\\]*+(?:\\.[^"\\]*+)*+")(:?)'
_ESCAPE = rb"(?P<surrogates>(?:\\ud[89a-f]..)+)|\\."
# These subresources of the core API return a byte stream, and not a JSON object. Each value is what the error
# message tells the user to call instead.
_NOT_OBJECTS = {
    "log": "the official client's read_namespaced_pod_log, or kubectl logs",
    "exec": "the official client's stream, or kubectl exec",
    "attach": "the official client's stream, or kubectl attach",
    "portforward": "open_stream",
    "proxy": "request",
}


class Resource:
    """One kind of object, in a namespace or in all. Its API version is discovered on first use."""

    def __init__(
        self,
        lifetime: Lifetime,
        name: str,
        namespace: str | None,
        all_namespaces: bool,
        api_version: str | Sequence[str] | None,
        timeout: float | None,
    ) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][-A-Za-z0-9.]*", name)):
            raise ConfigError(
                f"{name!r} is not a resource", cure="write it like pods, Deployment or jobs.batch"
            )
        if namespace is not None:
            _segment(namespace, "namespace")
            if all_namespaces:
                raise ConfigError("give either a namespace or all_namespaces, not both")
        seconds(timeout)
        check_type("api_version", api_version, str | Iterable | None, "text or a list of texts")
        versions = [api_version] if isinstance(api_version, str) else api_version or ()
        self._versions = [parse_api_version(version) for version in versions]
        self._lifetime, self._name, self._timeout = lifetime, name, timeout
        self._namespace, self._all_namespaces = namespace, all_namespaces

    async def list(
        self,
        *,
        label_selector: Selector | None = None,
        field_selector: str | None = None,
        page_size: int = PAGE_SIZE,
    ) -> builtins.list[Object]:
        """Every object that matches, fetched `page_size` at a time."""
        check_type("page_size", page_size, int | None, "a number")

        async def fetch(found: ResourceType) -> builtins.list[Object]:
            query = await self._query(found, label_selector, field_selector)
            return (await list_all(self._lifetime.api, query, page_size=page_size))[0]

        return await self._run("list", fetch)

    async def get(self, name: str, *, subresource: str | None = None) -> Object:
        return await self._send("GET", _item(name, subresource))

    async def create(self, body: Manifest) -> Object:
        """Create an object. Here, as in `update` and `apply`, `apiVersion` and `kind` may be left out."""
        return await self._send("POST", "", whole=_whole(body))

    async def update(self, body: Manifest, *, subresource: str | None = None) -> Object:
        """Replace an object. Raises `Conflict` if it has changed since its `resourceVersion`."""
        whole = _whole(body)
        return await self._send("PUT", _item(whole["metadata"].get("name"), subresource), whole=whole)

    async def patch(
        self, name: str, patch: Patch, *, strategic: bool = False, subresource: str | None = None
    ) -> Object:
        """Patch an object.

        A dict is sent as a merge patch, or as a strategic merge patch if `strategic` is true. A list is sent
        as a JSON patch.
        """
        patch = as_dict(patch)
        check_type("patch", patch, Mapping | Sequence, "a dict, a model or a list")
        kind = "json" if not isinstance(patch, Mapping) else "strategic-merge" if strategic else "merge"
        return await self._send(
            "PATCH", _item(name, subresource), part=patch, content_type=f"application/{kind}-patch+json"
        )

    async def apply(
        self,
        body: Manifest,
        *,
        field_manager: str = FIELD_MANAGER,
        force: bool = False,
        subresource: str | None = None,
    ) -> Object:
        """Create or update an object with server-side apply.

        Raises `Conflict` if that would change a field that another manager owns, unless `force` is true.
        """
        check_text(field_manager=field_manager)
        whole = _whole(body)
        return await self._send(
            "PATCH",
            _item(whole["metadata"].get("name"), subresource),
            {"fieldManager": field_manager, "force": "true" if force else None},
            whole=whole,
            content_type=_APPLY,
        )

    async def delete(
        self, name: str, *, propagation: Propagation = "Background", grace_period: int | None = None
    ) -> None:
        """Begin an object's deletion, which finalizers and a grace period may hold up."""
        check_text(propagation=propagation)
        check_type("grace_period", grace_period, int | None, "a number of seconds")
        query = {"propagationPolicy": propagation, "gracePeriodSeconds": grace_period}
        await self._send("DELETE", _item(name, None), query)

    def watch(
        self,
        *,
        label_selector: Selector | None = None,
        field_selector: str | None = None,
        timeout: float | None = None,
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Watch the matching objects.

        The iterator first yields an `ADDED` event for each object that exists on entering the block, and then
        an event for every change. It raises `Timeout` if no event comes within `timeout` seconds.

        The watch resumes after an outage. If the apiserver no longer has the missed events (a 410), the
        objects are listed again, and each difference from our copy becomes one event. If RBAC allows `list`
        but not `watch`, the objects are polled.
        """
        return open_events(self, label_selector, field_selector, timeout)

    async def _send(
        self,
        method: str,
        item: str,
        query: Mapping[str, Any] | None = None,
        *,
        whole: Mapping[str, Any] | None = None,
        part: Patch | None = None,
        content_type: str = "application/json",
    ) -> Object:
        namespace = self._namespace or (whole["metadata"].get("namespace") if whole is not None else None)

        async def send(found: ResourceType) -> Object:
            _check_is_object(found, item)
            body: object = part
            if whole is not None:
                found = found if self._versions else _in_version_of(whole, found)
                is_scale = _subresource(item) == "scale"
                body = {
                    **(_SCALE if is_scale else {"apiVersion": found.api_version, "kind": found.kind}),
                    **whole,
                }
            if found.namespaced and not namespace and self._all_namespaces:
                raise ConfigError(f"with all_namespaces, it is unclear which of the {found.plural} is meant")
            scope = namespace or await self._lifetime.api.default_namespace()
            _segment(scope, "namespace")
            return await self._lifetime.api.call(
                method,
                found.path(scope) + item,
                query,
                body=None if body is None else _encode(body, content_type),
                content_type=content_type,
                timeout=math.inf,
            )

        return await self._run(method, send)

    async def _run(self, verb: str, work: Callable[[ResourceType], Awaitable[T]]) -> T:
        lifetime = self._lifetime
        try:
            with lifetime.within(self._timeout, f"the apiserver did not answer {verb} {self._name}"):
                await trio.lowlevel.checkpoint_if_cancelled()
                return await work(await lifetime.discovery.find(self._name, self._versions))
        except NotFound as error:
            if '" not found' not in error.fact:
                lifetime.discovery.forget()  # the resource type itself may be gone
            raise
        except Timeout:
            lifetime.api.drop_idle()
            raise

    async def _query(self, found: ResourceType, labels: Selector | None, fields: str | None) -> Query:
        check_text(field_selector=fields)
        api = self._lifetime.api
        namespace = None if self._all_namespaces else self._namespace or await api.default_namespace()
        return Query(found.path(namespace), labels=parse_selector(labels) if labels else None, fields=fields)


class Events:
    """The events of a watch.

    Transient errors are retried silently. Any other error is raised, and the caller may then go on reading.
    """

    def __init__(self, lifetime: Lifetime, watch: Watch, name: str, timeout: float | None) -> None:
        self._lifetime, self._name, self._timeout = lifetime, name, timeout
        self._watch: Watch | None = watch
        self._pending: deque[Event] = deque()
        lifetime.own(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return await self.receive()

    async def receive(self) -> Event:
        await trio.lowlevel.checkpoint()
        if not self._pending:
            await self.fill(self._timeout, "did not change", at_least=1)
        event = self._pending.popleft()
        # The caller gets a copy to modify freely, because the watch compares later versions with the
        # original.
        return Event(event.type, copy.deepcopy(event.object))

    async def fill(self, timeout: float | None, failure: str, at_least: int) -> None:
        trouble = None
        try:
            with self._lifetime.within(timeout, f"the {self._name} {failure}"):
                while self._watch:
                    try:
                        self._pending += await self._watch.changes()
                    except ForwardError as error:
                        if not error.is_transient:
                            raise
                        if trouble is None:
                            log.info("the watch of %s will resume: %s", self._name, error)
                        trouble = error
                    else:
                        trouble = None
                        if len(self._pending) >= at_least:
                            return
                raise ConfigError("the watch was used after its block ended")
        except Timeout as error:
            raise copy_error(error, f": {trouble}" if trouble else "") from trouble

    def put_back(self, event: Event) -> None:
        self._pending.appendleft(event)

    def close(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None

    abort = close


@asynccontextmanager
async def open_events(
    resource: Resource, labels: Selector | None, fields: str | None, timeout: float | None
) -> AsyncIterator[Events]:
    """`Resource.watch`, but typed to yield `Events`, whose `put_back` is needed by `sync` and `aio`."""
    seconds(timeout)
    lifetime = resource._lifetime
    query = await resource._run("watch", lambda found: resource._query(found, labels, fields))
    with closing(Events(lifetime, Watch(lifetime.api, query), resource._name, timeout)) as events:
        await events.fill(resource._timeout, "were not listed", at_least=0)
        yield events


def _whole(body: Manifest) -> Object:
    fields = as_dict(body)
    if isinstance(fields, Mapping) and isinstance(metadata := as_dict(fields.get("metadata")), Mapping):
        return {**fields, "metadata": metadata}
    raise ConfigError("body takes a dict that has a metadata dict, or the official client's model")


def _encode(body: object, content_type: str) -> bytes:
    text = encode_json(body)
    return re.sub(_JSON_STRING, _as_yaml_string, text) if content_type == _APPLY else text


def _as_yaml_string(match: re.Match[bytes]) -> bytes:
    """The apiserver reads the body of an `apply` as YAML, which takes most JSON but not all.

    YAML has no surrogate pairs, and needs a `?` before a key of over 1,024 characters.
    """
    string, colon = match.groups()
    string = re.sub(_ESCAPE, _as_yaml_escape, string)
    return (b"? " if colon and len(string) > 1000 else b"") + string + colon


def _as_yaml_escape(match: re.Match[bytes]) -> bytes:
    if not match["surrogates"]:
        return match[0]
    # A lone surrogate becomes U+FFFD, as it does when the apiserver reads JSON.
    text = bytes.fromhex(match[0].replace(rb"\u", b"").decode()).decode("utf-16-be", "replace")
    return text.encode()


def _subresource(item: str) -> str:
    return item[1:].partition("/")[2]


def _check_is_object(found: ResourceType, item: str) -> None:
    subresource = _subresource(item)
    if found.api_version == "v1" and (cure := _NOT_OBJECTS.get(subresource)):
        raise ConfigError(
            f"{found.plural}/{subresource} is a stream of bytes, not an object", cure=f"use {cure}"
        )


def _in_version_of(body: Mapping[str, Any], found: ResourceType) -> ResourceType:
    """Return `found` with the API version that `body` declares, if that version is in the same group.

    For example, an `autoscaling/v1` object must be sent to the v1 URL even if the cluster prefers v2.
    """
    version = parse_api_version(body.get("apiVersion") or found.api_version)
    same_group = version.rpartition("/")[0] == found.api_version.rpartition("/")[0]
    return found._replace(api_version=version) if same_group else found


def _item(name: object, subresource: str | None) -> str:
    return _segment(name, "name") + ("" if subresource is None else _segment(subresource, "subresource"))


def _segment(text: object, what: str) -> str:
    """Return `text` as a path segment, or raise `ConfigError` if it could change the path's meaning.

    Escaping is not enough, because the apiserver decodes a path before it routes it.
    """
    if (
        not isinstance(text, str)
        or text in ("", ".", "..")
        or re.search("[/%]", text)
        or not text.isprintable()
    ):
        raise ConfigError(f"{text!r} is not a valid {what}")
    return "/" + quote(text, safe=":@")
