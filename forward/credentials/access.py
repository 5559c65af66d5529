"""A snapshot of everything needed to make a request to an apiserver: address, TLS and login."""

import ssl
from dataclasses import dataclass, field

from forward.credentials.certificates import Certificates


@dataclass(frozen=True, kw_only=True)
class Access:
    host: str
    port: int
    prefix: str = ""
    """The server URL's path, without a trailing slash."""
    tls: ssl.SSLContext | None
    """None for an http:// server. The context is reused until the certificates change."""
    certificates: Certificates | None = None
    """The inputs of `tls`. A context cannot be pickled, so a child process rebuilds it from these."""
    server_name: str | None = None
    proxy_url: str | None = field(default=None, repr=False)
    headers: tuple[tuple[bytes, bytes], ...] = field(default=(), repr=False)
    """`Authorization` and `Impersonate-*`."""
    namespace: str = "default"
    context: str | None = None
    """The kubeconfig context in use, for messages."""

    @property
    def server(self) -> tuple[str, int, str]:
        return self.host, self.port, self.prefix
