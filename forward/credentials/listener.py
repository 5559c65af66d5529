"""Loads a TLS listener's certificate and its clients' authorities, from files or a Secret. This blocks."""

import logging
import ssl
from collections.abc import Mapping
from dataclasses import dataclass

from forward.credentials.certificates import load_certificate
from forward.credentials.entry import Files
from forward.credentials.rotation import Gone, LastGood, pointing_to, read_credential
from forward.model.errors import ConfigError, ForwardError, copy_error
from forward.model.tls import ListenerTls
from forward.net.tls_server import demand_client_certificate, server_context

log = logging.getLogger("forward")


@dataclass(frozen=True, repr=False)
class ListenerAccess:
    context: ssl.SSLContext
    """The context is reused until the certificates change."""
    loss: ForwardError | None
    """Set if a file or the Secret is gone, so that the context is left over from an earlier load."""


class ListenerLoader:
    """Loads one listener's certificates. It is not thread-safe."""

    def __init__(self, forward: str, tls: ListenerTls) -> None:
        self._forward, self._tls = forward, tls
        self._files = Files()
        self._contexts = LastGood[tuple[object, ssl.SSLContext]](f"certificates for the forward {forward}")

    def load(self, secret: Mapping[str, str] | ForwardError) -> ListenerAccess:
        _, context = self._contexts.update(lambda: self._context(secret))
        return ListenerAccess(context, self._contexts.loss)

    def _context(self, secret: Mapping[str, str] | ForwardError) -> tuple[object, ssl.SSLContext]:
        tls, last = self._tls, self._contexts.value
        client_ca = self._client_ca()
        certificate, key, source = self._own_certificate(secret)
        if last and last[0] == (certificate, key, client_ca):
            return last
        context = server_context()
        with pointing_to(source):
            load_certificate(context, certificate, key, "server")
        if client_ca:
            with pointing_to(tls.client_ca_file):
                demand_client_certificate(context, client_ca)
        if last:
            log.info("%s: new certificates are in use", self._forward)
        return (certificate, key, client_ca), context

    def _client_ca(self) -> str | None:
        """Return the CA certificates that verify clients, or None if no file is configured.

        An empty file raises `Gone`, as a deleted file does. Otherwise the last good CAs would stay in use,
        and emptying the file would not lock their clients out.
        """
        if (path := self._tls.client_ca_file) is None:
            return None
        try:
            text = read_credential(self._files, path)
        except ConfigError as error:
            raise Gone(error.fact, cure=error.cure) from None
        if "CERTIFICATE-----" not in text:
            raise Gone(f"{path} holds no certificate", cure="it takes PEM text")
        return text

    def _own_certificate(self, secret: Mapping[str, str] | ForwardError) -> tuple[str, str, str]:
        """The certificate, its key, and where they are from."""
        tls = self._tls
        if tls.cert_file:
            certificate = read_credential(self._files, tls.cert_file)
            if tls.key_file:
                return certificate, read_credential(self._files, tls.key_file), f"{tls.cert_file} and its key"
            if "PRIVATE KEY-----" not in certificate:
                raise ConfigError(f"{tls.cert_file} holds no key", cure="give --tls-key or keyFile")
            return certificate, certificate, str(tls.cert_file)
        if isinstance(secret, ForwardError):
            raise copy_error(secret)
        if not ("tls.crt" in secret and "tls.key" in secret):
            raise Gone(f"the Secret {tls.secret} needs both tls.crt and tls.key")
        return secret["tls.crt"], secret["tls.key"], f"the Secret {tls.secret}"
