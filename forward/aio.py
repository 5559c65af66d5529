"""The library under asyncio. Its methods are those of `forward.Cluster`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from forward import cluster
from forward.calls import exchange
from forward.calls.call import Call, Content, Options, prepare
from forward.calls.lifetime import DEFAULT_TIMEOUT
from forward.calls.response import Response, ResponseHead
from forward.credentials.official import AsyncClient, is_async
from forward.http.messages import MAX_SIZE
from forward.kube.watch import Event
from forward.library import exposed, local_port, resource
from forward.library.awaiting import close_kept, enter, feed_body, open_kept, run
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


class _Closable(KeptFacade[Inner]):
    async def aclose(self) -> None:
        """Close, once finished uploads have been delivered. Closing again does nothing."""
        await close_kept(self._kept)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await close_kept(self._kept, abort=is_interruption(kind))


C = TypeVar("C", bound=_Closable[Any])


class _Opening(Coroutine[Any, Any, C]):
    """A coroutine that opens something. Await it and close the result later, or use it in `async with`."""

    def __init__(self, kept: Kept[T], wrap: Callable[[Kept[T]], C]) -> None:
        self._coroutine = self._open(kept, wrap)

    @staticmethod
    async def _open(kept: Kept[T], wrap: Callable[[Kept[T]], C]) -> C:
        await open_kept(kept)
        return wrap(kept)

    def __await__(self) -> Generator[Any, None, C]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> C:
        self._opened = await self._coroutine
        return self._opened

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._opened.__aexit__(kind)


class LocalPort(_Closable[local_port.LocalPort], KeptPort):
    """A `forward.LocalPort` that listens until it is closed, or its cluster is."""


def _open_port(kept: Kept[local_port.LocalPort]) -> _Opening[LocalPort]:
    return _Opening(kept, LocalPort)


class ExposedService(_Closable[exposed.ExposedService], KeptService):
    """A `forward.ExposedService` that exists until it is closed, or its cluster is."""


def _open_service(kept: Kept[exposed.ExposedService]) -> _Opening[ExposedService]:
    return _Opening(kept, ExposedService)


def _open_cluster(kept: Kept[cluster.Cluster]) -> _Opening[Cluster]:
    """Like `forward.connect`, but for asyncio.

    Use the result in `async with`, or await it and call `aclose()` later. The cluster's network I/O runs in
    one background thread.
    """
    return _Opening(kept, Cluster)


def _with_async_clients(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `connect` so that its `configuration` may come from `kubernetes_asyncio`.

    That client refreshes its token in a coroutine, which must run in the caller's event loop. We load
    credentials in another thread, so the wrapper passes along a function that submits a coroutine to that
    loop.
    """

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_async(client := kwargs.get("configuration")):
            submit = partial(asyncio.run_coroutine_threadsafe, loop=asyncio.get_running_loop())
            kwargs["configuration"] = AsyncClient(client, submit)
        return function(*args, **kwargs)

    return wrapper


connect = _with_async_clients(keep_cluster(cluster.connect, _open_cluster))


def _verb(
    method: Callable[Concatenate[Inner, P], Awaitable[T]],
) -> Callable[Concatenate[Facade[Inner], P], Coroutine[Any, Any, T]]:
    """Wrap a trio object's method so that it runs in the background trio thread. The signature is kept."""

    @wraps(method, assigned=("__name__", "__doc__"))
    async def wrapper(self: Facade[Inner], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await run(self._portal, partial(method, self._inner, *args, **kwargs))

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

    @asynccontextmanager
    async def watch(
        self,
        *,
        label_selector: Selector | None = None,
        field_selector: str | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[AsyncIterator[Event]]:
        manager = resource.open_events(self._inner, label_selector, field_selector, timeout)
        async with enter(self._portal, manager) as inner:
            yield _Events(self._portal, inner)


class _Events(Facade[resource.Events], AsyncIterator[Event]):
    async def __anext__(self) -> Event:
        return await run(self._portal, self._inner.receive, self._inner.put_back)


class Cluster(_Closable[cluster.Cluster]):
    """A connection to one cluster, usable until it is closed. Closing also closes its local ports."""

    def __init__(self, kept: Kept[cluster.Cluster]) -> None:
        super().__init__(kept)
        self._lifetime = cluster.lifetime_of(kept.value)

    async def request(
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
        call = prepare(method, target, path, content, **options)
        async with feed_body(self._portal, call, content) as chunks:
            return await run(self._portal, partial(exchange.request, self._lifetime, call, chunks, max_size))

    def stream(
        self,
        method: str,
        target: Target,
        path: str = "/",
        *,
        content: Content = None,
        **options: Unpack[Options],
    ) -> AbstractAsyncContextManager[StreamResponse]:
        """As `request`, but the body is read as it arrives, and `timeout` is for each wait."""
        return stream_call(self, prepare(method, target, path, content, **options), content)

    async def open_stream(self, target: Target, *, timeout: float | None = DEFAULT_TIMEOUT) -> Stream:
        """Connect to one of the target's pods, waiting up to `timeout` seconds for a pod to be ready."""
        opening = partial(self._inner.open_stream, target, timeout=timeout)
        stream = await run(
            self._portal, partial(PortalStream.open, self._lifetime, opening), PortalStream.abort
        )
        return Stream(self._portal, stream)

    api = adapt_method(cluster.Cluster.api, Resource)
    forward_tcp = keep_method(cluster.Cluster.forward_tcp, _open_port)
    forward_http = keep_method(cluster.Cluster.forward_http, _open_port)
    expose = keep_method(cluster.Cluster.expose, _open_service)


@asynccontextmanager
async def stream_call(cluster: Cluster, call: Call, content: object) -> AsyncIterator[StreamResponse]:
    """Like `Cluster.stream`, but takes a `Call` that is already built, as the httpx transport does."""
    portal = cluster._portal
    async with (
        feed_body(portal, call, content) as chunks,
        enter(portal, exchange.stream(cluster._lifetime, call, chunks)) as reader,
    ):
        yield StreamResponse(portal, reader)


class StreamResponse(ResponseHead):
    """A response whose body is read as it arrives. Reading raises `Cut` if the body is truncated."""

    def __init__(self, portal: Portal, inner: exchange.ResponseReader) -> None:
        super().__init__(*inner.head)
        self._portal, self._inner = portal, inner

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        chunk = await run(self._portal, self._inner.receive, self._inner.put_back)
        if not chunk:
            raise StopAsyncIteration
        return chunk

    async def read(self, max_size: int = MAX_SIZE) -> bytes:
        """The rest of the body. Raises `ResponseError` if that is more than `max_size` bytes."""
        return await run(self._portal, partial(self._inner.read, max_size), self._inner.put_back)


class Stream(Facade[PortalStream]):
    """Bytes to and from a pod, for one sender and one receiver at a time."""

    send_all = _verb(PortalStream.send_all)
    send_eof = _verb(PortalStream.send_eof)

    async def receive_some(self, max_bytes: int | None = None, *, timeout: float | None = None) -> bytes:
        """Wait for bytes and return them. Returns `b""` once the pod has finished sending."""
        return await run(
            self._portal, partial(self._inner.receive_some, max_bytes, timeout), self._inner.put_back
        )

    async def aclose(self) -> None:
        """Close, once what was sent has been delivered."""
        if not (self._inner.closed or self._portal.is_inherited):
            await run(self._portal, self._inner.aclose)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if data := await self.receive_some():
            return data
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.aclose()
        else:
            self._portal.soon(self._inner.abort)
