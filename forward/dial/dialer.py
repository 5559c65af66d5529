"""Streams and requests to one target, by the transports of its plan."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import trio

from forward.dial.affinity import Pins
from forward.dial.backend import Backend
from forward.dial.fallback import Fallback, blame, calls_for_fallback
from forward.dial.upstream import Upstream
from forward.errors import Forbidden, ForwardError, Refused, Unsupported, copy_error
from forward.http.client import ClientResponse
from forward.http.messages import Request
from forward.kube.endpoint import Endpoint
from forward.kube.secrets import Secrets
from forward.net.stream import Stream
from forward.plan import TransportSpec, plan
from forward.resolve.mirrors import Mirrors
from forward.spec import Timeouts
from forward.target import Target
from forward.transports.interface import Transport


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
        self,
        target: Target,
        transports: Callable[[TransportSpec], Transport],
        mirrors: Mirrors,
        secrets: Secrets,
        pins: Pins,
    ):
        self.target = target
        self.holders = 0
        """How many listeners want it kept, and kept warm."""
        self.idle_ticks = 0
        self._stream_plan, self._request_plan = plan(target, http=False), plan(target, http=True)
        self._backend = Backend(target, secrets)
        self._upstreams = {
            spec.name: Upstream(target, spec.name, transports(spec), self._backend, mirrors, pins)
            for spec in self._request_plan.transports
        }
        self._preferred = next(iter(self._upstreams.values()))
        self._fallback = Fallback(target)
        self._calls = 0

    @property
    def is_busy(self) -> bool:
        return bool(self.holders or self._calls or any(u.balancer.loads for u in self._upstreams.values()))

    async def open_stream(self, timeouts: Timeouts) -> Stream:
        """Plain bytes to an endpoint, whatever the target's scheme."""
        self._calls += 1
        try:
            return await self._planned(http=False)[0].open_stream(timeouts)
        finally:
            self._calls -= 1

    async def send(self, request: Request, nursery: trio.Nursery, timeouts: Timeouts) -> ClientResponse:
        """Return the head of the app's response. A large body goes on uploading in `nursery`."""
        request = self._backend.address(request)
        self._calls += 1
        try:
            if self._backend.credentials:
                request = await self._backend.authenticate(request, timeouts.connect)
            if self.target.kind == "url":
                return await self._backend.send_to_url(request, nursery)
            # A fallback that has worked is used until the preferred transport is due another try.
            if (upstream := self._fallback.shortcut()) and not upstream.objection(request):
                try:
                    return await upstream.send(request, nursery, timeouts)
                except (Refused, Forbidden):
                    if not request.replayable:
                        raise
            return await self._send_by_plan(request, nursery, timeouts)
        finally:
            self._calls -= 1

    async def wait_ready(self, timeout: float, *, http: bool) -> Endpoint:
        """Return an endpoint once there is a way to it, or raise what a connection would meet."""
        upstreams = self._planned(http=http)
        if http and self._backend.credentials:
            await self._backend.credentials.current(timeout)
        for upstream, fallback in pairwise(upstreams):
            try:
                return await upstream.wait_ready(timeout)
            except ForwardError as error:
                if not calls_for_fallback(error):
                    raise
                self._fallback.remember(fallback, error)
        return await upstreams[-1].wait_ready(timeout)

    def hold(self) -> None:
        self.holders += 1
        self._preferred.keep_warm(True)

    def release(self) -> None:
        self.holders -= 1
        self._preferred.keep_warm(self.holders > 0)

    def status(self, *, http: bool) -> TargetStatus:
        upstream, why = self._preferred, self._request_plan.why
        reason = self._fallback.reason or upstream.resolver.problem
        if http and len(self._upstreams) > 1 and reason and calls_for_fallback(reason):
            upstream = self._fallback.upstream or self._planned(http=True)[1]
            why = f"{self._preferred.title} failed: {reason}"
        upstream.start()
        if http and (credentials := self._backend.credentials):
            credentials.prepare()
            if credentials.problem:
                return TargetStatus((), credentials.problem, upstream.name, why)
        return TargetStatus(upstream.resolver.endpoints, upstream.resolver.problem, upstream.name, why)

    def tick(self) -> None:
        for upstream in self._upstreams.values():
            upstream.tick()
        self._backend.tick()
        self.idle_ticks = 0 if self.is_busy else self.idle_ticks + 1

    def close(self) -> None:
        for upstream in self._upstreams.values():
            upstream.close()
        self._backend.close()

    def _planned(self, *, http: bool) -> list[Upstream]:
        planned = self._request_plan if http else self._stream_plan
        if not planned.transports:
            raise Unsupported(f"{planned.why}; use forward http")
        return [self._upstreams[spec.name] for spec in planned.transports]

    async def _send_by_plan(
        self, request: Request, nursery: trio.Nursery, timeouts: Timeouts
    ) -> ClientResponse:
        failure, objection = None, self._request_plan.passed_over
        try:
            for upstream in self._upstreams.values():
                if objected := upstream.objection(request):
                    objection = objected
                    continue
                try:
                    response = await upstream.send(request, nursery, timeouts)
                except ForwardError as error:
                    failure = blame(failure, upstream, error)
                    if not (calls_for_fallback(error) and request.replayable):
                        raise failure from None
                else:
                    self._fallback.remember(upstream, failure)
                    return response
            if failure is None:
                raise Unsupported(f"only {self._preferred.title} reaches {self.target}, and {objection}")
            raise copy_error(failure, f"; {objection}" if objection else "")
        finally:
            del failure  # its traceback holds this frame, and so the request's body, in a cycle
