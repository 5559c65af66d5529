"""Straight to an address, with no apiserver on the way."""

from forward.errors import Refused, Unavailable
from forward.kube.endpoint import Endpoint
from forward.net.egress import open_connection
from forward.net.sockets import connect_tcp
from forward.net.stream import Stream


async def open_direct(endpoint: Endpoint, *, url_scheme: str | None = None) -> Stream:
    """The caller bounds the wait. Only a URL's host goes by an egress proxy: a pod's address is local."""
    assert isinstance(endpoint.port, int)
    try:
        if url_scheme:
            return await open_connection(endpoint.address, endpoint.port, secure=url_scheme == "https")
        return await connect_tcp(endpoint.address, endpoint.port)
    except Unavailable as error:
        raise Refused(str(error)) from error  # this endpoint's own trouble, and not worth waiting out
