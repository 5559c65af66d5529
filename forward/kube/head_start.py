"""What a command begins before it has imported trio and the engine: its login, handshakes and lookups.

Those imports take longer than a few round trips, and leave the network and the login program idle. So neither
this module nor any that it imports may import trio.
"""

import ssl
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from forward.credentials.access import Access
from forward.credentials.command import Commands
from forward.credentials.loader import Loader
from forward.kube.queries import PAGE_SIZE, USER_AGENT, slices_query, target_query, with_parameters
from forward.model.errors import ConfigError
from forward.model.spec import ClusterSpec
from forward.model.target import KINDS, Target
from forward.net.hello import Hello
from forward.net.proxy_env import authority, choose_proxy

# A forward to a Service begins with three list requests, one port-forward and the heartbeat's connection.
FIRST_CONNECTIONS = 5


class HeadStart:
    """Reads the kubeconfig, and then logs in and connects in threads, until `ApiClient.take_over`."""

    def __init__(self, spec: ClusterSpec, target: Target) -> None:
        self.loader, self.commands = Loader(spec), Commands()
        self.login: Future[Access] = Future()
        self.server: Access | None = None
        """The apiserver's address and TLS settings, or None if they cannot be read. `login` then says why."""
        self.hellos: list[Hello] = []
        with suppress(Exception):
            self.server = self.loader.load_without_login()
        # Lookups can go ahead only if we have the credentials already. A temporary relay starts before any
        # lookup, so their answers would be out of date.
        may_look_up = not (self.loader.is_login_due or spec.temporary_relay)
        threading.Thread(target=self._log_in, name="forward credentials", daemon=True).start()
        # The first request meets these errors too, and reports them.
        with suppress(ConfigError, ssl.SSLError, ValueError):
            self._connect(target if may_look_up else None)

    def close(self) -> None:
        """Kill the login program if it still runs, and close the connections that nobody has taken."""
        self.commands.stop()
        for hello in self.hellos:
            hello.close()

    def _log_in(self) -> None:
        try:
            self.login.set_result(self.loader.load(self.commands, False))
        except BaseException as error:
            self.login.set_exception(error)

    def _connect(self, target: Target | None) -> None:
        if (server := self.server) is None or server.tls is None:
            return
        if not choose_proxy(server.host, server.port, secure=True, proxy_url=server.proxy_url):
            name, lists = server.server_name or server.host, _first_lists(server, target) if target else []
            for request in lists + [b""] * (FIRST_CONNECTIONS - len(lists)):
                self.hellos.append(Hello(server.host, server.port, server.tls, name, request))


def _first_lists(server: Access, target: Target) -> list[bytes]:
    """Return the requests with which the lookup of `target` will begin.

    An answer is used only if the lookup later makes the very same request, so a wrong guess does no harm.
    """
    from forward.wire.http1 import Malformed, request_head  # at the top, this would delay a login program

    needs_no_lookup = target.kind not in KINDS or target.kind == "node" or target.transport == "proxy"
    if needs_no_lookup or target.all_namespaces:
        return []
    target = replace(target, namespace=target.namespace or server.namespace)
    queries = [target_query(target)]
    if target.kind == "service" and target.name:
        queries.append(slices_query(target.namespace, [target.name]))
    host = (b"Host", authority(server.host, server.port, secure=True))
    headers = [host, *server.headers, USER_AGENT, (b"Accept", b"application/json")]
    paths = [with_parameters(query.path, query.parameters | {"limit": PAGE_SIZE}) for query in queries]
    try:
        return [request_head(b"GET", (server.prefix + path).encode(), headers) for path in paths]
    except Malformed:
        return []
