"""The gateway as a forwarder: its settings, and which protocol a client speaks."""

import os
from dataclasses import replace
from typing import Any

import trio

from forward.forwarders.context import Context
from forward.forwarders.gateway.policy import Policy
from forward.forwarders.gateway.router import GatewayRouter
from forward.forwarders.gateway.socks import serve_socks
from forward.forwarders.gateway.token import Token
from forward.forwarders.http.forwarder import HttpServer
from forward.forwarders.http.handler import DRAINING_TICKS, FIRST_REQUEST_TICKS
from forward.forwarders.needs import Needs
from forward.forwarders.registry import read_options
from forward.model.errors import ConfigError
from forward.model.spec import ForwardSpec
from forward.net.stream import Stream
from forward.wire import socks

_DEFAULTS = {
    "allowNamespaces": None,
    "allowClusters": None,
    "allowNodes": False,
    "tokenFile": None,
    "transport": None,
    "accessLog": False,
}


class GatewayForwarder(HttpServer):
    def __init__(self, spec: ForwardSpec) -> None:
        options = _read_options(spec)
        self._policy = Policy.from_options(options)
        path = _token_path(spec, options["tokenFile"])
        self._token = Token(spec.folder / os.path.expanduser(path)) if path else None
        router = GatewayRouter(self._policy, self._token, spec)
        super().__init__(router, log_access=options["accessLog"])

    @staticmethod
    def needs(spec: ForwardSpec) -> Needs:
        options = _read_options(spec)
        needs = Policy.from_options(options).needs()
        path = _token_path(spec, options["tokenFile"])
        return replace(needs, files=[path] if path else [], takes_target=False)

    async def handle(self, client: trio.abc.HalfCloseableStream, context: Context) -> None:
        assert isinstance(client, Stream)
        if not (start := await _peek(client, context)):
            return
        if self._token:
            await self._token.refresh()
        if start[0] == socks.VERSION:
            await serve_socks(client, context, self._policy, self._token, log_access=self._log_access)
        else:
            await super().handle(client, context)

    def tick(self) -> None:
        super().tick()
        if self._token:
            self._token.refresh_soon()


def _read_options(spec: ForwardSpec) -> dict[str, Any]:
    lists_no_clusters = spec.options.get("allowClusters") is None
    return read_options(spec, _DEFAULTS | {"allowDefaultCluster": lists_no_clusters})


def _token_path(spec: ForwardSpec, path: object) -> str | None:
    if path is None:
        if not (spec.listen.is_local or (spec.tls and spec.tls.client_ca_file)):
            raise ConfigError(
                f"a gateway on {spec.listen} would lend your credentials to anyone who can reach it",
                cure="give it --token-file or tokenFile, or --tls-client-ca or tls.clientCaFile, or listen"
                " on loopback",
            )
        return None
    if not isinstance(path, str) or not path:
        raise ConfigError(f"the token file is given by its path, not as {path!r}")
    return path


async def _peek(client: Stream, context: Context) -> bytes:
    """Return the client's first bytes without consuming them, or `b""` if it closes or stays silent."""
    for waited in range(FIRST_REQUEST_TICKS):
        if context.draining and waited >= DRAINING_TICKS:
            break
        with trio.move_on_after(1):
            client.unread(start := await client.receive())
            return start
    return b""
