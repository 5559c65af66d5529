"""List and watch: keeps a local copy of some objects current across timeouts, errors and outages."""

import math
import random
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

import trio

from forward.concurrency.backoff import Backoff
from forward.credentials.access import Access
from forward.http.client import ClientResponse
from forward.kube.client import BUSY_RETRIES, CALL_SECONDS, ApiClient, parse_object
from forward.kube.queries import PAGE_SIZE, Object, Query
from forward.kube.quota import TENANT_PAGE_SIZE, Charge, OverQuota
from forward.kube.status import api_error
from forward.model.cuts import Cut
from forward.model.errors import ApiError, Forbidden, NotFound, Timeout, as_forward_error

LIST_ATTEMPTS = 3
# The timeout for one page of a list. A slower page most likely means a dead link. In case the apiserver is
# only slow, the timeout doubles for the next try.
PAGE_SECONDS = 10.0
MAX_PAGE_SECONDS = 60
MAX_EVENT = 16 * 1024 * 1024

# A watch lasts between this long and twice as long, as in client-go.
WATCH_SECONDS = 300
# How long a short watch lasts. The apiserver checks RBAC permissions only when a watch opens, so a watch that
# must notice a revoked permission is reopened this often. With many short watches, each lasts longer, so that
# a cluster sees about two renewals a second at most.
SHORT_WATCH_SECONDS = 10
# A watch counts as hung if it is still open this many seconds after the apiserver should have ended it.
WATCH_GRACE = 3
# A watch counts as hung if the apiserver has not answered its request within this time.
OPEN_SECONDS = 13
# The apiserver sends a bookmark event every minute, so a watch that is silent for this long counts as hung.
SILENT_SECONDS = 90
# The apiserver leaves a bookmark out if no object of that kind has changed anywhere, so a sound watch can be
# silent too. After one silent watch, we ask the apiserver to end each next watch after this many seconds.
# That clean end shows that the watch has not hung, and leaves its connection fit for the next request.
QUIET_WATCH_SECONDS = 85
# A failed connection to a pod reopens the watches that found the pod, in case they have hung. This is the
# shortest time between two such renewals of one watch, however many connections fail.
RECHECK_SECONDS = 10
# The interval between polls, for a user who may not watch. It is under one second, the shortest `preStop`
# sleep, so that we see a pod terminating before it stops serving. With many queries the interval grows, so
# that all together make ten polls a second.
POLL_SECONDS = 0.8
# Watching is tried again after this many polls, since the RBAC permission may have been granted by then.
POLLS_BETWEEN_WATCHES = 60


@dataclass(frozen=True)
class Event:
    type: Literal["ADDED", "MODIFIED", "DELETED"]
    object: Object


def _whole(item: Object) -> Object:
    return item


async def list_all(
    api: ApiClient,
    query: Query,
    *,
    trim: Callable[[Object], Object] = _whole,
    page_size: int = PAGE_SIZE,
    timeout: float = CALL_SECONDS,
    retries: int = BUSY_RETRIES,
) -> tuple[list[Object], str]:
    """Return every page's objects, and the version from which to watch them."""
    if api.quota.is_tenant:
        page_size = min(page_size, TENANT_PAGE_SIZE)
    items: list[Object] = []
    token, attempts, pages = None, 1, 0
    with closing(Charge(api.quota)) as charge:
        while (pages := pages + 1) <= api.quota.max_pages:
            parameters = {**query.parameters, "limit": page_size, "continue": token}
            try:
                found, metadata = _unpack(
                    await api.call("GET", query.path, parameters, timeout=timeout, retries=retries), trim
                )
            except ApiError as error:
                if error.status != 410 or attempts == LIST_ATTEMPTS:
                    raise
                items, token, attempts = [], None, attempts + 1
                continue
            charge.add(found, metadata)
            items += found
            if not (token := metadata.get("continue")):
                return items, metadata.get("resourceVersion", "")
    raise OverQuota(f"the tenant's list of {query.path} has more than {api.quota.max_pages} pages")


def _unpack(page: Object, trim: Callable[[Object], Object]) -> tuple[list[Object], Object]:
    """Return a page's trimmed items and its metadata, so that the rest can be freed at once."""
    # The items of a list have no `apiVersion` or `kind`, so we copy those from the list.
    identity = {"apiVersion": page.get("apiVersion"), "kind": page.get("kind", "").removesuffix("List")}
    return [trim(identity | item) for item in page.get("items") or ()], page.get("metadata") or {}


