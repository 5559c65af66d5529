"""Everything that can go wrong, as types. A message names the cause and the cure, and holds no credential."""

import copy
import logging
from contextlib import AbstractContextManager
from typing import ClassVar, TypeVar

import trio


class ForwardError(Exception):
    """The base of every error that this package raises."""

    reason: ClassVar[str] = "error"
    """One word from a fixed set, fit for a metric's label."""


class ConfigError(ForwardError):
    """An argument, config file or kubeconfig is wrong. Trying again will not help."""

    reason = "config"


class NeedsRelay(ConfigError):
    """Only the relay reaches the target."""

    @classmethod
    def because(cls, fact: str) -> "NeedsRelay":
        return cls(fact + _GET_A_RELAY)

    @property
    def fact(self) -> str:
        return str(self).removesuffix(_GET_A_RELAY)


_GET_A_RELAY = "; install the chart forward-relay, and name its namespace with --relay or `relay`"


class ListenError(ForwardError):
    """A local address cannot be bound."""

    reason = "listen"


class CredentialsError(ForwardError):
    """Credentials could not be obtained, for instance from an exec plugin."""

    reason = "credentials"


class Unavailable(ForwardError):
    """The apiserver, or something on the way to the target, cannot be reached for now."""

    reason = "unavailable"


class TlsError(ForwardError):
    """A TLS handshake failed, for instance on a certificate that is not trusted."""

    reason = "tls"


class Timeout(ForwardError):
    """Something did not happen within its time limit."""

    reason = "timeout"
    phase = "connect"
    """For a request, the wait that ran out: `connect`, `write`, `read` for the head, or `body`."""


class NoEndpoint(ForwardError):
    """The target has no ready pod."""

    reason = "no_endpoint"


class Refused(ForwardError):
    """The endpoint did not take the connection. No byte reached it."""

    reason = "refused"


class PodGone(Refused):
    """The pod no longer exists. No byte reached it."""

    reason = "pod_gone"


class NotAllowed(ForwardError):
    """The relay's rules do not allow the destination. No byte reached it."""

    reason = "not_allowed"


class Unsupported(ForwardError):
    """The transport cannot carry what was asked of it."""

    reason = "unsupported"


class Overloaded(ForwardError):
    """A stated limit on connections or targets was reached."""

    reason = "overloaded"


class Cut(ForwardError, trio.BrokenResourceError):
    """A stream or message broke off. How much of it arrived is unknown."""

    reason = "cut"


class TunnelLost(Cut):
    """A stream broke on the way to its pod, not at the pod."""


class ClientCut(Cut):
    """The client broke off, which is its own business and no fault of the forward."""


class ApiError(ForwardError):
    """The apiserver refused a request."""

    reason = "api"

    def __init__(self, message: str, status: int = 0, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class Unauthorized(ApiError):
    """401: the credentials were not accepted."""

    reason = "unauthorized"


class Forbidden(ApiError):
    """403: a right is missing."""

    reason = "forbidden"


class NotFound(ApiError):
    """404, or a label or port that matches nothing."""

    reason = "not_found"

    def __init__(self, message: str, status: int = 404, retry_after: float | None = None) -> None:
        super().__init__(message, status, retry_after)


class Conflict(ApiError):
    """409: the object exists already, or has changed since it was read."""

    reason = "conflict"


class Invalid(ApiError):
    """400 or 422: the apiserver rejects the request's content."""

    reason = "invalid"


E = TypeVar("E", bound=ForwardError)


def copy_error(error: E, suffix: str = "") -> E:
    """A copy to raise: one failure raised in many tasks would collect all of their tracebacks."""
    fresh = copy.copy(error)
    fresh.args = (f"{error}{suffix}",)
    return fresh


def as_forward_error(error: Exception) -> ForwardError:
    """For a task that all connections share, and that must outlive anything, such as an import that fails."""
    if isinstance(error, ForwardError):
        return error
    logging.getLogger("forward").debug("it failed here", exc_info=error)
    return Unavailable(f"unexpected {printable(repr(error))}")


def printable(text: str | bytes, limit: int = 1000) -> str:
    """Make someone else's text safe for a log line, header or terminal."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    text = " ".join(text.split())
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[: limit + 1])
    return text if len(text) <= limit else text[:limit] + "..."


class ungrouped(AbstractContextManager[None]):
    """Around a nursery: raise its first error as itself, with any others as notes."""

    def __exit__(self, _kind: object, group: BaseException | None, _traceback: object) -> None:
        if not isinstance(group, BaseExceptionGroup) or not (failures := group.split(trio.Cancelled)[1]):
            return
        # One level only: a group that the caller's own code raised is the caller's to see.
        first, *others = failures.exceptions
        for other in others:
            first.add_note(f"at the same time: {other!r}")
        context = first.__context__
        try:
            raise first
        finally:
            first.__context__ = context  # `raise` has replaced it with the group
            # The traceback holds this frame. A cycle would keep the other frames' buffers until a collection.
            del first, failures, group, _traceback
