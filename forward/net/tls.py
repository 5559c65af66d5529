"""TLS over any stream, and the client's side of it."""

import re
import ssl
from contextlib import suppress

import trio

from forward.model.cuts import Cut
from forward.model.errors import TlsError
from forward.net import pem
from forward.net.poller import Registration, Step
from forward.net.stream import Data, Layer, Stream
from forward.net.tls_context import UNFIT_CLIENT, MemoryTls

_RECORD = 16 * 1024
# The most bytes passed to OpenSSL at a time. Its input buffer never shrinks, so one large read would hold
# memory for the rest of the connection.
_FEED = 64 * 1024
# Two of OpenSSL's codes for a chain that does not verify.
_CA_KEY_TOO_SMALL, _SIGNATURE_FAILURE = 67, 7
# OpenSSL's codes for a certificate that is unacceptable whichever authority is trusted. Go accepts some such
# certificates, so kubectl may work where we fail.
_UNFIT = {
    26: "the server's certificate is not meant for a server, by the nsCertType, keyUsage or "
    "extendedKeyUsage in it or in an authority above it",
    66: "the server's own certificate has a key that is too weak",
    _CA_KEY_TOO_SMALL: "an authority above the server's certificate has a key that is too weak",
    68: "the server's certificate, or an authority above it, is signed with MD5 or SHA-1",
}


class TlsStream(Layer):
    """TLS over a stream.

    Each read decrypts all buffered records, where `trio.SSLStream` needs a call for each.
    """

    def __init__(self, inner: Stream, tls: MemoryTls) -> None:
        super().__init__(inner)
        self._incoming, self._outgoing, self._tls = tls.incoming, tls.outgoing, tls.state
        self._is_mid_record = False
        self.has_ended = False
        """Whether the peer has sent close_notify, which alone proves that nothing was cut off."""

    @property
    def session(self) -> ssl.SSLSession | None:
        """The session with which a later connection can skip most of the handshake.

        Use it only after the first read, since TLS 1.3 sends the session ticket after the handshake.
        """
        return self._tls.session

    @property
    def is_resumed(self) -> bool:
        return bool(self._tls.session_reused)

    @property
    def peer_certificate(self) -> bytes | None:
        """The peer's certificate as DER, whether or not it was verified. None if the peer sent none."""
        return self._tls.getpeercert(binary_form=True)

    async def _handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                if self._outgoing.pending:
                    self.inner.write(self._outgoing.read())
            if not (data := await self.inner.receive()):
                raise Cut("the server closed the connection during the TLS handshake")
            self._incoming.write(data)
        if self._outgoing.pending:
            self.inner.write(self._outgoing.read())
        self.take_early_data()

    def take_early_data(self) -> None:
        """Decrypt what arrived together with the end of the handshake, since no later event announces it."""
        early: list[bytes] = []
        self._decrypt(early)
        self.unread(b"".join(early))

    def _read(self) -> bytes | None:
        if self.has_ended:
            return b""
        if not (data := self.inner.read()):
            return data
        records: list[bytes] = []
        view = memoryview(data)
        for start in range(0, len(data), _FEED):
            self._incoming.write(view[start : start + _FEED])
            self._decrypt(records)
        return b"".join(records) if records or self.has_ended else None

    def _decrypt(self, records: list[bytes]) -> None:
        incoming, read = self._incoming, self._tls.read
        self._is_mid_record = False
        try:
            while incoming.pending:
                if not (record := read(_RECORD)):
                    self.has_ended = True
                    break
                records.append(record)
        except ssl.SSLWantReadError:
            self._is_mid_record = True
        except ssl.SSLZeroReturnError:
            self.has_ended = True
        except ssl.SSLError as error:
            raise self._cut(f"TLS failed: {_describe(error)}") from error

    def _cut(self, why: str) -> Cut:
        return Cut(why)

    async def _readable(self) -> None:
        if self.has_ended:
            await trio.lowlevel.checkpoint()
        else:
            await self.inner.readable()

    def register(self, registration: Registration, step: Step) -> None:
        if self.has_ended:
            registration.end()
        else:
            super().register(registration, lambda: step() and not self.has_ended)

    def write(self, data: Data) -> None:
        try:
            self._tls.write(data)
        except ssl.SSLError as error:
            raise self._cut(f"TLS failed: {_describe(error)}") from error
        self.inner.write(self._outgoing.read())

    def _write_eof(self, *, maybe_closed: bool = False) -> None:
        # Most servers treat close_notify as the end of both directions. So we send no close_notify, and
        # half-close only the inner stream.
        with suppress(Cut):
            self.inner._write_eof(maybe_closed=maybe_closed)


async def start_tls(
    stream: Stream,
    context: ssl.SSLContext,
    server_name: str,
    session: ssl.SSLSession | None = None,
) -> TlsStream:
    """Run the client's handshake, and abort `stream` if it fails. The caller must apply a timeout."""
    if type(context).__module__.startswith("truststore"):
        session = None  # truststore checks the chain, which a resumed handshake may lack
    try:
        secured = TlsStream(stream, MemoryTls(context, server_name, session))
        await secured._handshake()
    except BaseException as error:
        stream.abort()
        if isinstance(error, ssl.SSLError | ValueError):
            raise _handshake_error(error, context, server_name) from error
        raise
    return secured


def _handshake_error(error: Exception, context: ssl.SSLContext, server_name: str) -> TlsError:
    code, reason = getattr(error, "verify_code", 0), getattr(error, "reason", "")
    if not (fault := _UNFIT.get(code) or UNFIT_CLIENT.get(reason)):
        same_name = "another authority of the same name may have signed it; check the certificate authority"
        cure = same_name if code == _SIGNATURE_FAILURE else None
        return TlsError(f"TLS to {server_name} failed: {_describe(error)}", cure=cure)
    if (code == _CA_KEY_TOO_SMALL or reason == "CA_KEY_TOO_SMALL") and (
        weak := pem.weak_authorities(context)
    ):
        fault += f" (of the trusted authorities, {weak})"
    return TlsError(f"TLS to {server_name} failed: {fault}", cure="have that certificate replaced")


def _describe(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
    reason = getattr(error, "reason", None)
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it does not speak TLS on this port"
    text = str(reason or error).lower().replace("_", " ")
    if reason == "TLSV13_ALERT_CERTIFICATE_REQUIRED":
        return "it demands a client certificate"
    if re.search("alert .*(certificate|unknown ca)", text):
        return f"it does not accept the client certificate, or got none ({text.partition('alert ')[2]})"
    return text
