"""Builds a TLS context from PEM text, without ever writing an unencrypted key to disk."""

import errno
import ssl
from dataclasses import dataclass

from forward.model.errors import ConfigError, TlsError
from forward.net import pem
from forward.net.tls_context import UNFIT_CLIENT, client_context
from forward.system.files import key_file, pem_file

_NOT_PEM = "the {} certificate or its key is not valid PEM"


@dataclass(frozen=True, repr=False)
class Certificates:
    ca: str | None = None
    verify: bool = True
    certificate: str | None = None
    key: str | None = None

    def context(self) -> ssl.SSLContext:
        try:
            context = client_context(self.ca, verify=self.verify)
        except TlsError as error:
            raise ConfigError(f"{error}; check certificate-authority") from None
        if self.certificate and self.key:
            load_certificate(context, self.certificate, self.key)
        return context


def load_certificate(context: ssl.SSLContext, certificate: str, key: str, side: str = "client") -> None:
    """Load a certificate and its key. `side` is "client" or "server", for the error messages."""
    keys = pem.read_blocks(key, "(RSA |EC )?PRIVATE KEY")
    if not keys and "ENCRYPTED" in key:
        raise ConfigError(f"the {side} key is encrypted; save it without a passphrase")
    blocks = pem.read_blocks(certificate, "(X509 |TRUSTED )?CERTIFICATE")
    if blocks and pem.is_cut_off(certificate):
        raise ConfigError(f"the {side} certificate's chain is cut off")
    chain = "".join(pem.write_block(der, "CERTIFICATE") for der in blocks)
    if not (chain and keys):
        raise ConfigError(_NOT_PEM.format(side))
    try:
        with pem_file(chain) as chain_path, key_file(pem.write_key(keys[0])) as (key_path, passphrase):
            context.load_cert_chain(chain_path, key_path, passphrase)
    except ssl.SSLError as error:
        raise ConfigError(_explain(error, chain, side)) from None
    except OSError as error:
        # OpenSSL tries to seek on the pipe that holds the key. That is harmless, but if the key is then
        # refused, Python reports the seek's errno in place of the real error.
        if error.errno == errno.ESPIPE:
            raise ConfigError(f"the {side} key is not valid, or does not belong to the certificate") from None
        raise ConfigError(f"cannot load the {side} certificate: {error.strerror}") from None


def _explain(error: ssl.SSLError, chain: str, side: str) -> str:
    if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return f"the {side} key does not belong to the {side} certificate"
    if not (fault := UNFIT_CLIENT.get(error.reason)):
        return _NOT_PEM.format(side)
    pem.trust(authorities := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), chain)
    weak = pem.weak_authorities(authorities)
    return f"{fault.replace('client', side)}{weak and f' ({weak})'}; have that certificate replaced"
