"""Turns a `ClusterSpec` into an `Access`, redoing only what has changed.

Loading blocks, and only one thread at a time may load.
"""

import logging
import math
import ssl
import time
from dataclasses import replace

from forward.credentials.access import Access
from forward.credentials.auth_provider import AuthProvider
from forward.credentials.certificates import Certificates
from forward.credentials.command import Commands
from forward.credentials.exec_plugin import ExecPlugin, Issued
from forward.credentials.kubeconfig import Kubeconfig, own_node
from forward.credentials.official import OfficialClient
from forward.credentials.profile import Profile, bearer, read_profile
from forward.model.errors import CredentialsError, ForwardError
from forward.model.spec import ClusterSpec

log = logging.getLogger(__name__)

# Renew a token this many seconds before it expires. `cache.py` reuses a loaded token for one second without
# checking, so with less margin it could send an expired one.
_EXPIRY_MARGIN = 2
# A token that is already expired when issued probably means that our clock is wrong. A new token would look
# expired too, so we use the token for this many seconds before asking again.
_EXPIRED_ON_ARRIVAL = 10


class Loader:
    def __init__(self, spec: ClusterSpec) -> None:
        self.rotations = 0
        self.node: str | None = None
        self._source = Kubeconfig(spec) if spec.configuration is None else OfficialClient(spec)
        self._profile: Profile | None = None
        self._problem: str | None = None
        self._loaded: tuple[Profile, Access] | None = None
        self._failed: Profile | None = None
        self._issued = Issued()
        self._renew_at = -math.inf
        self._contexts: dict[Certificates, ssl.SSLContext] = {}

    @property
    def is_login_due(self) -> bool:
        return bool(self._profile and self._profile.issuer) and time.time() >= self._renew_at

    def load(self, commands: Commands, rejected: bool) -> Access:
        if rejected:
            self._renew_at = -math.inf
            self._loaded = None
        profile = self._read(rejected)
        try:
            access = self._access(profile, commands)
        except ForwardError as error:
            # A half-written kubeconfig can end inside a plugin's arguments and still parse. The plugin then
            # fails, so we keep the previous credentials.
            old, access = self._loaded or (profile, profile.access)
            if old.issuer == profile.issuer or access.server != profile.access.server or commands.stopped:
                raise
            if profile != self._failed:
                log.warning("keeping the last good credentials: %s", error)
            self._failed = profile
        else:
            self._loaded, self._failed = (profile, access), None
        return access

    def load_without_login(self) -> Access:
        """Return the server's address and TLS settings, without running a login plugin."""
        profile = self._read(False)
        return replace(profile.access, tls=self._tls(profile.certificates) if profile.certificates else None)

    def _access(self, profile: Profile, commands: Commands) -> Access:
        access, certificates = profile.access, profile.certificates
        if certificates is None:
            return replace(access)
        if profile.issuer:
            issued = self._issue(profile.issuer, commands)
            if issued.token:
                access = replace(access, headers=(bearer(issued.token), *access.headers))
            if issued.certificate:
                certificates = replace(certificates, certificate=issued.certificate, key=issued.key)
        try:
            tls = self._tls(certificates)
        except ForwardError as error:
            self._renew_at = -math.inf
            raise CredentialsError(f"{profile.issuer}: {error}") from None
        self._contexts = {key: self._contexts[key] for key in (profile.certificates, certificates) if key}
        return replace(access, tls=tls, certificates=certificates)

    def _read(self, rejected: bool) -> Profile:
        """Read the files. If they are invalid, as when half written, return the last valid profile."""
        try:
            profile = read_profile(self._source.select(rejected), self._source.files)
            if profile.certificates:
                self._tls(profile.certificates)
        except ForwardError as error:
            if self._profile is None:
                raise
            if str(error) != self._problem:
                self._problem = str(error)
                log.warning("keeping the last good credentials: %s", error)
            return self._profile
        old = self._profile
        if old and (old.issuer, old.access.host, old.access.port) != (
            profile.issuer,
            profile.access.host,
            profile.access.port,
        ):
            self._renew_at = -math.inf
        elif old:
            # The old issuer may hold a newer refresh token than the file.
            profile = profile._replace(issuer=old.issuer)
        self._source.pin()
        if not old or old.access.server != profile.access.server:
            self.node = own_node(profile.access.host, profile.access.port)
        if old and old != profile:
            self.rotations += 1
        self._profile, self._problem = profile, None
        return profile

    def _issue(self, issuer: ExecPlugin | AuthProvider, commands: Commands) -> Issued:
        if time.time() >= self._renew_at:
            self._issued = issuer.issue(commands)
            now, expiry = time.time(), self._issued.expiry
            self._renew_at = expiry - _EXPIRY_MARGIN if expiry > now else now + _EXPIRED_ON_ARRIVAL
        return self._issued

    def _tls(self, certificates: Certificates) -> ssl.SSLContext:
        if certificates not in self._contexts:
            self._contexts[certificates] = certificates.context()
        return self._contexts[certificates]
