"""Applies a target's filter to the endpoints that a rule has found.

The filter sees the resolved pod and port number. So a client cannot avoid the filter by naming the same port
in another way, for example through a Service.
"""

from collections.abc import Iterator
from contextlib import suppress

from forward.kube.endpoint import Endpoint
from forward.kube.mirrors import MirrorView
from forward.kube.queries import Object, Query, collection
from forward.model.errors import ConfigError, Forbidden, NoEndpoint, NotFound, Refused
from forward.model.filter import Filter, PodPort
from forward.model.target import Target
from forward.resolve.lookups import name_of
from forward.resolve.ports import number_of, tcp_ports
from forward.resolve.rules import stream_endpoints


class RuledOut(Refused):
    """The filter rejects every endpoint. As after any `Refused`, `auto` tries the next transport."""

    reason = "rejected"


def apply_filter(
    filter: Filter, target: Target, endpoints: list[Endpoint], view: MirrorView
) -> list[Endpoint]:
    """Return the endpoints that the filter accepts. Raises `RuledOut` if the filter rejects them all."""
    if all(endpoint.uid for endpoint in endpoints):
        return _accepted(filter, target, endpoints, view)
    # Over /proxy the apiserver picks the pod, so the endpoint names no pod to check. If RBAC lets us look up
    # the pods that could be picked, we check that the filter accepts at least one of them.
    with suppress(Forbidden, NotFound, ConfigError, NoEndpoint):
        _accepted(filter, target, stream_endpoints(target, view), view)
    return endpoints


def _accepted(filter: Filter, target: Target, endpoints: list[Endpoint], view: MirrorView) -> list[Endpoint]:
    services = view.looked_at(collection("service", target.namespace))
    service_ports = [port for service in services for port in tcp_ports(service["spec"].get("ports", ()))]
    accepted, objection = [], None
    for endpoint, pod in _with_pods(target, endpoints, view):
        if reason := filter.objection(_describe(target, endpoint, pod, service_ports)):
            objection = reason
        else:
            accepted.append(endpoint)
    if objection and not accepted:
        raise RuledOut(objection)
    return accepted


def _with_pods(
    target: Target, endpoints: list[Endpoint], view: MirrorView
) -> Iterator[tuple[Endpoint, Object]]:
    """Pair each endpoint with its Pod object. An endpoint whose Pod we have not seen yet is left out."""
    path = collection("pod", target.namespace)
    pods = {name_of(pod): pod for pod in view.looked_at(path)}
    missing = [Query(path, endpoint.name) for endpoint in endpoints if endpoint.name not in pods]
    for query in missing:
        view.expect(query)
    pods |= {name_of(pod): pod for query in missing for pod in view.objects(query)}
    return ((endpoint, pods[endpoint.name]) for endpoint in endpoints if endpoint.name in pods)


def _describe(target: Target, endpoint: Endpoint, pod: Object, service_ports: list[Object]) -> PodPort:
    assert isinstance(endpoint.port, int)
    declared = [port for port in tcp_ports(pod["spec"]["ports"]) if number_of(port) == endpoint.port]
    keys = {endpoint.port, *(port.get("name") for port in declared)}
    declared += [port for port in service_ports if (port.get("targetPort") or port["port"]) in keys]
    return PodPort(
        pod=endpoint.name,
        namespace=endpoint.namespace,
        labels=pod["metadata"].get("labels", {}),
        host_network=bool(pod["spec"].get("hostNetwork")),
        number=endpoint.port,
        names=frozenset(port["name"] for port in declared if port.get("name")),
        is_declared=bool(declared),
        transport=target.transport,
    )
