"""Requests to one apiserver, with its credentials."""

import json
import logging
import math
import re
import socket
import time
from collections import deque
from contextlib import closing, suppress
from weakref import WeakSet

import trio

from forward.credentials.access import Access
from forward.credentials.cache import Credentials
from forward.http.client import ClientResponse, HttpConnection
from forward.http.messages import Body, Request, header
from forward.http.origin import Address, Origin
from forward.kube.heartbeat import Heartbeat
from forward.kube.queries import USER_AGENT, Object, Parameters, with_parameters
from forward.kube.quota import Charge, Quota
from forward.kube.status import MAX_STATUS, parse_status, read_error
from forward.model.errors import ApiError, ForwardError, Timeout, Unavailable, printable
from forward.net.hello import Hellos

log = logging.getLogger("forward")

CALL_SECONDS = 30
MAX_ANSWER = 256 * 1024 * 1024
# For this long after an outage, a 401 or 403 counts as temporary. An apiserver that has just started refuses
# good requests until it has read its roles and tokens.
WARM_UP_SECONDS = 10
# The most times that a call is retried after a `Retry-After`, as in client-go.
BUSY_RETRIES = 10
# The path that the heartbeat requests. Audit policies usually skip it, so probes do not fill the audit log.
# It needs no permission, but invalid credentials still get a 401.
PROBE_PATH = "/version"

_MAX_TRIES = 3  # with the current credentials, renewed ones, and the last good ones
_REMEMBERED_WARNINGS = 100
_WARNING = rb'299 \S+ "((?:[^"\\]|\\.)*)"'


