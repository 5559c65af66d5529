"""The apiserver's refusals, as typed errors."""

import json
from contextlib import suppress
from typing import Any

from forward.http.client import ClientResponse
from forward.http.messages import header
from forward.model.errors import (
    ApiError,
    Conflict,
    Forbidden,
    Invalid,
    NotFound,
    Unauthorized,
    printable,
)

MAX_STATUS = 64 * 1024
MAX_RETRY_AFTER = 60

_TYPES = {400: Invalid, 401: Unauthorized, 403: Forbidden, 404: NotFound, 409: Conflict, 422: Invalid}
_NOT_ACCEPTED = "the apiserver does not accept the credentials (401)"


def parse_status(body: bytes) -> dict[str, Any] | None:
    """Return `body` parsed as a Kubernetes `Status` object, or None if it is anything else."""
    with suppress(ValueError, RecursionError):
        status = json.loads(body)
        if isinstance(status, dict) and status.get("kind") == "Status":
            return status
    return None


def api_error(code: int, message: str, retry_after: float | None = None) -> ApiError:
    error = _TYPES.get(code, ApiError)(
        _NOT_ACCEPTED if code == 401 else printable(message), code, retry_after
    )
    if code == 401:
        error.cure = "log in again or renew them"
    elif code == 403 and " cannot " in message:
        error.cure = "grant that in a Role"
    return error


async def read_error(response: ClientResponse) -> ApiError:
    """Read and close an error response, and return it as an `ApiError`."""
    try:
        body = await response.receive_all(MAX_STATUS)
    finally:
        response.close()
    if status := parse_status(body):
        message = str(status.get("message") or status.get("reason"))
    else:  # from the kubelet, or from a proxy in front of the apiserver
        text = response.reason if not body or body.lstrip().startswith(b"<") else body
        message = f"the server answered {response.status} {printable(text, 300)}"
    return api_error(response.status, message, retry_after(response))


def retry_after(response: ClientResponse) -> float | None:
    """Return the seconds in a response's `Retry-After`, up to `MAX_RETRY_AFTER`, or None if it has none.

    As in client-go, the header counts only on a 429 or a 5xx.
    """
    wait = header(response.headers, b"retry-after") or b""
    is_busy = response.status == 429 or response.status >= 500
    return min(float(wait), MAX_RETRY_AFTER) if is_busy and wait.isdigit() else None
