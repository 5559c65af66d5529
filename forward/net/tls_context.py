"""A client's TLS settings, and the state of one TLS connection. Neither needs trio."""

import ssl

from forward.model.errors import TlsError
from forward.net import pem
from forward.system.files import HAS_KEYCHAIN

# OpenSSL's reasons for refusing to present a certificate.
UNFIT_CLIENT = {
    "EE_KEY_TOO_SMALL": "the client certificate has a key that is too weak",
    "CA_KEY_TOO_SMALL": "an authority above the client certificate has a key that is too weak",
    "CA_MD_TOO_WEAK": "the client certificate, or an authority above it, is signed with MD5 or SHA-1",
}


class MemoryTls:
    """One end of a TLS connection, which reads from `incoming` and writes to `outgoing`."""

    def __init__(
        self, context: ssl.SSLContext, server_name: str | None, session: ssl.SSLSession | None = None
    ) -> None:
        """With no `server_name`, this is the server's end."""
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        # A final dot is for DNS alone. Certificates and SNI do not have it.
        name = server_name and server_name.removesuffix(".")
        self.state = context.wrap_bio(self.incoming, self.outgoing, name is None, name, session)


def client_context(ca: str | None = None, *, verify: bool = True) -> ssl.SSLContext:
    """Return a context that trusts `ca`, which is PEM, or the system's authorities if `ca` is None.

    Loading the system's authorities blocks, so call this in a thread.
    """
    kind: type[ssl.SSLContext] = ssl.SSLContext
    if verify and ca is None and HAS_KEYCHAIN:
        import truststore

        kind = truststore.SSLContext
    context = kind(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif ca is None:
        context.load_default_certs()
    else:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in Go, an intermediate can be the anchor
        if not pem.trust(context, ca):
            raise TlsError("the certificate authority holds no PEM certificate")
        if pem.is_cut_off(ca):
            raise TlsError("the certificate authority's last certificate is cut off")
    return context
