"""The `tcp` forwarder, which copies bytes both ways between the client and the target."""

import trio

from forward.forwarders.context import Context
from forward.forwarders.registry import read_options
from forward.model.errors import ConfigError
from forward.model.plan import plan
from forward.model.spec import ForwardSpec
from forward.net.pump import pump


class TcpForwarder:
    def __init__(self, spec: ForwardSpec) -> None:
        read_options(spec, {})
        if spec.routes:
            raise ConfigError("routes need the protocol http")
        if spec.target is None:
            raise ConfigError("a tcp forward needs a target")
        if not (planned := plan(spec.target, http=False)).transports:
            raise ConfigError(planned.why, cure="use the protocol http")

    async def handle(self, client: trio.abc.HalfCloseableStream, context: Context) -> None:
        await pump(client, await context.open_stream())
