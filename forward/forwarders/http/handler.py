"""One client's HTTP connection, from request to request."""

import logging
import re
from collections.abc import Callable
from time import perf_counter

import trio

from forward.concurrency.nurseries import ungrouped
from forward.forwarders.context import Context
from forward.forwarders.http.downstream import HTTP2_PREFACE, Downstream
from forward.forwarders.http.failures import Rejection, failure_response
from forward.http.messages import Headers, Request, end_to_end
from forward.http.server import lingering_close
from forward.model.cuts import ClientCut, Cut
from forward.model.errors import ForwardError, Unsupported, copy_error, printable
from forward.model.plan import plan
from forward.model.target import Target
from forward.net.pump import pump
from forward.net.sockets import socket_under
from forward.net.stream import Stream
from forward.net.tls_server import ServerTlsStream

access_log = logging.getLogger("forward.access")

Router = Callable[[Request, Stream], Target]
"""Picks a request's target, or raises `Rejection`. It drops hop-by-hop headers, and may rewrite more."""

# The seconds that a client has to finish a request's head, once the head has begun.
HEAD_TICKS = 10
# The seconds that a new connection may stay silent before its first request.
FIRST_REQUEST_TICKS = 30
# The seconds that a connection may stay idle between requests. The same limit ends an upload that stalls
# after the app has already answered.
KEEP_ALIVE_TICKS = 600
# During a drain, a busy client gets `Connection: close` with its next response. A client that is idle for
# this many seconds is closed.
DRAINING_TICKS = 2

# Matches `user:password@` in an absolute URL or a CONNECT target, to keep it out of the access log.
_LOGIN = re.compile(rb"^(\w+://)?[^/]*@")
_METHODS = {name.encode(): name for name in "GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT".split()}  # noqa: SIM905


