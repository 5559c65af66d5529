"""The library under trio: `connect()`, and what it yields."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import trio

from forward.dial.dialers import Dialers, open_dialers
from forward.engine import Engine, open_engine
from forward.spec import ClusterSpec, ForwardSpec, Listen, Shutdown, Timeouts
from forward.target import Target, join_host_port


@dataclass(frozen=True)
class LocalPort:
    """Where a forward listens."""

    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://{join_host_port(self.host, self.port)}"


class Cluster:
    """One cluster, for as long as its `connect()` block lasts."""

    def __init__(self, dialers: Dialers, engine: Engine) -> None:
        self._dialers, self._engine = dialers, engine
        self._numbers = count(1)

    async def open_stream(
        self, target: Target, *, timeout: float = Timeouts.connect
    ) -> trio.abc.HalfCloseableStream:
        """Connect to one of the target's pods, waiting up to `timeout` for a ready one.

        Port-forward does not announce a connection, so a closed port raises `Refused` on first use.
        """
        await trio.lowlevel.checkpoint()
        return await self._dialers.get(target).open_stream(Timeouts(connect=timeout))

    def forward_tcp(
        self, target: Target, *, port: int = 0, host: str = "127.0.0.1", timeout: float = Timeouts.connect
    ) -> AbstractAsyncContextManager[LocalPort]:
        """Listen on a local port, by default a free one. The block is entered once the port works."""
        return self._forward("tcp", target, Listen(port, (host,)), timeout)

    def forward_http(
        self, target: Target, *, port: int = 0, host: str = "127.0.0.1", timeout: float = Timeouts.connect
    ) -> AbstractAsyncContextManager[LocalPort]:
        """As `forward_tcp`, but it is requests that are spread over the pods."""
        return self._forward("http", target, Listen(port, (host,)), timeout)

    @asynccontextmanager
    async def _forward(
        self, protocol: str, target: Target, listen: Listen, timeout: float
    ) -> AsyncIterator[LocalPort]:
        name = f"{target} #{next(self._numbers)}"
        spec = ForwardSpec(
            name, listen=listen, protocol=protocol, target=target, timeouts=Timeouts(connect=timeout)
        )
        forward = await self._engine.add(spec)
        try:
            await self._dialers.get(target).wait_ready(timeout, http=protocol == "http")
            yield LocalPort(forward.listener.hosts[0], forward.listener.port)
            self._engine.remove(name, Shutdown.drain).cut_connected()
            await forward.ended.wait()
        finally:
            if name in self._engine.forwards:
                self._engine.remove(name, 0)
            forward.stop(0)


def connect(
    *,
    kubeconfig: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    context: str | None = None,
    namespace: str | None = None,
    configuration: object | None = None,
    trusted: bool | None = None,
) -> AbstractAsyncContextManager[Cluster]:
    """Load a cluster's credentials. Every watch, tunnel and listener ends with the block.

    `kubeconfig` is a path or a parsed file; by default kubectl's, else the pod's service account.
    `configuration` is the official client's `Configuration` or `ApiClient`. A parsed file may not run a
    command or read a local file unless it is `trusted`.
    """
    parsed = isinstance(kubeconfig, Mapping)
    source = os.fspath(kubeconfig) if isinstance(kubeconfig, os.PathLike) else kubeconfig
    trusted = not parsed if trusted is None else trusted
    return open_cluster(ClusterSpec(source, context, configuration, trusted, namespace))


@asynccontextmanager
async def open_cluster(spec: ClusterSpec) -> AsyncIterator[Cluster]:
    async with open_dialers(spec) as dialers, open_engine(lambda _name: dialers) as engine:
        await dialers.api.credentials.current()
        yield Cluster(dialers, engine)
