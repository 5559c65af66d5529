"""Which of a target's endpoints gets the next connection or request."""

import math
from collections.abc import Container

import trio

from forward.kube.endpoint import Endpoint
from forward.resolve.resolver import Resolver

# An endpoint that has just failed has no connections, and would otherwise be everyone's first choice.
AVOID_SECONDS = 2


class Balancer:
    """Picks the endpoint with the fewest connections or requests, in turn among equals."""

    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self.loads: dict[Endpoint, int] = {}
        self._avoided: dict[Endpoint, float] = {}
        self._turn = 0

    def take(self, excluded: Container[Endpoint] = ()) -> Endpoint | None:
        """Whoever gets an endpoint must `release` it."""
        endpoints = self.resolver.endpoints
        if self._avoided:
            now = trio.current_time()
            self._avoided = {endpoint: until for endpoint, until in self._avoided.items() if until > now}
        best, least, start = None, math.inf, self._turn
        for offset in range(1, len(endpoints) + 1):
            index = (start + offset) % len(endpoints)
            endpoint = endpoints[index]
            load = self.loads.get(endpoint, 0) + (1e9 if self._avoided and endpoint in self._avoided else 0)
            if load < least and endpoint not in excluded:
                best, least, self._turn = endpoint, load, index
                if not load:
                    break
        if best:
            self.loads[best] = self.loads.get(best, 0) + 1
        return best

    def release(self, endpoint: Endpoint) -> None:
        if load := self.loads.pop(endpoint) - 1:
            self.loads[endpoint] = load

    def avoid(self, endpoint: Endpoint) -> None:
        self._avoided[endpoint] = trio.current_time() + AVOID_SECONDS
