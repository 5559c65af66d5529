"""What a target says about its HTTP server: the base path, the host, and how to verify it."""

import ssl
from functools import partial

import trio

from forward.concurrency.threads import in_thread
from forward.http.client import ClientResponse
from forward.http.messages import Request, header, without
from forward.http.origin import Address, Origin
from forward.kube.endpoint import Endpoint
from forward.net.stream import Stream
from forward.net.tls import client_context, start_tls
from forward.spec import Timeouts
from forward.target import Target, Tls, join_host_port
from forward.transports.interface import StreamTransport


class Backend:
    def __init__(self, target: Target) -> None:
        self._target, self._tls = target, target.tls or Tls()
        port = target.port if isinstance(target.port, int) else None
        self._host = join_host_port(target.name or "localhost", port).encode()
        self._context: ssl.SSLContext | None = None
        self._origin: Origin | None = None

    def address(self, request: Request) -> Request:
        """Put the request under the base path, and give it a `Host` if it has none."""
        if header(request.headers, b"host") is None:
            request = request.readdressed(request.target, [(b"Host", self._host), *request.headers])
        if not (base := self._target.path.encode()):
            return request
        # A request for `/` is one for the base itself, as a webhook's path must be.
        if request.target.partition(b"?")[0] == b"/":
            return request.readdressed(base + request.target[1:], request.headers)
        return request.readdressed(base.rstrip(b"/") + request.target, request.headers)

    async def open(self, transport: StreamTransport, endpoint: Endpoint, timeouts: Timeouts) -> Stream:
        """A stream on which to speak HTTP to an endpoint."""
        target = self._target
        if (context := await self._tls_context()) is None:
            return await transport.open(endpoint, timeouts)
        is_service = target.kind == "service" and target.name
        name = f"{target.name}.{endpoint.namespace}.svc" if is_service else endpoint.name
        return await start_tls(
            await transport.open(endpoint, timeouts), context, self._tls.server_name or name
        )

    async def send_to_url(self, request: Request, nursery: trio.Nursery) -> ClientResponse:
        if self._origin is None:
            host, port = self._target.name, self._target.port
            assert host and isinstance(port, int)
            address = Address(host, port, await self._tls_context(), self._tls.server_name)
            self._origin = self._origin or Origin(address)
        headers = [(b"Host", self._origin.authority), *without(request.headers, b"host")]
        return await self._origin.send(request.readdressed(request.target, headers), nursery)

    def tick(self) -> None:
        if self._origin:
            self._origin.pool.sweep()

    def close(self) -> None:
        if self._origin:
            self._origin.pool.close()

    async def _tls_context(self) -> ssl.SSLContext | None:
        if self._context is None and self._target.scheme == "https":
            # A pod's certificate is seldom from a public authority, so it is verified only on request.
            verify = self._target.tls is not None or self._target.kind == "url"
            self._context = await in_thread(partial(client_context, self._tls.ca, verify=verify))
        return self._context
