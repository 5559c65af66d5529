"""Streams and requests to one target."""

import logging
import ssl
from dataclasses import dataclass
from functools import partial

import trio

from forward.dial.attempts import Attempts, Balancer
from forward.dial.fallback import Fallback, calls_for_proxy
from forward.dial.replay import ReplayStream
from forward.dial.requests import PooledRequests
from forward.errors import ForwardError, NoEndpoint, Refused, Unavailable, Unsupported
from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.net.http_client import Response
from forward.net.messages import Request, header, without
from forward.net.origin import Address, Origin
from forward.net.stream import Stream
from forward.net.threads import in_thread
from forward.net.tls import client_context, start_tls
from forward.resolve.mirrors import Mirrors
from forward.resolve.resolver import Resolver
from forward.resolve.rules import Rule, proxy_endpoints, stream_endpoints
from forward.spec import Timeouts
from forward.target import Target, join_host_port
from forward.transports.apiproxy import send_proxied
from forward.transports.direct import open_direct
from forward.transports.portforward import PortForward

log = logging.getLogger("forward")

# How many of a listener's pods have spare tunnels kept open.
WARM_PODS = 4


@dataclass(frozen=True)
class TargetStatus:
    endpoints: tuple[Endpoint, ...]
    problem: ForwardError | None
    """Why there are none. None, too, while they are being looked up."""
    transport: str
    why: str
    """The reason for that transport."""


