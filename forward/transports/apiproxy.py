"""One HTTP request through the apiserver's /proxy path.

That path has no ping, so we cannot notice a request that a load balancer accepts and then silently drops.
"""

import re
from collections.abc import Iterator
from urllib.parse import quote, unquote_to_bytes

import trio

from forward.http.client import ClientResponse
from forward.http.messages import Request, header
from forward.kube.client import ApiClient, peek_status
from forward.kube.endpoint import Endpoint
from forward.kube.queries import Object
from forward.kube.rights import EVERYWHERE, Right, is_fully_named, picks_pods
from forward.kube.status import MAX_STATUS, api_error, retry_after
from forward.model.cuts import Cut
from forward.model.errors import ForwardError, NoEndpoint, NotFound, Refused, Unsupported, printable
from forward.model.target import Target
from forward.transports.html_links import restore_links
from forward.transports.interface import RequestTransport

_METHODS = (b"GET", b"HEAD", b"POST", b"PUT", b"PATCH", b"DELETE", b"OPTIONS")
# The apiserver would act on these headers itself. A client could then use our RBAC permissions to, for
# example, impersonate another user.
_STEERING = (b"impersonate-", b"x-remote-", b"authorization")
_BEARER_PROTOCOL = b"base64url.bearer.authorization.k8s.io"
# Matches the paths that the apiserver would change. The apiserver decodes a path, cleans it and encodes it
# again. That merges slashes, resolves dot segments, unescapes `%2F`, `%3B` and `%2B`, and escapes a stray `%`
# or `#`. Other escapes are harmless.
_REWRITTEN_PATH = re.compile(
    rb"^\*|//|/(?:\.|%2e){1,2}(?:/|$)|%(?:2f|3b|2b)|%(?![0-9a-f]{2})|#", re.IGNORECASE
)
_UNREACHED = re.compile(r"(error trying to reach service|error dialing backend): (.*)", re.DOTALL)
# Matches a failure to connect. The second alternative is the wording of Konnectivity, a proxy that some
# clusters put between the apiserver and the nodes.
_NOT_DIALLED = re.compile(r"dial tcp|proxy error from \S+ while dialing ")
# When the apiserver is overloaded, starting or shutting down, it refuses in plain text, not with a `Status`.
_BUSY_TEXT = re.compile(rb"(Too many requests|The apiserver [a-z' ]+), please try again later\.\n")
# The apiserver's messages when it cannot read the pod or the Service, or will not pass the request on.
_OWN_MESSAGE = re.compile(
    r"etcdserver: |rpc error: |apiserver is shutting down|address not allowed$|dryRun is not supported$"
    r"|.* cannot impersonate resource "
)


class ApiProxy(RequestTransport):
    @staticmethod
    def rights(target: Target, relay: str | None) -> list[Right]:
        """The RBAC permissions for /proxy.

        RBAC derives the verb from the HTTP method, and takes the whole `scheme:name:port` as the resource's
        name.
        """
        kind = target.kind if target.kind in ("service", "node") and not picks_pods(target) else "pod"
        name = _address(target.scheme, str(target.name), target.port) if is_fully_named(target) else None
        namespace = EVERYWHERE if kind == "node" else target.namespace
        return [Right("", f"{kind}s/proxy", ("get", "create", "update", "patch", "delete"), name, namespace)]

    def alterations(self, request: Request) -> Iterator[str]:
        return (f"the apiserver's /proxy would {change}" for change in _changes(request))

    async def send(
        self, endpoint: Endpoint, scheme: str, request: Request, nursery: trio.Nursery
    ) -> ClientResponse:
        """Return the app's response. An error response from the apiserver itself is raised instead."""
        if request.method not in _METHODS:
            raise Unsupported(
                f"the apiserver's /proxy does not carry {printable(request.method)}", cure="use port-forward"
            )
        prefix = proxy_prefix(endpoint, scheme)
        headers = [
            (name, value)
            for name, value in request.headers
            if (key := name.lower()) != b"host" and not _steers_apiserver(key, value)
        ]
        response = await self.api.send(
            request.readdressed(prefix + confine(request.target), headers), nursery
        )
        try:
            if response.status >= 400 and (error := await _refusal(self.api, endpoint, prefix, response)):
                raise error
        except BaseException:
            response.close()
            await response.wait_uploaded()
            raise
        if 300 <= response.status < 400 or response.status == 201:
            response.headers = [
                (name, value.replace(prefix, b"", 1) if name.lower() == b"location" else value)
                for name, value in response.headers
            ]
        restore_links(response, prefix)
        return response


def _changes(request: Request) -> Iterator[str]:
    path, _, query = request.target.partition(b"?")
    if _REWRITTEN_PATH.search(path):
        yield "rewrite the path, as it does for //, a dot segment, %2F, %3B and %2B"
    if query and header(request.headers, b"upgrade"):
        yield "drop the query of an upgrade"
    if any(unquote_to_bytes(pair.partition(b"=")[0]) == b"dryRun" for pair in query.split(b"&")):
        yield "refuse the query parameter dryRun"
    for name, value in request.headers:
        if (key := name.lower()) == b"authorization":
            yield "drop the Authorization header"
        elif _steers_apiserver(key, value):
            yield "take a header for its own: Impersonate-*, X-Remote-* or a WebSocket's Kubernetes token"
        elif key == b"trailer":
            yield "drop the trailers"


