"""Loads the kubeconfig of a tenant, which is a cluster found through `clusterSecrets`. This blocks.

That kubeconfig is untrusted: it may name an HTTPS server and inline credentials, and nothing else.
"""

from collections.abc import Mapping
from typing import NamedTuple

from forward.credentials.access import Access
from forward.credentials.command import Commands
from forward.credentials.loader import Loader
from forward.credentials.rotation import Gone, LastGood
from forward.model.errors import ConfigError, ForwardError, copy_error
from forward.model.secrets import ClusterSecret
from forward.model.spec import ClusterSpec

_CURE = "a kubeconfig from clusterSecrets needs an https:// server, and its token or certificates inline"


class TenantAccess(NamedTuple):
    access: Access
    loss: ForwardError | None
    """Set if the Secret has gone since `access` was read from it."""


class TenantLoader:
    def __init__(self, secret: ClusterSecret) -> None:
        self.rotations = 0
        self._secret = secret
        self._kubeconfig = LastGood[Access](f"kubeconfig from {secret}")
        self._text: str | None = None
        self._result: Access | ConfigError | None = None

    def load(self, content: Mapping[str, str] | ForwardError) -> TenantAccess:
        before = self._kubeconfig.value
        access = self._kubeconfig.update(lambda: self._read(kubeconfig_text(self._secret, content)))
        self.rotations += before is not None and access is not before
        return TenantAccess(access, self._kubeconfig.loss)

    def _read(self, text: str) -> Access:
        """Parse the kubeconfig. The result or error is cached, so unchanged text is not parsed again."""
        if text != self._text:
            try:
                self._result = read_kubeconfig(self._secret, text)[1]
            except ConfigError as error:
                self._result = copy_error(error)
            self._text = text
        if isinstance(self._result, ConfigError):
            raise copy_error(self._result)
        assert self._result
        return self._result


def kubeconfig_text(secret: ClusterSecret, content: Mapping[str, str] | ForwardError) -> str:
    if isinstance(content, ForwardError):
        raise copy_error(content)
    if secret.key not in content:
        raise Gone(f"{secret} has no key {secret.key}", cure="add it, or set clusterSecrets.key")
    return content[secret.key]


def read_kubeconfig(secret: ClusterSecret, text: str) -> tuple[ClusterSpec, Access]:
    """Parse the kubeconfig. Raises `ConfigError` if it uses anything that tenants may not."""
    # Imported late, because a pod that uses only its service account needs no YAML parser.
    from forward.text.yaml import load_like_kubectl

    document = load_like_kubectl(text, str(secret))
    if not (document and isinstance(document, Mapping)):
        raise ConfigError(f"{secret} holds no kubeconfig under the key {secret.key}")
    spec = ClusterSpec(document, trusted=False)
    try:
        access = Loader(spec).load(Commands(), rejected=False)
    except ForwardError as error:
        raise ConfigError(f"{secret}: {error.fact}", cure=error.cure and _CURE) from None
    # An http:// server or a proxy would make us send plain HTTP to an address that the tenant chose, such as
    # this pod's loopback or the cloud's metadata service. An error message could then quote the answer.
    if access.tls is None:
        raise ConfigError(f"{secret}: its server is not an https:// URL", cure=_CURE)
    if access.proxy_url:
        raise ConfigError(f"{secret}: it may not name a proxy", cure="drop proxy-url, and set HTTPS_PROXY")
    return spec, access
