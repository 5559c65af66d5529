"""What a target says about its HTTP server: the base path, the host, its TLS and its token."""

import ssl

import trio

from forward.http.client import ClientResponse
from forward.http.messages import Request, header, without
from forward.http.origin import Address, Origin
from forward.kube.endpoint import Endpoint
from forward.kube.secrets import Secrets
from forward.model.spec import Timeouts
from forward.model.target import Target, join_host_port
from forward.model.tls import Tls
from forward.net.stream import Stream
from forward.net.tls import start_tls
from forward.transports.interface import StreamTransport


class Backend:
    def __init__(self, target: Target, secrets: Secrets) -> None:
        self._target, self._tls = target, target.tls or Tls()
        port = target.port if isinstance(target.port, int) else None
        self._host = join_host_port(target.name or "localhost", port).encode()
        self.credentials = None
        if target.scheme == "https" or target.token_file:
            from forward.dial.credentials import BackendCredentials  # most processes never need it

            self.credentials = BackendCredentials(target, secrets)
        self.context: ssl.SSLContext | None = None
        """For new connections, as of the last `authenticate`."""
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

    async def authenticate(self, request: Request, timeout: float) -> Request:
        """Bring `context` up to date, and add the token. For a backend that has `credentials`."""
        assert self.credentials
        access = await self.credentials.current(timeout)
        self.context = access.tls
        if access.authorization is None or header(request.headers, b"authorization") is not None:
            return request
        return request.readdressed(
            request.target, [*request.headers, (b"Authorization", access.authorization)]
        )

    def server_name(self, endpoint: Endpoint) -> str:
        """The name that the endpoint's certificate must have."""
        return self._tls.server_name or endpoint.service or endpoint.name

    async def open(self, transport: StreamTransport, endpoint: Endpoint, timeouts: Timeouts) -> Stream:
        """A stream on which to speak HTTP to an endpoint."""
        stream = await transport.open(endpoint, timeouts)
        if self._target.scheme == "http":
            return stream
        assert self.context
        return await start_tls(stream, self.context, self.server_name(endpoint))

    async def send_to_url(self, request: Request, nursery: trio.Nursery) -> ClientResponse:
        if self._origin is None or self._origin.address.tls is not self.context:
            host, port = self._target.name, self._target.port
            assert host and isinstance(port, int)
            if self._origin:
                self._origin.pool.close()
            self._origin = Origin(Address(host, port, self.context, self._tls.server_name))
        headers = [(b"Host", self._origin.authority), *without(request.headers, b"host")]
        return await self._origin.send(request.readdressed(request.target, headers), nursery)

    def tick(self) -> None:
        if self._origin:
            self._origin.pool.sweep()

    def close(self) -> None:
        if self._origin:
            self._origin.pool.close()
        if self.credentials:
            self.credentials.close()
