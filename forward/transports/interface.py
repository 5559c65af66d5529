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
        """The RBAC rights needed to reach the target's endpoints, apart from those to look them up.

        `relay` is the namespace in which the relay runs.
        """
        return []

    async def check(self, endpoint: Endpoint) -> None:
        """Check the way to `endpoint` without connecting to its port, and raise any error found."""

    def keep_warm(self, owner: object, endpoints: Sequence[Endpoint]) -> None:
        """Say which endpoints `owner` expects to use, so that the way to them can be prepared.

        Each call replaces that owner's earlier list.
        """

    def forget(self, endpoint: Endpoint) -> None:
        """Drop what is kept for an endpoint that is going away. Its open connections go on."""

    def tick(self) -> None:
        """Called once a second."""

    def close(self) -> None:
        """Called when the cluster's nursery has ended."""


class StreamTransport(Transport, ABC):
    """A transport that opens byte streams. HTTP requests are sent over those streams."""

    refuses_late = False
    """Whether `open` returns before the endpoint has accepted the connection.

    If so, a refusal is raised later by the stream. It comes at the latest from the `drain` that follows
    `REPLAY_LIMIT` bytes, or from `deliver`.
    """
    http_pool: type[ConnectionPool] = ConnectionPool
    """Decides which idle connection is safe for a request."""

    @abstractmethod
    async def open(self, endpoint: Endpoint, timeouts: Timeouts) -> Stream:
        """Open a stream to the endpoint. The caller applies the connect timeout."""


class RequestTransport(Transport, ABC):
    """Carries whole HTTP requests, and may change them."""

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

        If there is any, `auto` fails the request rather than send it this way. The descriptions come from a
        fixed set and quote nothing of the request, so they are safe to log.
        """


def transport_class(spec: TransportSpec) -> type[Transport]:
    found: type[Transport] = resolve_name(spec.home)
    return found
