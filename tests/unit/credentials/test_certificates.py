"""Certificates and keys that kubectl takes: they work, or the error says which one is at fault and why."""

import ssl
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from importlib import import_module
from typing import NamedTuple

import pytest
import trio
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from hypothesis import given
from hypothesis import strategies as st

from forward.credentials.cache import Credentials
from forward.credentials.certificates import Certificates
from forward.model.errors import ConfigError, ForwardError
from forward.model.spec import ClusterSpec
from forward.net.tls import start_tls
from forward.net.tls_context import client_context
from tests.support.credentials import document, inline
from tests.support.streams import tcp_pair


class Issued(NamedTuple):
    certificate: x509.Certificate
    key: object

    @property
    def pem(self):
        return self.certificate.public_bytes(Encoding.PEM)

    def key_pem(self, form=PrivateFormat.PKCS8):
        return self.key.private_bytes(Encoding.PEM, form, NoEncryption())


def issue(name, issuer=None, *extensions, rsa_bits=None):
    """A name that ends in `-ca` is an authority's."""
    key = rsa.generate_private_key(65537, rsa_bits) if rsa_bits else ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    above, signer = (issuer.certificate.subject, issuer.key) if issuer else (subject, key)
    now, day = datetime.now(UTC), timedelta(1)
    builder = x509.CertificateBuilder(above, subject, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.DNSName(name)])
    for extension in (x509.BasicConstraints(name.endswith("-ca"), None), names, *extensions):
        builder = builder.add_extension(extension, critical=False)
    return Issued(builder.sign(signer, hashes.SHA256()), key)


ROOT, WEAK_ROOT = issue("root-ca"), issue("old-ca", rsa_bits=1024)
WEAK_MIDDLE = issue("middle-ca", ROOT, rsa_bits=1024)
SERVER, CLIENT = issue("one.test", ROOT), issue("alice", ROOT)
RSA_CLIENT = issue("alice", ROOT, rsa_bits=2048)
FOR_CLIENTS = x509.UnrecognizedExtension(x509.ObjectIdentifier("2.16.840.1.113730.1.1"), b"\x03\x02\x07\x80")
BROKEN = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"


def server_context(folder, chain):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_ciphers("DEFAULT:@SECLEVEL=0")
    (folder / "server.pem").write_bytes(b"".join(each.pem for each in chain) + chain[0].key_pem())
    context.load_cert_chain(folder / "server.pem")
    context.load_verify_locations(cadata=(ROOT.pem + WEAK_ROOT.pem).decode())
    context.verify_mode = ssl.CERT_OPTIONAL
    return context


@asynccontextmanager
async def greeting(context):
    """Gives a stream to a server that says the name on the client's certificate."""
    near, far = tcp_pair()

    async def greet():
        with suppress(trio.BrokenResourceError):
            server = trio.SSLStream(far, context, server_side=True)
            await server.do_handshake()
            await server.send_all(str(server.getpeercert()).encode())

    async with near, far, trio.open_nursery() as nursery:
        nursery.start_soon(greet)
        yield near


async def log_in(
    folder, *, server=(SERVER,), ca=ROOT.pem, client=(CLIENT,), pem=None, key=None, name="one.test"
):
    """Return the server's greeting, or the error."""
    pem = pem or b"".join(each.pem for each in client)
    (folder / "key").write_bytes(key or client[0].key_pem())
    user = {**inline(client_certificate=pem), "client-key": str(folder / "key")}
    try:
        access = await Credentials(ClusterSpec(document(user, **inline(certificate_authority=ca)))).current()
    except ConfigError as error:
        return str(error)
    async with greeting(server_context(folder, server)) as stream:
        try:
            return (await (await start_tls(stream, access.tls, name)).receive()).decode()
        except ForwardError as error:
            return str(error)


