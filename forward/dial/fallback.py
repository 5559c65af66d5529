"""When `auto` takes the next transport of a plan, and how long it stays with it."""

import logging

import trio

from forward.concurrency.backoff import Backoff
from forward.dial.transport_dialer import TransportDialer
from forward.model.errors import (
    Cut,
    Forbidden,
    ForwardError,
    NeedsRelay,
    NoEndpoint,
    NotAllowed,
    PodGone,
    Refused,
    RelayFailed,
    Unanswered,
    Unsupported,
    copy_error,
)
from forward.model.plan import TRANSPORTS
from forward.model.target import Target
from forward.resolve.sticky import AffinityForbidden

log = logging.getLogger("forward")

LONGEST_PAUSE = 60


class Fallback:
    """The transport that serves in place of the preferred one, if any."""

    def __init__(self, target: Target, preferred: str) -> None:
        """`preferred` is that transport's title."""
        self.via: TransportDialer | None = None
        self.reason: ForwardError | None = None
        """Why the preferred transport is not in use."""
        self._target, self._preferred = target, preferred
        self._retry_at = 0.0
        # Retry soon at first, since a restarting container refuses only briefly.
        self._backoff = Backoff(2, LONGEST_PAUSE)

    def shortcut(self) -> TransportDialer | None:
        """The fallback in use.

        From time to time this returns None, so that one caller retries the preferred way.
        """
        if self.via and trio.current_time() >= self._retry_at:
            self._retry_at = trio.current_time() + self._pause(self.reason)
            return None
        return self.via

    def remember(self, via: TransportDialer, reason: ForwardError | None) -> None:
        """Note that `via` has worked.

        `reason` is the preferred transport's failure, or None if it is that one.
        """
        if isinstance(reason, NeedsRelay):
            reason = copy_error(reason)
            reason.cure = None  # the relay that it asks for is there
        if reason and not self.via:
            level = logging.INFO if isinstance(reason, NeedsRelay) else logging.WARNING
            log.log(level, "%s: using %s, as %s failed: %s", self._target, via.title, self._preferred, reason)
            self._retry_at = trio.current_time() + self._pause(reason)
        elif self.via and not reason:
            log.info("%s: %s works again", self._target, self._preferred)
            self._backoff.reset()
        self.via, self.reason = (via, copy_error(reason)) if reason else (None, None)

    def note_failure(self, error: ForwardError) -> None:
        """Note a failure of the preferred transport.

        If the right to port-forward has been taken away, we stop using the relay too, so as not to bypass
        RBAC.
        """
        if self.via and isinstance(error, Forbidden) and not calls_for_fallback(error, self.via.name):
            self.via = self.reason = None

    def _pause(self, reason: ForwardError | None) -> float:
        """A try that goes unanswered delays its client, so it is made rarely from the start."""
        return LONGEST_PAUSE if isinstance(reason, Unanswered) else self._backoff.next()


def calls_for_fallback(error: ForwardError, fallback: str) -> bool:
    """Whether `auto` goes on to that transport after the preferred one's `error`."""
    if isinstance(error, Refused):
        return not isinstance(error, PodGone)  # the app may be bound to its pod IP alone, or to localhost
    if fallback == "portforward":  # which follows a temporary relay
        return isinstance(error, NotAllowed | RelayFailed)
    if TRANSPORTS[fallback].needs_relay:
        return isinstance(error, NeedsRelay)  # the relay is never used to bypass a missing right
    return isinstance(error, Forbidden | Unsupported)  # Unsupported means that a middlebox blocks upgrades


def blame(first: ForwardError | None, fallback: TransportDialer, second: ForwardError) -> ForwardError:
    """Choose the error to report when a transport and its fallback have both failed."""
    if isinstance(first, NeedsRelay):
        return second
    if first and isinstance(second, NeedsRelay):
        return first
    if first and TRANSPORTS[fallback.name].needs_relay and not isinstance(second, Refused | Cut):
        return _both(first, fallback, second)
    if first and isinstance(second, AffinityForbidden):
        return _both(first, fallback, second)
    if isinstance(first, Refused) and isinstance(second, Forbidden | Refused | Unsupported | NoEndpoint):
        return first
    if first and isinstance(second, Forbidden):
        return _both(first, fallback, second)
    return second


def _both(first: ForwardError, fallback: TransportDialer, second: ForwardError) -> ForwardError:
    cures = dict.fromkeys(error.cure for error in (first, second) if error.cure)
    return copy_error(first, f"; nor does {fallback.title} work: {second.fact}", cure=", or ".join(cures))
