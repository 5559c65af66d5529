"""httpx transports, with which `client.get("http://web.default.svc/")` works from outside the cluster."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager

from forward import aio, cluster, sync, target
from forward.errors import ConfigError, Cut, ForwardError, NoEndpoint, Timeout
from forward.library.call import Call, Limits
from forward.library.exchange import StreamResponse
from forward.library.response import ResponseHead
from forward.names import target_for_host

try:
    import httpx
except ModuleNotFoundError as error:
    error.add_note("install it with: pip install 'kube-forward[httpx]'")
    raise

__all__ = ["AsyncTransport", "Transport"]

_TIMEOUTS = {
    "connect": httpx.ConnectTimeout,
    "write": httpx.WriteTimeout,
    "read": httpx.ReadTimeout,
    "body": httpx.ReadTimeout,
}
_PORTS = {"http": 80, "https": 443}


class Transport(httpx.BaseTransport):
    """For `httpx.Client`. An https URL's certificate is verified if there is a `tls`, as for any target."""

    def __init__(
        self, cluster: sync.Cluster, *, transport: str = "auto", tls: target.Tls | None = None
    ) -> None:
        target.check_tls(tls)
        self._cluster, self._transport, self._tls = cluster, transport, tls

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        stack = ExitStack()
        with _as_httpx_errors():
            call = _call(request, self._transport, self._tls)
            response = stack.enter_context(sync.stream_call(self._cluster, call, request.stream))
        return _response(response, _Body(response, stack))


class AsyncTransport(httpx.AsyncBaseTransport):
    """For `httpx.AsyncClient`, under trio or asyncio: whichever `cluster` is for."""

    def __init__(
        self,
        cluster: cluster.Cluster | aio.Cluster,
        *,
        transport: str = "auto",
        tls: target.Tls | None = None,
    ) -> None:
        target.check_tls(tls)
        self._cluster, self._transport, self._tls = cluster, transport, tls

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        stack = AsyncExitStack()
        with _as_httpx_errors():
            call = _call(request, self._transport, self._tls)
            manager = (
                aio.stream_call(self._cluster, call, request.stream)
                if isinstance(self._cluster, aio.Cluster)
                else cluster.stream_call(self._cluster, call, request.stream)
            )
            response: StreamResponse | aio.StreamResponse = await stack.enter_async_context(manager)
        return _response(response, _AsyncBody(response, stack))


class _Body(httpx.SyncByteStream):
    def __init__(self, chunks: Iterator[bytes], stack: ExitStack) -> None:
        self._chunks, self._stack = chunks, stack

    def __iter__(self) -> Iterator[bytes]:
        with _as_httpx_errors():
            yield from self._chunks

    def close(self) -> None:
        self._stack.close()


class _AsyncBody(httpx.AsyncByteStream):
    def __init__(self, chunks: AsyncIterator[bytes], stack: AsyncExitStack) -> None:
        self._chunks, self._stack = chunks, stack

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        with _as_httpx_errors():
            if chunk := await anext(self._chunks, b""):
                return chunk
        raise StopAsyncIteration

    async def aclose(self) -> None:
        await self._stack.aclose()


def _call(request: httpx.Request, transport: str, tls: target.Tls | None) -> Call:
    url = request.url
    if url.scheme not in _PORTS:
        raise httpx.UnsupportedProtocol("the URL must start with http:// or https://")
    found = target_for_host(
        url.host,
        url.port or _PORTS[url.scheme],
        scheme=url.scheme,
        transport=transport,
        tls=tls if url.scheme == "https" else None,
    )
    if found is None:
        raise httpx.ConnectError(f"{url.host!r} is not a Service's name; write it like web.default.svc")
    timeouts = request.extensions.get("timeout", {})
    limits = (
        math.inf if timeouts.get(phase) is None else timeouts[phase]
        for phase in ("connect", "write", "read", "read")
    )
    content = b"".join(request.stream) if isinstance(request.stream, httpx.ByteStream) else None
    return Call(request.method.encode(), found, url.raw_path, request.headers.raw, content, Limits(*limits))


def _response(head: ResponseHead, body: httpx.SyncByteStream | httpx.AsyncByteStream) -> httpx.Response:
    extensions = {"http_version": b"HTTP/1.1", "reason_phrase": head.reason.encode("latin-1")}
    return httpx.Response(head.status, headers=head.headers.raw, stream=body, extensions=extensions)


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    """An SDK decides by these types whether to try again: a connect error says that nothing arrived."""
    try:
        yield
    except Timeout as error:
        raise _TIMEOUTS[error.phase](str(error)) from error
    except NoEndpoint as error:
        raise httpx.ConnectTimeout(str(error)) from error
    except ConfigError as error:
        raise httpx.LocalProtocolError(str(error)) from error
    except Cut as error:
        raise httpx.ReadError(str(error)) from error
    except ForwardError as error:
        raise httpx.ConnectError(str(error)) from error