class Dialer:
    """Looks its target up on first use. Its owner calls `tick` every second, and `close`."""

    def __init__(
        self, target: Target, api: ApiClient, mirrors: Mirrors, tunnels: PortForward, nursery: trio.Nursery
    ) -> None:
        self.target = target
        self.holders = 0
        """How many listeners want it kept, and kept warm."""
        self.idle_ticks = 0
        self._api, self._mirrors, self._tunnels, self._nursery = api, mirrors, tunnels, nursery
        self._is_direct = target.transport == "direct" or target.kind == "url"
        self._proxy_only = target.transport == "proxy" or (target.kind == "node" and not self._is_direct)
        self._fallback = Fallback(target)
        self._requests = PooledRequests()
        self._streams: Balancer | None = None
        self._proxied: Balancer | None = None
        self._origin: Origin | None = None
        self._tls: ssl.SSLContext | None = None
        self._scopes: list[trio.CancelScope] = []
        self._calls = 0

    @property
    def has_streams(self) -> bool:
        """Whether bytes, and not only HTTP requests, can be carried to the target."""
        return not self._proxy_only

    @property
    def is_busy(self) -> bool:
        return bool(self.holders or self._calls or any(b and b.loads for b in (self._streams, self._proxied)))

    async def open_stream(self, timeouts: Timeouts) -> Stream:
        """Plain bytes to an endpoint, whatever the target's scheme."""
        if self._proxy_only:
            raise Unsupported(
                f"{self.target} is reached by the apiserver's /proxy, which carries only HTTP/1.1"
            )
        attempts = Attempts(self._stream_balancer(), timeouts.connect)
        open_ = partial(self._open, half_close=timeouts.half_close)
        self._calls += 1
        try:
            return ReplayStream(await attempts.connect(open_), attempts, open_)
        finally:
            self._calls -= 1

    async def send(self, request: Request, nursery: trio.Nursery, timeouts: Timeouts) -> Response:
        """Return the head of the app's response. A large body goes on uploading in `nursery`."""
        if self.target.path:
            request = request.readdressed(_join(self.target.path.encode(), request.target), request.headers)
        self._calls += 1
        try:
            if self.target.kind == "url":
                return await self._send_to_url(request, nursery)
            if self._proxy_only:
                if self.target.transport == "auto" and (objection := self._fallback.objection(request)):
                    raise Unsupported(f"only /proxy reaches {self.target}, and {objection}")
                return await self._send_proxied(request, nursery, timeouts)
            by_stream = partial(self._send_pooled, request, nursery, timeouts)
            if self.target.transport != "auto":
                return await by_stream()
            return await self._fallback.send(
                request, by_stream, partial(self._send_proxied, request, nursery, timeouts)
            )
        finally:
            self._calls -= 1

    async def wait_ready(self, timeout: float, *, http: bool) -> Endpoint:
        """Return an endpoint once there is a way to it, or raise what a connection would meet."""
        if self._proxy_only and not http:
            raise Unsupported(f"{self.target} is reached by the apiserver's /proxy, so use forward http")
        if not self._proxy_only:
            try:
                return await self._find(self._stream_balancer(), timeout, tunnel=not self._is_direct)
            except ForwardError as error:
                if (
                    not (http and self.target.transport == "auto" and calls_for_proxy(error))
                    or self.target.tls
                ):
                    raise
                self._fallback.remember(error)
        return await self._find(self._proxy_balancer(), timeout, tunnel=False)

    def hold(self) -> None:
        self.holders += 1
        if self._proxy_only:
            self._proxy_balancer()
        else:
            self._stream_balancer()
            self._keep_warm()

    def release(self) -> None:
        self.holders -= 1
        self._keep_warm()

    def status(self, *, http: bool) -> TargetStatus:
        transport, why = self.target.transport, "it was asked for"
        if self.target.kind == "url":
            transport, why = "direct", "the target is a URL"
        elif transport == "auto":
            transport, why = "portforward", "it is the fastest, and leaves messages intact"
            problem = self._streams.resolver.problem if self._streams else None
            if self._proxy_only:
                transport, why = "proxy", "port-forward cannot reach a node"
            elif http and (
                reason := self._fallback.reason or (problem and calls_for_proxy(problem) and problem)
            ):
                transport, why = "proxy", f"port-forward failed: {reason}"
        resolver = (self._proxy_balancer() if transport == "proxy" else self._stream_balancer()).resolver
        return TargetStatus(resolver.endpoints, resolver.problem, transport, why)

    def tick(self) -> None:
        self._requests.tick()
        if self._origin:
            self._origin.pool.sweep()
        self.idle_ticks = 0 if self.is_busy else self.idle_ticks + 1

    def close(self) -> None:
        for scope in self._scopes:
            scope.cancel()
        self._requests.keep_only(())
        self._tunnels.keep_warm(self, ())
        if self._origin:
            self._origin.pool.close()

    async def _find(self, balancer: Balancer, timeout: float, *, tunnel: bool) -> Endpoint:
        async def check(endpoint: Endpoint) -> Endpoint:
            if tunnel:
                await self._tunnels.check(endpoint)
            return endpoint

        attempts = Attempts(balancer, timeout)
        endpoint = await attempts.connect(check)
        attempts.release()
        return endpoint

    async def _open(self, endpoint: Endpoint, half_close: float) -> Stream:
        if self._is_direct:
            return await open_direct(
                endpoint, url_scheme=self.target.scheme if self.target.kind == "url" else None
            )
        return await self._tunnels.open(endpoint, half_close)

    async def _open_for_http(self, half_close: float, endpoint: Endpoint) -> Stream:
        if self.target.scheme == "http":
            return await self._open(endpoint, half_close)
        context, target = await self._tls_context(), self.target
        name = (
            f"{target.name}.{endpoint.namespace}.svc"
            if target.kind == "service" and target.name
            else endpoint.name
        )
        return await start_tls(
            await self._open(endpoint, half_close), context, (target.tls and target.tls.server_name) or name
        )

    async def _tls_context(self) -> ssl.SSLContext:
        if self._tls is None:
            # A pod's certificate is seldom from a public authority, so it is verified only on request.
            tls = self.target.tls
            verify = tls is not None or self.target.kind == "url"
            self._tls = self._tls or await in_thread(
                partial(client_context, tls.ca if tls else None, verify=verify)
            )
        return self._tls

    async def _send_pooled(self, request: Request, nursery: trio.Nursery, timeouts: Timeouts) -> Response:
        if header(request.headers, b"host") is None:
            host = join_host_port(
                self.target.name or "localhost",
                self.target.port if isinstance(self.target.port, int) else None,
            )
            request = request.readdressed(request.target, [(b"Host", host.encode()), *request.headers])
        attempts = Attempts(self._stream_balancer(), timeouts.connect)
        return await self._requests.send(
            request, nursery, attempts, partial(self._open_for_http, timeouts.half_close)
        )

    async def _send_proxied(self, request: Request, nursery: trio.Nursery, timeouts: Timeouts) -> Response:
        attempts = Attempts(self._proxy_balancer(), timeouts.connect)
        while True:
            endpoint = await attempts.choose()
            try:
                response = await send_proxied(self._api, endpoint, self.target.scheme, request, nursery)
            except BaseException as error:
                # An apiserver that has never answered is more likely misconfigured than restarting.
                undelivered = isinstance(error, Refused | NoEndpoint) or (
                    isinstance(error, Unavailable) and self._api.has_answered
                )
                if not (isinstance(error, ForwardError) and undelivered and request.replayable):
                    attempts.release()
                    raise
                attempts.failed(error)
            else:
                response.on_close = attempts.release
                return response

    async def _send_to_url(self, request: Request, nursery: trio.Nursery) -> Response:
        if self._origin is None:
            target = self.target
            assert target.name and isinstance(target.port, int)
            tls = await self._tls_context() if target.scheme == "https" else None
            address = Address(target.name, target.port, tls, target.tls.server_name if target.tls else None)
            self._origin = self._origin or Origin(address)
        headers = [(b"Host", self._origin.authority), *without(request.headers, b"host")]
        return await self._origin.send(request.readdressed(request.target, headers), nursery)

    def _stream_balancer(self) -> Balancer:
        if self._streams is None:
            target = self.target
            self._streams = Balancer(Resolver(target, self._on_endpoints))
            if target.kind == "url":
                self._streams.resolver.fix(
                    Endpoint("host", str(target.name), target.port, address=str(target.name))
                )
            else:
                self._start(self._streams.resolver, stream_endpoints)
        return self._streams

    def _proxy_balancer(self) -> Balancer:
        if self._proxied is None:
            if self.target.tls:
                log.warning(
                    "%s: the apiserver's /proxy does not verify the backend's certificate", self.target
                )
            self._proxied = Balancer(Resolver(self.target))
            self._start(self._proxied.resolver, proxy_endpoints)
        return self._proxied

    def _start(self, resolver: Resolver, rule: Rule) -> None:
        async def run(scope: trio.CancelScope) -> None:
            with scope:
                await resolver.run(self._mirrors, rule)

        self._scopes.append(trio.CancelScope())
        self._nursery.start_soon(run, self._scopes[-1])

    def _on_endpoints(self, before: tuple[Endpoint, ...]) -> None:
        assert self._streams is not None
        endpoints = self._streams.resolver.endpoints
        self._requests.keep_only(endpoints)
        self._keep_warm()
        for uid in {endpoint.uid for endpoint in before} - {endpoint.uid for endpoint in endpoints}:
            self._tunnels.forget(uid)

    def _keep_warm(self) -> None:
        if self._streams and not self._is_direct:
            self._tunnels.keep_warm(
                self, self._streams.resolver.endpoints[:WARM_PODS] if self.holders else ()
            )


def _join(base: bytes, target: bytes) -> bytes:
    """A request for `/` is one for the base itself, as a webhook's path must be."""
    if target.partition(b"?")[0] == b"/":
        return base + target[1:]
    return base.rstrip(b"/") + target
