"""The interface of a transport. A cluster has one instance of each transport, made on first use."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pkgutil import resolve_name

import trio

from forward.http.client import ClientResponse
from forward.http.messages import Request
from forward.http.pool import ConnectionPool
from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.kube.rights import Right
from forward.model.plan import TransportSpec
from forward.model.spec import Timeouts
from forward.model.target import Target
from forward.net.stream import Stream


class Transport:
    def __init__(self, api: ApiClient, nursery: trio.Nursery) -> None:
        """`nursery` lasts as long as the cluster is in use."""
        self.api, self.nursery = api, nursery

    @staticmethod
    def rights(target: Target, relay: str | None) -> list[Right]:
        """The RBAC permissions needed to reach the target's endpoints.

        The permissions to look the endpoints up are not included. `relay` is the namespace in which the relay
        runs, or None if no relay is named.
        """
        return []

    async def check(self, endpoint: Endpoint) -> None:
        """Check the way to `endpoint` without connecting to its port, and raise any error found."""

    def keep_warm(self, owner: object, endpoints: Sequence[Endpoint]) -> None:
        """Say which endpoints `owner` expects to use, so that the transport can prepare for them.

        Port-forward, for example, opens spare tunnels. Each call replaces that owner's earlier list.
        """

    def forget(self, endpoint: Endpoint) -> None:
        """Drop any idle resources for an endpoint that is going away. Open connections to it continue."""

    def tick(self) -> None:
        """Called once a second."""

    def close(self) -> None:
        """Called when the cluster's nursery has ended."""


class StreamTransport(Transport, ABC):
    """A transport that opens byte streams. HTTP requests are sent over those streams."""

    refuses_late = False
    """Whether `open` returns before the endpoint has accepted the connection.

    If so, the stream raises any refusal later. At the latest, the refusal is raised by the first `drain`
    after more than `REPLAY_LIMIT` bytes have been written, or by `deliver`.
    """
    http_pool: type[ConnectionPool] = ConnectionPool
    """The class of pool that decides which idle HTTP connection is safe to reuse for a request."""

    def open_nowait(self, endpoint: Endpoint, timeouts: Timeouts) -> Stream | None:
        """Open a stream at once, which spares the caller a timeout. Returns None if `open` must be used."""
        return None

    @abstractmethod
    async def open(self, endpoint: Endpoint, timeouts: Timeouts) -> Stream:
        """Open a stream to the endpoint. The caller applies the connect timeout."""


class RequestTransport(Transport, ABC):
    """A transport that carries whole HTTP requests rather than bytes, and may alter the requests."""

    @abstractmethod
    async def send(
        self, endpoint: Endpoint, scheme: str, request: Request, nursery: trio.Nursery
    ) -> ClientResponse:
        """Return the app's response.

        `Refused`, `NoEndpoint` and `Unavailable` mean that the request did not reach the app.
        """

    @abstractmethod
    def alterations(self, request: Request) -> Iterator[str]:
        """Describe each way in which this transport would change the request's meaning.

        If there is any such change, `auto` does not send the request by this transport. The descriptions come
        from a fixed set and quote nothing from the request, so they are safe to log.
        """


def transport_class(spec: TransportSpec) -> type[Transport]:
    found: type[Transport] = resolve_name(spec.home)
    return found