class Handler:
    """Serves one client. Timeouts are counted in `tick`, which saves setting a timer for each request."""

    def __init__(self, downstream: Downstream, context: Context, router: Router, *, log_access: bool) -> None:
        self._downstream, self._context = downstream, context
        self._router, self._log_access = router, log_access
        self._scope = trio.CancelScope()
        self._interruption: ForwardError | None = None
        self._request: Request | None = None
        self._idle_limit = FIRST_REQUEST_TICKS
        self._ticks = self._head_ticks = self._moved = 0
        self._switched = self._delivering = False
        self._secured = downstream.stream if isinstance(downstream.stream, ServerTlsStream) else None

    async def run(self) -> None:
        try:
            with self._scope, ungrouped():
                async with trio.open_nursery() as uploads:
                    await self._serve(uploads)
            if self._interruption:
                raise copy_error(self._interruption)
        except ForwardError as error:
            if self._downstream.has_answered or self._switched or isinstance(error, ClientCut):
                raise
            self._context.report(error)
            with_body = not (self._request and self._request.method == b"HEAD")
            await lingering_close(self._downstream.stream, failure_response(error, with_body=with_body)[1])
        else:
            if self._downstream.is_uploading:
                await lingering_close(self._downstream.stream)

    def tick(self) -> None:
        if self._switched:
            return
        if self._request:
            moved, self._moved = self._moved, self._downstream.moved
            if moved != self._moved:
                self._ticks = 0
            if self._delivering:
                self._ticks += 1
                if self._ticks >= KEEP_ALIVE_TICKS:
                    self._interrupt(Cut(f"an accepted upload stood still for {KEEP_ALIVE_TICKS} s"))
            elif not self._downstream.is_uploading:
                self._check_on_client()
        elif self._downstream.in_head:
            self._head_ticks += 1
            if self._head_ticks > HEAD_TICKS:
                self._interrupt(Rejection(f"the request's head did not arrive within {HEAD_TICKS} s", 408))
        else:
            self._ticks += 1
            if self._ticks >= (DRAINING_TICKS if self._should_close() else self._idle_limit):
                self._interrupt(None)

    def _should_close(self) -> bool:
        """Whether to close the connection soon.

        That is so if the forward is shutting down, or if the CAs that verified the client have since changed.
        """
        return self._context.draining or (self._secured is not None and self._secured.is_outdated)

    async def _serve(self, uploads: trio.Nursery) -> None:
        while request := await self._downstream.next_request():
            self._request, self._ticks = request, 0
            if request.target == b"*" and request.method == b"PRI":
                return await self._pass_http2(request)
            await self._answer(request, uploads)
            if self._switched or not self._downstream.takes_another:
                break
            self._request, self._idle_limit = None, KEEP_ALIVE_TICKS
            self._ticks = self._head_ticks = 0
        return None

    async def _answer(self, request: Request, uploads: trio.Nursery) -> None:
        context, downstream = self._context, self._downstream
        started, asked, target, status = perf_counter(), request.target, None, 0
        try:
            target = self._router(request, downstream.stream)
            if request.method == b"CONNECT":
                upstream = await context.open_confirmed(target)
                status = self._count(request, 200, started)
                return await self._switch(upstream, 200, b"Connection established", [])
            dialer = await context.find_dialer(target)
            response = await dialer.send(request, uploads, context.spec.timeouts)
            try:
                status = self._count(request, response.status, started)
                if response.connect_seconds is not None:
                    context.stats.connect_seconds.observe(response.connect_seconds)
                if status == 101:
                    headers = end_to_end(response.headers, upgrade=True)
                    return await self._switch(response.detach(), 101, response.reason, headers)
                if request.edit_response:
                    response.headers = request.edit_response(response.headers)
                is_last = self._should_close() or (status >= 300 and downstream.is_uploading)
                await downstream.send_response(response, last=is_last)
                if request.body and status < 300:
                    # An app may accept a request before it has read the body.
                    self._delivering = True
                    await response.deliver_upload()
                    self._delivering = False
            finally:
                response.close()
        except ForwardError as error:
            if not status and not isinstance(error, ClientCut):
                status = self._count(request, failure_response(error)[0], started)
            raise
        finally:
            if self._log_access:
                self._log(request.method, asked, status, target, started)

    async def _switch(self, upstream: Stream, status: int, reason: bytes, headers: Headers) -> None:
        try:
            await self._downstream.switch(status, reason, headers)
        except BaseException:
            upstream.abort()
            raise
        self._switched = True
        await pump(self._downstream.stream, upstream)

    async def _pass_http2(self, request: Request) -> None:
        self._switched = True
        spec = self._context.spec
        target = None if spec.routes else spec.target
        if not (target and target.scheme == "http" and plan(target, http=False).transports):
            raise Unsupported(
                "a client spoke HTTP/2 (gRPC?), which is passed through only to a single plain-text target"
                " that is not behind /proxy",
                cure="give it a tcp forward",
            )
        self._downstream.give_back(HTTP2_PREFACE)
        await pump(self._downstream.stream, await self._context.open_stream())

    def _check_on_client(self) -> None:
        """Check whether a client that is waiting for its response has left.

        No task reads from the client at that time, so without this a long poll would go on after its client
        had gone.
        """
        client = self._downstream.stream
        try:
            data = client.read()
        except Cut as error:
            return self._interrupt(copy_error(error))
        if data:
            client.unread(data)
        elif data is not None:
            # Time spent waiting for a slow client does not count.
            self._ticks += not socket_under(client).unsent()
            left = client.peer_has_left()
            # A request with a body is given time to arrive, even if nobody waits for the answer.
            is_uploading = self._request and self._request.body and not self._downstream.has_answered
            has_timed_out = self._ticks > self._context.spec.timeouts.half_close > 0
            if (left and not is_uploading) or (left is not False and has_timed_out):
                self._interrupt(ClientCut("the client left before its response had ended"))
        return None

    def _interrupt(self, error: ForwardError | None) -> None:
        self._interruption = self._interruption or error
        self._scope.cancel()

    def _count(self, request: Request, status: int, started: float) -> int:
        stats = self._context.stats
        stats.requests[_METHODS.get(request.method, "other"), status] += 1
        stats.request_seconds.observe(perf_counter() - started)
        return status

    def _log(self, method: bytes, asked: bytes, status: int, target: Target | None, started: float) -> None:
        path = _LOGIN.sub(rb"\1", asked).partition(b"?")[0]
        fields = {
            "forward": self._context.spec.name,
            "method": printable(method, 20),
            "path": printable(path),
            "status": status or 499,  # nginx's number for a client that left first
            "bytes": self._downstream.body_bytes,
            "seconds": round(perf_counter() - started, 4),
            "target": str(target or "-"),
        }
        access_log.info(
            "%(forward)s: %(method)s %(path)s %(status)s %(bytes)sB %(seconds)ss %(target)s",
            fields,
            extra=fields,
        )
