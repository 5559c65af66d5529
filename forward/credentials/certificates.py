"""A TLS context from PEM text, with no key ever written to a disk."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from forward.model.errors import ConfigError, TlsError
from forward.net.tls import client_context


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
            load_client_certificate(context, self.certificate, self.key)
        return context


def load_client_certificate(context: ssl.SSLContext, certificate: str, key: str) -> None:
    try:
        with memory_file(certificate) as certificate_path, memory_file(key) as key_path:
            context.load_cert_chain(certificate_path, key_path, _refuse_passphrase)
    except ssl.SSLError as error:
        raise ConfigError(_explain(error)) from None
    except OSError as error:
        raise ConfigError(f"cannot load the client certificate from /dev/fd: {error.strerror}") from None


@contextmanager
def memory_file(text: str) -> Iterator[str]:
    """A path from which `text` can be read at least once. OpenSSL is given keys by path only."""
    if hasattr(os, "memfd_create"):
        writer = os.memfd_create("pem")
        reader = os.dup(writer)
    else:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)  # nobody reads yet, so what does not fit must fail rather than wait
    try:
        with open(writer, "wb") as file:
            file.write(text.encode(errors="replace"))
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)


def _refuse_passphrase() -> str:
    raise ConfigError("the client key is encrypted; save it without a passphrase")


def _explain(error: ssl.SSLError) -> str:
    if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return "the client key does not belong to the client certificate"
    if error.reason and error.reason.endswith(("TOO_SMALL", "TOO_WEAK")):
        return "the client certificate's key or signature is too weak; have a new one issued"
    return "the client certificate or its key is not valid PEM"
