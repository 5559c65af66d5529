"""The most that a tunnel can give: to a client that does not even decrypt what it reads."""

import time

import trio

from forward.dial.dialers import open_dialers
from forward.kube.endpoint import Endpoint
from forward.model.spec import ClusterSpec
from forward.transports.portforward.tunnel import Tunnel
from forward.wire import spdy
from tests.bench.stage import HTTP_PORT
from tests.bench.work import TRANSFERS, Wrong

_REQUEST = b"GET /files/random HTTP/1.1\r\nHost: bench\r\n\r\n" * TRANSFERS


def download(_name, stage):
    return {"download": trio.run(_discard, stage)}


async def _discard(stage):
    async with open_dialers(ClusterSpec()) as dialers:
        link = await dialers.tunnels.upgrader.open_link(
            Endpoint("pod", stage.pod, HTTP_PORT, stage.namespace)
        )
    pair, opening = Tunnel(link).begin(HTTP_PORT)
    link.write(opening + spdy.data_header(pair.data_id, len(_REQUEST)) + _REQUEST)
    sock, buffer = link.inner.socket, bytearray(1 << 20)
    sock.settimeout(10)
    # Framing adds a fifth of a percent, so this stops that much early.
    total = left = TRANSFERS * len(stage.file)
    began = time.perf_counter()
    while left > 0:
        if not (size := sock.recv_into(buffer)):
            raise Wrong("the tunnel closed")
        left -= size
    seconds = time.perf_counter() - began
    link.abort()
    return total / seconds / 1e6
