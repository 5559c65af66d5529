"""HTTP requests by the apiserver's /proxy path, tried again where nothing was delivered."""

import trio

from forward.dial.attempts import Attempts
from forward.errors import NoEndpoint, Refused, Unavailable
from forward.http.client import ClientResponse
from forward.http.messages import Request
from forward.kube.client import ApiClient
from forward.transports.apiproxy import send_proxied


async def send_by_proxy(
    api: ApiClient, scheme: str, request: Request, nursery: trio.Nursery, attempts: Attempts
) -> ClientResponse:
    try:
        while True:
            endpoint = await attempts.choose()
            try:
                response = await send_proxied(api, endpoint, scheme, request, nursery)
            except (Refused, NoEndpoint, Unavailable) as error:
                # An apiserver that has never answered is more likely misconfigured than restarting.
                if not (request.replayable and api.has_answered):
                    raise
                attempts.failed(error)
            else:
                response.on_close = attempts.release
                return response
    except BaseException:
        attempts.release()
        raise
