"""The library for a program that blocks. Its methods are `forward.Cluster`'s, and safe in any thread."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Concatenate, ParamSpec, Self, TypeVar, Unpack

from forward import cluster
from forward.calls import exchange
from forward.calls.call import Call, Options, prepare
from forward.calls.lifetime import DEFAULT_TIMEOUT
from forward.calls.response import Response, ResponseHead
from forward.http.messages import MAX_SIZE
from forward.kube.watch import Event
from forward.library import exposed, local_port, resource
from forward.library.blocking import Inbox, close_kept, enter, feed_body, open_kept, run
from forward.library.facade import (
    Facade,
    Inner,
    KeptFacade,
    KeptPort,
    KeptService,
    adapt_method,
    keep_cluster,
    keep_method,
)
from forward.library.kept import Kept, is_interruption
from forward.library.portal import Portal
from forward.library.portal_stream import PortalStream
from forward.model.target import Selector, Target

__all__ = ["Cluster", "ExposedService", "LocalPort", "Resource", "Stream", "StreamResponse", "connect"]

P = ParamSpec("P")
T = TypeVar("T")
Content = bytes | str | Iterable[bytes] | None


class _Closable(KeptFacade[Inner]):
    def close(self) -> None:
        """Close, once finished uploads have been delivered. Closing again does nothing."""
        close_kept(self._kept)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        close_kept(self._kept, abort=is_interruption(kind))


class LocalPort(_Closable[local_port.LocalPort], KeptPort):
    """A `forward.LocalPort` that listens until it is closed, or its cluster is."""


def _open_port(kept: Kept[local_port.LocalPort]) -> LocalPort:
    open_kept(kept)
    return LocalPort(kept)


class ExposedService(_Closable[exposed.ExposedService], KeptService):
    """A `forward.ExposedService` that exists until it is closed, or its cluster is."""


def _open_service(kept: Kept[exposed.ExposedService]) -> ExposedService:
    open_kept(kept)
    return ExposedService(kept)


def _open_cluster(kept: Kept[cluster.Cluster]) -> Cluster:
    """Like `forward.connect`, but for blocking programs.

    Use the result in a `with` block, or call `close()` later. The cluster's network I/O runs in one
    background thread.
    """
    open_kept(kept)
    return Cluster(kept)


connect = keep_cluster(cluster.connect, _open_cluster)
open_cluster = keep_cluster(cluster.open_cluster, _open_cluster)


def _verb(
    method: Callable[Concatenate[Inner, P], Awaitable[T]],
) -> Callable[Concatenate[Facade[Inner], P], T]:
    """Wrap a trio object's method so that it runs in the background trio thread. The signature is kept."""

    @wraps(method, assigned=("__name__", "__doc__"))
    def wrapper(self: Facade[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(self._portal, partial(method, self._inner, *args, **kwargs))

    return wrapper


class Resource(Facade[resource.Resource]):
    """One kind of object; see `forward.Resource`."""

    list = _verb(resource.Resource.list)
    get = _verb(resource.Resource.get)
    create = _verb(resource.Resource.create)
    update = _verb(resource.Resource.update)
    patch = _verb(resource.Resource.patch)
    apply = _verb(resource.Resource.apply)
    delete = _verb(resource.Resource.delete)

    @contextmanager
    def watch(
        self,
        *,
        label_selector: Selector | None = None,
        field_selector: str | None = None,
        timeout: float | None = None,
    ) -> Iterator[Iterator[Event]]:
        manager = resource.open_events(self._inner, label_selector, field_selector, timeout)
        with enter(self._portal, manager) as inner:
            # A generator would be finished by its first exception. With this iterator, the caller can catch a
            # `Timeout` and go on reading events.
            yield iter(partial(run, self._portal, inner.receive, inner.put_back), None)


class Cluster(_Closable[cluster.Cluster]):
    """A connection to one cluster, usable until it is closed. Closing also closes its local ports."""

    def __init__(self, kept: Kept[cluster.Cluster]) -> None:
        super().__init__(kept)
        self._lifetime = cluster.lifetime_of(kept.value)

    def request(
        self,
        method: str,
        target: Target,
        path: str = "/",
        *,
        content: Content = None,
        max_size: int = MAX_SIZE,
        **options: Unpack[Options],
    ) -> Response:
        """Send a request and read all of the response. `timeout` is for the whole exchange."""
        call, inbox = prepare(method, target, path, content, **options), Inbox()
        chunks = feed_body(self._portal, call, content, inbox)
        return run(
            self._portal,
            partial(exchange.request, self._lifetime, call, chunks, max_size),
            inbox=inbox,
        )

    def stream(
        self,
        method: str,
        target: Target,
        path: str = "/",
        *,
        content: Content = None,
        **options: Unpack[Options],
    ) -> AbstractContextManager[StreamResponse]:
        """As `request`, but the body is read as it arrives, and `timeout` is for each wait."""
        return stream_call(self, prepare(method, target, path, content, **options), content)

    def open_stream(self, target: Target, *, timeout: float | None = DEFAULT_TIMEOUT) -> Stream:
        """Connect to one of the target's pods, waiting up to `timeout` seconds for a pod to be ready."""
        opening = partial(self._inner.open_stream, target, timeout=timeout)
        stream = run(self._portal, partial(PortalStream.open, self._lifetime, opening), PortalStream.abort)
        return Stream(self._portal, stream)

    api = adapt_method(cluster.Cluster.api, Resource)
    forward_tcp = keep_method(cluster.Cluster.forward_tcp, _open_port)
    forward_http = keep_method(cluster.Cluster.forward_http, _open_port)
    expose = keep_method(cluster.Cluster.expose, _open_service)


@contextmanager
def stream_call(cluster: Cluster, call: Call, content: object) -> Iterator[StreamResponse]:
    """Like `Cluster.stream`, but takes a `Call` that is already built, as the httpx transport does."""
    portal, inbox = cluster._portal, Inbox()
    chunks = feed_body(portal, call, content, inbox)
    with enter(portal, exchange.stream(cluster._lifetime, call, chunks), inbox) as reader:
        yield StreamResponse(portal, reader, inbox)


class StreamResponse(ResponseHead):
    """A response whose body is read as it arrives. Reading raises `Cut` if the body is truncated."""

    def __init__(self, portal: Portal, inner: exchange.ResponseReader, inbox: Inbox) -> None:
        super().__init__(*inner.head)
        self._portal, self._inner, self._inbox = portal, inner, inbox
        # If two threads waited on the inbox at once, one could take the wake-up meant for the other.
        self._reading = threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        with self._reading:
            chunk = run(self._portal, self._inner.receive, self._inner.put_back, self._inbox)
        if not chunk:
            raise StopIteration
        return chunk

    def read(self, max_size: int = MAX_SIZE) -> bytes:
        """The rest of the body. Raises `ResponseError` if that is more than `max_size` bytes."""
        with self._reading:
            return run(self._portal, partial(self._inner.read, max_size), self._inner.put_back, self._inbox)


class Stream(Facade[PortalStream]):
    """Bytes to and from a pod, for one sender and one receiver at a time."""

    send_all = _verb(PortalStream.send_all)
    send_eof = _verb(PortalStream.send_eof)

    def receive_some(self, max_bytes: int | None = None, *, timeout: float | None = None) -> bytes:
        """Wait for bytes and return them. Returns `b""` once the pod has finished sending."""
        return run(self._portal, partial(self._inner.receive_some, max_bytes, timeout), self._inner.put_back)

    def close(self) -> None:
        """Close, once what was sent has been delivered."""
        if not (self._inner.closed or self._portal.is_inherited):
            run(self._portal, self._inner.aclose)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        if data := self.receive_some():
            return data
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._portal.soon(self._inner.abort)
