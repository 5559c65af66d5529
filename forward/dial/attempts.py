"""When to wait for an endpoint, try another or give up."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from forward.concurrency.backoff import Backoff
from forward.dial.balancer import Balancer
from forward.kube.endpoint import Endpoint, Readiness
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
    may_retry,
)
from forward.model.spec import Timeouts
from forward.net.stream import Stream
from forward.transports.interface import StreamTransport

# If every endpoint refuses, each is tried again, up to this many rounds in all.
REFUSAL_ROUNDS = 2
# The seconds between those rounds. During a rollout, the pause lets the watch report the new pods.
REFUSAL_PAUSE = 0.1
# A connection fails after this many refusals in all, even if some endpoints have not been tried.
MAX_REFUSALS = 8


class Attempts:
    """The attempts of one connection or request to reach any of the target's endpoints."""

    def __init__(self, balancer: Balancer, timeouts: Timeouts) -> None:
        self.endpoint: Endpoint | None = None
        """The endpoint being tried, if any. Its load includes this attempt until `release` or `failed`."""
        self.timeouts, self._balancer = timeouts, balancer
        self.restart_clock()
        self._errors: dict[Endpoint, ForwardError] = {}  # the failures in the current round of tries
        self._last_error: ForwardError | None = None
        self._refusals = self._rounds = 0
        self._backoff: Backoff | None = None
        self._resume_at: float | None = None  # when the pause that a `Retry-After` asked for ends

    async def choose(self) -> Endpoint:
        """Pick the next endpoint to try, and wait for one if necessary.

        If an endpoint can be picked at once, this is not a trio checkpoint. If the connect timeout passes, or
        waiting cannot help, this raises the error that explains why.
        """
        if self._resume_at is not None:
            await trio.sleep_until(self._resume_at)
            self._resume_at = None
        while not (endpoint := self._balancer.take(self._errors)):
            await self._wait()
        self.endpoint = endpoint
        return endpoint

    async def connect(self, transport: StreamTransport) -> Stream:
        """Open a stream to the first endpoint that works, or raise the failure that ends the tries.

        After a success the caller must call `release`, or the endpoint's load stays too high.
        """
        while True:
            endpoint = await self.choose()
            try:
                if (stream := transport.open_nowait(endpoint, self.timeouts)) is None:
                    with self.in_time():
                        stream = await transport.open(endpoint, self.timeouts)
                if not transport.refuses_late:
                    self.accepted()
                return stream
            except ForwardError as error:
                self.failed(error)
            except BaseException:
                self.release()
                raise

    @contextmanager
    def in_time(self) -> Iterator[None]:
        """Limit the `with` block to the rest of the connect timeout.

        Use this only before any of the client's data is sent, since it marks the block's errors as safe to
        retry.
        """
        try:
            with trio.move_on_at(self._deadline) as scope:
                yield
        except ForwardError as error:
            if error.may_have_arrived:
                raise _unsent(error) from error
            raise
        if scope.cancelled_caught:
            raise self._timed_out(self._last_error)

    def restart_clock(self) -> None:
        self._deadline = trio.current_time() + (self.timeouts.connect or math.inf)

    def release(self) -> None:
        if self.endpoint:
            self._balancer.release(self.endpoint)
            self.endpoint = None

    def accepted(self) -> None:
        """Note that the endpoint has accepted the connection.

        If another endpoint failed first and the target is pinned to one pod, the pin moves to this endpoint.
        """
        if self._errors and self.endpoint:
            self._balancer.move_to(self.endpoint)

    def failed(self, error: ForwardError, *, replayable: bool = True) -> None:
        """Record that the current endpoint has failed, or raise `error` if no further try is allowed.

        `replayable` says whether the data that was sent is still at hand to be sent again.
        """
        endpoint = self.endpoint
        assert endpoint is not None
        self.release()
        if not error.retry_after:
            self._balancer.resolver.recheck()
        self._refusals += _is_final(endpoint, error)
        next_try = trio.current_time() + (error.retry_after or 0)
        is_spent = self._refusals >= MAX_REFUSALS or next_try >= self._deadline
        if is_spent or not may_retry(error, replayable=replayable):
            raise error
        if error.retry_after:  # the apiserver is busy, which says nothing about this endpoint
            self._resume_at = next_try
        else:
            self._balancer.avoid(endpoint)
        self._errors[endpoint] = self._last_error = copy_error(error)

    async def _wait(self) -> None:
        resolver, pause = self._balancer.resolver, math.inf
        cause = resolver.problem or self._last_error
        if resolver.problem:
            resolver.recheck()
        if resolver.endpoints:
            tried = [endpoint for endpoint in resolver.endpoints if endpoint in self._errors]
            if all(_is_final(endpoint, self._errors[endpoint]) for endpoint in tried):
                self._rounds, pause = self._rounds + 1, REFUSAL_PAUSE
                if self._rounds == REFUSAL_ROUNDS:
                    raise copy_error(self._errors[tried[-1]])
            else:
                self._backoff = self._backoff or Backoff(0.05, 1)
                pause = self._backoff.next()
        elif cause and not _is_worth_waiting_out(cause, resolver.has_worked):
            raise _unsent(cause)
        with trio.move_on_at(min(trio.current_time() + pause, self._deadline)):
            await resolver.changed.wait()
        if trio.current_time() >= self._deadline:
            raise self._timed_out(resolver.problem or self._last_error)
        self._errors.clear()

    def _timed_out(self, cause: ForwardError | None) -> ForwardError:
        seconds = self.timeouts.connect
        if cause is None:
            return Timeout(f"{self._balancer.resolver.target} was not reached within {seconds:g} s")
        return _unsent(cause, f" (waited {seconds:g} s)")


def _is_worth_waiting_out(problem: ForwardError, has_worked: bool) -> bool:
    """Whether a target that has no endpoints because of `problem` may get some soon."""
    if isinstance(problem, NoEndpoint) or problem.retry_after is not None:
        return True
    # A Service that existed earlier may be in the middle of being replaced. If the Service has never been
    # seen, its name is probably mistyped.
    may_return = problem.is_transient or isinstance(problem, NotFound | ConfigError)
    return has_worked and may_return and not isinstance(problem, NeedsRelay)


def _unsent(cause: ForwardError, suffix: str = "") -> ForwardError:
    """Copy `cause`, and mark the copy as safe to retry because the request was never sent."""
    error = copy_error(cause, suffix)
    error.may_have_arrived = False
    return error


def _is_final(endpoint: Endpoint, error: ForwardError) -> bool:
    """Whether the pod refused and is not being replaced, so that waiting is unlikely to help."""
    is_going = isinstance(error, PodGone) or endpoint.readiness is Readiness.TERMINATING
    return isinstance(error, Refused) and not is_going
