"""Interprets a kubeconfig's cluster and user: the address, certificates, headers and login plugin."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from forward.credentials.access import Access
from forward.credentials.auth_provider import AuthProvider
from forward.credentials.certificates import Certificates
from forward.credentials.entry import Entry, Files, Selection
from forward.credentials.exec_plugin import ExecPlugin
from forward.model.errors import ConfigError, CredentialsError
from forward.model.target import encode_path
from forward.net.proxy_env import Proxy, ascii_host

_CA = ("certificate-authority", "certificate-authority-data")
_CERTIFICATE = ("client-certificate", "client-certificate-data")


class Profile(NamedTuple):
    access: Access
    """An incomplete `Access`. `Loader` adds `tls`, and the token or certificate from `issuer`."""
    certificates: Certificates | None = None
    """None for an http:// server."""
    issuer: ExecPlugin | AuthProvider | None = None


def read_profile(selection: Selection, files: Files) -> Profile:
    cluster, user = selection.cluster, selection.user
    secure, host, port, prefix = _parse_server(cluster, user)
    if proxy_url := cluster.text("proxy-url"):
        Proxy.parse(proxy_url, f"{cluster.where}: proxy-url")
    headers = list(_impersonation(user))
    certificates = issuer = None
    if secure:  # credentials never travel in the clear
        certificates = _certificates(cluster, user, files)
        login = _login(user, files)
        headers = login + headers
        issuer = _issuer(cluster, user, certificates, bool(login))
    taken = {name.lower() for name, _ in headers}
    headers += [(name, value) for name, value in selection.headers if name.lower() not in taken]
    access = Access(
        host=host,
        port=port,
        prefix=prefix,
        tls=None,
        server_name=cluster.text("tls-server-name") or None,
        proxy_url=proxy_url or None,
        headers=tuple(_encode(user, name, value) for name, value in headers),
        namespace=selection.namespace,
        context=selection.context,
    )
    return Profile(access, certificates, issuer)


def bearer(token: str) -> tuple[bytes, bytes]:
    """The header for a token that a plugin has issued."""
    if not re.fullmatch(r"[ -~]+", token := token.strip()):
        raise CredentialsError("the token that was issued is not one line of ASCII; check the plugin")
    return b"Authorization", f"Bearer {token}".encode()


def _parse_server(cluster: Entry, user: Entry) -> tuple[bool, str, int, str]:
    url = cluster.text("server").strip()
    if "://" not in url:
        secure = cluster.has(*_CA) or cluster.flag("insecure-skip-tls-verify") or user.has(*_CERTIFICATE)
        url = f"https://{url}" if secure else f"http://{url}"
    with suppress(ValueError):
        parts = urlsplit(url)
        host = ascii_host(parts.hostname or "")
        if parts.scheme in ("http", "https") and re.fullmatch(r"[\w.:%-]+", host, re.ASCII):
            secure = parts.scheme == "https"
            prefix = encode_path(parts.path).rstrip("/")
            return secure, host, parts.port or (443 if secure else 80), prefix
    raise cluster.error("the server is not a URL like https://HOST:6443")


def _certificates(cluster: Entry, user: Entry, files: Files) -> Certificates:
    insecure = cluster.flag("insecure-skip-tls-verify")
    if insecure and cluster.has(*_CA):
        raise cluster.error("a certificate authority and insecure-skip-tls-verify are both set; remove one")
    certificates = Certificates(cluster.pem("certificate-authority", files), verify=not insecure)
    if not user.has(*_CERTIFICATE):
        return certificates
    certificate, key = user.pem("client-certificate", files), user.pem("client-key", files)
    if not key:
        raise user.error("a client certificate needs its key; add client-key or client-key-data")
    return replace(certificates, certificate=certificate, key=key)


def _login(user: Entry, files: Files) -> list[tuple[str, str]]:
    token = user.text("token").strip()
    if user.has("tokenFile"):
        if user.path("tokenFile") in files.seen:
            token = ""  # the inline token is used only until the file first appears
        try:
            token = user.read("tokenFile", files).strip() or token
        except ConfigError:
            if not token:
                raise
        if not token:
            raise user.error(f"tokenFile: {user.path('tokenFile')} is empty")
    if token and user.has("username"):
        raise user.error("a token and a username are both set; remove one")
    if user.has("username"):
        pair = f"{user.text('username')}:{user.text('password')}".encode(errors="surrogateescape")
        return [("Authorization", f"Basic {base64.b64encode(pair).decode()}")]
    return [("Authorization", f"Bearer {token}")] if token else []


def _issuer(
    cluster: Entry, user: Entry, certificates: Certificates, has_login: bool
) -> ExecPlugin | AuthProvider | None:
    if user.has("exec") and user.has("auth-provider"):
        raise user.error("exec and auth-provider are both set; remove one")
    if user.has("exec") and not has_login and not certificates.certificate:
        return ExecPlugin.parse(user.child("exec"), cluster, certificates.ca)
    if user.has("auth-provider") and not has_login:
        return AuthProvider.parse(user.child("auth-provider"))
    return None


def _impersonation(user: Entry) -> Iterator[tuple[str, str]]:
    groups, extra = user.texts("as-groups"), user.child("as-user-extra")
    if not user.has("as"):
        if groups or extra.values or user.has("as-uid"):
            raise user.error("to impersonate a group, UID or extra field, name a user too, with `as` or --as")
        return
    if not user.text("as").strip():  # the apiserver would take an empty header for none
        raise user.error("the user to impersonate is blank")
    yield "Impersonate-User", user.text("as")
    if user.has("as-uid"):
        yield "Impersonate-Uid", user.text("as-uid")
    for group in groups:
        yield "Impersonate-Group", group
    for key in extra.values:
        for value in extra.texts(key):
            yield f"Impersonate-Extra-{quote(str(key), safe='')}", value


def _encode(user: Entry, name: str, value: str) -> tuple[bytes, bytes]:
    if not value.isprintable():
        raise user.error(f"the value for {name} holds a line break or a control character; remove it")
    return name.encode(), value.strip().encode()
