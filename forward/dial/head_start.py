"""What a command begins before it has imported trio and the engine: its login, handshakes and lookups.

Those imports take longer than a few round trips, and leave the network and the login program idle. So neither
this module nor any that it imports may import trio.
"""

import ssl
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from forward.credentials.access import Access
from forward.credentials.command import Commands
from forward.credentials.loader import Loader
from forward.model.errors import ConfigError
from forward.model.spec import ClusterSpec
from forward.model.target import Target
from forward.net.hello import Hellos
from forward.net.proxy_env import choose_proxy

# A forward to a Service begins with three list requests, one port-forward and the heartbeat's connection.
FIRST_CONNECTIONS = 5


class HeadStart:
    """Reads the kubeconfig, and then logs in and connects in threads, until `Dialers.take_over`."""

    def __init__(self, spec: ClusterSpec, target: Target) -> None:
        self.loader, self.commands = Loader(spec), Commands()
        self.login: Future[Access] = Future()
        self.server: Access | None = None
        """The apiserver's address and TLS settings, or None if they cannot be read. `login` then says why."""
        with suppress(Exception):
            self.server = self.loader.load_without_login()
        # Lookups can go ahead only if we have the credentials already. A temporary relay starts before any
        # lookup, so their answers would be out of date.
        may_look_up = not (self.loader.is_login_due or spec.temporary_relay)
        threading.Thread(target=self._log_in, name="forward credentials", daemon=True).start()
        self.hellos = _connect(self.server) if self.server else None
        if self.server and self.hellos and may_look_up:
            from forward.dial.scout import scout  # at the top, this would delay the login and the handshakes

            self.hellos.finish_with(partial(scout, spec, self.server, self.loader.node, target))
        elif self.hellos:
            self.hellos.finish_with(None)

    def close(self) -> None:
        """Kill the login program if it still runs, and close the connections that nobody has taken."""
        self.commands.stop()
        if self.hellos:
            self.hellos.close()

    def _log_in(self) -> None:
        try:
            self.login.set_result(self.loader.load(self.commands, False))
        except BaseException as error:
            self.login.set_exception(error)


def _connect(server: Access) -> Hellos | None:
    host, port = server.host, server.port
    # The first request meets these errors too, and reports them.
    with suppress(ConfigError, ssl.SSLError, ValueError):
        if server.tls and not choose_proxy(host, port, secure=True, proxy_url=server.proxy_url):
            return Hellos(FIRST_CONNECTIONS, host, port, server.tls, server.server_name or host)
    return None