def _steers_apiserver(key: bytes, value: bytes) -> bool:
    return key.startswith(_STEERING) or (key == b"sec-websocket-protocol" and _BEARER_PROTOCOL in value)


def proxy_prefix(endpoint: Endpoint, scheme: str) -> bytes:
    scope = f"namespaces/{endpoint.namespace}/" if endpoint.namespace else ""
    return f"/api/v1/{scope}{endpoint.kind}s/{_address(scheme, endpoint.name, endpoint.port)}/proxy".encode()


def _address(scheme: str, name: str, port: int | str | None) -> str:
    return f"https:{name}:{port or ''}" if scheme == "https" else f"{name}:{port or ''}".rstrip(":")


def confine(target: bytes) -> bytes:
    """Resolve the dot segments in a request's path, including percent-encoded ones.

    The result is appended to the /proxy prefix. If `..` were left in, a proxy in front of the apiserver could
    resolve it against that prefix, and a client could reach the rest of the Kubernetes API with our
    credentials.
    """
    path, mark, query = target.partition(b"?")
    segments: list[bytes] = []
    # The apiserver decodes and cleans the path anyway, so doing it first changes nothing for the app.
    *parents, last = unquote_to_bytes(path).split(b"/")
    for segment in (*parents, last):
        if segment == b"..":
            del segments[-1:]
        elif segment not in (b"", b"."):
            segments.append(segment)
    if last in (b"", b".", b".."):
        segments.append(b"")
    return b"/" + quote(b"/".join(segments), safe="/:@!$&'()*+,=").encode() + mark + query


async def _refusal(
    api: ApiClient, endpoint: Endpoint, prefix: bytes, response: ClientResponse
) -> ForwardError | None:
    """The error that the response reports if the apiserver wrote it, or None if the app wrote it."""
    # Each apiserver on the way adds an Audit-Id header. Two of them mean that the app is itself an apiserver,
    # and that this response is the app's.
    if sum(name.lower() == b"audit-id" for name, _ in response.headers) > 1:
        return None
    code, wait = response.status, retry_after(response)
    if status := await peek_status(response):
        if wait is not None or _OWN_MESSAGE.match(str(status.get("message"))):
            return _turned_away(code, str(status.get("message")), wait)
        return _status_error(api, endpoint, code, status)
    is_text = header(response.headers, b"content-type") == b"text/plain; charset=utf-8"
    length = int(header(response.headers, b"content-length") or MAX_STATUS)
    if code in (429, 500) and is_text and length < MAX_STATUS:
        text = await response.peek(MAX_STATUS)
        # "Internal Server Error" with our path in it is the apiserver's text for a failed authorizer.
        if _BUSY_TEXT.fullmatch(text) or (text.startswith(b'Internal Server Error: "') and prefix in text):
            return _turned_away(code, printable(text, 300), wait)
    return None


def _turned_away(code: int, message: str, wait: float | None) -> ForwardError:
    error = api_error(code, f"the apiserver answered {code}: {message}", wait)
    # An app could send the same words after acting on the request. So a 5xx counts as not having reached the
    # app only if it has a `Retry-After`.
    error.may_have_arrived = code >= 500 and wait is None
    return error


def _status_error(api: ApiClient, endpoint: Endpoint, code: int, status: Object) -> ForwardError | None:
    """Return the error for a `Status` that the apiserver wrote, or None if the app wrote it.

    An app can send a `Status` too, so the apiserver's errors are recognised by their messages.
    """
    message, details = str(status.get("message")), status.get("details")
    if match := _UNREACHED.match(message):
        kind = Refused if _NOT_DIALLED.match(match[2]) else Cut
        return kind(f"the apiserver could not reach {endpoint}: {printable(match[2])}")
    if code == 503 and message.startswith("no endpoints available for service"):
        return NoEndpoint(f"service/{endpoint.name} has no ready pod")
    if code == 503 and message.startswith("no service port"):
        return NotFound(f"{printable(message)}", cure="give a port of the Service, not its targetPort")
    if code == 401 and message == "Unauthorized":
        return api.allow_for_warm_up(api_error(code, message))
    if code == 403 and f'resource "{endpoint.kind}s/proxy"' in message:
        return api.allow_for_warm_up(api_error(code, message))
    if code == 404 and details == {"name": endpoint.name, "kind": f"{endpoint.kind}s"}:
        return api_error(code, message)
    # The apiserver's 5xx messages are too many to list, so any complete `Status` counts as the apiserver's.
    # An app that writes one is nearly always an apiserver too, and `_refusal` has ruled that out by counting
    # Audit-Id headers.
    if code >= 500 and (status.get("status"), status.get("code")) == ("Failure", code):
        return _turned_away(code, message, None)
    return None
