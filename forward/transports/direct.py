"""The transport that connects straight to an address, with no apiserver on the way."""

from forward.http.pool import DirectPool
from forward.kube.endpoint import Endpoint
from forward.model.errors import Refused, Unavailable
from forward.model.spec import Timeouts
from forward.net.egress import open_connection
from forward.net.sockets import connect_tcp, socket_under
from forward.net.stream import Stream
from forward.system.sockets import reset_on_close
from forward.transports.interface import StreamTransport


class Direct(StreamTransport):
    http_pool = DirectPool

    async def open(self, endpoint: Endpoint, timeouts: Timeouts) -> Stream:
        assert isinstance(endpoint.port, int)
        try:
            if endpoint.scheme:  # only a URL's host goes by an egress proxy, since a pod's address is local
                secure = endpoint.scheme == "https"
                stream = await open_connection(endpoint.address, endpoint.port, secure=secure)
            else:
                stream = await connect_tcp(endpoint.address, endpoint.port)
        except Unavailable as error:
            # Refused makes the dialer try the next endpoint, where Unavailable would make it wait.
            raise Refused(str(error)) from error
        reset_on_close(socket_under(stream).socket)
        return stream
