"""The TLS settings of a backend and of a listener: frozen and checked, with no I/O behind them."""

from dataclasses import KW_ONLY, dataclass, field

from forward.model.arguments import OBJECT_NAME, FilePath, check_path, check_text, check_type, short_repr
from forward.model.errors import ConfigError

SECRET_KEYS = ("ca.crt", "tls.crt", "tls.key")


@dataclass(frozen=True, init=False)
class Tls:
    """How to verify an HTTPS backend, and which certificate to show it.

    The authorities and the client certificate each come from a file, else from PEM, else from the Secret.
    Files and the Secret are followed as they change.
    """

    ca: str | None = field(default=None, repr=False)
    """Certificates, as PEM. Default: the system's authorities."""
    server_name: str | None = None
    """The name on the certificate. Default: `NAME.NAMESPACE.svc`, or a URL's host."""
    _: KW_ONLY
    cert: str | None = field(default=None, repr=False)
    key: str | None = field(default=None, repr=False)
    """May be left out where the certificate's PEM holds the key too."""
    ca_file: FilePath | None = None
    cert_file: FilePath | None = None
    key_file: FilePath | None = None
    secret: str | None = None
    """A Secret in the target's namespace, with any of `ca.crt`, `tls.crt` and `tls.key`."""
    verify: bool = True

    __repr__ = short_repr

    def __init__(
        self,
        ca: str | bytes | None = None,
        server_name: str | None = None,
        *,
        cert: str | bytes | None = None,
        key: str | bytes | None = None,
        ca_file: FilePath | None = None,
        cert_file: FilePath | None = None,
        key_file: FilePath | None = None,
        secret: str | None = None,
        verify: bool = True,
    ) -> None:
        """Written out because it takes bytes for the fields that hold text."""
        fields = vars(self)
        fields.update(server_name=server_name, secret=secret, verify=verify)
        for name, pem, path in ("ca", ca, ca_file), ("cert", cert, cert_file), ("key", key, key_file):
            fields.update({name: _pem(name, pem), f"{name}_file": check_path(f"{name}_file", path)})
        check_text(server_name=self.server_name, secret=self.secret)
        check_type("verify", self.verify, bool, "True or False")
        if self.secret is not None and not OBJECT_NAME.fullmatch(self.secret):
            raise ConfigError(
                "secret takes the name of a Secret in the target's namespace, such as api-client"
            )
        if (self.key or self.key_file) and not (self.cert or self.cert_file):
            raise ConfigError("a client key needs its certificate")
        if not self.verify and (self.ca or self.ca_file):
            raise ConfigError("a certificate authority is of no use without verification; drop one")


@dataclass(frozen=True, kw_only=True)
class ListenerTls:
    """The certificate that a listener shows, and which clients it admits. Each is followed as it changes."""

    cert_file: FilePath | None = None
    key_file: FilePath | None = None
    """May be left out where the certificate's file holds the key too."""
    secret: str | None = None
    """A Secret with `tls.crt` and `tls.key`, in the default cluster's default namespace."""
    client_ca_file: FilePath | None = None

    def __post_init__(self) -> None:
        if self.secret and (self.cert_file or self.key_file):
            raise ConfigError("the certificate comes from a Secret or from files; drop one")
        if not (self.secret or self.cert_file):
            raise ConfigError("a TLS listener needs a certificate; give certFile and keyFile, or secret")


def check_tls(tls: object) -> None:
    check_type("tls", tls, Tls | None, "a forward.Tls")


def _pem(name: str, value: str | bytes | None) -> str | None:
    check_type(name, value, str | bytes | None, f"PEM (a path goes in {name}_file)")
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if name != "ca" and text is not None and "-----BEGIN" not in text:
        raise ConfigError(f"{name} takes PEM; a path goes in {name}_file")
    return text
