"""Opens streams and sends requests to one target.

The target's *plan* (see `model/plan.py`) lists the transports to try, in order.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import trio

from forward.dial.affinity import Pins
from forward.dial.backend import Backend
from forward.dial.failover import Detour
from forward.dial.fallback import Fallback, blame, calls_for_fallback
from forward.dial.transport_dialer import TransportDialer
from forward.http.client import ClientResponse
from forward.http.messages import Request
from forward.kube.endpoint import Endpoint
from forward.kube.mirrors import Mirrors
from forward.kube.secrets import Secrets
from forward.model.errors import (
    Forbidden,
    ForwardError,
    NotAllowed,
    Overloaded,
    Refused,
    Unsupported,
    copy_error,
    may_retry,
)
from forward.model.plan import TransportSpec
from forward.model.spec import Timeouts
from forward.model.target import Target
from forward.net.stream import Stream, confirmed
from forward.transports.interface import Transport

# How long the relay waits for a pod to accept a connection, when port-forward can be tried instead. TCP
# resends a lost SYN after one second, so this allows for one lost SYN.
ANSWER_SECONDS = 1.5
# How long `check_rules` waits for the relay.
RULES_SECONDS = 5


class TargetStatus(NamedTuple):
    endpoints: tuple[Endpoint, ...]
    problem: ForwardError | None
    """Why there are no endpoints. This is None while they are still being looked up."""
    transport: str
    why: str
    """Why `transport` was chosen."""


class Dialer:
    """Reaches one target, whose endpoints are looked up on first use.

    The owner calls `tick` every second, and `close` at the end.
    """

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
        """How many listeners hold this dialer. A held dialer stays open and keeps spare tunnels."""
        self.idle_ticks = 0
        cluster = mirrors.api.credentials.spec
        self._stream_plan = cluster.plan(target, http=False)
        self._request_plan = cluster.plan(target, http=True)
        self._backend = Backend(target, secrets)
        self._by_transport = {
            spec.name: TransportDialer(target, spec.name, transports(spec), self._backend, mirrors, pins)
            for spec in self._request_plan.transports
        }
        self._preferred = next(iter(self._by_transport.values()))
        self._preferred.on_change = self._look_ahead
        if self._preferred.name == "relay" and "portforward" in self._by_transport:
            self._preferred.answer_seconds = ANSWER_SECONDS
        self._fallback = Fallback(target, self._preferred.title)
        self.has_rules = "relay" in self._by_transport and bool(cluster.relay) and not cluster.temporary_relay
        """Whether it may use the chart's relay, whose rules can refuse a destination."""
        self._refusal: ForwardError | None = None
        self._is_held_for_http = False
        self.waiting = 0
        """How many callers wait for a stream, or for a response's head."""

    @property
    def is_busy(self) -> bool:
        return bool(
            self.holders or self.waiting or any(u.balancer.loads for u in self._by_transport.values())
        )

    async def open_stream(self, timeouts: Timeouts) -> Stream:
        """Open a raw stream to an endpoint. No TLS is added, whatever the target's scheme."""
        self.waiting += 1
        try:
            preferred, *fallbacks = self._planned(http=False)
            if not fallbacks:
                return await preferred.open_stream(timeouts)
            fallback = fallbacks[0]
            if self._fallback.shortcut() is fallback:
                way_back = Detour(partial(self._leave_fallback, preferred, fallback, timeouts))
                return await _open_with_detour(fallback, timeouts, way_back)
            return await self._open_preferred(
                preferred, timeouts, partial(self._open_fallback, fallback, timeouts)
            )
        finally:
            self.waiting -= 1

    async def send(self, request: Request, nursery: trio.Nursery, timeouts: Timeouts) -> ClientResponse:
        """Return the head of the app's response. A large body goes on uploading in `nursery`."""
        request = self._backend.address(request)
        self.waiting += 1
        try:
            if self._backend.credentials:
                request = await self._backend.authenticate(request, timeouts.connect)
            # A fallback transport that has worked stays in use until it is time to retry the preferred
            # transport.
            if (via := self._fallback.shortcut()) and not via.why_unfit(request):
                try:
                    return await via.send(request, nursery, timeouts)
                except (Refused, Forbidden, NotAllowed, Overloaded) as error:
                    if not may_retry(error, replayable=request.replayable, by_fallback=True):
                        raise
            return await self._send_by_plan(request, nursery, timeouts)
        finally:
            self.waiting -= 1

    async def wait_ready(self, timeout: float, *, http: bool) -> Endpoint:
        """Wait until an endpoint can be reached, and return it.

        Raise the error that a connection would get.
        """
        preferred, *fallbacks = self._planned(http=http)
        if http and self._backend.credentials:
            await self._backend.credentials.current(timeout)
        try:
            return await preferred.wait_ready(timeout)
        except ForwardError as error:
            # Here the relay answers `NotAllowed` only for an address that is not a pod's. No other transport
            # reaches such an address, so a fallback cannot help.
            if isinstance(error, NotAllowed) or not (fallback := _first_called_for(fallbacks, error)):
                raise
            self._fallback.remember(fallback, error)
        return await fallback.wait_ready(timeout)

    async def check_rules(self) -> bool:
        """Return whether the relay says that its rules allow the target. `status` then shows a refusal."""
        try:
            await self._by_transport["relay"].wait_ready(RULES_SECONDS)
        except ForwardError as error:
            if isinstance(error, NotAllowed):
                self._refusal = copy_error(error)
            return False
        self._refusal = None
        return True

    def hold(self, *, http: bool = False) -> None:
        """Prepare for a listener's clients, and stay prepared until `release` is called.

        A held dialer watches the target's endpoints and keeps spare tunnels open, so that a new client waits
        for neither and `status` stays current. With `http`, the backend's credentials are loaded in advance
        too.
        """
        self.holders += 1
        self._is_held_for_http |= http
        self._preferred.keep_warm(True)
        self._look_ahead()

    def release(self) -> None:
        self.holders -= 1
        self._preferred.keep_warm(self.holders > 0)

    def status(self, *, http: bool) -> TargetStatus:
        """Return what is known about the target now.

        This starts no lookup, so the result is sure to be current only while the dialer is held (see `hold`).
        """
        via, reason = self._serving(http=http)
        why = f"{self._preferred.title} failed: {reason.fact}" if reason else self._request_plan.why
        if http and (credentials := self._backend.credentials) and not credentials.is_usable:
            return TargetStatus((), credentials.problem or via.resolver.problem, via.name, why)
        if self._refusal and via.name == "relay" and via.resolver.endpoints:
            return TargetStatus((), self._refusal, via.name, why)
        return TargetStatus(via.resolver.endpoints, via.resolver.problem, via.name, why)

    def tick(self) -> None:
        for via in self._by_transport.values():
            via.tick()
        self._backend.tick()
        self._look_ahead()
        self.idle_ticks = 0 if self.is_busy else self.idle_ticks + 1

    def close(self) -> None:
        for via in self._by_transport.values():
            via.close()
        self._backend.close()

    def _look_ahead(self) -> None:
        """Start the lookups and loads that a listener's next client would need."""
        if self.holders:
            via, _ = self._serving(http=self._is_held_for_http)
            via.start()
            if self._is_held_for_http and self._backend.credentials:
                self._backend.credentials.prepare()

    def _serving(self, *, http: bool) -> tuple[TransportDialer, ForwardError | None]:
        """Return the dialer of the transport that would serve a client now, and a reason.

        The reason is the preferred transport's failure if a fallback would serve, and otherwise None.
        """
        reason = self._fallback.reason or self._preferred.resolver.problem
        fallbacks = self._planned(http=http)[1:] if http or self._stream_plan.transports else []
        if not (reason and (first := _first_called_for(fallbacks, reason))):
            return self._preferred, None
        return self._fallback.via if self._fallback.via in fallbacks else first, reason

    def _planned(self, *, http: bool) -> list[TransportDialer]:
        planned = self._request_plan if http else self._stream_plan
        if not planned.transports:
            raise Unsupported(planned.why, cure="use forward http")
        return [self._by_transport[spec.name] for spec in planned.transports]

    async def _open_preferred(
        self,
        preferred: TransportDialer,
        timeouts: Timeouts,
        otherwise: Callable[[ForwardError], Awaitable[Stream]],
    ) -> Stream:
        detour = Detour(otherwise, partial(self._fallback.remember, preferred, None))
        return await _open_with_detour(preferred, timeouts, detour)

    async def _leave_fallback(
        self, preferred: TransportDialer, fallback: TransportDialer, timeouts: Timeouts, failure: ForwardError
    ) -> Stream:
        """Try the preferred transport at once, because the fallback transport in use has failed."""

        async def give_up(error: ForwardError) -> Stream:
            self._fallback.note_failure(error)
            raise blame(error, fallback, failure)

        return await self._open_preferred(preferred, timeouts, give_up)

    async def _open_fallback(
        self, fallback: TransportDialer, timeouts: Timeouts, failure: ForwardError
    ) -> Stream:
        self._fallback.note_failure(failure)
        if not calls_for_fallback(failure, fallback.name):
            raise failure
        try:
            # Wait until the connection is confirmed before remembering the fallback. A restarting container
            # refuses both transports, and that is no reason to switch.
            stream = await confirmed(await fallback.open_stream(timeouts))
        except ForwardError as error:
            raise blame(failure, fallback, error) from None
        self._fallback.remember(fallback, failure)
        return stream

    async def _send_by_plan(
        self, request: Request, nursery: trio.Nursery, timeouts: Timeouts
    ) -> ClientResponse:
        first = failure = None
        passed_over = self._request_plan.passed_over
        try:
            for via in self._by_transport.values():
                if first and not calls_for_fallback(first, via.name):
                    continue
                if unfit := via.why_unfit(request):
                    passed_over = unfit
                    continue
                try:
                    response = await via.send(request, nursery, timeouts)
                except ForwardError as error:
                    first, failure = first or error, blame(failure, via, error)
                    self._fallback.note_failure(first)
                    if not may_retry(error, replayable=request.replayable, by_fallback=True):
                        raise failure from None
                else:
                    self._fallback.remember(via, failure)
                    return response
            if first is None or failure is None:
                raise Unsupported(f"only {self._preferred.title} reaches {self.target}, and {passed_over}")
            is_passed_over = passed_over and calls_for_fallback(first, "proxy")
            raise copy_error(failure, f"; {passed_over}" if is_passed_over else "")
        finally:
            # Avoids a reference cycle through the traceback, which would keep the request's body.
            del first, failure


async def _open_with_detour(via: TransportDialer, timeouts: Timeouts, detour: Detour) -> Stream:
    try:
        return await via.open_stream(timeouts, detour)
    except ForwardError as error:
        return await detour.open(error)


def _first_called_for(fallbacks: list[TransportDialer], error: ForwardError) -> TransportDialer | None:
    return next((each for each in fallbacks if calls_for_fallback(error, each.name)), None)
