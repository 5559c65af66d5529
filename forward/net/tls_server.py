"""The server's side of TLS, on a client's socket.

A close_notify ends one direction, as a FIN does, so half-closes are passed on. To show a failure, we reset
the socket and send no close_notify.
"""

import ssl
from contextlib import suppress

import trio

from forward.model.cuts import ClientCut, Cut
from forward.model.errors import TlsError
from forward.net import pem
from forward.net.sockets import SocketStream
from forward.net.stream import SLOWEST_POLL_SECONDS, Data
from forward.net.tls import TlsStream
from forward.net.tls_context import MemoryTls

# How long we wait for a refused client to read the TLS alert that says why. If we reset the socket at once,
# the client might lose the alert.
ALERT_SECONDS = 1
# The most to encrypt at once. OpenSSL's output buffer never shrinks, and every client has one.
LARGEST_WRITE = 64 * 1024

_REFUSALS = {
    "PEER_DID_NOT_RETURN_A_CERTIFICATE": "it showed no certificate",
    "HTTP_REQUEST": "it spoke plain HTTP",
    "HTTPS_PROXY_REQUEST": "it spoke plain HTTP",
    "WRONG_VERSION_NUMBER": "it does not speak TLS",
    "TLSV1_ALERT_UNKNOWN_CA": "it does not trust the listener's certificate",
}


class ServerTlsStream(TlsStream):
    inner: SocketStream

    def __init__(self, client: SocketStream, context: ssl.SSLContext) -> None:
        super().__init__(client, MemoryTls(context, None))
        self.context = context
        self.is_outdated = False
        """Set by the engine once the listener's certificates have changed, so the client should reconnect."""

    async def accept(self) -> None:
        """Run the handshake. The caller must apply a timeout, and abort the socket if this raises."""
        try:
            await self._handshake()
        except ssl.SSLError as error:
            if alert := self._outgoing.read():
                with suppress(Cut), trio.move_on_after(ALERT_SECONDS):
                    self.inner.write(alert)
                    while await self.inner.receive():
                        pass
            raise TlsError(f"a client's TLS handshake failed: {_describe(error)}") from error
        self.inner.has_ended |= self.has_ended

    @property
    def is_delivering(self) -> bool:
        return self.inner.is_delivering

    @is_delivering.setter
    def is_delivering(self, value: bool) -> None:
        self.inner.is_delivering = value  # the engine looks at the socket

    def _read(self) -> bytes | None:
        data = super()._read()
        if self.has_ended:
            self.inner.has_ended = True
        elif data == b"" and self._is_mid_record:
            # Many clients close with no close_notify, so only a FIN inside a record proves that data was
            # lost.
            raise self._cut("its last TLS record is incomplete")
        return data

    def _cut(self, why: str) -> Cut:
        return ClientCut(f"the client broke off: {why}")

    def write(self, data: Data) -> None:
        view = memoryview(data)
        for start in range(0, len(view), LARGEST_WRITE):
            super().write(view[start : start + LARGEST_WRITE])

    def _write_eof(self, *, maybe_closed: bool = False) -> None:
        with suppress(ssl.SSLError):  # unwrap also reads the client's close_notify, which may not have come
            self._tls.unwrap()
        self.inner.write(self._outgoing.read())

    def write_eof(self) -> bool:
        return super().write_eof() and self.inner.write_eof()

    async def send_eof(self, *, maybe_closed: bool = False) -> None:
        await super().send_eof()
        await self.inner.send_eof()  # this drains first, so the FIN follows the close_notify

    async def wait_for_peer_to_leave(self) -> None:
        await self.inner.wait_for_peer_to_leave()

    async def deliver(self) -> None:
        """Send close_notify, and wait until the client has ended too or has acknowledged all our bytes.

        If we closed sooner, the client's own close_notify would reach a closed socket. Our kernel would then
        reset the connection, and drop the bytes that it had not sent yet.
        """
        if self.closed or not self.is_drained() or self.peer_has_left():
            return
        with suppress(Cut):
            await self.send_eof()
            while (data := self.read()) is None and self.inner.unsent():
                with trio.move_on_after(SLOWEST_POLL_SECONDS):
                    await self.readable()
            if data:
                self.abort()  # as the kernel does when a socket is closed with bytes unread


def server_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    # Send no session tickets. A client that only uploads never reads them, and closing a socket with unread
    # bytes sends a reset, which could lose the end of the upload.
    context.num_tickets = 0
    # HTTP/2 is chosen only if the client does not offer HTTP/1.1, as with gRPC. Its bytes are then passed
    # through to the target.
    context.set_alpn_protocols(["http/1.1", "h2"])
    return context


def demand_client_certificate(context: ssl.SSLContext, ca: str) -> None:
    """Require a client certificate signed by an authority in `ca`, which is PEM.

    The system's authorities are not trusted for this.
    """
    context.verify_mode = ssl.CERT_REQUIRED
    # Let `ca` be an intermediate authority without its root, so that only its own clients are admitted.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not pem.trust(context, ca) or pem.is_cut_off(ca):
        raise TlsError("the clients' certificate authority is not valid PEM")


def _describe(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
    return _REFUSALS.get(error.reason) or str(error.reason or error).lower().replace("_", " ")
