"""httpx transports, with which `client.get("http://web.default.svc/")` works from outside the cluster."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager

from forward import aio, cluster, sync
from forward.calls.call import Call, Limits
from forward.calls.exchange import StreamResponse
from forward.calls.response import ResponseHead
from forward.dial.backend import UntrustedBackend
from forward.model import target
from forward.model.arguments import FilePath, check_path
from forward.model.errors import ConfigError, ForwardError, NoEndpoint, Timeout
from forward.model.names import target_for_host
from forward.model.target import Transport as TransportName
from forward.model.tls import Tls, check_tls

try:
    import httpx
except ModuleNotFoundError as error:
    error.add_note("install it with: pip install 'kube-forward[httpx]'")
    raise

__all__ = ["AsyncTransport", "Transport"]

_AnyCluster = cluster.Cluster | sync.Cluster | aio.Cluster

_TIMEOUTS = {
    "connect": httpx.ConnectTimeout,
    "write": httpx.WriteTimeout,
    "read": httpx.ReadTimeout,
    "body": httpx.ReadTimeout,
}
_PORTS = {"http": 80, "https": 443}
_TLS_CURE = (
    "httpx passes no verify= to a transport, so give the transport tls=forward.Tls(ca_file=...), "
    "or tls=forward.Tls(verify=False) to accept any certificate"
)


class Transport(httpx.BaseTransport):
    """A transport for `httpx.Client`.

    The certificate of an https URL is verified according to `tls`, or against the system's certificate
    authorities if `tls` is None.
    """

    def __init__(
        self,
        cluster: sync.Cluster,
        *,
        transport: TransportName = "auto",
        tls: Tls | None = None,
        token_file: FilePath | None = None,
    ) -> None:
        self._cluster, self._caller = cluster, _Caller(cluster, transport, tls, token_file)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        stack = ExitStack()
        with _as_httpx_errors():
            call = self._caller.call(request)
            response = stack.enter_context(sync.stream_call(self._cluster, call, request.stream))
        return _response(response, _Body(response, stack))


class AsyncTransport(httpx.AsyncBaseTransport):
    """A transport for `httpx.AsyncClient`. It runs under trio or asyncio, matching the given `cluster`."""

    def __init__(
        self,
        cluster: cluster.Cluster | aio.Cluster,
        *,
        transport: TransportName = "auto",
        tls: Tls | None = None,
        token_file: FilePath | None = None,
    ) -> None:
        self._cluster, self._caller = cluster, _Caller(cluster, transport, tls, token_file)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        stack = AsyncExitStack()
        with _as_httpx_errors():
            call = self._caller.call(request)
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


class _Caller:
    """Turns httpx's requests into ours."""

    def __init__(
        self, cluster: _AnyCluster, transport: TransportName, tls: Tls | None, token_file: FilePath | None
    ) -> None:
        self._domain = cluster._lifetime.api.credentials.spec.cluster_domain
        check_tls(tls)
        self._transport, self._tls = transport, tls or Tls()
        self._token_file = check_path("token_file", token_file)

    def call(self, request: httpx.Request) -> Call:
        found, timeouts = self._target(request), request.extensions.get("timeout", {})
        phases = ("connect", "write", "read", "read")
        limits = Limits(*(math.inf if timeouts.get(phase) is None else timeouts[phase] for phase in phases))
        content = b"".join(request.stream) if isinstance(request.stream, httpx.ByteStream) else None
        return Call(
            request.method.encode(), found, request.url.raw_path, request.headers.raw, content, limits
        )

    def _target(self, request: httpx.Request) -> target.Target:
        url = request.url
        # httpx copies a request's extensions to its redirects, so `first_host` stays the host that the caller
        # chose. The token is sent only to that host, and never to another that a redirect names.
        first_host = request.extensions.setdefault("forward.first_host", url.host)
        if url.scheme not in _PORTS:
            raise httpx.UnsupportedProtocol("the URL must start with http:// or https://")
        found = target_for_host(
            url.host,
            url.port or _PORTS[url.scheme],
            self._domain,
            scheme=url.scheme,
            transport=self._transport,
            tls=self._tls if url.scheme == "https" else None,
            token_file=self._token_file if url.host == first_host else None,
        )
        if found is None:
            raise httpx.ConnectError(
                f"{url.host!r} is not a Service's name; write it like web.default.svc[.{self._domain}]"
            )
        return found


def _response(head: ResponseHead, body: httpx.SyncByteStream | httpx.AsyncByteStream) -> httpx.Response:
    extensions = {"http_version": b"HTTP/1.1", "reason_phrase": head.reason.encode("latin-1")}
    return httpx.Response(head.status, headers=head.headers.raw, stream=body, extensions=extensions)


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    """Convert our errors to httpx's.

    SDKs assume that a request is safe to repeat after a connect error. So a connect error is raised only if
    no part of the request can have reached the app.
    """
    try:
        yield
    except Timeout as error:
        raise _TIMEOUTS[error.phase](str(error)) from error
    except NoEndpoint as error:
        raise httpx.ConnectTimeout(str(error)) from error
    except ConfigError as error:
        raise httpx.LocalProtocolError(str(error)) from error
    except UntrustedBackend as error:
        raise httpx.ConnectError(f"{error.fact}; {_TLS_CURE}") from error
    except ForwardError as error:
        raise (httpx.ReadError if error.may_have_arrived else httpx.ConnectError)(str(error)) from error
