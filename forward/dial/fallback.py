"""`auto` for HTTP: port-forward, which is faster and leaves messages intact, else the /proxy path."""

import logging
from collections.abc import Awaitable, Callable

import trio

from forward.concurrency.backoff import Backoff
from forward.errors import Forbidden, ForwardError, NoEndpoint, PodGone, Refused, Unsupported, copy_error
from forward.http.client import ClientResponse
from forward.http.messages import Request, header
from forward.target import Target

log = logging.getLogger("forward")

Send = Callable[[], Awaitable[ClientResponse]]


class Fallback:
    def __init__(self, target: Target) -> None:
        self.reason: ForwardError | None = None
        """Why port-forward does not serve, while /proxy is used in its place."""
        self._target = target
        self._retry_at = 0.0
        # Soon at first, for a container that was only restarting.
        self._backoff = Backoff(2, 60)

    async def send(self, request: Request, by_tunnel: Send, by_proxy: Send) -> ClientResponse:
        if self.reason and not self.objection(request):
            if trio.current_time() < self._retry_at:
                try:
                    return await by_proxy()
                except (Refused, Forbidden):
                    if not request.replayable:
                        raise
            self._retry_at = trio.current_time() + self._backoff.next()
        try:
            response = await by_tunnel()
        except ForwardError as error:
            if not calls_for_proxy(error) or not request.replayable:
                raise
            return await self._fall_back(error, request, by_proxy)
        if self.reason:
            log.info("%s: port-forward works again", self._target)
            self.reason = None
            self._backoff.reset()
        return response

    def objection(self, request: Request) -> str | None:
        """What going by /proxy would silently give up."""
        if self._target.tls:
            return "the apiserver's /proxy would not verify the backend's certificate"
        if header(request.headers, b"authorization") is not None:
            return "the apiserver's /proxy would drop the Authorization header"
        if b"?" in request.target and header(request.headers, b"upgrade"):
            return "the apiserver's /proxy would drop the query of an upgrade"
        return None

    def remember(self, reason: ForwardError) -> None:
        if not self.reason:
            log.warning("%s: using the apiserver's /proxy, as port-forward failed: %s", self._target, reason)
            self._retry_at = trio.current_time() + self._backoff.next()
        self.reason = copy_error(reason)

    async def _fall_back(self, error: ForwardError, request: Request, by_proxy: Send) -> ClientResponse:
        if objection := self.objection(request):
            raise copy_error(error, f"; {objection}")
        try:
            response = await by_proxy()
        except (Forbidden, Refused, Unsupported, NoEndpoint) as second:
            if isinstance(error, Refused):
                raise error from None
            if isinstance(second, Forbidden):
                raise copy_error(error, f"; nor does /proxy work: {second}") from None
            raise
        self.remember(error)
        return response


def calls_for_proxy(error: ForwardError) -> bool:
    """No right to port-forward, no way for an upgrade, or an app that may be bound to its pod IP only."""
    return isinstance(error, Forbidden | Unsupported | Refused) and not isinstance(error, PodGone)
