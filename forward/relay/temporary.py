"""The entry point of a temporary relay, which serves only its *owner*, the client that started it.

The pod's loader receives this code from the owner, and then calls `main`.
"""

import logging
import socket
from collections.abc import Sequence
from contextlib import suppress

import trio

from forward.concurrency.tuning import run_server
from forward.relay.destination import is_own
from forward.relay.exposed import serve_exposed
from forward.relay.policy import Policy, Rule
from forward.relay.serve import serve
from forward.relay.server import Limits, Server, connection_log
from forward.system import heap

# A temporary relay allows every address, since its owner could have created any pod anyway. The addresses
# that no rule can allow are still refused.
_EVERYWHERE = ("0.0.0.0/0", "::/0")


def main(
    owner: socket.socket,
    *,
    port: int,
    secret_digest: str,
    resume_seconds: float,
    drain_seconds: float,
    exposed: Sequence[tuple[int, int]] = (),
    ready_port: int = 0,
) -> None:
    """Run the relay until its owner has left.

    `owner` is the connection over which the code arrived. We send a newline on it once the relay listens.
    `exposed` pairs each exposed port with the port on which the pod listens for it. If any port is exposed,
    the relay also answers readiness probes on `ready_port`.
    """
    pod_ports = dict(exposed)

    async def serve_owner(server: Server) -> None:
        async with trio.open_nursery() as nursery:
            if pod_ports:
                await nursery.start(serve_exposed, server, pod_ports, ready_port)
            with suppress(OSError), owner:
                owner.send(b"\n")
            await _wait_until_abandoned(server, resume_seconds)
            server.drain()

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    connection_log.setLevel(logging.WARNING)
    heap.expect_large_blocks()
    policy = Policy(map(Rule.parse, _EVERYWHERE), is_own)
    # A session may use only half of `connections`. This relay has one session, so we double the limit.
    limits = Limits(
        connections=2 * Limits.connections,
        resume_seconds=resume_seconds,
        secret_digest=secret_digest,
        exposed=tuple(pod_ports),
    )
    run_server(serve, policy, limits, port, None, drain_seconds, serve_owner)


async def _wait_until_abandoned(server: Server, seconds: float) -> None:
    """Wait until the owner's session has ended, or until `seconds` have passed without one beginning."""
    deadline = trio.current_time() + seconds
    while server.sessions or not (server.totals.sessions or trio.current_time() > deadline):  # noqa: ASYNC110
        await trio.sleep(1)
