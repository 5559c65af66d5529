"""The library, the scripted apiserver and real relays in one process. Pods listen on their loopback IPs."""

import socket
import struct
from contextlib import asynccontextmanager, suppress
from unittest import mock

import trio

import forward
from forward.concurrency.nurseries import open_background
from forward.model.plan import RELAY_LABEL, RELAY_PORT
from forward.model.spec import Listen
from forward.net.listen import Listener
from forward.net.sockets import connect_tcp
from forward.relay.serve import GOODBYE_SECONDS, open_server
from forward.relay.server import Limits
from tests.support.apiserver import Apiserver
from tests.support.relay import LoopbackPolicy
from tests.support.scripted import FOR_EVER, skip_waits


class RelayScene:
    def __init__(self, api, nursery):
        self.api, self.nursery = api, nursery
        self.relays = []
        """The servers, the newest last. Their pods are `relay-0` and so on, in the namespace `door`."""
        self.links = 0
        """How many have reached a relay."""
        self._reachable_at = 0

    def connect(self):
        return forward.connect(kubeconfig=self.api.kubeconfig(), relay="door")

    async def start_relay(self):
        await self.nursery.start(self._run_relay)

    def add_relay_pod(self, name, port):
        async def bridge(stream):
            if trio.current_time() < self._reachable_at:
                await trio.sleep_forever()
            self.links += 1
            with suppress(forward.ForwardError):
                await forward.pump(stream, await connect_tcp("127.0.0.1", port))

        self.api.add_pod(name, {9099: bridge}, dict([RELAY_LABEL]), {RELAY_PORT: 9099}, "door")

    async def roll_relay(self, drain_seconds):
        """Replace the newest relay as a rollout does, and return once it has gone."""
        old, name = self.relays[-1], f"relay-{len(self.relays) - 1}"
        await self.start_relay()
        self.api.set_ready(name, False, "door")
        old.drain()
        with trio.move_on_after(drain_seconds):
            await old.drained.wait()
        old.stop()
        with trio.move_on_after(GOODBYE_SECONDS):
            await old.drained.wait()
        old.process.cancel()
        self.api.delete("pods", name, "door")

    def silence(self, seconds=0):
        """The present links carry nothing from now on, and nor do the ones that open within `seconds`."""
        self.api.freeze_tunnels()
        self._reachable_at = max(self._reachable_at, trio.current_time() + seconds)

    def add_pod(self, name):
        """With the label `app=web`. Returns its IP."""
        return self.api.add_pod(name, {}, {"app": "web"})["status"]["podIP"]

    async def listen(self, host, handler, port=0):
        """Returns the port. Its sockets hold little, so that an upload waits for the handler to read it."""

        async def serve(stream):
            async with stream:
                with suppress(trio.BrokenResourceError):
                    await handler(stream)

        [listener] = await trio.open_tcp_listeners(port, host=host)
        listener.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * 1024)
        await self.nursery.start(trio.serve_listeners, serve, [listener])
        return listener.socket.getsockname()[1]

    async def _run_relay(self, task_status):
        async with open_background() as process, open_server(LoopbackPolicy(), Limits()) as server:
            server.process = process.cancel_scope
            listener = Listener(Listen(0, ("127.0.0.1",)), process, server.accept)
            self.add_relay_pod(f"relay-{len(self.relays)}", listener.port)
            self.relays.append(server)
            task_status.started()
            await trio.sleep_forever()


@asynccontextmanager
async def open_relay_scene(*, with_relay=True):
    async with Apiserver().running() as api, open_background() as nursery:
        skip_waits()
        scene = RelayScene(api, nursery)
        if with_relay:
            await scene.start_relay()
        with trio.fail_after(FOR_EVER):
            yield scene


def by_relay(port):
    return forward.Target.pod(selector="app=web", port=port, transport="relay")


def far_clients():
    """Within this block, listeners learn as little of their clients as if those were on another machine."""
    return mock.patch(
        "forward.net.sockets.peer_has_closed", lambda sock: None if sock.fileno() >= 0 else True
    )


async def reset(stream):
    """Close a trio socket so that its peer gets a reset."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    await trio.aclose_forcefully(stream)
