"""Reads the official client's `Configuration` or `ApiClient`, by its attributes, with no import of it."""

import base64
import inspect
import math
import os
import ssl
import sys
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

from forward.credentials.entry import Entry, Files, Selection
from forward.credentials.flags import apply_flags
from forward.model.errors import ConfigError, CredentialsError, printable
from forward.model.spec import ClusterSpec
from forward.net.proxy_env import listed

HOOK_INTERVAL = 10
"""Seconds between calls of the refresh hook, which near a token's expiry runs the exec plugin every time."""

_WHERE = "the client's configuration"


class OfficialClient:
    def __init__(self, spec: ClusterSpec) -> None:
        self.files = Files()
        self._spec = spec
        self._key: str | None = None
        self._ask_at = -math.inf

    def select(self, rejected: bool = False) -> Selection:
        client: Any = self._spec.configuration
        config = getattr(client, "configuration", client)
        if not hasattr(config, "get_api_key_with_prefix"):
            raise ConfigError("configuration takes a kubernetes.client.Configuration or ApiClient")
        if self._spec.kubeconfig is not None or self._spec.context:
            raise ConfigError("give either a configuration, or a kubeconfig and context")
        headers = [
            (name, str(value))
            for name, value in getattr(client, "default_headers", {}).items()
            if name.lower() == "authorization" or name.lower().startswith("impersonate-")
        ]
        if key := self._authorization(config, rejected):
            headers = [("Authorization", key), *(h for h in headers if h[0].lower() != "authorization")]
        if config.host in ("", "http://localhost") and not self._spec.server:
            raise ConfigError(f"{_WHERE} has no host; load it first, as with kubernetes.config.load_config")
        user = {"client-certificate": config.cert_file, "client-key": config.key_file or config.cert_file}
        selection = Selection(
            Entry(self._cluster(config), _WHERE), Entry(user, _WHERE), "default", headers=tuple(headers)
        )
        return apply_flags(selection, self._spec)

    def pin(self) -> None:
        """A configuration is the caller's own to change."""

    def _authorization(self, config: Any, rejected: bool) -> str | None:
        if inspect.iscoroutinefunction(config.get_api_key_with_prefix):
            raise ConfigError(
                "configuration takes the blocking client's Configuration, not the asyncio one's"
            )
        if rejected or config.refresh_api_key_hook is None or time.monotonic() >= self._ask_at:
            try:
                self._key = _api_key(config)
            except Exception as error:
                raise CredentialsError(
                    f"the refresh hook of {_WHERE} failed: {printable(str(error))}"
                ) from error
            self._ask_at = time.monotonic() + HOOK_INTERVAL
        if not self._key and config.username:
            return str(config.get_basic_auth_token())
        return self._key and self._key.strip()  # its loader keeps a token file's last line break

    def _cluster(self, config: Any) -> dict[str, Any]:
        expected = config.assert_hostname if isinstance(config.assert_hostname, str) else None
        cluster = {
            "server": config.host,
            "tls-server-name": config.tls_server_name or expected,
            "proxy-url": _proxy_url(config),
        }
        if not config.verify_ssl:
            return cluster | {"insecure-skip-tls-verify": True}
        data = getattr(config, "ca_cert_data", None)
        if isinstance(data, bytes) and b"-----BEGIN" not in data:
            data = ssl.DER_cert_to_PEM_cert(data)
        if not data:
            return cluster | {"certificate-authority": config.ssl_ca_cert}
        data = data.decode() if isinstance(data, bytes) else data
        more = self.files.read(config.ssl_ca_cert) if config.ssl_ca_cert else ""
        return cluster | {"certificate-authority-data": f"{data}\n{more}"}


def _api_key(config: Any) -> str | None:
    """Runs the refresh hook. Release 36 renamed the key, and took the old name for an alias."""
    get: Callable[..., str | None] = config.get_api_key_with_prefix
    if "alias" not in inspect.signature(get).parameters:
        return get("authorization")
    if "authorization" in config.api_key_prefix and "BearerToken" not in config.api_key:
        return get("authorization", alias="BearerToken")  # 36 finds no prefix under an alias
    return get("BearerToken", alias="authorization")


def _proxy_url(config: Any) -> str | None:
    """Only a proxy that was set on purpose: the client reads the environment by other rules than kubectl."""
    if not config.proxy or _is_proxy_from_environment(config):
        return None
    server = urlsplit(config.host)
    port = server.port or (443 if server.scheme == "https" else 80)
    if config.no_proxy and listed(server.hostname or "", port, config.no_proxy):
        return None
    url = str(config.proxy)
    for name, value in (config.proxy_headers or {}).items():
        if name.lower() == "proxy-authorization" and value.startswith("Basic "):
            login = quote(base64.b64decode(value.removeprefix("Basic ")), safe=":")
            return url.replace("://", f"://{login}@", 1)
    return url


def _is_proxy_from_environment(config: Any) -> bool:
    """The client has read the environment since release 34, and has noted when it did since 37."""
    if getattr(sys.modules.get("kubernetes"), "__version__", "").startswith(("34.", "35.", "36.")):
        names = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy")
        return config.proxy in map(os.environ.get, names)
    return getattr(config, "_proxy_from_env", False)