@pytest.mark.parametrize(
    "given",
    [
        {"name": "one.test."},
        {"ca": WEAK_ROOT.pem + ROOT.pem},
        {"ca": BROKEN + ROOT.key_pem() + ROOT.pem + BROKEN},
        {"ca": ROOT.pem + b"\0"},
        {"ca": b"friendlyName: caf\xe9\n" + ROOT.pem, "key": b"friendlyName: caf\xe9\n" + CLIENT.key_pem()},
        {"ca": ROOT.pem.replace(b"\n", b"\r\r\n"), "pem": CLIENT.pem.replace(b"\n", b"\n\n")},
        {"key": CLIENT.key_pem().replace(b"\n", b"\n\n")},
        {"key": CLIENT.key_pem().replace(b"PRIVATE", b"RSA PRIVATE")},
        {"key": CLIENT.key_pem(PrivateFormat.TraditionalOpenSSL).replace(b"EC PRIVATE", b"PRIVATE")},
        {"client": [RSA_CLIENT], "key": RSA_CLIENT.key_pem(PrivateFormat.TraditionalOpenSSL)},
        {"pem": CLIENT.key_pem() + CLIENT.pem, "key": CLIENT.pem + CLIENT.key_pem()},
    ],
)
async def test_what_kubectl_takes_works(tmp_path, given):
    assert "'alice'" in await log_in(tmp_path, **given)


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ({"server": [issue("one.test", ROOT, rsa_bits=1024)]}, "the server's own certificate has a key that"),
        ({"server": [issue("one.test", WEAK_ROOT)], "ca": WEAK_ROOT.pem}, "'old-ca' has a key of 1024 bits"),
        ({"server": [issue("one.test", WEAK_MIDDLE), WEAK_MIDDLE]}, "an authority above the server's"),
        ({"server": [issue("one.test", ROOT, FOR_CLIENTS)]}, "not meant for a server, by the nsCertType"),
        ({"ca": issue("root-ca").pem}, "another authority of the same name"),
        ({"client": [issue("alice", ROOT, rsa_bits=1024)]}, "the client certificate has a key that"),
        ({"client": [issue("alice", WEAK_MIDDLE), WEAK_MIDDLE]}, "'middle-ca' has a key of 1024 bits"),
        ({"client": [issue("alice", WEAK_ROOT)], "ca": ROOT.pem + WEAK_ROOT.pem}, "above the client"),
        ({"ca": ROOT.pem + WEAK_ROOT.pem[:200]}, "is cut off"),
        ({"pem": CLIENT.pem + ROOT.pem[:200]}, "is cut off"),
    ],
)
async def test_a_refusal_names_the_certificate_at_fault(tmp_path, given, fault):
    assert fault in await log_in(tmp_path, **given)


@given(st.lists(st.sampled_from([*CLIENT.pem.decode().splitlines(), "é", "="]) | st.text()).map("\n".join))
def test_any_text_gives_a_context_or_a_config_error(text):
    for certificates in (Certificates(text), Certificates(None, False, text, text)):
        with suppress(ConfigError):
            assert isinstance(certificates.context(), ssl.SSLContext)


@pytest.mark.parametrize("has_keychain", [False, True])
async def test_a_session_is_resumed_unless_the_keychain_needs_the_chain(tmp_path, monkeypatch, has_keychain):
    def verify_as_macos_does(_context, chain, server_hostname):
        if not chain:
            raise ssl.SSLError("One or more parameters passed to a function were not valid.")

    monkeypatch.setattr(import_module("truststore._api"), "_verify_peercerts_impl", verify_as_macos_does)
    monkeypatch.setattr("forward.net.tls_context.HAS_KEYCHAIN", has_keychain)
    (tmp_path / "ca").write_bytes(ROOT.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca"))
    ours, theirs, session = client_context(), server_context(tmp_path, [SERVER]), None
    for _ in range(2):
        async with greeting(theirs) as stream:
            secured = await start_tls(stream, ours, "one.test", session)
            assert await secured.receive() == b"None"
            session = secured.session
    assert secured.is_resumed != has_keychain
