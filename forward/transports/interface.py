"""What a transport is to its users. There is one of each for a cluster, made on first use."""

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
        """What it takes to reach the target's endpoints, once they are found. `relay` is its namespace."""
        return []

    async def check(self, endpoint: Endpoint) -> None:
        """Raise what would stop `endpoint` being reached, as far as that shows without connecting to it."""

    def keep_warm(self, owner: object, endpoints: Sequence[Endpoint]) -> None:
        """Replace the endpoints to which `owner` expects to connect."""

    def forget(self, endpoint: Endpoint) -> None:
        """It is going away. Its open connections go on."""

    def tick(self) -> None:
        """Called once a second."""

    def close(self) -> None:
        """Called when the cluster's nursery has ended."""


class StreamTransport(Transport, ABC):
    """Carries bytes. HTTP is spoken over its streams."""

    refuses_late = False
    """Whether `open` returns before the endpoint has answered. `Refused` then comes from the stream: at the
    latest from the `drain` that follows `REPLAY_LIMIT` bytes, or from `deliver`."""
    http_pool: type[ConnectionPool] = ConnectionPool
    """Decides which idle connection is safe for a request."""

    @abstractmethod
    async def open(self, endpoint: Endpoint, timeouts: Timeouts) -> Stream:
        """The caller bounds the wait."""


class RequestTransport(Transport, ABC):
    """Carries whole HTTP requests, and may change them."""

    @abstractmethod
    async def send(
        self, endpoint: Endpoint, scheme: str, request: Request, nursery: trio.Nursery
    ) -> ClientResponse:
        """Return the app's response. Raises `Refused`, `NoEndpoint` or `Unavailable` if it got nothing."""

    @abstractmethod
    def objections(self, request: Request) -> Iterator[str]:
        """How going this way would change the request's meaning. `auto` then fails the request instead.

        The texts are a fixed few, and quote nothing of the request.
        """


def transport_class(spec: TransportSpec) -> type[Transport]:
    found: type[Transport] = resolve_name(spec.home)
    return found
