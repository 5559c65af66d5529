"""The `http` forwarder, which sends each request to a matching route, or else to the forward's target."""

import re
from contextlib import suppress
from functools import partial

import trio

from forward.forwarders.context import Context
from forward.forwarders.http.browsers import BrowserGuard
from forward.forwarders.http.downstream import Downstream
from forward.forwarders.http.failures import Rejection, failure_response
from forward.forwarders.http.handler import Handler, Router
from forward.forwarders.http.outbox import Outbox
from forward.forwarders.http.routes import Routes, host_name
from forward.forwarders.registry import read_options
from forward.http.messages import Request, end_to_end, header, without
from forward.http.server import lingering_close
from forward.model.errors import ConfigError, ForwardError
from forward.model.plan import has_credentials
from forward.model.spec import ForwardSpec
from forward.model.target import Target
from forward.net.sockets import socket_under
from forward.net.stream import Stream
from forward.net.tls_server import ServerTlsStream
from forward.system.sockets import is_unix

_ABSOLUTE_FORM = re.compile(rb"https?://(?:[^/?#]*@)?([^/?#@]+)(.*)", re.IGNORECASE)


class HttpServer:
    """Serves HTTP for the `http` and `gateway` forwarders. `route` picks the target of each request."""

    def __init__(self, route: Router, *, log_access: bool) -> None:
        self._router, self._log_access = route, log_access
        self._handlers: set[Handler] = set()
        self._outbox = Outbox()

    async def handle(self, client: trio.abc.HalfCloseableStream, context: Context) -> None:
        assert isinstance(client, Stream)
        handler = Handler(
            Downstream(client, self._outbox), context, self._router, log_access=self._log_access
        )
        self._handlers.add(handler)
        try:
            await handler.run()
        finally:
            self._handlers.remove(handler)

    async def refuse(self, client: trio.abc.HalfCloseableStream, error: ForwardError) -> None:
        assert isinstance(client, Stream)
        await lingering_close(client, failure_response(error)[1])

    def tick(self) -> None:
        for handler in self._handlers:
            handler.tick()


class HttpForwarder(HttpServer):
    def __init__(self, spec: ForwardSpec) -> None:
        options = read_options(spec, {"accessLog": False, "allowOrigins": (), "forwardedHeaders": False})
        if not spec.targets:
            raise ConfigError("an http forward needs a target or routes")
        super().__init__(self._route, log_access=options["accessLog"])
        self._target = spec.target
        self._routes = Routes(spec.routes) if spec.routes else None
        self._adds_forwarded = options["forwardedHeaders"]
        self._browsers = BrowserGuard(spec, options["allowOrigins"])

    def _route(self, request: Request, client: Stream) -> Target:
        if request.method == b"CONNECT":
            raise Rejection("CONNECT needs forward gateway", 405, [(b"Allow", b"GET")])
        request.headers = end_to_end(request.headers, upgrade=True)
        if not request.target.startswith(b"/"):
            to_origin_form(request)
        if self._adds_forwarded:
            _add_forwarded(request, client)
        target = self._pick_target(request)
        if has_credentials(target):
            # The browser check runs only once the credentials are loaded. The target's Secret may turn out to
            # hold only a CA certificate, and then there are no credentials to protect.
            request.before_credentials = partial(self._browsers.check, request.headers, client)
        return target

    def _pick_target(self, request: Request) -> Target:
        if self._routes and (
            match := self._routes.match(host_name(header(request.headers, b"host")), request.target)
        ):
            route, request.target = match
            return route.target
        if self._target is None:
            raise Rejection("no route has this host and path", 404)
        return self._target


def to_origin_form(request: Request) -> None:
    """Move the host of `GET http://host/path` to the `Host` header."""
    if match := _ABSOLUTE_FORM.fullmatch(request.target):
        request.target = b"/" + match[2].removeprefix(b"/")
        request.headers = [(b"Host", match[1]), *without(request.headers, b"host")]
    elif (request.method, request.target) != (b"OPTIONS", b"*"):
        raise Rejection("the request's target is neither a path nor an http URL")


def _add_forwarded(request: Request, client: Stream) -> None:
    """Append the client to `X-Forwarded-For`. A scheme and host that an Ingress has set are kept."""
    chain = [value for name, value in request.headers if name.lower() == b"x-forwarded-for"]
    if not is_unix(sock := socket_under(client).socket):
        with suppress(OSError):
            chain.append(sock.getpeername()[0].encode())
    headers = request.headers = without(request.headers, b"x-forwarded-for")
    added = [
        (b"X-Forwarded-For", b", ".join(chain)),
        (b"X-Forwarded-Proto", b"https" if isinstance(client, ServerTlsStream) else b"http"),
        (b"X-Forwarded-Host", header(headers, b"host")),
    ]
    headers += [(name, value) for name, value in added if value and header(headers, name.lower()) is None]
