"""Runs the TLS handshakes of a listener's new clients."""

import ssl
from collections.abc import Callable

import trio

from forward.credentials.listener import ListenerLoader
from forward.dial.credentials import FollowedCredentials
from forward.forwarders.context import Context
from forward.model.cuts import ClientCut, Cut
from forward.model.errors import ForwardError, Overloaded, Timeout, as_forward_error
from forward.model.tls import ListenerTls
from forward.net.sockets import SocketStream
from forward.net.tls_server import ServerTlsStream

HANDSHAKE_SECONDS = 10
# How long a handshake may still take once the forward is stopped, so that a silent client cannot delay the
# exit.
STOPPING_SECONDS = 2
# Pending handshakes have their own limit, which is `maxConnections` but at least this many.
MIN_PENDING_LIMIT = 128


class Handshakes:
    """The pending handshakes of one listener.

    Handshakes do not count toward the forward's connections. They have their own limit, at which each new
    handshake cancels the oldest.
    """

    def __init__(self, tls: ListenerTls, context: Context, nursery: trio.Nursery) -> None:
        self._context, self._nursery = context, nursery
        self.certificates = FollowedCredentials(
            f"the forward {context.spec.name}",
            ListenerLoader(context.spec.name, tls).load,
            context.clusters[None].dialers.secrets,
            secret=tls.secret,
            has_files=bool(tls.cert_file or tls.client_ca_file),
        )
        self.pending: dict[SocketStream, trio.CancelScope] = {}
        self._has_secret = tls.secret is not None
        self._limit = max(context.spec.max_connections, MIN_PENDING_LIMIT)
        self._reported: str | None = None

    async def load(self) -> None:
        """Load the listener's certificates, and raise if their files are missing or invalid.

        Certificates in a Secret are not waited for, since the Secret may be created later.
        """
        if self._has_secret:
            self.certificates.prepare()
        else:
            await self.certificates.current(HANDSHAKE_SECONDS)

    def start(self, client: SocketStream, done: Callable[[ServerTlsStream | None], None]) -> None:
        """Start a handshake. `done` is called with the TLS stream, or with None if the handshake failed.

        A client whose handshake failed has already been reset.
        """
        if len(self.pending) >= self._limit:
            self.pending.pop(next(iter(self.pending))).cancel()
            self._context.report(Overloaded(f"over {self._limit} TLS handshakes wait; the oldest is cut"))
        scope = self.pending[client] = trio.CancelScope()
        self._nursery.start_soon(self._run, client, scope, done)

    def hurry(self, seconds: float) -> None:
        deadline = trio.current_time() + min(seconds, STOPPING_SECONDS)
        for scope in self.pending.values():
            scope.deadline = min(scope.deadline, deadline)

    def tick(self) -> None:
        self.certificates.tick()
        problem = self.certificates.problem
        reported, self._reported = self._reported, str(problem) if problem else None
        if problem and self._reported != reported:
            self._context.log.error("it refuses every client, for lack of certificates: %s", problem)

    def is_current(self, context: ssl.SSLContext) -> bool:
        """Whether `context` is still the one that new clients get, so the certificates have not changed."""
        access = self.certificates.latest
        return access is not None and access.context is context

    async def _run(
        self, client: SocketStream, scope: trio.CancelScope, done: Callable[[ServerTlsStream | None], None]
    ) -> None:
        secured = None
        try:
            with scope:
                secured = await self._shake_hands(client)
        except Exception as error:
            self._context.report(_blame(error))
        finally:
            self.pending.pop(client, None)
            if secured is None:
                client.abort()
        done(secured)

    async def _shake_hands(self, client: SocketStream) -> ServerTlsStream:
        with trio.move_on_after(HANDSHAKE_SECONDS):
            await client.readable()  # wait first, so that a silent client costs no OpenSSL memory
            secured = ServerTlsStream(client, (await self.certificates.current(0)).context)
            await secured.accept()
            return secured
        raise Timeout(f"a client's TLS handshake did not end within {HANDSHAKE_SECONDS} s")


def _blame(error: Exception) -> ForwardError:
    """Convert a handshake's error for reporting.

    A client that disconnects is not counted as our failure, since TCP health checks do that all the time.
    """
    if isinstance(error, Cut):
        return ClientCut("the client left during the TLS handshake")
    return as_forward_error(error)
