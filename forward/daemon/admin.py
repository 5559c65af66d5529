"""The admin server. Anyone may ask for probes and metrics, but only this machine for status and quit."""

import importlib
import json
import socket

import trio

from forward.concurrency.threads import in_thread
from forward.daemon.state import State
from forward.daemon.status import describe, unready_reasons
from forward.forwarders.http.routes import host_name
from forward.http.messages import header
from forward.http.server import METRICS_TYPE, AdminServer, Answer
from forward.model.spec import is_loopback
from forward.net.sockets import SocketStream
from forward.system.sockets import is_unix
from forward.wire.http1 import Head

_READ = ("GET", "HEAD")
ROUTES = {
    "/startup": _READ,
    "/livez": _READ,
    "/readyz": _READ,
    "/metrics": _READ,
    "/status": _READ,
    "/quit": ("POST",),
}


class Admin(AdminServer):
    def __init__(self, state: State, nursery: trio.Nursery) -> None:
        super().__init__(nursery)
        self._state = state
        self._scraping = trio.Lock()

    async def answer(self, path: str, request: Head, client: SocketStream) -> Answer:
        state, trusted = self._state, is_trusted(request, client.socket)
        if path not in ROUTES:
            return Answer(404, f"no such path; there are: {', '.join(ROUTES)}\n")
        if path in ("/status", "/quit") and not trusted:
            return Answer(403, f"{path} answers only on loopback, to a loopback Host, with no Origin\n")
        if request.method.decode() not in ROUTES[path]:
            allowed = ", ".join(ROUTES[path])
            return Answer(405, f"{path} takes {allowed}\n", headers=[("Allow", allowed)])
        # A request with `Via` came through a proxy, perhaps from another machine. So `/readyz` hides the
        # causes, which can name users and hosts.
        is_passed_on = header(request.headers, b"via") is not None
        match path:
            case "/startup" if state.loaded_at is None:
                return Answer(503, "starting\n")
            case "/readyz" if reasons := unready_reasons(state, with_causes=trusted and not is_passed_on):
                return Answer(503, "".join(f"{reason}\n" for reason in reasons))
            case "/status":
                return Answer(200, json.dumps(describe(state), indent=2) + "\n", "application/json")
            case "/metrics":
                return await self._scrape()
            case "/quit":
                state.stopping.set()
                return Answer(200, "draining\n")
        return Answer(200, "ok\n")

    async def _scrape(self) -> Answer:
        async with self._scraping:
            # Import prometheus_client only now, so that a process that nobody scrapes never loads it.
            await in_thread(lambda: importlib.import_module("forward.daemon.metrics"))
            from forward.daemon.metrics import render

            return Answer(200, await render(self._state), METRICS_TYPE)


def is_trusted(request: Head, sock: socket.socket) -> bool:
    """Whether a request comes from a program on this machine, and not from a web page in a local browser."""
    if header(request.headers, b"origin") is not None:
        return False
    if is_unix(sock):
        return True
    try:
        # Both ends of the connection must be on loopback. Istio's proxy makes other pods' connections come
        # from 127.0.0.6, so only their destination, which is this pod's IP, shows that they are remote.
        ends = [end[0].removeprefix("::ffff:") for end in (sock.getpeername(), sock.getsockname())]
    except OSError:
        return False
    host = header(request.headers, b"host")
    return all(map(is_loopback, [*ends, "localhost" if host is None else host_name(host)]))