class Watch:
    """Keeps a copy of the objects that match a query. Its owner must `close` it.

    A watch has no task of its own, and makes progress only while `changes` runs. If RBAC forbids `watch`, it
    polls with `list`. If RBAC forbids `list` too, and the query names one object, it polls with `get`.
    """

    def __init__(
        self,
        api: ApiClient,
        query: Query,
        trim: Callable[[Object], Object] = _whole,
        *,
        is_short: bool = False,
    ) -> None:
        self.objects: dict[tuple[str, str], Object] = {}
        self._api, self._query, self._trim = api, query, trim
        self._version: str | None = None
        self._response: ClientResponse | None = None
        self._buffer = bytearray()
        self._kept, self._buffered = Charge(api.quota), Charge(api.quota)
        self._is_short = is_short
        self._is_quiet = self._has_ended_cleanly = False
        self._opened_at = self._heard_at = self._ends_by = self._resume_at = self._rechecked_at = -math.inf
        self._reading: trio.CancelScope | None = None
        self._polls_left = 0
        self._may_list = True
        self._list_was_refused = self._watch_was_refused = False
        self._page_seconds = PAGE_SECONDS
        self._backoff = Backoff(0.25, 2)
        self._refusal_backoff = Backoff(1, 30)
        api.watches += 1
        api.short_watches += is_short

    async def changes(self) -> list[Event]:
        """Wait for changes, and return them. The list may be empty. The first call lists what exists.

        If this raises a `ForwardError`, call it again. The next call backs off as needed, and misses no
        change.
        """
        await trio.sleep_until(self._resume_at)
        try:
            if self._version is None:
                return await self._relist()
            return await self._follow()
        except Exception as failure:
            error = as_forward_error(failure)
            failure.__traceback__ = None  # its frames may hold a whole list, and callers keep the error
            self._end_response()
            if isinstance(error, OverQuota):
                self.objects, self._version = {}, None
                self._kept.close()
            if isinstance(error, Cut):
                self._api.drop_idle()  # whatever cut this connection may have broken the idle ones too
            if isinstance(error, Timeout):
                self._page_seconds = min(self._page_seconds * 2, MAX_PAGE_SECONDS)
            # If we were checking whether a missing RBAC permission has been granted, go back to polling.
            if self._list_was_refused or self._watch_was_refused:
                self._may_list = not self._list_was_refused
                self._version, self._polls_left = None, POLLS_BETWEEN_WATCHES
            backoff = self._backoff if error.is_transient else self._refusal_backoff
            self._resume_at = trio.current_time() + max(backoff.next(), error.retry_after or 0)
            raise error from error.__cause__

    def renew(self) -> None:
        """Close the open watch request, so that `changes` opens another.

        The new request starts from the last event received, so it delivers any events that a hung request
        missed.
        """
        if self._reading:
            self._reading.cancel()
        else:
            self._end_response()

    def recheck(self) -> None:
        """Renew the watch, because a connection to a pod that it lists has failed and its copy may be stale.

        Does nothing if the watch opened in the last second, or was rechecked within `RECHECK_SECONDS`.
        """
        now = trio.current_time()
        if self._response and now >= max(self._opened_at + 1, self._rechecked_at + RECHECK_SECONDS):
            self._rechecked_at = now
            self.renew()

    def close(self) -> None:
        self._end_response()
        self._kept.close()
        self._api.heartbeat.unsubscribe(self.renew)
        self._api.watches -= 1
        self._api.short_watches -= self._is_short

    async def _relist(self) -> list[Event]:
        started = trio.current_time()
        items, version = await self._list()
        if trio.current_time() < started + PAGE_SECONDS:
            self._page_seconds = PAGE_SECONDS
        if self._polls_left:
            self._polls_left -= 1
            self._resume_at = trio.current_time() + max(POLL_SECONDS, self._api.watches / 10)
            self._may_list |= not self._polls_left
        else:
            self._version = version
        self._refusal_backoff.reset()
        before, self.objects = self.objects, {_key(item): item for item in items}
        events = []
        for key, old in list(before.items()):
            if key not in self.objects or self.objects[key]["metadata"].get("uid") != old["metadata"].get(
                "uid"
            ):
                events.append(Event("DELETED", before.pop(key)))
        for key, new in self.objects.items():
            if key not in before:
                events.append(Event("ADDED", new))
            elif new["metadata"].get("resourceVersion") != before[key]["metadata"].get("resourceVersion"):
                events.append(Event("MODIFIED", new))
            else:
                self.objects[key] = before[key]  # unchanged, so share the copy that the caller already holds
        self._kept.close()
        self._kept.add(self._version, *self.objects.values())
        return events

    async def _list(self) -> tuple[list[Object], str]:
        """List the objects.

        An error with a `Retry-After` is raised at once, without a retry, so that the caller can report the
        cause.
        """
        if self._may_list:
            try:
                listed = await list_all(
                    self._api, self._query, trim=self._trim, timeout=self._page_seconds, retries=0
                )
            except Forbidden:
                if not self._query.name:
                    raise
                self._may_list, self._list_was_refused, self._polls_left = False, True, POLLS_BETWEEN_WATCHES
            else:
                self._list_was_refused = False
                return listed
        path = f"{self._query.path}/{quote(str(self._query.name), safe='')}"
        try:
            item = await self._api.call("GET", path, timeout=self._page_seconds, retries=0)
        except NotFound:
            return [], ""
        return [self._trim(item)], ""

    async def _follow(self) -> list[Event]:
        # Time spent logging in must not count as a hung watch.
        access = None if self._response else await self._access()
        try:
            with trio.move_on_after(OPEN_SECONDS) as self._reading:
                if self._response is None:
                    self._response = await self._open(access)
                    self._watch_was_refused = False
                    self._api.heartbeat.subscribe(self.renew)
                self._reading.deadline = min(self._heard_at + SILENT_SECONDS, self._ends_by)
                events = self._parse(await self._response.receive())
                if self._reading.cancel_called:  # renewed or timed out just as the bytes arrived
                    self._end_response()
                return events
        except Forbidden:
            self._api.heartbeat.unsubscribe(self.renew)
            self._version, self._watch_was_refused, self._polls_left = None, True, POLLS_BETWEEN_WATCHES
        except ApiError as error:
            if error.status != 410 and "too large resource version" not in str(error).lower():
                raise
            self._version = None
            self._resume_at = trio.current_time() + self._backoff.next()
        else:
            self._api.drop_idle()
            self._is_quiet |= trio.current_time() >= self._heard_at + SILENT_SECONDS
        finally:
            self._reading = None
        self._end_response()
        return []

    async def _access(self) -> Access:
        """Return the credentials for the next watch request.

        If a long watch has merely come to its end, nothing suggests that the credentials' files have changed.
        Reading them again would cost more than the request does.
        """
        has_ended_cleanly, self._has_ended_cleanly = self._has_ended_cleanly, False
        credentials = self._api.credentials
        return (has_ended_cleanly and credentials.recent()) or await credentials.current()

    async def _open(self, access: Access | None) -> ClientResponse:
        if self._is_short:
            seconds = max(SHORT_WATCH_SECONDS, self._api.short_watches // 2)
        elif self._is_quiet:
            seconds = QUIET_WATCH_SECONDS
        else:
            seconds = random.randint(WATCH_SECONDS, 2 * WATCH_SECONDS)
        self._opened_at = self._heard_at = trio.current_time()
        self._ends_by = self._opened_at + seconds + WATCH_GRACE
        query = self._query.parameters
        query.update(
            watch="true", allowWatchBookmarks="true", timeoutSeconds=seconds, resourceVersion=self._version
        )
        return await self._api.open("GET", self._query.path, query, access=access)

    def _parse(self, data: bytes) -> list[Event]:
        self._heard_at = trio.current_time()
        if self._heard_at > self._opened_at + 1:
            self._backoff.reset()
        if not data:
            self._end_response()
            self._has_ended_cleanly = not self._is_short
            if self._heard_at < self._opened_at + 1:
                self._resume_at = trio.current_time() + self._backoff.next()
            return []
        self._is_quiet = False
        self._buffered.add(data)
        self._buffer += data
        if len(self._buffer) > MAX_EVENT:
            raise Cut("a watch event is larger than any object can be")
        if b"\n" not in data:
            return []
        *lines, self._buffer = self._buffer.split(b"\n")
        self._buffered.close()
        self._buffered.add(self._buffer)
        # Check every line before applying any. Otherwise an error in a later line would leave earlier events
        # applied but never returned to the caller.
        notices = [parse_object(bytes(line)) for line in lines if line.strip()]
        for notice in notices:
            item = notice.get("object")
            if not isinstance(item, dict) or (notice.get("type") != "ERROR" and "metadata" not in item):
                raise Cut("a watch event has no object")
            if notice.get("type") == "ERROR":
                raise api_error(item.get("code") or 500, str(item.get("message")))
        return [event for notice in notices if (event := self._apply(notice))]

    def _apply(self, notice: Object) -> Event | None:
        self._kept.remove(self._version)
        self._version = notice["object"]["metadata"].get("resourceVersion", self._version)
        self._kept.add(self._version)
        if notice.get("type") not in ("ADDED", "MODIFIED", "DELETED"):
            return None
        item = self._trim(notice["object"])
        self._kept.remove(self.objects.get(_key(item)))
        if notice["type"] == "DELETED":
            self.objects.pop(_key(item), None)
        else:
            self._kept.add(item)
            self.objects[_key(item)] = item
        return Event(notice["type"], item)

    def _end_response(self) -> None:
        if self._response:
            self._response.close()
        self._response = None
        self._buffer = bytearray()
        self._buffered.close()


def _key(item: Object) -> tuple[str, str]:
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]
