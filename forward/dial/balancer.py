"""Which of a target's endpoints gets the next connection or request."""

import math
from collections.abc import Hashable, Mapping

import trio

from forward.dial.affinity import Pins, client_address
from forward.kube.endpoint import Endpoint, Readiness
from forward.model.errors import ForwardError, PodGone, PodUnknown, Refused
from forward.resolve.resolver import Resolver

# An endpoint is avoided for this long after a failure. A failing endpoint has no connections, so it would
# otherwise be picked first.
AVOID_SECONDS = 2

# Penalties that are added to an endpoint's load. `_AVOIDED` is for a recent failure, and outweighs any number
# of connections. `_LESS_READY` is for a pod that is unready or terminating, and outweighs a recent failure.
_AVOIDED, _LESS_READY = 10**9, 10**12

Failures = Mapping[Endpoint, ForwardError]


class Balancer:
    """Picks the endpoint with the fewest connections or requests. Equally loaded endpoints take turns.

    There are two exceptions, which *pin* traffic to a pod. With `balance` set to `one` or `sticky`, all of a
    target's traffic goes to one pod. With a Service's session affinity, each client stays with one pod.
    Session affinity applies only if `balance` is `auto` or `sticky`, and then takes precedence.
    """

    def __init__(self, resolver: Resolver, pins: Pins) -> None:
        self.resolver = resolver
        self.loads: dict[Endpoint, int] = {}
        self._pins = pins
        self._balance = resolver.target.balance
        self._pins_client = self._pins_target = False
        self._avoided: dict[Endpoint, float] = {}
        self._turn = -1  # the first turn is that of the first endpoint, to which the scout opens a tunnel

    def note_endpoints(self) -> None:
        """Call this whenever the resolver's endpoints have changed."""
        has_affinity = any(endpoint.affinity for endpoint in self.resolver.endpoints)
        self._pins_client = has_affinity and self._balance in ("auto", "sticky")
        self._pins_target = not self._pins_client and self._balance in ("one", "sticky")

    def take(self, failures: Failures) -> Endpoint | None:
        """Pick an endpoint that is not in `failures`. The caller must `release` the endpoint afterwards.

        Returns None if no such endpoint exists, or if the pinned pod has failed and the pin must stay.
        """
        is_pinned = self._pins_target or self._pins_client
        if endpoint := self._pinned(failures) if is_pinned else self._least_loaded(failures):
            self.loads[endpoint] = self.loads.get(endpoint, 0) + 1
        return endpoint

    def release(self, endpoint: Endpoint) -> None:
        if load := self.loads.pop(endpoint) - 1:
            self.loads[endpoint] = load

    def avoid(self, endpoint: Endpoint) -> None:
        self._avoided[endpoint] = trio.current_time() + AVOID_SECONDS

    def move_to(self, endpoint: Endpoint) -> None:
        """Note that `endpoint` has accepted a connection after another endpoint failed.

        If the target is pinned to one pod, the pin moves to `endpoint`.
        """
        if self._pins_target:
            self._pins.set(self._pin_key(), _pod_of(endpoint), math.inf)

    def expected(self) -> tuple[Endpoint, ...]:
        """The endpoints that are likely to be picked, and so are worth a spare tunnel."""
        if not self._pins_target:
            return self.resolver.endpoints
        return (kept,) if (kept := self._kept(self._pin_key())) else self.resolver.endpoints[:1]

    def _least_loaded(self, failures: Failures) -> Endpoint | None:
        endpoints = self.resolver.endpoints
        if self._avoided:
            now = trio.current_time()
            self._avoided = {endpoint: until for endpoint, until in self._avoided.items() if until > now}
        best, least, start = None, math.inf, self._turn
        for offset in range(1, len(endpoints) + 1):
            index = (start + offset) % len(endpoints)
            endpoint = endpoints[index]
            load = self.loads.get(endpoint, 0) + _LESS_READY * endpoint.readiness
            if self._avoided and endpoint in self._avoided:
                load += _AVOIDED
            if load < least and endpoint not in failures:
                best, least, self._turn = endpoint, load, index
                if not load:
                    break
        return best

    def _pinned(self, failures: Failures) -> Endpoint | None:
        key = self._pin_key()
        kept = self._kept(key)
        has_failed = kept is not None and kept in failures
        if kept and has_failed and not self._may_leave(kept, failures[kept]):
            return None
        endpoint = None if has_failed else kept
        if self._pins_client:
            if endpoint := endpoint or self._least_loaded(failures):
                self._pins.set(key, _pod_of(endpoint), endpoint.affinity)
            return endpoint
        endpoint = endpoint or next((each for each in self.resolver.endpoints if each not in failures), None)
        # All ports of a target share its pin, and one port may be closed on every pod. So `sticky` moves the
        # pin only in `move_to`, once another pod has accepted.
        if endpoint and not (has_failed and self._balance == "sticky"):
            self._pins.set(key, _pod_of(endpoint), math.inf)
        return endpoint

    def _kept(self, key: Hashable) -> Endpoint | None:
        name = self._pins.get(key)
        return next((each for each in self.resolver.endpoints if _pod_of(each) == name), None)

    def _pin_key(self) -> Hashable:
        """The key under which the pinned pod is stored.

        A target's pin covers all of the target's ports, as in kubectl. A client's pin covers a single port,
        as in kube-proxy.
        """
        target = self.resolver.target
        pods = (
            target.kind,
            target.name,
            target.selector,
            target.namespace,
            target.all_namespaces,
            target.hostname,
        )
        if self._pins_target:
            return pods, target.include_unready
        return pods, target.port, client_address()

    def _may_leave(self, endpoint: Endpoint, failure: ForwardError) -> bool:
        """Whether `failure` allows a move from the pinned pod to another pod.

        Only a refusal can allow that, since a failure of the network or the apiserver says nothing about the
        pod.
        """
        if not isinstance(failure, Refused):
            return False
        if endpoint.readiness is Readiness.TERMINATING:
            return True
        if self._pins_client:  # a kubelet that has just restarted wrongly reports live pods as gone
            return not isinstance(failure, PodGone)
        return self._balance == "sticky" and not isinstance(failure, PodUnknown)


def _pod_of(endpoint: Endpoint) -> str:
    return f"{endpoint.namespace}/{endpoint.name}"
