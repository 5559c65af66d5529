"""One target over one transport: its endpoints, and the streams and requests to them."""

import logging
from collections.abc import Callable
from dataclasses import replace

import trio

from forward.dial.affinity import Pins
from forward.dial.attempts import Attempts
from forward.dial.backend import Backend
from forward.dial.balancer import Balancer
from forward.dial.failover import Detour, FailoverStream
from forward.dial.requests import PooledRequests, send_through
from forward.http.client import ClientResponse
from forward.http.messages import Request
from forward.kube.endpoint import Endpoint
from forward.kube.mirrors import Mirrors
from forward.kube.review import is_allowed
from forward.kube.rights import Right, picks_pods
from forward.model.errors import Forbidden, ForwardError, Refused, Unavailable, may_retry
from forward.model.plan import TRANSPORTS, why_unfit
from forward.model.spec import Timeouts
from forward.model.target import Target, with_transport
from forward.net.pod import in_a_pod
from forward.net.stream import Stream
from forward.resolve.resolver import Resolver
from forward.resolve.rules import Rule, rule_for
from forward.resolve.sticky import AffinityForbidden, StickyProxyRule
from forward.transports.interface import RequestTransport, StreamTransport, Transport

log = logging.getLogger("forward")

_VERBS = {b"POST": "create", b"PUT": "update", b"PATCH": "patch", b"DELETE": "delete"}


