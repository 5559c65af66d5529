"""What a target says about its HTTP server: the base path, the host, its TLS and its token."""

import ssl
from dataclasses import replace
from typing import TYPE_CHECKING

from forward.http.client import HttpConnection
from forward.http.messages import Request, header, without
from forward.http.origin import DirectConnection, forwarding_proxy
from forward.kube.endpoint import Endpoint
from forward.kube.secrets import Secrets
from forward.model.cuts import Cut
from forward.model.errors import Refused, TlsError, Unavailable
from forward.model.spec import Timeouts
from forward.model.target import Target, join_host_port
from forward.model.tls import Tls
from forward.net.egress import open_proxy
from forward.net.proxy_env import authority
from forward.net.stream import Stream
from forward.net.tls import start_tls
from forward.transports.interface import StreamTransport

if TYPE_CHECKING:
    from forward.dial.credentials import BackendCredentials

_WRONG_NAME_CODES = (62, 64)  # OpenSSL's codes for a host name mismatch and an IP address mismatch
_GIVE_NAME = "give the name that it has with --backend-name, `tls.serverName` or Tls(server_name=)"


class UntrustedBackend(TlsError):
    """A backend's certificate does not lead to an authority that we trust."""

    cure: str | None = (
        "give its authority with --backend-ca, `tls.caFile` or Tls(ca_file=), "
        "or accept any with --backend-insecure, `tls.verify: false` or Tls(verify=False)"
    )


class Backend:
    def __init__(self, target: Target, secrets: Secrets) -> None:
        self._target, self._tls, self._secrets = target, target.tls or Tls(), secrets
        host, port = target.name or "localhost", target.port if isinstance(target.port, int) else None
        if target.kind == "url" and port:
            self.host = authority(host, port, secure=target.scheme == "https")
        else:
            self.host = join_host_port(host, port).encode()
        has_secrets = target.scheme == "https" or target.token_file
        self.credentials = self._credentials_of(target) if has_secrets else None
        self.context: ssl.SSLContext | None = None
        """The TLS context for new connections, as of the last `authenticate`. None for plain HTTP."""
        # Verifies a Service's endpoints that are not pods.
        self._public_trust: BackendCredentials | None = None

    def address(self, request: Request) -> Request:
        """Prefix the target's base path, and add `Host` if it is missing. For a URL, `Host` is replaced."""
        if self._target.kind == "url" or header(request.headers, b"host") is None:
            headers = [(b"Host", self.host), *without(request.headers, b"host")]
            request = request.readdressed(request.target, headers)
        if not (base := self._target.path.encode()):
            return request
        # A request for `/` goes to exactly the base path, with no slash added, as webhooks require.
        if request.target.partition(b"?")[0] == b"/":
            return request.readdressed(base + request.target[1:], request.headers)
        return request.readdressed(base.rstrip(b"/") + request.target, request.headers)

    async def authenticate(self, request: Request, timeout: float) -> Request:
        """Bring `context` up to date, and return the request with the backend's token added.

        A request that already has an `Authorization` header keeps that header. Call this only if
        `credentials` is set.
        """
        assert self.credentials
        access = await self.credentials.current(timeout)
        self.context = access.tls
        if request.before_credentials and (access.certificate or access.authorization):
            request.before_credentials()
        if access.authorization is None or header(request.headers, b"authorization") is not None:
            return request
        return request.readdressed(
            request.target, [*request.headers, (b"Authorization", access.authorization)]
        )

    def server_name(self, endpoint: Endpoint) -> str:
        """The name that the endpoint's certificate must have."""
        return self._tls.server_name or endpoint.service or endpoint.name

    async def connect(
        self, transport: StreamTransport, endpoint: Endpoint, request: Request, timeouts: Timeouts
    ) -> HttpConnection:
        """Open a new connection on which to send `request`. The caller applies the connect timeout."""
        if self._target.kind != "url":
            return HttpConnection(await self._open(transport, endpoint, timeouts))
        assert isinstance(endpoint.port, int)
        try:
            if not self.context and (proxy := forwarding_proxy(request, endpoint.address, endpoint.port)):
                return DirectConnection(await open_proxy(proxy), proxy)
            return DirectConnection(await self._open(transport, endpoint, timeouts))
        except (Unavailable, Cut) as error:
            # A URL is reached with no tunnel, so the failure is the server's own and waiting would not help.
            raise Refused(f"cannot reach {self._target}: {error.fact}", cure=error.cure) from error

    def tick(self) -> None:
        if self.credentials:
            self.credentials.tick()

    def close(self) -> None:
        for credentials in (self.credentials, self._public_trust):
            if credentials:
                credentials.close()

    async def _open(self, transport: StreamTransport, endpoint: Endpoint, timeouts: Timeouts) -> Stream:
        context = self.context
        if context and endpoint.kind == "host" and self._target.kind == "service" and not self._target.tls:
            # An ExternalName or a hand-written endpoint may be outside the cluster, so its certificate is
            # verified like that of any public host.
            self._public_trust = self._public_trust or self._credentials_of(
                replace(self._target, tls=Tls(), token_file=None)
            )
            context = (await self._public_trust.current(timeouts.connect)).tls
        stream = await transport.open(endpoint, timeouts)
        if self._target.scheme == "http":
            return stream
        assert context
        try:
            return await start_tls(stream, context, self.server_name(endpoint))
        except TlsError as error:
            if not isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
                raise
            if cause.verify_code in _WRONG_NAME_CODES:
                raise TlsError(error.fact, cure=_GIVE_NAME) from cause
            raise UntrustedBackend(error.fact, cure=error.cure) from cause

    def _credentials_of(self, target: Target) -> "BackendCredentials":
        # Imported late, since most processes never need this module.
        from forward.dial.credentials import BackendCredentials

        return BackendCredentials(target, self._secrets)
