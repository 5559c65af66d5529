"""Certificates and keys in PEM text, read as leniently as Go reads them."""

import base64
import re
import ssl
from contextlib import suppress
from typing import Any

_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]++)-----([A-Za-z0-9+/=\s]*+)-----END \1-----")
# A private key in DER is a sequence that starts with a version. The type of the next item tells its format.
_KEY_START = re.compile(rb"\x30(?:[\x00-\x7f]|\x81.|\x82..)\x02\x01.(?P<next>[\x02\x04])", re.DOTALL)
_KEY_LABELS = {b"\x02": "RSA PRIVATE KEY", b"\x04": "EC PRIVATE KEY"}
# The start of an RSA public key in DER, if its modulus is short enough for its length to fit in one byte.
_SHORT_RSA_KEY = re.compile(
    rb"\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01\x05\x00\x03\x81?.\x00\x30\x81?.\x02\x81?(?P<length>.)", re.DOTALL
)


def read_blocks(text: str, label: str) -> list[bytes]:
    """Return the DER of each block whose label matches the regular expression `label`.

    Other text and malformed blocks are skipped.
    """
    blocks = []
    for found in _BLOCK.finditer(text.encode("ascii", "ignore").decode()):
        with suppress(ValueError):
            if re.fullmatch(label, found[1]):
                blocks.append(base64.b64decode(found[2]))
    return blocks


def write_block(der: bytes, label: str) -> str:
    return f"-----BEGIN {label}-----\n{base64.encodebytes(der).decode()}-----END {label}-----\n"


def write_key(der: bytes) -> str:
    """Write a private key as PEM, with the label that matches its format.

    Go ignores the label, so a kubeconfig that works with kubectl may have a wrong one.
    """
    start = _KEY_START.match(der)
    return write_block(der, _KEY_LABELS[start["next"]] if start else "PRIVATE KEY")


def is_cut_off(text: str) -> bool:
    """Whether the last block has no end, as in a file that is still being written."""
    return text.rfind("-----BEGIN") > text.rfind("-----END")


def trust(context: ssl.SSLContext, text: str) -> int:
    """Add the certificates in `text` to the context's authorities, and return how many were valid."""
    count = 0
    for der in read_blocks(text, "(X509 )?CERTIFICATE"):
        with suppress(ssl.SSLError, ValueError):
            context.load_verify_locations(cadata=der)
            count += 1
    return count


def weak_authorities(context: ssl.SSLContext) -> str:
    """Name the context's authorities whose RSA key is under 2048 bits. OpenSSL's errors do not say which."""
    names = []
    with suppress(NotImplementedError):  # truststore cannot list the Keychain
        fields: Any
        for fields, der in zip(context.get_ca_certs(), context.get_ca_certs(binary_form=True), strict=True):
            if key := _SHORT_RSA_KEY.search(der):
                subject = dict(pair for part in fields["subject"] for pair in part)
                name = subject.get("commonName") or ", ".join(subject.values())
                names.append(f"{name!r} has a key of {(key['length'][0] - 1) * 8} bits")
    return ", and ".join(names)
