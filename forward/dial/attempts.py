"""When to wait for an endpoint, try another or give up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from forward.concurrency.backoff import Backoff
from forward.dial.balancer import Balancer
from forward.kube.endpoint import Endpoint, Readiness
from forward.kube.status import is_transient
from forward.model.errors import (
    ConfigError,
    ForwardError,
    NeedsRelay,
    NoEndpoint,
    NotFound,
    PodGone,
    Refused,
    Timeout,
    copy_error,
)
from forward.model.spec import Timeouts
from forward.net.stream import Stream
from forward.transports.interface import StreamTransport

# When every endpoint refuses, each is tried once more, after long enough for news of a rollout to arrive.
REFUSAL_ROUNDS = 2
REFUSAL_PAUSE = 0.1
MAX_REFUSALS = 8


class Attempts:
    """One connection's or request's search for an endpoint that will have it."""

    def __init__(self, balancer: Balancer, timeouts: Timeouts) -> None:
        self.endpoint: Endpoint | None = None
        """The one being tried. It counts as loaded until `release` or `failed`."""
        self.timeouts, self._balancer = timeouts, balancer
        self.restart_clock()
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

    async def connect(self, transport: StreamTransport) -> Stream:
        """Try endpoint after endpoint. On success the caller must `release`."""
        while True:
            endpoint = await self.choose()
            try:
                with self.in_time():
                    return await transport.open(endpoint, self.timeouts)
            except ForwardError as error:
                self.failed(error)
            except BaseException:
                self.release()
                raise

    @contextmanager
    def in_time(self) -> Iterator[None]:
        with trio.move_on_at(self._deadline) as scope:
            yield
        if scope.cancelled_caught:
            raise self._timed_out(self._last_error)

    def restart_clock(self) -> None:
        self._deadline = trio.current_time() + (self.timeouts.connect or math.inf)

    def release(self) -> None:
        if self.endpoint:
            self._balancer.release(self.endpoint)
            self.endpoint = None

    def failed(self, error: ForwardError) -> None:
        """Note a failure that is safe to retry, or raise it if retrying is pointless."""
        endpoint = self.endpoint
        assert endpoint is not None
        self.release()
        self._refusals += _is_final(endpoint, error)
        worth_retrying = isinstance(error, Refused | NoEndpoint) or is_transient(error)
        if not worth_retrying or isinstance(error, Timeout) or self._refusals >= MAX_REFUSALS:
            raise error
        self._balancer.avoid(endpoint)
        self._errors[endpoint] = self._last_error = copy_error(error)

    async def _wait(self) -> None:
        resolver, pause = self._balancer.resolver, math.inf
        cause = resolver.problem or self._last_error
        if resolver.endpoints:
            tried = [endpoint for endpoint in resolver.endpoints if endpoint in self._errors]
            if all(_is_final(endpoint, self._errors[endpoint]) for endpoint in tried):
                self._rounds, pause = self._rounds + 1, REFUSAL_PAUSE
                if self._rounds == REFUSAL_ROUNDS:
                    raise copy_error(self._errors[tried[-1]])
            else:
                self._backoff = self._backoff or Backoff(0.05, 1)
                pause = max(self._backoff.next(), getattr(cause, "retry_after", None) or 0)
        elif cause and not isinstance(cause, NoEndpoint):
            # A Service that was there may be in the middle of being replaced. One that never was is a typo.
            may_return = isinstance(cause, NotFound | ConfigError) or is_transient(cause)
            if not (resolver.has_worked and may_return) or isinstance(cause, NeedsRelay):
                raise copy_error(cause)
        with trio.move_on_at(min(trio.current_time() + pause, self._deadline)):
            await resolver.changed.wait()
        if trio.current_time() >= self._deadline:
            raise self._timed_out(resolver.problem or self._last_error)
        self._errors.clear()

    def _timed_out(self, cause: ForwardError | None) -> ForwardError:
        seconds = self.timeouts.connect
        if cause is None:
            return Timeout(f"{self._balancer.resolver.target} was not reached within {seconds:g} s")
        return copy_error(cause, f" (waited {seconds:g} s)")


def _is_final(endpoint: Endpoint, error: ForwardError) -> bool:
    """Whether the pod refused, and is here to stay. One that is going may yet be replaced."""
    is_going = isinstance(error, PodGone) or endpoint.readiness is Readiness.TERMINATING
    return isinstance(error, Refused) and not is_going
