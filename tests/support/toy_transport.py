"""A transport that goes nowhere: it serves each endpoint's name by HTTP, from this process."""

import contextlib

from forward import Cut
from forward.kube.rights import Right
from forward.transports.interface import StreamTransport
from tests.support.exchange import web
from tests.support.streams import unix_pair


class Toy(StreamTransport):
    @staticmethod
    def rights(target, relay):
        return [Right("", "pods/toy", ("get",), None, target.namespace)]

    async def open(self, endpoint, timeouts):
        async def serve():
            with contextlib.suppress(Cut), contextlib.closing(far):
                await web(f"toy {endpoint}".encode())(far)

        near, far = unix_pair()
        self.nursery.start_soon(serve)
        return near
