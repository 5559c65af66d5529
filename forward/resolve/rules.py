"""The rules that compute a target's endpoints.

The target's namespace must already be set. A rule does no I/O of its own, but reads from a `View`.
"""

from collections.abc import Callable

from forward.kube.endpoint import Endpoint
from forward.kube.queries import Object, slices_query
from forward.kube.rights import is_fully_named, picks_pods
from forward.model.errors import ConfigError
from forward.model.filter import needs_pods
from forward.model.plan import plan
from forward.model.target import Target
from forward.resolve.aliases import MAX_ALIASES, follow_alias, is_alias
from forward.resolve.lookups import View, each_with, matching, name_of
from forward.resolve.pods import in_kubectl_order, pod_endpoints, usable, workload_pods
from forward.resolve.ports import number_of
from forward.resolve.services import service_endpoints, service_port, trusts_slices

Rule = Callable[[Target, View], list[Endpoint]]


def rule_for(target: Target) -> Rule:
    """The rule that finds endpoints for the target's preferred transport."""
    return stream_endpoints if plan(target, http=True).transports[0].carries_bytes else proxy_endpoints


def stream_endpoints(target: Target, view: View) -> list[Endpoint]:
    """The endpoints to which a port-forward, the relay or a direct connection can open a stream."""
    if target.kind == "url":
        return [
            Endpoint("host", str(target.name), target.port, address=str(target.name), scheme=target.scheme)
        ]
    if target.kind == "host":
        if target.port is None:
            raise ConfigError(f"name a port of {target}")
        return [Endpoint("host", str(target.name), target.port, address=str(target.name))]
    if target.kind == "service":
        return _past_aliases(target, view)
    if target.kind == "node":
        return [_node_endpoint(target, node) for node in matching(target, view)]
    pods = matching(target, view) if target.kind == "pod" else workload_pods(target, view)
    endpoints = usable(target, list(pod_endpoints(target, pods)))
    return in_kubectl_order(endpoints, pods) if target.balance in ("one", "sticky") else endpoints


def proxy_endpoints(target: Target, view: View) -> list[Endpoint]:
    """The Services, pods or nodes to name in a /proxy path."""
    if endpoint := _findable_by_apiserver(target):
        return [endpoint]
    if target.kind == "node":
        return [Endpoint("node", name_of(node), target.port) for node in matching(target, view)]
    if picks_pods(target):
        return stream_endpoints(target, view)
    return declared_endpoints(target, view)


def declared_endpoints(target: Target, view: View) -> list[Endpoint]:
    """Return a Service as an endpoint itself, with the Service's port rather than its targetPort.

    For any other target, return the same as `stream_endpoints`.
    """
    if target.kind != "service":
        return stream_endpoints(target, view)
    services = matching(target, view)
    return [
        Endpoint("service", name_of(service), number_of(port), str(target.namespace))
        for service, port in each_with(services, lambda service: service_port(target, service))
    ]


def _findable_by_apiserver(target: Target) -> Endpoint | None:
    """Return the target as a single endpoint, if the apiserver can find it by name from a /proxy path.

    We then make no lookup, so the user needs only the RBAC permission to proxy. Returns None if we must look
    the target up ourselves, for example because it is given by labels.
    """
    if not is_fully_named(target) or target.hostname or needs_pods(target):
        return None
    namespace = "" if target.kind == "node" else str(target.namespace)
    return Endpoint(target.kind, str(target.name), target.port, namespace)


def _past_aliases(target: Target, view: View) -> list[Endpoint]:
    for _ in range(MAX_ALIASES):
        if target.name and trusts_slices(target):
            view.expect(slices_query(target.namespace, [target.name]))
        services = matching(target, view)
        if len(services) > 1 or not is_alias(services[0]):
            return service_endpoints(target, services, view)
        if (target := follow_alias(target, services[0], view.cluster_domain)).kind == "host":
            return stream_endpoints(target, view)
    raise ConfigError(f"{target} is one of over {MAX_ALIASES} aliases (ExternalName) in a row, or in a loop")


def _node_endpoint(target: Target, node: Object) -> Endpoint:
    addresses = {entry["type"]: entry["address"] for entry in reversed(node["status"].get("addresses", ()))}
    address = addresses.get("InternalIP") or addresses.get("ExternalIP") or name_of(node)
    port = target.port or node["status"].get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port")
    return Endpoint("node", name_of(node), port or 10250, address=address)
