"""The library under trio: `connect()`, and what it yields."""

import os
import sys
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import count
from typing import Any, Unpack

import trio

from forward.calls import exchange
from forward.calls.call import Call, Content, Options, prepare
from forward.calls.exchange import StreamResponse
from forward.calls.lifetime import DEFAULT_TIMEOUT, Lifetime, check_target, open_lifetime, seconds
from forward.calls.response import Response
from forward.engine import Engine, open_engine
from forward.http.messages import MAX_SIZE
from forward.library.child.parent import serve_in_child
from forward.library.exposed import ExposedService, expose
from forward.library.local_port import LocalPort, serve_here
from forward.library.resource import Resource
from forward.model.arguments import check_text, check_type
from forward.model.dns import CLUSTER_DOMAIN
from forward.model.errors import ConfigError
from forward.model.spec import RELAY_IMAGE, ClusterSpec, ForwardSpec, Listen, Timeouts
from forward.model.target import Target, like_kubectl

Kubeconfig = str | os.PathLike[str] | Mapping[str, Any] | None

# How long leaving the block waits for a thread that is still loading credentials to stop.
_THREAD_SECONDS = 5


class Cluster:
    """One cluster, for as long as its `connect()` block lasts. Any number of tasks may share it."""

    def __init__(self, engine: Engine, lifetime: Lifetime) -> None:
        self._engine, self._lifetime = engine, lifetime
        self._numbers = count(1)

    async def request(
        self,
        method: str,
        target: Target,
        path: str = "/",
        *,
        content: Content = None,
        max_size: int = MAX_SIZE,
        **options: Unpack[Options],
    ) -> Response:
        """Send a request and read all of the response, whatever its status.

        `timeout`, by default 30 s, is for the whole exchange. A body of more than `max_size` bytes raises
        `ResponseError`.
        """
        call = prepare(method, target, path, content, **options)
        return await exchange.request(self._lifetime, call, content, max_size)

    def stream(
        self,
        method: str,
        target: Target,
        path: str = "/",
        *,
        content: Content = None,
        **options: Unpack[Options],
    ) -> AbstractAsyncContextManager[StreamResponse]:
        """Like `request`, but the body is read as it arrives, and `timeout` applies to each wait.

        Once the response's headers have arrived, `body_timeout` applies instead, if it is given. Pass
        `body_timeout=None` to follow a log or an event stream that may be silent for a long time.
        """
        return stream_call(self, prepare(method, target, path, content, **options), content)

    def api(
        self,
        resource: str,
        *,
        namespace: str | None = None,
        all_namespaces: bool = False,
        api_version: str | Sequence[str] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Resource:
        """Return the API of one resource, named by plural, kind, short name or `plural.group`.

        The namespace defaults to that of the kubeconfig's context. If `api_version` lists several versions,
        the first that the cluster serves is used. Without `api_version`, the cluster's preferred version is
        used. `timeout` applies to each call.
        """
        return Resource(self._lifetime, resource, namespace, all_namespaces, api_version, timeout)

    async def open_stream(
        self, target: Target, *, timeout: float | None = DEFAULT_TIMEOUT
    ) -> trio.abc.HalfCloseableStream:
        """Connect to one of the target's pods, waiting up to `timeout` seconds for a pod to be ready.

        Port-forward does not report whether the pod accepted the connection. So if the pod's port is closed,
        `Refused` is raised when the stream is first used, and not by this call.
        """
        check_target(target)
        with self._lifetime.scope():
            await trio.lowlevel.checkpoint()
            stream = await self._lifetime.dialer(target).open_stream(Timeouts(connect=seconds(timeout)))
        self._lifetime.own(stream)
        return stream

    def forward_tcp(
        self,
        target: Target,
        *,
        port: int = 0,
        host: str = "127.0.0.1",
        timeout: float | None = DEFAULT_TIMEOUT,
        process: bool = False,
    ) -> AbstractAsyncContextManager[LocalPort]:
        """Listen on a local port, by default a free one. The block is entered once the port works.

        As with kubectl, all connections to a target that is given by name go to the same pod. With
        `process=True`, a child process serves the port. Use that if a client library holds the GIL while it
        waits on the port, since no thread of this process could then answer. This process still logs in, and
        passes the credentials to the child. The child's log lines arrive at this process's logger.
        """
        return self._forward("tcp", target, Listen(port, (host,)), seconds(timeout), process)

    def forward_http(
        self,
        target: Target,
        *,
        port: int = 0,
        host: str = "127.0.0.1",
        timeout: float | None = DEFAULT_TIMEOUT,
        allow_origins: Collection[str] = (),
        process: bool = False,
    ) -> AbstractAsyncContextManager[LocalPort]:
        """Like `forward_tcp`, but spreads HTTP requests over the target's pods.

        If the target has credentials, a request from a web page of another origin is refused unless that
        origin is in `allow_origins`. Otherwise any site open in a browser could use the credentials.
        """
        listen = Listen(port, (host,))
        return self._forward("http", target, listen, seconds(timeout), process, allowOrigins=allow_origins)

    def expose(
        self, name: str, *, port: int | None = None, to: int | tuple[str, int] | None = None
    ) -> AbstractAsyncContextManager[ExposedService]:
        """Create a Service that leads to a local port. The block is entered once the Service answers.

        `port` is the Service's port. `to` is a port on this machine, or `(host, port)`. If only one of them
        is given, the other uses the same number. Any pod can connect. The Service and its temporary relay are
        deleted when the block ends.
        """
        return expose(self._lifetime, name, port, to)

    def _forward(
        self, protocol: str, target: Target, listen: Listen, timeout: float, process: bool, **options: object
    ) -> AbstractAsyncContextManager[LocalPort]:
        check_target(target)
        check_type("host", listen.hosts[0], str, "an address as text")
        check_text(host=listen.hosts[0])
        check_type("process", process, bool, "True or False")
        if type(listen.port) is not int or not 0 <= listen.port < 65536:
            raise ConfigError(f"{listen.port!r} is not a local port: give a number up to 65535, or 0 for any")
        target = like_kubectl(target) if protocol == "tcp" else target
        name = f"{target} #{next(self._numbers)}"
        spec = ForwardSpec(
            name,
            listen=listen,
            protocol=protocol,
            target=target,
            timeouts=Timeouts(connect=timeout),
            options=options,
        )
        if process:
            return serve_in_child(self._lifetime, spec)
        return serve_here(self._engine, self._lifetime, spec)


def lifetime_of(cluster: Cluster) -> Lifetime:
    """Return a cluster's `Lifetime`, for use inside this package. A method would make it public."""
    return cluster._lifetime


@asynccontextmanager
async def stream_call(cluster: Cluster, call: Call, chunks: object) -> AsyncIterator[StreamResponse]:
    """Like `Cluster.stream`, but takes a `Call` that is already built, as the httpx transport does."""
    async with exchange.stream(cluster._lifetime, call, chunks) as reader:
        yield StreamResponse(reader)


def connect(
    *,
    kubeconfig: Kubeconfig = None,
    context: str | None = None,
    namespace: str | None = None,
    configuration: object | None = None,
    trusted: bool | None = None,
    relay: str | None = None,
    temporary_relay: bool = False,
    relay_image: str = RELAY_IMAGE,
    relay_pod: Mapping[str, Any] | None = None,
    cluster_domain: str = CLUSTER_DOMAIN,
) -> AbstractAsyncContextManager[Cluster]:
    """Load a cluster's credentials. Every watch, tunnel and listener ends with the block.

    `kubeconfig` is a path or a parsed file. The default is kubectl's kubeconfig or, failing that, the pod's
    service account. `configuration` is the official client's `Configuration` or `ApiClient`. A parsed file
    may not run a command or read a local file unless `trusted` is true.

    `relay` is the namespace of an installed relay, which is a pod that carries our connections inside the
    cluster. `temporary_relay` instead starts a relay for this block. That relay runs `relay_image`, and
    `relay_pod` is a strategic merge patch for its pod.

    `cluster_domain` is what follows `.svc` in the cluster's DNS names.

    A DNS lookup cannot be interrupted, so its thread may outlive the block.
    """
    _refuse_asyncio()
    source = os.fspath(kubeconfig) if isinstance(kubeconfig, os.PathLike) else kubeconfig
    # Passing the file's content is a likely mistake, and a "no such file" error would quote its credentials.
    if not isinstance(source, str | Mapping | None) or (isinstance(source, str) and _is_document(source)):
        raise ConfigError("kubeconfig takes a path or a dict", cure="parse a file's content first, as YAML")
    check_text(context=context, namespace=namespace, relay_image=relay_image)
    trusted = not isinstance(source, Mapping) if trusted is None else trusted
    return open_cluster(
        ClusterSpec(
            source,
            context,
            configuration,
            trusted,
            namespace,
            relay=relay,
            temporary_relay=temporary_relay,
            relay_image=relay_image,
            relay_pod=relay_pod,
            cluster_domain=cluster_domain,
        )
    )


@asynccontextmanager
async def open_cluster(spec: ClusterSpec) -> AsyncIterator[Cluster]:
    credentials = None
    try:
        async with open_engine({None: spec}) as engine:
            dialers = (await engine.clusters.acquire(None)).dialers  # held until the engine closes
            credentials = dialers.api.credentials
            await dialers.start()
            async with open_lifetime(dialers, is_only_cluster=True) as lifetime:
                yield Cluster(engine, lifetime)
    finally:
        if credentials:
            with trio.move_on_after(_THREAD_SECONDS, shield=True):
                await credentials.wait_idle()


def _refuse_asyncio() -> None:
    asyncio = sys.modules.get("asyncio")
    if asyncio and asyncio._get_running_loop():
        try:
            trio.lowlevel.current_task()  # trio may run as a guest of that loop
        except RuntimeError:
            raise ConfigError(
                "forward.connect() is for trio", cure="under asyncio, use forward.aio.connect()"
            ) from None


def _is_document(text: str) -> bool:
    return "\n" in text or text.startswith(("{", "YXBpVmVyc2lvbj"))  # the last is "apiVersion" in base64
