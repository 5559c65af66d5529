"""Loads a backend's client certificate, token and authorities from PEM, files or a Secret. This blocks."""

import logging
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass

from forward.credentials.certificates import Certificates, load_certificate
from forward.credentials.entry import Files
from forward.credentials.rotation import Gone, LastGood, pointing_to, read_credential
from forward.model.arguments import FilePath
from forward.model.errors import ConfigError, ForwardError, copy_error
from forward.model.plan import is_verified
from forward.model.target import Target
from forward.model.tls import SECRET_KEYS, Tls
from forward.net.tls_context import client_context

log = logging.getLogger("forward")


@dataclass(frozen=True, repr=False)
class BackendAccess:
    tls: ssl.SSLContext | None
    """None for plain HTTP. The context is reused until the certificates change."""
    certificate: str | None
    """The client certificate, as PEM."""
    authorization: bytes | None
    loss: ForwardError | None
    """Set if a file or the Secret is gone. Some of the other fields then come from an earlier load."""


class BackendLoader:
    """Loads one target's credentials. It is not thread-safe."""

    def __init__(self, target: Target) -> None:
        self._target, self._tls = target, target.tls or Tls()
        self._files = Files()
        self._contexts = LastGood[tuple[Certificates, ssl.SSLContext]](f"certificates for {target}")
        self._tokens = LastGood[bytes](f"token for {target}")

    def load(self, secret: Mapping[str, str] | ForwardError) -> BackendAccess:
        """Load the credentials. `secret` is the data of the target's Secret, or the error from reading it.

        If loading fails, the last good credentials are returned. The error is raised only if there are none.
        """
        context = certificate = authorization = None
        if self._target.scheme == "https":
            certificates, context = self._contexts.update(lambda: self._context(secret))
            certificate = certificates.certificate
        if self._target.token_file:
            authorization = self._tokens.update(self._authorization)
        return BackendAccess(context, certificate, authorization, self._contexts.loss or self._tokens.loss)

    def _context(self, secret: Mapping[str, str] | ForwardError) -> tuple[Certificates, ssl.SSLContext]:
        if isinstance(secret, ForwardError):
            raise copy_error(secret)
        certificates, last = self._certificates(secret), self._contexts.value
        if last and last[0] == certificates:
            return last
        tls, in_secret = self._tls, f"the Secret {self._tls.secret}"
        in_ca = in_secret if tls.ca is None else "ca, which takes PEM (a path goes in ca_file)"
        with pointing_to(tls.ca_file or in_ca):
            context = client_context(certificates.ca, verify=certificates.verify)
        if certificates.certificate and certificates.key:
            given = [tls.cert_file or (tls.cert and "cert"), tls.key_file or (tls.key and "key")]
            with pointing_to(" and ".join(str(each) for each in given if each) or in_secret):
                load_certificate(context, certificates.certificate, certificates.key)
        if last:
            log.info("%s: new certificates are in use", self._target)
        return certificates, context

    def _certificates(self, secret: Mapping[str, str]) -> Certificates:
        tls = self._tls
        if tls.secret and not secret:
            raise Gone(f"the Secret {tls.secret} has none of {', '.join(SECRET_KEYS)}")
        ca = self._read(tls.ca_file, tls.ca)
        certificate, key = self._read(tls.cert_file, tls.cert), self._read(tls.key_file, tls.key)
        if certificate is None:
            certificate, key = secret.get("tls.crt"), secret.get("tls.key")
            if key and not certificate:
                raise ConfigError(f"the Secret {tls.secret} has tls.key, but no tls.crt")
        if certificate and not key and "PRIVATE KEY-----" not in certificate:
            if not (tls.cert or tls.cert_file):
                raise ConfigError(f"the Secret {tls.secret} has tls.crt, but no tls.key")
            raise ConfigError(f"the client certificate for {self._target} needs its key")
        ca = secret.get("ca.crt") if ca is None else ca
        return Certificates(ca, is_verified(self._target), certificate, key or certificate)

    def _authorization(self) -> bytes:
        path = self._target.token_file
        if not re.fullmatch(r"[!-~]+", token := (self._read(path, None) or "").strip()):
            raise ConfigError(f"{path} must hold a token and nothing else, on one line")
        return f"Bearer {token}".encode()

    def _read(self, path: FilePath | None, otherwise: str | None) -> str | None:
        return otherwise if path is None else read_credential(self._files, path)
