"""The relay as a transport: picks a relay pod, and keeps a session with it."""

import math
import random
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import trio

from forward.http.client import HttpConnection
from forward.http.messages import Request
from forward.http.pool import ConnectionPool
from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.kube.rights import Right
from forward.model.errors import ForwardError, NotAllowed, NotFound, PodGone, Unanswered, copy_error
from forward.model.spec import Timeouts
from forward.model.target import Target
from forward.net.stream import Layer, Stream
from forward.transports.interface import StreamTransport
from forward.transports.portforward import PortForward
from forward.transports.relay.carrier import Carrier, window_budget
from forward.transports.relay.client import SessionClient
from forward.transports.relay.pods import InstalledPods, RelayPods, still_exists, with_cure
from forward.transports.relay.stream import RelayStream
from forward.transports.relay.temporary.pods import Extras, TemporaryPods
from forward.wire.relay.frames import Destination
from forward.wire.relay.greeting import CHECKS
from forward.wire.relay.windows import WindowBudget

# How long the relay may take to connect to one address, unless the connection's own timeout is shorter.
CONNECT_SECONDS = 10
# After a failure that will not pass by itself, wait this long before opening a session in the background.
RETRY_SECONDS = 30
# How long we wait for the apiserver to say whether a destination's pod still exists.
RECHECK_SECONDS = 3
# How many pods are remembered as gone, so that no connection is opened to their old addresses.
MAX_GONE = 256

# One budget for the flow-control windows of all sessions in the process, across clusters and threads.
_budget = WindowBudget(0)


@dataclass(frozen=True)
class RelayStatus:
    pod: str | None
    """The relay pod that new connections go to, or None if no pod takes connections now."""
    problem: ForwardError | None
    connections: int
    resumptions: int


class DrainAwarePool(ConnectionPool):
    """An HTTP pool that closes its idle connections through a relay that is shutting down.

    If they were reused, they would stay open until the relay cut them, perhaps in the middle of a request.
    """

    def take(self, request: Request) -> HttpConnection | None:
        while (connection := super().take(request)) and _is_expiring(connection):
            connection.stream.close()
        return connection

    def sweep(self, idle_seconds: float | None = None) -> None:
        super().sweep(idle_seconds)
        for connection in list(filter(_is_expiring, self.idle)):
            self.idle.remove(connection)
            connection.stream.close()


