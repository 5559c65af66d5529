"""One target as one transport sees it: its endpoints, and the streams and requests to them."""

import logging
from dataclasses import replace

import trio

from forward.dial.attempts import Attempts
from forward.dial.backend import Backend
from forward.dial.balancer import Balancer
from forward.dial.failover import FailoverStream
from forward.dial.requests import PooledRequests, send_through
from forward.errors import ForwardError
from forward.http.client import ClientResponse
from forward.http.messages import Request
from forward.kube.endpoint import Endpoint
from forward.net.stream import Stream
from forward.plan import TRANSPORTS, is_verified
from forward.resolve.mirrors import Mirrors
from forward.resolve.resolver import Resolver
from forward.resolve.rules import rule_for
from forward.spec import Timeouts
from forward.target import Target
from forward.transports.interface import RequestTransport, StreamTransport, Transport

log = logging.getLogger("forward")


class Upstream:
    def __init__(
        self, target: Target, name: str, transport: Transport, backend: Backend, mirrors: Mirrors
    ) -> None:
        self.name, self.title = name, TRANSPORTS[name].title
        self.resolver = Resolver(replace(target, transport=name), self._on_endpoints)
        self.balancer = Balancer(self.resolver)
        self._target, self._transport, self._mirrors = target, transport, mirrors
        self._requests = PooledRequests(backend)
        self._resolving: trio.CancelScope | None = None
        self._is_warm = False

    def start(self) -> None:
        """Look the endpoints up, and keep them current. Left until needed, since it takes rights."""
        if self._resolving is None:
            self._resolving = trio.CancelScope()
            self._transport.nursery.start_soon(self._resolve, self._resolving)

    async def open_stream(self, timeouts: Timeouts) -> Stream:
        assert isinstance(self._transport, StreamTransport)
        attempts = self._attempts(timeouts)
        return FailoverStream(await attempts.connect(self._transport), self._transport, attempts)

    async def send(self, request: Request, nursery: trio.Nursery, timeouts: Timeouts) -> ClientResponse:
        transport, attempts = self._transport, self._attempts(timeouts)
        try:
            if isinstance(transport, StreamTransport):
                response = await self._requests.send(transport, request, nursery, attempts)
            else:
                assert isinstance(transport, RequestTransport)
                response = await send_through(transport, self._target.scheme, request, nursery, attempts)
        except BaseException:
            attempts.release()
            raise
        response.lease = attempts
        return response

    def objection(self, request: Request) -> str | None:
        """Why `auto` must not send `request` this way."""
        if self._target.transport == "auto" and isinstance(self._transport, RequestTransport):
            return self._transport.objection(self._target, request)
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
        self._transport.keep_warm(self, self.resolver.endpoints if is_warm else ())

    def tick(self) -> None:
        self._requests.tick()

    def close(self) -> None:
        if self._resolving:
            self._resolving.cancel()
        self._requests.keep_only(())
        self.keep_warm(False)

    def _attempts(self, timeouts: Timeouts) -> Attempts:
        self.start()
        return Attempts(self.balancer, timeouts)

    async def _resolve(self, scope: trio.CancelScope) -> None:
        if is_verified(self._target) and isinstance(self._transport, RequestTransport):
            log.warning("%s: %s does not verify the backend's certificate", self._target, self.title)
        with scope:
            await self.resolver.run(self._mirrors, rule_for(self.resolver.target))

    def _on_endpoints(self, before: tuple[Endpoint, ...]) -> None:
        endpoints = self.resolver.endpoints
        self._requests.keep_only(endpoints)
        self.keep_warm(self._is_warm)
        staying = {endpoint.uid for endpoint in endpoints}
        for endpoint in before:
            if endpoint.uid not in staying:
                self._transport.forget(endpoint)