class TransportDialer:
    def __init__(
        self, target: Target, name: str, transport: Transport, backend: Backend, mirrors: Mirrors, pins: Pins
    ) -> None:
        self.name, self.title = name, TRANSPORTS[name].title
        self.resolver = Resolver(
            with_transport(replace(target, tls=None, token_file=None), name), self._on_endpoints
        )
        self.balancer = Balancer(self.resolver, pins)
        self.on_change: Callable[[], None] | None = None
        """Called when the resolver's `endpoints` or `problem` has changed."""
        self.answer_seconds = 0.0
        """If not 0, this replaces `Timeouts.answer` for each connection."""
        self._target, self._transport, self._mirrors = target, transport, mirrors
        self._requests = PooledRequests(backend)
        self._resolving: trio.CancelScope | None = None
        self._sticky: StickyProxyRule | None = None
        self._reviewed: set[str] = set()  # the verbs that RBAC is known to allow on pods/proxy
        self._warned: set[str] = set()
        self._is_warm = False
        self._warmed: tuple[Endpoint, ...] = ()

    def start(self) -> None:
        """Start looking up the endpoints, unless that has already begun.

        The lookup is put off until this transport is needed, since the user may lack the RBAC permissions for
        it.
        """
        if self._resolving is None:
            self._resolving = trio.CancelScope()
            self._transport.nursery.start_soon(self._resolve, self._resolving)

    async def open_stream(self, timeouts: Timeouts, detour: Detour | None = None) -> Stream:
        assert isinstance(self._transport, StreamTransport)
        attempts = self._attempts(timeouts)
        return FailoverStream(await attempts.connect(self._transport), self._transport, attempts, detour)

    async def send(self, request: Request, nursery: trio.Nursery, timeouts: Timeouts) -> ClientResponse:
        transport, attempts = self._transport, self._attempts(timeouts)
        try:
            if isinstance(transport, StreamTransport):
                response = await self._requests.send(transport, request, nursery, attempts)
            else:
                assert isinstance(transport, RequestTransport)
                response = await self._send_through(transport, request, nursery, attempts)
        except BaseException as error:
            attempts.release()
            if self._target.kind == "url" and isinstance(error, Refused):
                # The library's docs promise `Unavailable` for a URL that cannot be reached.
                raise Unavailable(error.fact, cure=error.cure) from error
            raise
        response.lease = attempts
        return response

    def why_unfit(self, request: Request) -> str | None:
        """Why `auto` must not send `request` by this transport, or None if nothing prevents that."""
        if self._target.transport == "auto" and isinstance(self._transport, RequestTransport):
            to_target = why_unfit(TRANSPORTS[self.name], self._target)
            return to_target or next(self._transport.alterations(request), None)
        return None

    async def wait_ready(self, timeout: float) -> Endpoint:
        attempts = self._attempts(Timeouts(connect=timeout))
        while True:
            endpoint = await attempts.choose()
            try:
                with attempts.in_time():
                    await self._transport.check(endpoint)
                return endpoint
            except ForwardError as error:
                attempts.failed(error)
            finally:
                attempts.release()

    def keep_warm(self, is_warm: bool) -> None:
        self._is_warm = is_warm
        if is_warm:
            self.start()
        self._warmed = self.balancer.expected() if is_warm else ()
        self._transport.keep_warm(self, self._warmed)

    def tick(self) -> None:
        self._requests.tick()
        if self._is_warm and self.balancer.expected() != self._warmed:  # the target's pin has moved
            self.keep_warm(True)

    def close(self) -> None:
        if self._resolving:
            self._resolving.cancel()
        self.on_change = None
        self._requests.keep_only(())
        self.keep_warm(False)

    async def _send_through(
        self, transport: RequestTransport, request: Request, nursery: trio.Nursery, attempts: Attempts
    ) -> ClientResponse:
        if self._target.transport != "auto":
            for change in transport.alterations(request):
                self._warn_once(f"a request goes by the transport {self.name}, although {change}")
        try:
            if self._sticky and request.body and not request.body.is_small:
                await self._review(_VERBS.get(request.method, "get"), attempts)
            return await send_through(transport, self._target.scheme, request, nursery, attempts)
        except Forbidden as error:
            if not (self._sticky and attempts.endpoint and attempts.endpoint.kind == "pod"):
                raise
            if self._sticky.is_required:
                raise AffinityForbidden.because(self._sticky.setting, error) from None
            self._warn_once(
                f"its {self._sticky.setting} is not obeyed over /proxy without the right to pods/proxy"
            )
            self._sticky.is_refused = True
            self.resolver.rerun()
            if not may_retry(error, replayable=request.replayable, by_fallback=True):
                raise
        attempts.release()
        with attempts.in_time():
            while any(endpoint.kind == "pod" for endpoint in self.resolver.endpoints):
                await self.resolver.changed.wait()
        return await send_through(transport, self._target.scheme, request, nursery, attempts)

    async def _review(self, verb: str, attempts: Attempts) -> None:
        """Raise `Forbidden` if RBAC does not allow `verb` on `pods/proxy`.

        This is checked before a large body is sent, since such a body cannot be resent after a 403.
        """
        endpoint = await attempts.choose()
        if endpoint.kind == "pod" and verb not in self._reviewed:
            right = Right("", "pods/proxy", (verb,), None, endpoint.namespace)
            if await is_allowed(self._transport.api, right, verb) is False:
                raise Forbidden(f"the right to {verb} pods/proxy is missing")
            self._reviewed.add(verb)
        attempts.release()

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s: %s", self._target, text)

    def _attempts(self, timeouts: Timeouts) -> Attempts:
        self.start()
        if self.answer_seconds:
            timeouts = replace(timeouts, answer=self.answer_seconds)
        return Attempts(self.balancer, timeouts)

    async def _resolve(self, scope: trio.CancelScope) -> None:
        with scope:
            await self.resolver.run(self._mirrors, self._rule())

    def _rule(self) -> Rule:
        target = self._target
        is_apiservers_pick = isinstance(self._transport, RequestTransport) and not picks_pods(target)
        # An explicit `transport="proxy"` with no listener makes no lookup, so it needs no right but /proxy.
        may_look = self._is_warm or target.transport == "auto"
        # Session affinity applies only with `balance: auto`. A Service's `internalTrafficPolicy` applies only
        # if this process runs in a pod.
        may_matter = target.kind == "service" and (target.balance == "auto" or in_a_pod())
        if may_matter and is_apiservers_pick and may_look:
            self._sticky = StickyProxyRule(is_required=target.transport == "auto")
        return self._sticky or rule_for(self.resolver.target)

    def _on_endpoints(self, before: tuple[Endpoint, ...]) -> None:
        endpoints = self.resolver.endpoints
        self.balancer.note_endpoints()
        self._requests.keep_only(endpoints)
        self.keep_warm(self._is_warm)
        staying = {endpoint.uid for endpoint in endpoints}
        for endpoint in before:
            if endpoint.uid not in staying:
                self._transport.forget(endpoint)
        if self.on_change:
            self.on_change()