class ApiClient:
    def __init__(self, credentials: Credentials, nursery: trio.Nursery) -> None:
        """`nursery` carries the uploads of large objects."""
        self.credentials = credentials
        self.watches = 0
        """How many watches are open or being polled."""
        self.short_watches = 0
        """How many of `watches` are renewed every few seconds, to notice a revoked RBAC permission."""
        self.quota = Quota(is_tenant=credentials.spec.secret is not None)
        self.heartbeat = Heartbeat(self, nursery)
        self.has_answered = False
        self.succeeded_at = -math.inf
        """When the apiserver last sent a response other than a 401 or a 5xx, by trio's clock."""
        self.last_success: float | None = None
        """`succeeded_at` by the wall clock, or None before the first such response."""
        self._nursery = nursery
        self._warnings: deque[str] = deque(maxlen=_REMEMBERED_WARNINGS)
        self._origin: Origin | None = None
        self._sockets: WeakSet[socket.socket] = WeakSet()  # includes the sockets of replaced `Origin`s

    def connect_ahead(self, server: Access, count: int, hellos: Hellos | None) -> None:
        self._origin_for(server).connect_ahead(count, hellos, self._nursery)

    async def default_namespace(self) -> str:
        return (await self.credentials.current()).namespace

    async def send(
        self, request: Request, nursery: trio.Nursery | None = None, access: Access | None = None
    ) -> ClientResponse:
        """Add `Host` and the credentials to a request, and send it. The caller must apply a timeout.

        The credentials are `access` if that is given, or else the current ones. If they are rejected, the
        request is retried with others where possible. An error status is returned, not raised.
        """
        credentials, nursery = self.credentials, nursery or self._nursery
        # Two kinds of request are unfit for testing new credentials. A long body cannot be sent again if they
        # are rejected, and a public path answers anonymous users too, so its success proves nothing.
        is_unfit = (request.body and not request.body.is_small) or request.target == PROBE_PATH.encode()
        access = access or await (self.settled_access() if is_unfit else credentials.current())
        tried: list[Access] = []
        while True:
            response = await self._send(access, request, nursery)
            self.has_answered = True
            try:
                if not await self._refuses(access, request, response):
                    return response
                tried.append(access)
                credentials.rejected(access)
                access = await credentials.current()
            except BaseException:
                response.close()
                raise
            if access in tried or len(tried) == _MAX_TRIES or not request.replayable:
                return response
            response.close()
            await response.wait_uploaded()

    async def settled_access(self) -> Access:
        """Return the current credentials. If they are new and untested, first test them with a request."""
        if self.credentials.is_on_trial(await self.credentials.current()):
            with suppress(ForwardError):
                await self.call("GET", "/api", retries=0)
        return await self.credentials.current()

    @property
    def reserved(self) -> HttpConnection | None:
        """The connection that only heartbeat probes use. None if it is not open, or a probe is using it."""
        return next(iter(self._origin.reserved.idle), None) if self._origin else None

    async def reserve_connection(self) -> None:
        if self._origin and not self.reserved:
            await self._origin.reserve()

    def release_reserved(self) -> None:
        if self._origin and (connection := self._origin.reserved.take_recent(math.inf)):
            connection.stream.close()

    async def send_probe(self, access: Access) -> ClientResponse:
        """Send a heartbeat probe on the reserved connection.

        A 401 is returned without starting a login, since a login could outlast the probe's timeout.
        """
        request = Request(b"GET", PROBE_PATH.encode(), [USER_AGENT])
        return await self._send(access, request, self._nursery, is_probe=True)

    async def open(
        self,
        method: str,
        path: str,
        query: Parameters | None = None,
        *,
        body: bytes | None = None,
        content_type: str = "application/json",
        accept: str = "application/json",
        access: Access | None = None,
    ) -> ClientResponse:
        """Return a successful response, or raise its `ApiError`. The caller must apply a timeout."""
        path = with_parameters(path, query or {})
        headers = [USER_AGENT, (b"Accept", accept.encode())]
        if body is not None:
            headers += [(b"Content-Type", content_type.encode()), (b"Content-Length", b"%d" % len(body))]
        request = Request(method.encode(), path.encode(), headers, Body([body]) if body else None)
        response = await self.send(request, access=access)
        self._log_warnings(response)
        if not 200 <= response.status < 300:
            raise await self.error_of(response)
        return response

    async def call(
        self,
        method: str,
        path: str,
        query: Parameters | None = None,
        *,
        body: bytes | None = None,
        content_type: str = "application/json",
        accept: str = "application/json",
        timeout: float = CALL_SECONDS,
        retries: int = BUSY_RETRIES,
    ) -> Object:
        """Return the JSON object that the apiserver answers, or raise its `ApiError`.

        After a `Retry-After`, this waits and tries again, up to `retries` times, if the wait fits in
        `timeout`. Raises `Timeout` if there is no answer in time.
        """
        await self.credentials.current()  # log in first, since a login may take longer than `timeout`
        with trio.move_on_after(timeout) as limit:
            while True:
                try:
                    response = await self.open(
                        method, path, query, body=body, content_type=content_type, accept=accept
                    )
                except ApiError as error:
                    wait = error.retry_after
                    if wait is None or not retries or trio.current_time() + wait >= limit.deadline:
                        raise
                    retries -= 1
                    await trio.sleep(wait)
                    continue
                return await self._read_object(response)
        self.drop_idle()
        raise Timeout(f"the apiserver did not answer {method} {path} within {timeout:g} s")

    async def error_of(self, response: ClientResponse) -> ApiError | Unavailable:
        """Read and close an error response, and return the exception to raise for it."""
        return self.allow_for_warm_up(await read_error(response))

    def allow_for_warm_up(self, error: ApiError) -> ApiError | Unavailable:
        """Return a 401 or 403 as `Unavailable` if it is probably temporary, so that callers retry.

        Either status counts as temporary just after an outage. A 401 also does if our parent process is the
        one that renews the credentials. Any other error is returned unchanged.
        """
        if error.status == 401 and self.credentials.renews_elsewhere:
            return Unavailable(str(error))
        just_back = self._origin and trio.current_time() < self._origin.recovered_at + WARM_UP_SECONDS
        return Unavailable(str(error)) if just_back and error.status in (401, 403) else error

    def drop_idle(self) -> None:
        if self._origin:
            self._origin.drop_idle()

    def sweep(self) -> None:
        if self._origin:
            self._origin.pool.sweep()

    def close(self) -> None:
        if self._origin:
            self._origin.pool.close()
            self._origin.reserved.close()

    def cut(self) -> None:
        """Break every connection to the apiserver.

        A task that is using one fails as it would in an outage.
        """
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    async def _read_object(self, response: ClientResponse) -> Object:
        with closing(response), closing(Charge(self.quota)) as charge:
            text = bytearray()
            try:
                while len(text) <= MAX_ANSWER and (data := await response.receive()):
                    charge.add(data)
                    text += data
                return parse_object(bytes(text))
            finally:
                text.clear()  # otherwise an error's traceback would keep the buffer alive

    def _log_warnings(self, response: ClientResponse) -> None:
        """Log the apiserver's warnings, such as of a deprecated version.

        Each is logged once, as in kubectl.
        """
        for name, value in response.headers:
            for quoted in re.findall(_WARNING, value) if name.lower() == b"warning" else ():
                if (text := printable(re.sub(rb"\\(.)", rb"\1", quoted))) not in self._warnings:
                    self._warnings.append(text)
                    log.warning("the apiserver warns: %s", text)

    async def _refuses(self, access: Access, request: Request, response: ClientResponse) -> bool:
        """Whether the response rejects our credentials. If it shows that they work, mark them as accepted."""
        status = response.status
        # Through /proxy, a 401 may come from the app in the pod. The app has then seen the request, so it
        # must not be sent again.
        if status == 401 and (b"/proxy/" not in request.target or await _is_apiservers_401(response)):
            return True
        # Most apiservers take a request with no credentials as anonymous, and forbid that user everything.
        if status == 403 and self.credentials.is_on_trial(access) and await _is_for_anonymous(response):
            return True
        if status < 500 and status != 429:
            self.credentials.accepted(access)
        return False

    def _origin_for(self, access: Access) -> Origin:
        address = Address(access.host, access.port, access.tls, access.server_name, access.proxy_url)
        if self._origin is None or self._origin.address != address:
            self.close()
            self._origin = Origin(address, self._sockets.add)
        return self._origin

    async def _send(
        self, access: Access, request: Request, nursery: trio.Nursery, *, is_probe: bool = False
    ) -> ClientResponse:
        origin = self._origin_for(access)
        headers = [(b"Host", origin.authority), *access.headers, *request.headers]
        try:
            response = await origin.send(
                request.readdressed(access.prefix.encode() + request.target, headers),
                nursery,
                origin.reserved if is_probe else None,
            )
        except Unavailable as error:
            raise Unavailable(f"the apiserver is out of reach: {error}") from error
        if response.status != 401 and response.status < 500:
            self.succeeded_at, self.last_success = trio.current_time(), time.time()
        return response


def parse_object(text: bytes) -> Object:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise ApiError("the server's answer is not a JSON object", 502, cure="is this the apiserver's address?")


async def peek_status(response: ClientResponse) -> Object | None:
    """Return the Kubernetes `Status` object in a response, or None. The body can still be read afterwards."""
    length = header(response.headers, b"content-length")
    if header(response.headers, b"content-type") != b"application/json" or length is None:
        return None
    return parse_status(await response.peek(MAX_STATUS)) if int(length) < MAX_STATUS else None


async def _is_for_anonymous(response: ClientResponse) -> bool:
    return 'User "system:anonymous"' in str((await peek_status(response) or {}).get("message"))


async def _is_apiservers_401(response: ClientResponse) -> bool:
    status = await peek_status(response)
    return status is not None and status.get("reason") == status.get("message") == "Unauthorized"
