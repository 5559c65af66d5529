"""Our own HTTP error responses. They carry `Proxy-Status`, so that nobody takes them for the app's."""

from collections.abc import Sequence
from http import HTTPStatus

from forward.http.messages import Header
from forward.model.errors import ForwardError, printable
from forward.wire.http1 import response_head

# For each `ForwardError.reason`: the HTTP status, and the `Proxy-Status` error type from RFC 9209.
_ANSWERS = {
    "no_endpoint": (503, "destination_unavailable"),
    "pod_gone": (503, "destination_unavailable"),
    "unavailable": (503, "destination_unavailable"),
    "not_found": (503, "destination_not_found"),
    "overloaded": (503, "connection_limit_reached"),
    "timeout": (504, "connection_timeout"),
    "refused": (502, "connection_refused"),
    "cut": (502, "connection_terminated"),
    "tls": (502, "tls_protocol_error"),
    "forbidden": (502, "destination_ip_prohibited"),
    "not_allowed": (502, "destination_ip_prohibited"),
    "rejected": (403, "http_request_denied"),
}


class Rejection(ForwardError):
    """The request is invalid or not allowed, and is not forwarded."""

    reason = "rejected"

    def __init__(
        self, message: str, status: int = 400, headers: Sequence[Header] = (), *, cure: str | None = None
    ) -> None:
        super().__init__(message, cure=cure)
        self.status, self.headers = status, headers


def failure_response(error: ForwardError, *, with_body: bool = True) -> tuple[int, bytes]:
    """Return the status and the encoded response for `error`. The response has `Connection: close`."""
    extra: Sequence[Header] = ()
    if isinstance(error, Rejection):
        status, extra = error.status, error.headers
        kind = "http_request_denied" if status in (401, 403, 407) else "http_request_error"
    else:
        otherwise = _ANSWERS["unavailable"] if error.is_transient else (502, "proxy_configuration_error")
        status, kind = _ANSWERS.get(error.reason, otherwise)
    cause = printable(str(error))
    body = f"forward: {cause}\n".encode()
    details = cause[:200].replace("\\", "\\\\").replace('"', '\\"').encode("ascii", "replace")
    headers = [
        (b"Content-Type", b"text/plain; charset=utf-8"),
        (b"Content-Length", b"%d" % len(body)),
        (b"Proxy-Status", b'forward; error=%s; details="%s"' % (kind.encode(), details)),
        (b"X-Content-Type-Options", b"nosniff"),
        (b"Cache-Control", b"no-store"),
        (b"Connection", b"close"),
        *extra,
    ]
    return status, response_head(status, HTTPStatus(status).phrase.encode(), headers) + body * with_body
