"""Reads a `Configuration` or `ApiClient` of `kubernetes` or `kubernetes_asyncio`, importing neither."""

import base64
import inspect
import math
import os
import ssl
import sys
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import quote, urlsplit

from forward.credentials.entry import Entry, Files, Selection
from forward.credentials.flags import apply_flags
from forward.model.errors import ConfigError, CredentialsError, printable
from forward.model.spec import ClusterSpec
from forward.net.proxy_env import listed

HOOK_INTERVAL = 10
"""The seconds between calls of the client's refresh hook.

Near a token's expiry, every call of the hook runs the exec plugin, so it must not be called too often.
"""

_WHERE = "the client's configuration"


# _HOOK_SECONDS is how long we wait for an asyncio client's refresh hook if we have no usable token.
# _REFRESH_SECONDS is how long we wait for the hook if our current token still works.
_HOOK_SECONDS, _REFRESH_SECONDS = 30, 0.5


@dataclass(frozen=True, repr=False)
class AsyncClient:
    """An asyncio client or its configuration, whose refresh hook must run in its owner's event loop."""

    client: object
    submit: Callable[[Coroutine[Any, Any, Any]], Future[Any]]


def is_async(client: object) -> bool:
    config = getattr(client, "configuration", client)
    return inspect.iscoroutinefunction(getattr(config, "get_api_key_with_prefix", None))


class OfficialClient:
    def __init__(self, spec: ClusterSpec) -> None:
        self.files = Files()
        self._spec = spec
        self._key: str | None = None
        self._ask_at = -math.inf
        self._asking: Future[str | None] | None = None

    def select(self, rejected: bool = False) -> Selection:
        client: Any = self._spec.configuration
        if isinstance(client, AsyncClient):
            client = client.client
        elif is_async(client):
            raise ConfigError("the configuration of an asyncio client works only with forward.aio.connect")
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
            raise ConfigError(
                f"{_WHERE} has no host", cure="load it first, as with kubernetes.config.load_config"
            )
        user = {"client-certificate": config.cert_file, "client-key": config.key_file or config.cert_file}
        selection = Selection(
            Entry(self._cluster(config), _WHERE), Entry(user, _WHERE), "default", headers=tuple(headers)
        )
        return apply_flags(selection, self._spec)

    def pin(self) -> None:
        """Do nothing. Unlike `Kubeconfig.pin`, this lets the caller point the configuration elsewhere."""

    def _authorization(self, config: Any, rejected: bool) -> str | None:
        if rejected or config.refresh_api_key_hook is None or time.monotonic() >= self._ask_at:
            try:
                self._key = self._ask_for_key(config, rejected)
            except Exception as error:
                raise CredentialsError(
                    f"the refresh hook of {_WHERE} failed: {printable(str(error))}"
                ) from error
            self._ask_at = time.monotonic() + (0 if self._asking else HOOK_INTERVAL)
        if not self._key and config.username:
            return str(config.get_basic_auth_token())
        return self._key and self._key.strip()  # the client keeps a token file's final line break

    def _ask_for_key(self, config: Any, rejected: bool) -> str | None:
        if not isinstance(client := self._spec.configuration, AsyncClient):
            return cast(str | None, _api_key(config))
        if config.refresh_api_key_hook is None:
            return _result_at_once(_api_key(config))
        # The caller's event loop may be blocked in a call that is waiting for us, and then cannot run the
        # hook. So while we have a working key, we wait only briefly.
        is_needed = rejected or self._key is None
        if is_new := self._asking is None:
            self._asking = client.submit(_api_key(config))
        assert self._asking
        if wait([self._asking], _HOOK_SECONDS if is_needed else _REFRESH_SECONDS * is_new).done:
            answer, self._asking = self._asking, None
            return answer.result()
        if is_needed:
            raise TimeoutError(f"it gave no answer within {_HOOK_SECONDS} s")
        return self._key

    def _cluster(self, config: Any) -> dict[str, Any]:
        expected = config.assert_hostname if isinstance(config.assert_hostname, str) else None
        cluster = {
            "server": config.host,
            "tls-server-name": getattr(config, "tls_server_name", None) or expected,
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


def _result_at_once(coroutine: Coroutine[Any, Any, str | None]) -> str | None:
    """Run a coroutine without an event loop and return its result. Raises `RuntimeError` if it suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return cast(str | None, stop.value)
    raise RuntimeError("get_api_key_with_prefix waits for something other than the hook")


def _api_key(config: Any) -> Any:
    """Get the token from `config`, which runs its refresh hook. The result is a coroutine under asyncio.

    Release 36 of `kubernetes` renamed the token's entry from `authorization` to `BearerToken`.
    """
    get = config.get_api_key_with_prefix
    if "alias" not in inspect.signature(get).parameters:
        return get("authorization")
    if "authorization" in config.api_key_prefix and "BearerToken" not in config.api_key:
        # Release 36 looks up the prefix, such as "Bearer", only under the first name and not the alias.
        return get("authorization", alias="BearerToken")
    return get("BearerToken", alias="authorization")


def _proxy_url(config: Any) -> str | None:
    """Return the proxy URL that the caller set, or None if there is none for this server.

    A proxy that the client took from environment variables is ignored, because we read those variables
    ourselves, by kubectl's rules.
    """
    if not config.proxy or _is_proxy_from_environment(config):
        return None
    server = urlsplit(config.host)
    port = server.port or (443 if server.scheme == "https" else 80)
    if getattr(config, "no_proxy", None) and listed(server.hostname or "", port, config.no_proxy):
        return None
    url = str(config.proxy)
    for name, value in (config.proxy_headers or {}).items():
        if name.lower() == "proxy-authorization" and value.startswith("Basic "):
            login = quote(base64.b64decode(value.removeprefix("Basic ")), safe=":")
            return url.replace("://", f"://{login}@", 1)
    return url


def _is_proxy_from_environment(config: Any) -> bool:
    """Whether the client took `config.proxy` from an environment variable.

    `kubernetes` does that from release 34 on, but records the fact only from release 37. For the releases in
    between, we compare the values.
    """
    if getattr(sys.modules.get("kubernetes"), "__version__", "").startswith(("34.", "35.", "36.")):
        names = ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy")
        return config.proxy in map(os.environ.get, names)
    return getattr(config, "_proxy_from_env", False)
