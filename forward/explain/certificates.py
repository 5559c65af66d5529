"""Describes the certificates for an HTTPS target: our client certificate, and each backend's."""

import ssl
import time
from contextlib import closing, suppress
from datetime import UTC, datetime
from importlib import import_module
from typing import Any

from forward.explain.report import Certificate
from forward.kube.endpoint import Endpoint
from forward.model.errors import ForwardError
from forward.model.spec import Timeouts
from forward.net.tls import start_tls
from forward.net.tls_context import client_context
from forward.system.files import pem_file
from forward.transports.interface import StreamTransport


async def fetch_certificate(transport: StreamTransport, endpoint: Endpoint, name: str) -> Certificate | None:
    """Fetch a backend's certificate, or return None if the connection or the handshake fails.

    This makes a separate handshake that verifies nothing, so that an invalid certificate can be shown too.
    """
    with suppress(ForwardError):
        plain = await transport.open(endpoint, Timeouts())
        with closing(await start_tls(plain, client_context(verify=False), name)) as stream:
            if der := stream.peer_certificate:
                return describe_certificate(str(endpoint), ssl.DER_cert_to_PEM_cert(der))
    return None


def describe_certificate(owner: str, pem: str) -> Certificate | None:
    """Describe the first certificate in `pem`. Returns None if this Python cannot decode it."""
    # Use a private function of `_ssl`, since the standard library has no public way to decode a certificate
    # that it has not verified.
    try:
        with pem_file(pem) as path:
            fields = import_module("_ssl")._test_decode_cert(path)
    except (ImportError, AttributeError, OSError):
        return None
    expiry = ssl.cert_time_to_seconds(fields["notAfter"])
    return Certificate(
        owner,
        subject=_distinguished_name(fields["subject"]),
        names=[str(name) for _, name in fields.get("subjectAltName", ())],
        issuer=_distinguished_name(fields["issuer"]),
        expires=datetime.fromtimestamp(expiry, UTC).isoformat().replace("+00:00", "Z"),
        valid=ssl.cert_time_to_seconds(fields["notBefore"]) <= time.time() < expiry,
    )


def _distinguished_name(parts: Any) -> str:
    """Return the common name, or all the parts of the name if there is no common name."""
    values = dict(pair for part in parts for pair in part)
    return str(values.get("commonName") or ", ".join(values.values()))
