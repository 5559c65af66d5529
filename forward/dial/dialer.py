"""Streams and requests to one target."""

import logging
from dataclasses import dataclass
from functools import partial

import trio

from forward.dial.attempts import Attempts, Balancer
from forward.dial.backend import Backend
from forward.dial.fallback import Fallback, calls_for_proxy
from forward.dial.proxied import send_by_proxy
from forward.dial.replay import ReplayStream
from forward.dial.requests import PooledRequests
from forward.errors import ForwardError, Unsupported
from forward.http.client import ClientResponse
from forward.http.messages import Request
from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.net.stream import Stream
from forward.resolve.mirrors import Mirrors
from forward.resolve.resolver import Resolver
from forward.resolve.rules import Rule, proxy_endpoints, stream_endpoints
from forward.spec import Timeouts
from forward.target import Target
from forward.transports.direct import open_direct
from forward.transports.portforward.pool import PortForward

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
        self._backend = Backend(target)
        self._fallback = Fallback(target)
        self._requests = PooledRequests()
        self._streams: Balancer | None = None
        self._proxied: Balancer | None = None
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
        open_ = partial(self._open, timeouts.half_close)
        open_warm = partial(self._open_warm, timeouts.half_close)
        self._calls += 1
        try:
            return ReplayStream(await attempts.connect(open_, open_warm), attempts, open_)
        finally:
            self._calls -= 1

    async def send(self, request: Request, nursery: trio.Nursery, timeouts: Timeouts) -> ClientResponse:
        """Return the head of the app's response. A large body goes on uploading in `nursery`."""
        request = self._backend.address(request)
        self._calls += 1
        try:
            if self.target.kind == "url":
                return await self._backend.send_to_url(request, nursery)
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
                may_fall_back = http and self.target.transport == "auto" and not self.target.tls
                if not (may_fall_back and calls_for_proxy(error)):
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
            reason = self._fallback.reason or (self._streams.resolver.problem if self._streams else None)
            if self._proxy_only:
                transport, why = "proxy", "port-forward cannot reach a node"
            elif http and reason and calls_for_proxy(reason):
                transport, why = "proxy", f"port-forward failed: {reason}"
        resolver = (self._proxy_balancer() if transport == "proxy" else self._stream_balancer()).resolver
        return TargetStatus(resolver.endpoints, resolver.problem, transport, why)

    def tick(self) -> None:
        self._requests.tick()
        self._backend.tick()
        self.idle_ticks = 0 if self.is_busy else self.idle_ticks + 1

    def close(self) -> None:
        for scope in self._scopes:
            scope.cancel()
        self._requests.keep_only(())
        self._tunnels.keep_warm(self, ())
        self._backend.close()

    async def _find(self, balancer: Balancer, timeout: float, *, tunnel: bool) -> Endpoint:
        async def check(endpoint: Endpoint) -> Endpoint:
            if tunnel:
                await self._tunnels.check(endpoint)
            return endpoint

        attempts = Attempts(balancer, timeout)
        endpoint = await attempts.connect(check)
        attempts.release()
        return endpoint

    async def _open(self, half_close: float, endpoint: Endpoint) -> Stream:
        if self._is_direct:
            return await open_direct(
                endpoint, url_scheme=self.target.scheme if self.target.kind == "url" else None
            )
        return await self._tunnels.open(endpoint, half_close)

    def _open_warm(self, half_close: float, endpoint: Endpoint) -> Stream | None:
        return None if self._is_direct else self._tunnels.open_warm(endpoint, half_close)

    async def _send_pooled(
        self, request: Request, nursery: trio.Nursery, timeouts: Timeouts
    ) -> ClientResponse:
        attempts = Attempts(self._stream_balancer(), timeouts.connect)
        open_ = partial(self._backend.open, partial(self._open, timeouts.half_close))
        return await self._requests.send(request, nursery, attempts, open_)

    async def _send_proxied(
        self, request: Request, nursery: trio.Nursery, timeouts: Timeouts
    ) -> ClientResponse:
        attempts = Attempts(self._proxy_balancer(), timeouts.connect)
        return await send_by_proxy(self._api, self.target.scheme, request, nursery, attempts)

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
