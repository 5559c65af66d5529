"""The relay as a process: its listeners, its signals and its drain."""

import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from forward.concurrency.nurseries import open_background
from forward.concurrency.signals import receive_signals
from forward.model.spec import Listen
from forward.net.listen import Listener, resolve_hosts
from forward.net.poller import Poller
from forward.relay.policy import Policy
from forward.relay.server import Limits, Server
from forward.system.sockets import HAS_EPOLL

log = logging.getLogger("forward")

GOODBYE_SECONDS = 1


@asynccontextmanager
async def open_server(policy: Policy, limits: Limits) -> AsyncIterator[Server]:
    async def tick_forever() -> None:
        while True:
            await trio.sleep(1)
            server.tick()

    async with open_background() as nursery:
        poller = Poller() if HAS_EPOLL else None
        if poller:
            nursery.start_soon(poller.run)
        server = Server(policy, limits, nursery, poller)
        nursery.start_soon(tick_forever)
        yield server


async def serve(
    policy: Policy,
    limits: Limits,
    port: int,
    admin: Listen | None,
    drain: float,
    companion: Callable[[Server], Awaitable[None]] | None = None,
) -> None:
    """Run the relay until it is stopped. `companion` runs beside the server, once the server listens."""

    async def handle_signals(drain_scope: trio.CancelScope) -> None:
        async for number in signals:
            if server.is_draining or number == signal.SIGINT:
                drain_scope.cancel()
            else:
                log.info("stopping; %d connection(s) have %g s to finish", server.connections, drain)
                drain_scope.relative_deadline = drain
                server.drain()

    with receive_signals(signal.SIGTERM, signal.SIGINT) as signals:
        async with open_server(policy, limits) as server, open_background() as nursery:
            # Listen only on loopback, so that the only way in is a port-forward. The listener stays open
            # during a drain, so that sessions can still resume.
            listener = Listener(Listen(port, ("127.0.0.1",)), nursery, server.accept)
            if admin:
                # Imported late, because it needs prometheus_client, which a temporary relay does not have.
                from forward.relay.admin import Admin

                Listener(await resolve_hosts(admin), nursery, Admin(server, nursery).accept)
            if companion:
                nursery.start_soon(companion, server)
            log.info("relaying for clients on %s", listener.addresses[0])
            with trio.CancelScope() as drain_scope:
                nursery.start_soon(handle_signals, drain_scope)
                await server.drained.wait()
            server.stop()
            with trio.move_on_after(GOODBYE_SECONDS):
                await server.drained.wait()