class Relay(StreamTransport):
    refuses_late = True  # the first bytes are sent with the OPEN
    http_pool = DrainAwarePool

    def __init__(self, api: ApiClient, nursery: trio.Nursery, extras: Extras | None = None) -> None:
        """With `extras`, a temporary relay is always started, even if the cluster has another relay."""
        super().__init__(api, nursery)
        self._tunnels = PortForward(api, nursery)
        self._extras = extras or Extras()
        self._pods: RelayPods
        if extras or api.credentials.spec.temporary_relay:
            self._pods = TemporaryPods(api, self._tunnels, self._on_pods, self._extras)
        else:
            self._pods = InstalledPods(api, api.credentials.spec.relay, self._on_pods)
        self._clients: dict[Endpoint, SessionClient] = {}
        self._failed_at: dict[Endpoint, float] = {}
        self._gone: deque[str] = deque(maxlen=MAX_GONE)  # the UIDs of pods that a watch may still list
        self._warm: set[object] = set()
        self._problem: ForwardError | None = None
        self._changed = trio.Event()
        self._is_watching = False
        self._past_resumptions = 0
        _budget.size = window_budget()

    @staticmethod
    def rights(target: Target, relay: str | None) -> list[Right]:
        needed = {"pods": ("list", "watch"), "pods/portforward": ("create",)} if relay else {}
        return [Right("", resource, verbs, None, relay) for resource, verbs in needed.items()]

    async def start(self) -> None:
        """Wait until there is a link to a relay pod. Raises the first failure to open a link."""
        self._pods.is_awaited = True
        try:
            await self._carrier()
        finally:
            self._pods.is_awaited = False

    def open_nowait(self, endpoint: Endpoint, timeouts: Timeouts) -> RelayStream | None:
        if endpoint.address and endpoint.uid not in self._gone and (client := self._current()):
            return _open_on(client.carrier, endpoint, timeouts, trio.current_time())
        return None

    async def open(self, endpoint: Endpoint, timeouts: Timeouts) -> RelayStream:
        if not endpoint.address:
            raise NotFound(f"{endpoint} has no address for the relay to connect to")
        started = trio.current_time()
        carrier = await self._carrier()
        # The pod was chosen before we waited for a link. After a long wait, check that it still exists.
        is_stale = trio.current_time() > started + RECHECK_SECONDS
        if endpoint.uid in self._gone or (is_stale and not await self._is_current(endpoint)):
            raise _may_have_gone(endpoint)
        if is_stale:
            carrier = await self._carrier()
        return _open_on(carrier, endpoint, timeouts, started)

    async def check(self, endpoint: Endpoint) -> None:
        carrier = await self._carrier()
        # A temporary relay's allow-list is not checked for pods, since port-forward takes over if the relay
        # refuses a pod.
        has_rules = not (self._pods.is_temporary and endpoint.kind == "pod")
        if has_rules and endpoint.address and CHECKS in carrier.session.features:
            assert isinstance(endpoint.port, int)
            question = Destination(endpoint.address, endpoint.port, timeout=0)
            with closing(carrier.open(question, _describe(endpoint))) as stream:
                try:
                    await stream.deliver()
                except NotAllowed:
                    raise
                except ForwardError:
                    pass  # the allow-list permits the destination, or its name cannot be looked up for now

    def keep_warm(self, owner: object, endpoints: Sequence[Endpoint]) -> None:
        if endpoints:
            self._warm.add(owner)
            self._warm_up()
        else:
            self._warm.discard(owner)

    def status(self) -> RelayStatus | None:
        """Return the relay's status, or None if it has never been used."""
        if not self._is_watching:
            return None
        clients = self._clients
        pod = next((pod.name for pod, client in clients.items() if client.takes_connections), None)
        return RelayStatus(
            pod,
            None if pod else self._problem or self._pods.problem,
            sum(len(client.carrier.streams) for client in clients.values()),
            self._past_resumptions + sum(client.resumptions for client in clients.values()),
        )

    def tick(self) -> None:
        self._tunnels.tick()
        _budget.size = window_budget()  # a config reload may have changed the memory budget
        current = self._current()
        for client in self._clients.values():
            client.tick()
            session = client.carrier.session
            is_spare = session.peer_is_draining or current not in (None, client)
            # A closed connection's last frames may still be waiting for a link.
            if is_spare and not client.carrier.streams and session.acknowledged == session.written:
                client.leave()
        self._warm_up()

    def close(self) -> None:
        for client in self._clients.values():
            for stream in list(client.carrier.streams.values()):
                stream.close()  # this gives the stream's window back to the budget
        self._tunnels.close()

    def _current(self) -> SessionClient | None:
        for client in self._clients.values():
            if client.takes_connections:
                return client
        return None

    async def _carrier(self) -> Carrier:
        """Wait for a session that has a link, and return its carrier.

        A failure to open a link is raised rather than waited out. The caller retries, and can name that
        failure as the cause if it times out.
        """
        while not (client := self._current()):
            self._begin_session()
            if self._pods.problem and all(c.carrier.session.peer_is_draining for c in self._clients.values()):
                raise copy_error(self._pods.problem)
            problem = self._problem
            await self._changed.wait()
            if self._problem and self._problem is not problem and not self._current():
                raise copy_error(self._problem)
        return client.carrier

    def _warm_up(self) -> None:
        pause = 1 if self._problem is None or self._problem.is_transient else RETRY_SECONDS
        has_paused = all(trio.current_time() > at + pause for at in self._failed_at.values())
        # A temporary relay exits when it has no session, so a session is wanted even while no target needs
        # it.
        is_wanted = self._warm or (self._pods.is_temporary and self._is_watching)
        if is_wanted and has_paused and not self._current():
            self._begin_session()

    def _begin_session(self) -> None:
        """Begin a session with a relay pod that has no session, unless another session is already starting.

        Pods that have failed before are tried last.
        """
        if not self._is_watching:
            self._is_watching = True
            self._pods.watch(self.nursery)
        pods = [pod for pod in self._pods.ready if pod not in self._clients]
        if pods and all(client.has_begun for client in self._clients.values()):
            pod = min(pods, key=lambda pod: (self._failed_at.get(pod, float("-inf")), random.random()))
            name = f"the relay {pod.namespace}/{pod.name}"
            open_link = partial(self._open_link, pod)
            self._clients[pod] = SessionClient(
                name,
                open_link,
                _budget,
                self._on_link,
                self._recheck,
                self._pods.secret,
                self._extras.exposed,
                self._extras.on_open,
            )
            self.nursery.start_soon(self._run, pod)

    async def _run(self, pod: Endpoint) -> None:
        await self._clients[pod].run()
        client = self._clients.pop(pod)
        self._past_resumptions += client.resumptions
        if client.has_begun:
            self._pods.on_session_end(pod)
        self._failed_at[pod] = trio.current_time()
        self._tunnels.forget(pod)
        self._announce()

    async def _open_link(self, pod: Endpoint) -> Stream:
        self._tunnels.forget(pod)  # the tunnel of a link that went silent must not be lent again
        return await self._tunnels.open(pod, Timeouts())

    async def _recheck(self, streams: list[RelayStream]) -> None:
        """Fail the streams to pods that may have gone, since another pod may have the address by now."""

        async def check(endpoint: Endpoint) -> None:
            if not await self._is_current(endpoint):
                for stream in streams:
                    if stream.endpoint == endpoint:
                        stream.fail(_may_have_gone(endpoint))

        self.api.drop_idle()  # whatever broke the link may have broken idle API connections too
        async with trio.open_nursery() as nursery:
            for endpoint in {stream.endpoint for stream in streams if stream.endpoint}:
                nursery.start_soon(check, endpoint)

    async def _is_current(self, endpoint: Endpoint) -> bool:
        """Whether the endpoint is known to still exist.

        This is False for a pod that is gone, and also if the apiserver does not answer. An endpoint that is
        not a pod always counts as existing.
        """
        if endpoint.kind != "pod":
            return True
        with trio.move_on_after(RECHECK_SECONDS), suppress(ForwardError):
            if await still_exists(self.api, endpoint):
                return True
            self._gone.append(endpoint.uid)
        return False

    def _on_link(self, error: ForwardError | None) -> None:
        self._problem = with_cure(error) if error and not self._pods.is_temporary else error
        self._announce()

    def _on_pods(self) -> None:
        self._failed_at = {pod: at for pod, at in self._failed_at.items() if pod in self._pods.ready}
        for pod, client in self._clients.items():
            if pod.uid not in self._pods.running:
                client.end(f"{client.carrier.name} is gone")
        self._warm_up()
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = trio.Event()


def _open_on(carrier: Carrier, endpoint: Endpoint, timeouts: Timeouts, started: float) -> RelayStream:
    assert endpoint.address and isinstance(endpoint.port, int)
    has_fallback = bool(timeouts.answer) and endpoint.kind == "pod"
    seconds = min(timeouts.connect or math.inf, timeouts.answer if has_fallback else CONNECT_SECONDS)
    stream = carrier.open(Destination(endpoint.address, endpoint.port, seconds), _describe(endpoint))
    if has_fallback:
        stream.timeout_error = Unanswered
    stream.connect_deadline, stream.endpoint = started + (timeouts.connect or math.inf), endpoint
    return stream


def _describe(endpoint: Endpoint) -> str:
    return str(endpoint) if endpoint.kind == "host" else f"{endpoint} at {endpoint.address}"


def _may_have_gone(endpoint: Endpoint) -> PodGone:
    return PodGone(f"{endpoint} may have gone while the relay was out of reach")


def _is_expiring(connection: HttpConnection) -> bool:
    stream = connection.stream
    while isinstance(stream, Layer):
        stream = stream.inner
    return isinstance(stream, RelayStream) and stream.is_expiring
