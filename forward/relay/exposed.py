"""The ports that a temporary relay exposes.

Each connection to such a port is passed on to the relay's *owner*, which is the client that started it.
"""

import logging
from collections.abc import Mapping
from functools import partial

import trio

from forward.http.server import AdminServer, Answer
from forward.model.errors import ForwardError
from forward.model.spec import Listen
from forward.net.listen import Listener
from forward.net.pump import pump
from forward.net.sockets import SocketStream
from forward.relay.server import Server
from forward.transports.relay.carrier import Carrier
from forward.transports.relay.destination import DestinationStream
from forward.transports.relay.stream import RelayStream
from forward.wire.http1 import Head
from forward.wire.relay.frames import Destination

log = logging.getLogger("forward")

# After this long without a link to the owner, the pod fails its readiness probe and resets new clients. A
# broken link is usually replaced sooner.
LINKLESS_SECONDS = 2
CONNECT_SECONDS = 10
# The owner enforces a lower limit of its own. This limit protects the pod's memory while the link to the
# owner is down and connections pile up.
MAX_CONNECTIONS = 1280


async def serve_exposed(
    server: Server, pod_ports: Mapping[int, int], ready_port: int, task_status: trio.TaskStatus[None]
) -> None:
    """Listen for connections to the exposed ports, and for the kubelet's probe on `ready_port`.

    `pod_ports` maps each exposed port to the port on which the pod listens for it.
    """
    async with trio.open_nursery() as nursery:
        ports = _ExposedPorts(server, nursery)
        for exposed, pod_port in pod_ports.items():
            Listener(Listen(pod_port, ("0.0.0.0",)), nursery, partial(ports.accept, exposed))
        Listener(Listen(ready_port, ("0.0.0.0",)), nursery, _Readiness(server, nursery).accept)
        task_status.started()
        while True:
            await trio.sleep(1)
            ports.tick()


def _owners_session(server: Server) -> Carrier | None:
    """Return the owner's session, or None if there is none or it has had no link for `LINKLESS_SECONDS`."""
    sessions = reversed(server.sessions.values())
    return next(
        (each for each in sessions if each.session.is_two_way and not each.has_waited(LINKLESS_SECONDS)), None
    )


class _Readiness(AdminServer):
    def __init__(self, server: Server, nursery: trio.Nursery) -> None:
        super().__init__(nursery)
        self._server = server

    async def answer(self, path: str, request: Head, client: SocketStream) -> Answer:
        return Answer(200, "ok\n") if _owners_session(self._server) else Answer(503, "it has no link\n")


class _ExposedPorts:
    def __init__(self, server: Server, nursery: trio.Nursery) -> None:
        self._server, self._nursery = server, nursery
        self._connections: dict[RelayStream, tuple[SocketStream, trio.CancelScope]] = {}

    def accept(self, port: int, accepted: SocketStream) -> None:
        carrier = _owners_session(self._server)
        if not carrier or len(self._connections) >= MAX_CONNECTIONS:
            accepted.abort()
            return
        owner = carrier.open(Destination("", port, CONNECT_SECONDS), "the relay's owner")
        owner.connect_deadline = trio.current_time() + CONNECT_SECONDS
        # As with a destination, the relay's exit must wait until the client has acknowledged its bytes.
        client = DestinationStream(accepted.socket, owner.connection)
        client.poller = self._server.poller
        self._connections[owner] = client, trio.CancelScope()
        self._nursery.start_soon(self._serve, owner)

    def tick(self) -> None:
        """Look for resets from clients whose upload is stalled.

        The pump is not reading from such a client, so it would not notice the reset.
        """
        for owner, (client, scope) in self._connections.items():
            if owner.connection.outbox and client.is_reset():
                scope.cancel()

    async def _serve(self, owner: RelayStream) -> None:
        client, scope = self._connections[owner]
        try:
            with scope, self._server.delaying_drain():
                await pump(client, owner)
        except ForwardError:
            pass  # the pump has reset both sides, and the owner logs the cause
        except Exception:
            log.exception("a connection to an exposed port failed")
        finally:
            del self._connections[owner]
