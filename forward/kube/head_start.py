"""What a command can begin before it has imported trio and the engine: its login, and its handshakes.

Those imports take longer than a few round trips, and leave the network and the login program idle. So neither
this module nor any that it imports may import trio.
"""

import ssl
import threading
from concurrent.futures import Future
from contextlib import suppress

from forward.credentials.access import Access
from forward.credentials.command import Commands
from forward.credentials.loader import Loader
from forward.model.errors import ConfigError
from forward.model.spec import ClusterSpec
from forward.net.hello import Hello
from forward.net.proxy_env import choose_proxy

# A forward to a Service begins with three list requests, one port-forward and the heartbeat's connection.
FIRST_CONNECTIONS = 5


class HeadStart:
    """Reads the kubeconfig, and then logs in and connects in threads, until `ApiClient.take_over`."""

    def __init__(self, spec: ClusterSpec) -> None:
        self.loader, self.commands = Loader(spec), Commands()
        self.login: Future[Access] = Future()
        self.server: Access | None = None
        """The apiserver's address and TLS settings, or None if they cannot be read. `login` then says why."""
        self.hellos: list[Hello] = []
        with suppress(Exception):
            self.server = self.loader.load_without_login()
        threading.Thread(target=self._log_in, name="forward credentials", daemon=True).start()
        # The first request meets these errors too, and reports them.
        with suppress(ConfigError, ssl.SSLError, ValueError):
            self._connect()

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

    def _connect(self) -> None:
        if (server := self.server) is None or server.tls is None:
            return
        if not choose_proxy(server.host, server.port, secure=True, proxy_url=server.proxy_url):
            for _ in range(FIRST_CONNECTIONS):
                self.hellos.append(
                    Hello(server.host, server.port, server.tls, server.server_name or server.host)
                )
