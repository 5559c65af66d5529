"""Opens the connection to the apiserver that carries a tunnel.

Plain SPDY is preferred because it is faster. SPDY inside WebSocket is used if a proxy lets only WebSocket
through.
"""

import math
from contextlib import ExitStack, closing, suppress

import trio

from forward.http.client import ClientResponse
from forward.http.messages import Headers, Request, header
from forward.kube.client import ApiClient, peek_status
from forward.kube.endpoint import Endpoint
from forward.kube.queries import PORTFORWARD_PROTOCOL, SPDY_UPGRADE, USER_AGENT, portforward_path
from forward.model.cuts import Cut
from forward.model.errors import ApiError, Forbidden, ForwardError, PodUnknown, Unavailable, Unsupported
from forward.net.stream import Stream

UPGRADE_SECONDS = 10
# If a kind of upgrade has never worked and gets no answer for this long, we suspect a proxy of dropping it.
SUSPECT_SECONDS = 2
# Once a proxy is found to drop a kind of upgrade, that kind is not tried again for this long.
SWALLOWED_SECONDS = 300

_WEBSOCKET_PROTOCOL = b"SPDY/3.1+" + PORTFORWARD_PROTOCOL
# These statuses do not depend on the kind of upgrade, so trying the other kind would not help.
_NOT_THE_UPGRADE = (401, 404, 429, 500, 503, 504)


class Upgrader:
    """Opens upgraded connections to one apiserver, and remembers whether SPDY or WebSocket gets through."""

    def __init__(self, api: ApiClient) -> None:
        self.uses_websocket = False
        self._api = api
        # Both are keyed by HTTP method: SPDY upgrades use POST, and WebSocket upgrades use GET.
        self._getting_through: set[bytes] = set()
        self._swallowed_until: dict[bytes, float] = {}

    async def open_link(self, pod: Endpoint) -> Stream:
        path = portforward_path(pod.namespace, pod.name).encode()
        refusals: list[ApiError | Cut] = []
        await self._api.credentials.current()  # a login may take longer than any upgrade
        with trio.move_on_after(UPGRADE_SECONDS):
            for websocket in (self.uses_websocket, not self.uses_websocket):
                try:
                    link = await (self._websocket(path) if websocket else self._spdy(path))
                except (ApiError, Cut) as error:
                    if isinstance(error, ApiError) and error.status in _NOT_THE_UPGRADE:
                        raise _classify(pod, [error]) from error
                    refusals.append(error)
                else:
                    self.uses_websocket = websocket
                    return link
            raise _classify(pod, refusals)
        raise Unavailable(f"no tunnel to pod {pod.name} opened within {UPGRADE_SECONDS} s")

    async def _spdy(self, path: bytes) -> Stream:
        return (await self._upgrade(b"POST", path, SPDY_UPGRADE)).detach()

    async def _websocket(self, path: bytes) -> Stream:
        # Imported here because most clusters never need `websockets`.
        from websockets.utils import accept_key, generate_key

        from forward.net.websocket import WebSocketStream

        key = generate_key()
        headers = [
            (b"Connection", b"Upgrade"),
            (b"Upgrade", b"websocket"),
            (b"Sec-WebSocket-Version", b"13"),
            (b"Sec-WebSocket-Key", key.encode()),
            (b"Sec-WebSocket-Protocol", _WEBSOCKET_PROTOCOL),
        ]
        response = await self._upgrade(b"GET", path, headers)
        answered = [header(response.headers, b"sec-websocket-" + name) for name in (b"accept", b"protocol")]
        if answered != [accept_key(key).encode(), _WEBSOCKET_PROTOCOL]:
            response.close()
            raise ApiError("this apiserver does not carry SPDY inside WebSocket", 400)
        return WebSocketStream(response.detach())

    async def _upgrade(self, method: bytes, path: bytes, headers: Headers) -> ClientResponse:
        request = Request(method, path, [USER_AGENT, *headers])
        response = None if method in self._getting_through else await self._send_unproven(request)
        response = response or await self._api.send(request)
        if response.status != 101:
            raise await self._api.error_of(response)
        return response

    async def _send_unproven(self, request: Request) -> ClientResponse | None:
        """Send an upgrade of a kind that has not yet been seen to reach the apiserver.

        Returns the apiserver's response, or None if the caller should send the request again. Raises
        `ApiError` if a proxy blocks this kind of upgrade.

        A blocking proxy stays silent or answers 404 or 5xx, and a failing kubelet looks the same. To tell the
        two apart we ask for a malformed port, which the apiserver refuses without calling the kubelet. If
        that refusal comes back for a plain request but not for an upgrade, then upgrades of this kind do not
        reach the apiserver.
        """
        method, probe = request.method, request.target + b"?ports=none"
        if trio.current_time() >= self._swallowed_until.get(method, -math.inf):
            if response := await self._ask_apiserver(request):
                self._getting_through.add(method)
                return response
            if not await self._is_answered(Request(b"POST", probe, [(b"Content-Length", b"0")])):
                return None
            if await self._is_answered(request.readdressed(probe, request.headers)):
                self._getting_through.add(method)
                return None
            self._swallowed_until[method] = trio.current_time() + SWALLOWED_SECONDS
        raise ApiError("something on the way answers upgrades itself, or not at all", 400)

    async def _is_answered(self, request: Request) -> bool:
        if response := await self._ask_apiserver(request):
            response.close()
        return response is not None

    async def _ask_apiserver(self, request: Request) -> ClientResponse | None:
        """Return the response if it comes quickly and is clearly from the apiserver, or else None."""
        with trio.move_on_after(SUSPECT_SECONDS), suppress(Cut), ExitStack() as unless_returned:
            response = unless_returned.enter_context(closing(await self._api.send(request)))
            # A 429 often lacks a `Status`, but does not mean that a proxy blocks upgrades.
            if response.status == 429:
                raise await self._api.error_of(response)
            if response.status == 101 or await peek_status(response):
                unless_returned.pop_all()
                return response
        return None


def _classify(pod: Endpoint, refusals: list[ApiError | Cut]) -> ForwardError:
    for error in refusals:
        if isinstance(error, Forbidden) and "pods/portforward" in error.fact:
            return error
    for error in refusals:
        if isinstance(error, ApiError) and error.status == 401:
            return error
        if isinstance(error, ApiError) and (error.status == 404 or "pod not found" in error.fact):
            return PodUnknown(f"cannot reach pod {pod.name}: {error}")
    if all(isinstance(error, Cut) or error.status in (*_NOT_THE_UPGRADE, 502) for error in refusals):
        outage = Unavailable(f"cannot open a tunnel to pod {pod.name}: {refusals[0]}")
        outage.retry_after = refusals[0].retry_after
        return outage
    return Unsupported(
        f"neither a SPDY nor a WebSocket upgrade gets through to the apiserver ({refusals[0]})",
        cure="have the proxy in front of it pass one on",
    )
