"""The package's error types, and the rule for when to retry. No message contains a credential."""

import copy
import logging
from typing import ClassVar, TypeVar


class ForwardError(Exception):
    """The base of every error that this package raises.

    Its message says what went wrong (`fact`), and then what to do about it (`cure`), if that is known.
    """

    reason: ClassVar[str] = "error"
    """One word from a fixed set, fit for a metric's label."""
    cure: str | None = None
    """What the user can do about it."""
    may_have_arrived = False
    """Whether the app may have received some of the request, or of the stream's bytes."""
    is_transient = False
    """Whether the fault lies between us and the endpoint, and may soon pass."""
    retry_after: float | None = None
    """The seconds that the apiserver has asked us to wait."""

    def __init__(self, fact: object = "", *, cure: str | None = None, may_have_arrived: bool | None = None):
        """`cure` and `may_have_arrived` default to the class's values."""
        super().__init__(fact)
        self.cure = cure or self.cure
        if may_have_arrived is not None:
            self.may_have_arrived = may_have_arrived

    @property
    def fact(self) -> str:
        """What went wrong."""
        return super().__str__()

    def __str__(self) -> str:
        return f"{self.fact}; {self.cure}" if self.cure else self.fact


class ConfigError(ForwardError):
    """An argument, config file or kubeconfig is wrong. Trying again will not help."""

    reason = "config"
    key: str | None = None
    """The forward's config key that is wrong, such as `protocol` or `options.text`. Forwarders set this."""

    def __init__(self, fact: object = "", *, cure: str | None = None, key: str | None = None) -> None:
        super().__init__(fact, cure=cure)
        self.key = key


class NeedsRelay(ConfigError):
    """The target can be reached only through a relay pod, and no relay is configured."""

    cure: str | None = (
        "add --temporary-relay (in Python, temporary_relay=True), "
        "or install the chart forward-relay and name its namespace with --relay or `relay`"
    )


class ListenError(ForwardError):
    """A local address cannot be bound."""

    reason = "listen"


class CredentialsError(ForwardError):
    """Credentials could not be obtained, for instance from an exec plugin."""

    reason = "credentials"


class Unavailable(ForwardError):
    """The apiserver, or something on the way to the target, cannot be reached for now."""

    reason = "unavailable"
    is_transient = True


class RelayFailed(Unavailable):
    """A temporary relay failed to start, and trying again at once would not help."""

    is_transient = False


class TlsError(ForwardError):
    """A TLS handshake failed, for instance on a certificate that is not trusted."""

    reason = "tls"


class Timeout(ForwardError):
    """Something did not happen within its time limit."""

    reason = "timeout"
    is_transient = True
    phase = "connect"
    """Which wait of a request timed out: `connect`, `write`, `read` (for the headers) or `body`."""


class NoEndpoint(ForwardError):
    """The target has no ready pod."""

    reason = "no_endpoint"


class Refused(ForwardError):
    """The endpoint did not take the connection. No byte reached it."""

    reason = "refused"


class PodGone(Refused):
    """The pod no longer exists. No byte reached it."""

    reason = "pod_gone"


class PodUnknown(PodGone):
    """The apiserver or the kubelet does not know the pod.

    The pod may still be running, since a kubelet that has just restarted briefly knows no pods at all.
    """


class NotAllowed(ForwardError):
    """The relay's rules do not allow the destination. No byte reached it."""

    reason = "not_allowed"


class Unanswered(NotAllowed):
    """A pod does not answer the relay, most likely because a NetworkPolicy drops its packets."""


class Unsupported(ForwardError):
    """The transport cannot carry what was asked of it."""

    reason = "unsupported"


class Overloaded(ForwardError):
    """A stated limit on connections or targets was reached."""

    reason = "overloaded"


class ApiError(ForwardError):
    """The apiserver refused a request."""

    reason = "api"

    def __init__(
        self, message: str, status: int = 0, retry_after: float | None = None, *, cure: str | None = None
    ) -> None:
        super().__init__(message, cure=cure)
        self.status = status
        self.retry_after = retry_after
        self.is_transient = status == 429 or status >= 500


class Unauthorized(ApiError):
    """401: the credentials were not accepted."""

    reason = "unauthorized"


class Forbidden(ApiError):
    """403: an RBAC permission is missing."""

    reason = "forbidden"


class NotFound(ApiError):
    """404, or a label or port that matches nothing."""

    reason = "not_found"

    def __init__(
        self, message: str, status: int = 404, retry_after: float | None = None, *, cure: str | None = None
    ) -> None:
        super().__init__(message, status, retry_after, cure=cure)


class Conflict(ApiError):
    """409: the object exists already, or has changed since it was read."""

    reason = "conflict"


class Invalid(ApiError):
    """400 or 422: the apiserver rejects the request's content."""

    reason = "invalid"


E = TypeVar("E", bound=ForwardError)


def may_retry(
    error: ForwardError, *, replayable: bool = True, repeatable: bool = False, by_fallback: bool = False
) -> bool:
    """Whether to send a request, or a stream's first bytes, again after `error`. Callers limit how often.

    `replayable` means that we still have everything that was sent. `repeatable` means that the request also
    does no harm if it arrives twice, as with a GET. `by_fallback` means that the retry uses another
    transport, which may avoid even a permanent error.
    """
    if error.may_have_arrived:
        return repeatable and error.is_transient
    return replayable and (by_fallback or error.is_transient or isinstance(error, Refused | NoEndpoint))


def copy_error(error: E, suffix: str = "", *, cure: str | None = None) -> E:
    """Return a copy of `error` to raise, with `suffix` added to its fact and `cure` replacing its cure.

    One exception object that is raised in many tasks would collect all of their tracebacks.
    """
    fresh = copy.copy(error)
    fresh.args, fresh.cure = (error.fact + suffix,), cure or error.cure
    return fresh


def as_forward_error(error: BaseException) -> ForwardError:
    """Return any exception as a `ForwardError`. An unexpected one is logged and becomes `Unavailable`.

    This is for tasks that all connections share, which must survive even a bug or a failed import.
    """
    if isinstance(error, ForwardError):
        return error
    logging.getLogger("forward").debug("it failed here", exc_info=error)
    return Unavailable(f"unexpected {printable(repr(error))}")


def printable(text: str | bytes, limit: int = 1000) -> str:
    """Make someone else's text safe for a log line, header or terminal."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    text = " ".join(text.split())
    if not text.isprintable():
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[: limit + 1])
    return text if len(text) <= limit else text[:limit] + "..."
