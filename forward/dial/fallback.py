"""Decides when `transport: auto` falls back to the next transport, and how long the fallback stays in use."""

import logging

import trio

from forward.concurrency.backoff import Backoff
from forward.dial.transport_dialer import TransportDialer
from forward.model.cuts import Cut
from forward.model.errors import (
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
        """`preferred` is the name of the preferred transport, as log messages show it."""
        self.via: TransportDialer | None = None
        self.reason: ForwardError | None = None
        """Why the preferred transport is not in use. None while no fallback is in use."""
        self._target, self._preferred = target, preferred
        self._retry_at = 0.0
        # Retry soon at first, since a restarting container refuses only briefly.
        self._backoff = Backoff(2, LONGEST_PAUSE)

    def shortcut(self) -> TransportDialer | None:
        """Return the fallback transport in use, or None if the caller should try the preferred transport.

        Even while a fallback is in use this returns None from time to time, so that one caller finds out
        whether the preferred transport works again.
        """
        if self.via and trio.current_time() >= self._retry_at:
            self._retry_at = trio.current_time() + self._pause(self.reason)
            return None
        return self.via

    def remember(self, via: TransportDialer, reason: ForwardError | None) -> None:
        """Note that the transport `via` has worked.

        `reason` is the preferred transport's failure, or None if `via` is the preferred transport.
        """
        if isinstance(reason, NeedsRelay):
            reason = copy_error(reason)
            reason.cure = None  # the advice is to use a relay, and a relay is already in use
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

        If the RBAC permission to port-forward has been revoked, we stop using the relay too, since the relay
        would otherwise bypass RBAC.
        """
        if self.via and isinstance(error, Forbidden) and not calls_for_fallback(error, self.via.name):
            self.via = self.reason = None

    def _pause(self, reason: ForwardError | None) -> float:
        """How many seconds to wait before retrying the preferred transport.

        After `Unanswered` the longest pause applies at once, since each such try makes a client wait for a
        timeout.
        """
        return LONGEST_PAUSE if isinstance(reason, Unanswered) else self._backoff.next()


def calls_for_fallback(error: ForwardError, fallback: str) -> bool:
    """Whether `auto` tries the transport named `fallback` after the preferred transport raised `error`."""
    if isinstance(error, Refused):
        return not isinstance(error, PodGone)  # the app may be bound to its pod IP alone, or to localhost
    if fallback == "portforward":  # port-forward is the fallback only when a temporary relay is preferred
        return isinstance(error, NotAllowed | RelayFailed)
    if TRANSPORTS[fallback].needs_relay:
        return isinstance(error, NeedsRelay)  # the relay must not bypass a missing RBAC permission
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
