"""Finds a Service's endpoints in its EndpointSlices, or from its pods if RBAC forbids reading the slices."""

from collections.abc import Iterator
from contextlib import suppress

from forward.kube.endpoint import Endpoint, Readiness
from forward.kube.queries import SERVICE_LABEL, Object, slices_query
from forward.model.errors import ConfigError, Forbidden, NeedsRelay, NoEndpoint, NotFound
from forward.model.filter import filter_of, needs_pods
from forward.model.plan import plan
from forward.model.target import Target
from forward.resolve.aliases import is_alias
from forward.resolve.lookups import View, each_with, matching, name_of, pods_query, selected_pods
from forward.resolve.pods import admitted, in_kubectl_order, readiness, usable
from forward.resolve.ports import find_port, number_of, port_wanted, refuse_udp, tcp_ports

_DEFAULT_AFFINITY_SECONDS = 10800


def service_endpoints(target: Target, services: list[Object], view: View) -> list[Endpoint]:
    ported = each_with(services, lambda service: service_port(target, service))
    endpoints = None
    if trusts_slices(target):
        with suppress(Forbidden):  # kubectl works without permission to read EndpointSlices, so we must too
            slices = view.objects(slices_query(target.namespace, sorted(map(name_of, services))))
            endpoints = _sliced_endpoints(target, ported, slices)
    if endpoints is None:
        endpoints = _selected_endpoints(target, ported, view)
    endpoints = _on_allowed_nodes(target, services, endpoints, view)
    endpoints = usable(target, _first_family_first(target, services, endpoints))
    if target.balance not in ("one", "sticky"):
        return endpoints
    pods, has_choice = [], len({each.name for each in endpoints}) > 1
    for service, _ in ported:
        with suppress(Forbidden, ConfigError):  # if the pods cannot be listed, they are ordered by name
            if has_choice:
                pods += selected_pods(target, service, view)
            else:  # a single pod needs no sorting, so start the pod watch but do not wait for it
                view.expect(pods_query(target, service))
    return in_kubectl_order(endpoints, pods)


def service_port(target: Target, service: Object) -> Object:
    spec, owner = service["spec"], f"service/{name_of(service)}"
    wanted = port_wanted(target, spec.get("ports", ()))
    if is_alias(service) and not (target.name and plan(target, http=False).transports):
        raise ConfigError(f"{owner} is a DNS alias (ExternalName), which neither a pool nor /proxy follows")
    try:
        return find_port(owner, spec.get("ports", ()), wanted)
    except NotFound:
        if spec.get("clusterIP") == "None" and isinstance(wanted, int):
            refuse_udp(owner, spec.get("ports", ()), wanted)
            return {"port": wanted, "undeclared": True}  # a headless Service leads to any port of its pods
        raise


def setting_that_picks_pods(target: Target, view: View) -> str | None:
    """The name of the Service's setting that restricts the choice of pod, or None if none applies."""
    services = matching(target, view)
    if any(_is_node_local(target, service, view) for service in services):
        return "internalTrafficPolicy"
    return "sessionAffinity" if target.balance == "auto" and any(map(_affinity, services)) else None


def trusts_slices(target: Target) -> bool:
    """Whether the endpoints may be taken from EndpointSlices.

    They may not if a filter must see the Pod objects. Nor may they if the target has a filter and we would
    connect by IP address: whoever writes a slice can pair an allowed pod's name with any address.
    """
    return not (needs_pods(target) or (filter_of(target) and _dials_addresses(target)))


def _dials_addresses(target: Target) -> bool:
    return plan(target, http=True).transports[0].dials_addresses


def _is_node_local(target: Target, service: Object, view: View) -> bool:
    """Whether `internalTrafficPolicy: Local` limits us to the pods on our own node.

    The policy applies only to traffic for the ClusterIP. A client of a headless Service, or of a single pod
    named by its hostname, never uses the ClusterIP.
    """
    spec = service["spec"]
    uses_cluster_ip = spec.get("clusterIP") != "None" and not target.hostname
    return spec.get("internalTrafficPolicy") == "Local" and uses_cluster_ip and view.node is not None


def _on_allowed_nodes(
    target: Target, services: list[Object], endpoints: list[Endpoint], view: View
) -> list[Endpoint]:
    local = {_dns_name(target, service) for service in services if _is_node_local(target, service, view)}
    allowed = [each for each in endpoints if each.service not in local or each.node == view.node]
    if endpoints and not allowed:
        raise NoEndpoint(
            f"{target} has no pod on this node, {view.node}, and its internalTrafficPolicy is Local; "
            "run one there, or make the pods or their workload the target"
        )
    return allowed


def _first_family_first(target: Target, services: list[Object], endpoints: list[Endpoint]) -> list[Endpoint]:
    """Sort the addresses of the Service's first IP family to the front.

    The ClusterIP is in that family, so the app must listen on it. The app may not listen on the other family.
    """
    first = {_dns_name(target, each): (each["spec"].get("ipFamilies") or ["IPv4"])[0] for each in services}
    return sorted(endpoints, key=lambda each: _family(each.address) != first[each.service])


