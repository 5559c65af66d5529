"""Which endpoint to try, and when to wait, try another or give up."""

import math
from collections.abc import Awaitable, Callable, Container
from typing import TypeVar

import trio

from forward.concurrency.backoff import Backoff
from forward.errors import (
    ConfigError,
    ForwardError,
    NoEndpoint,
    NotFound,
    PodGone,
    Refused,
    Timeout,
    copy_error,
)
from forward.kube.endpoint import Endpoint
from forward.kube.status import is_transient
from forward.resolve.resolver import Resolver

T = TypeVar("T")

# An endpoint that has just failed has no connections, and would otherwise be everyone's first choice.
AVOID_SECONDS = 2
# When every endpoint refuses, each is tried once more, after long enough for news of a rollout to arrive.
REFUSAL_ROUNDS = 2
REFUSAL_PAUSE = 0.1
MAX_REFUSALS = 8


class Balancer:
    """Picks the endpoint with the fewest connections or requests, in turn among equals."""

    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self.loads: dict[Endpoint, int] = {}
        self._avoided: dict[Endpoint, float] = {}
        self._turn = 0

    def take(self, excluded: Container[Endpoint] = ()) -> Endpoint | None:
        """Whoever gets an endpoint must `release` it."""
        endpoints = self.resolver.endpoints
        if self._avoided:
            now = trio.current_time()
            self._avoided = {endpoint: until for endpoint, until in self._avoided.items() if until > now}
        best, least, start = None, math.inf, self._turn
        for offset in range(1, len(endpoints) + 1):
            index = (start + offset) % len(endpoints)
            endpoint = endpoints[index]
            load = self.loads.get(endpoint, 0) + (1e9 if self._avoided and endpoint in self._avoided else 0)
            if load < least and endpoint not in excluded:
                best, least, self._turn = endpoint, load, index
                if not load:
                    break
        if best:
            self.loads[best] = self.loads.get(best, 0) + 1
        return best

    def release(self, endpoint: Endpoint) -> None:
        if load := self.loads.pop(endpoint) - 1:
            self.loads[endpoint] = load

    def avoid(self, endpoint: Endpoint) -> None:
        self._avoided[endpoint] = trio.current_time() + AVOID_SECONDS


class Attempts:
    """One connection's or request's search for an endpoint that will have it."""

    def __init__(self, balancer: Balancer, timeout: float) -> None:
        self.endpoint: Endpoint | None = None
        """The one being tried. It counts as loaded until `release` or `failed`."""
        self._balancer, self._timeout = balancer, timeout
        self._deadline = trio.current_time() + (timeout or math.inf)
        self._errors: dict[Endpoint, ForwardError] = {}  # of this round
        self._last_error: ForwardError | None = None
        self._refusals = self._rounds = 0
        self._backoff: Backoff | None = None

    async def choose(self) -> Endpoint:
        """Not a checkpoint while an untried endpoint is ready."""
        while not (endpoint := self._balancer.take(self._errors)):
            await self._wait()
        self.endpoint = endpoint
        return endpoint

    async def connect(
        self,
        open_: Callable[[Endpoint], Awaitable[T]],
        at_once: Callable[[Endpoint], T | None] = lambda _: None,
    ) -> T:
        """Try `open_` on endpoint after endpoint. On success the caller must `release`.

        `at_once` is asked first: what needs no wait is spared the cost of a deadline.
        """
        while True:
            endpoint = await self.choose()
            try:
                return at_once(endpoint) or await self.in_time(open_, endpoint)
            except ForwardError as error:
                self.failed(error)
            except BaseException:
                self.release()
                raise

    async def in_time(self, open_: Callable[[Endpoint], Awaitable[T]], endpoint: Endpoint) -> T:
        with trio.move_on_at(self._deadline):
            return await open_(endpoint)
        raise self._timed_out(self._last_error)

    def release(self) -> None:
        if self.endpoint:
            self._balancer.release(self.endpoint)
            self.endpoint = None

    def failed(self, error: ForwardError) -> None:
        """Note a failure that is safe to retry, or raise it if retrying is pointless."""
        endpoint = self.endpoint
        assert endpoint is not None
        self.release()
        self._refusals += type(error) is Refused
        worth_retrying = isinstance(error, Refused | NoEndpoint) or is_transient(error)
        if not worth_retrying or isinstance(error, Timeout) or self._refusals >= MAX_REFUSALS:
            raise error
        self._balancer.avoid(endpoint)
        self._errors[endpoint] = self._last_error = error

    async def _wait(self) -> None:
        resolver, pause = self._balancer.resolver, math.inf
        cause = resolver.problem or self._last_error
        if resolver.endpoints:
            errors = [self._errors[endpoint] for endpoint in resolver.endpoints]
            if all(isinstance(error, Refused) and not isinstance(error, PodGone) for error in errors):
                self._rounds, pause = self._rounds + 1, REFUSAL_PAUSE
                if self._rounds == REFUSAL_ROUNDS:
                    raise errors[-1]
            else:
                self._backoff = self._backoff or Backoff(0.05, 1)
                pause = max(self._backoff.next(), getattr(cause, "retry_after", None) or 0)
        elif cause and not isinstance(cause, NoEndpoint):
            # A Service that was there may be in the middle of being replaced. One that never was is a typo.
            may_return = isinstance(cause, NotFound | ConfigError) or is_transient(cause)
            if not (resolver.has_worked and may_return):
                raise copy_error(cause)
        with trio.move_on_at(min(trio.current_time() + pause, self._deadline)):
            await resolver.changed.wait()
        if trio.current_time() >= self._deadline:
            raise self._timed_out(resolver.problem or self._last_error)
        self._errors.clear()

    def _timed_out(self, cause: ForwardError | None) -> ForwardError:
        if cause is None:
            return Timeout(f"{self._balancer.resolver.target} was not reached within {self._timeout:g} s")
        return copy_error(cause, f" (waited {self._timeout:g} s)")