def _family(address: str) -> str:
    return "IPv6" if ":" in address else "IPv4"


def _dns_name(target: Target, service: Object) -> str:
    return f"{name_of(service)}.{target.namespace}.svc"


def _origin(target: Target, service: Object) -> tuple[str, int]:
    """The values of `Endpoint.service` and `Endpoint.affinity` for the endpoints of this Service."""
    return _dns_name(target, service), _affinity(service)


def _affinity(service: Object) -> int:
    if service["spec"].get("sessionAffinity") != "ClientIP":
        return 0
    settings = service["spec"].get("sessionAffinityConfig", {}).get("clientIP") or {}
    return int(settings.get("timeoutSeconds") or _DEFAULT_AFFINITY_SECONDS)


def _sliced_endpoints(
    target: Target, ported: list[tuple[Object, Object]], slices: list[Object]
) -> list[Endpoint]:
    by_name = {name_of(service): (service, port) for service, port in ported}
    found: list[Endpoint] = []
    for piece in slices:
        if pair := by_name.get(piece["metadata"].get("labels", {}).get(SERVICE_LABEL)):
            found += _in_slice(target, piece, *pair)
    if _dials_addresses(target):
        return found
    pods = [endpoint for endpoint in found if endpoint.kind == "pod"]
    if not pods and any(
        endpoint.readiness is not Readiness.UNREADY or target.include_unready for endpoint in found
    ):
        fact = f"the endpoints of {target} are not pods"
        if filter_of(target):
            raise ConfigError(fact)
        raise NeedsRelay(f"{fact}, so only the relay or the transport direct reaches them")
    return pods


def _in_slice(target: Target, piece: Object, service: Object, port: Object) -> Iterator[Endpoint]:
    numbers = {(entry.get("name") or ""): entry.get("port") for entry in piece.get("ports", ())}
    if not (number := port["port"] if "undeclared" in port else numbers.get(port.get("name", ""))):
        return
    origin = _origin(target, service)
    for entry in piece.get("endpoints", ()):
        conditions, pod = entry.get("conditions") or {}, entry.get("targetRef") or {}
        state = readiness(
            ready=conditions.get("ready") is not False,
            serving=conditions.get("serving") is not False,
            terminating=bool(conditions.get("terminating")),
        )
        if state is None or not entry.get("addresses"):
            continue
        if target.hostname and target.hostname not in (entry.get("hostname"), pod.get("name")):
            continue
        address, node = entry["addresses"][0], entry.get("nodeName") or ""
        if (
            pod.get("kind") == "Pod"
            and _is_name(pod.get("name"))
            and pod.get("namespace") in (None, target.namespace)
        ):
            uid = pod.get("uid") or f"{target.namespace}/{pod['name']}"
            yield Endpoint(
                "pod", pod["name"], number, str(target.namespace), uid, address, state, *origin, node=node
            )
        else:
            yield Endpoint("host", address, number, "", "", address, state, *origin, node=node)


def _selected_endpoints(target: Target, ported: list[tuple[Object, Object]], view: View) -> list[Endpoint]:
    ports = {name_of(service): port for service, port in ported}
    selections = each_with([each for each, _ in ported], lambda each: selected_pods(target, each, view))
    return [
        endpoint
        for service, pods in selections
        for endpoint in _as_if_sliced(target, pods, service, ports[name_of(service)])
    ]


def _as_if_sliced(target: Target, pods: list[Object], service: Object, port: Object) -> Iterator[Endpoint]:
    """Yield the endpoints that the EndpointSlice controller would list for these pods."""
    spec, wanted, origin = service["spec"], port.get("targetPort") or port["port"], _origin(target, service)
    for pod in admitted(target, pods, subdomain=name_of(service)):
        status = pod["status"]
        declared = tcp_ports(pod["spec"]["ports"])
        named = (number_of(each) for each in declared if each.get("name") == wanted)
        number = wanted if isinstance(wanted, int) else next(named, None)
        state = readiness(
            ready=status["ready"] or spec.get("publishNotReadyAddresses", False),
            serving=status["ready"],
            terminating="deletionTimestamp" in pod["metadata"],
        )
        if not number or state is None or status.get("phase") in ("Succeeded", "Failed"):
            continue
        for address in filter(None, status["ips"] or [status.get("podIP")]):
            if _family(address) in spec.get("ipFamilies", ("IPv4", "IPv6")):
                uid, node = pod["metadata"]["uid"], pod["spec"].get("nodeName", "")
                yield Endpoint(
                    "pod",
                    name_of(pod),
                    number,
                    str(target.namespace),
                    uid,
                    address,
                    state,
                    *origin,
                    node=node,
                )


def _is_name(name: object) -> bool:
    """Whether `name` is safe to use as a pod's name in a URL.

    Anyone who may write an EndpointSlice chooses this text, so it could contain `/` or `?`.
    """
    return isinstance(name, str) and name[:1].isalnum() and name.replace("-", "").replace(".", "").isalnum()
