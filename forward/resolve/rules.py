"""From a target, whose namespace is set, to its endpoints. No I/O: the objects come from a view."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from forward.errors import ConfigError, Forbidden, ForwardError, NeedsRelay, NotFound
from forward.kube.client import Object
from forward.kube.endpoint import Endpoint, Readiness
from forward.kube.rights import is_fully_named, picks_pods
from forward.kube.watch import Query
from forward.plan import plan
from forward.resolve.aliases import follow_alias, is_alias
from forward.resolve.mirrors import View
from forward.resolve.pods import in_kubectl_order, owned_pods, readiness, usable
from forward.resolve.ports import find_port, first_port, number_of, refuse_udp, service_port_wanted
from forward.target import KINDS, Target

Rule = Callable[[Target, View], list[Endpoint]]
T = TypeVar("T")

_SERVICE_LABEL = "kubernetes.io/service-name"
_DEFAULT_AFFINITY_SECONDS = 10800
_MAX_ALIASES = 8


class Absent(NotFound):
    """Nothing has the target's name or labels."""


class OnHostNetwork(ForwardError):
    """The target rules out the only pods that it has. No right is missing, and no transport would help."""

    reason = "rejected"


def rule_for(target: Target) -> Rule:
    """The rule that finds endpoints for the target's preferred transport."""
    return stream_endpoints if plan(target, http=True).transports[0].carries_bytes else proxy_endpoints


def stream_endpoints(target: Target, view: View) -> list[Endpoint]:
    """Where a port-forward or a direct connection can go."""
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
        return [_node_endpoint(target, node) for node in _matching(target, view)]
    pods = _matching(target, view) if target.kind == "pod" else _workload_pods(target, view)
    endpoints = usable(target, list(_pod_endpoints(target, pods)))
    return in_kubectl_order(endpoints, pods) if target.balance == "one" else endpoints


def proxy_endpoints(target: Target, view: View) -> list[Endpoint]:
    """What to name in a /proxy path."""
    if endpoint := _findable_by_apiserver(target):
        return [endpoint]
    if target.kind == "node":
        return [Endpoint("node", _name(node), target.port) for node in _matching(target, view)]
    if picks_pods(target):
        return stream_endpoints(target, view)
    return declared_endpoints(target, view)


def has_affinity(target: Target, view: View) -> bool:
    return any(map(_affinity, _matching(target, view)))


def declared_endpoints(target: Target, view: View) -> list[Endpoint]:
    """A Service itself, with its own port, or else the pods."""
    if target.kind != "service":
        return stream_endpoints(target, view)
    services = _matching(target, view)
    return [
        Endpoint("service", _name(service), number_of(port), str(target.namespace))
        for service, port in _each_with(services, lambda service: _service_port(target, service))
    ]


def _findable_by_apiserver(target: Target) -> Endpoint | None:
    """The one endpoint of a target that needs no lookup, and so no right but the one to proxy."""
    if not is_fully_named(target) or target.hostname or not (target.host_network or target.kind == "node"):
        return None
    namespace = "" if target.kind == "node" else str(target.namespace)
    return Endpoint(target.kind, str(target.name), target.port, namespace)


def collection(kind: str, namespace: str | None) -> str:
    group = KINDS[kind][0]
    base = f"/apis/{group}/v1" if group else "/api/v1"
    return f"{base}/nodes" if kind == "node" else f"{base}/namespaces/{namespace}/{kind}s"


def _matching(target: Target, view: View) -> list[Object]:
    if objects := view.objects(
        Query(collection(target.kind, target.namespace), target.name, target.selector)
    ):
        return objects
    what = f"is named {target.name}" if target.name else f"has the labels {target.selector}"
    where = "" if target.kind == "node" else f" in namespace {target.namespace}"
    raise Absent(f"no {target.kind} {what}{where}")


def _past_aliases(target: Target, view: View) -> list[Endpoint]:
    for _ in range(_MAX_ALIASES):
        if target.name and _trusts_slices(target):
            view.expect(_slices_query(target, [target.name]))
        services = _matching(target, view)
        if len(services) > 1 or not is_alias(services[0]):
            return _service_endpoints(target, services, view)
        if (target := follow_alias(target, services[0])).kind == "host":
            return stream_endpoints(target, view)
    raise ConfigError(f"{target} is one of over {_MAX_ALIASES} aliases (ExternalName) in a row, or in a loop")


def _trusts_slices(target: Target) -> bool:
    """A slice does not say whether a pod is on its node's network, and may give any address for a pod."""
    return target.host_network and not (target.pods_only and _dials_addresses(target))


def _dials_addresses(target: Target) -> bool:
    return plan(target, http=True).transports[0].dials_addresses


def _service_endpoints(target: Target, services: list[Object], view: View) -> list[Endpoint]:
    ported = _each_with(services, lambda service: _service_port(target, service))
    endpoints = None
    if _trusts_slices(target):
        with suppress(Forbidden):  # kubectl needs no such right, so neither do we
            slices = view.objects(_slices_query(target, sorted(map(_name, services))))
            endpoints = _sliced_endpoints(target, ported, slices)
    if endpoints is None:
        endpoints = _selected_endpoints(target, ported, view)
    endpoints = usable(target, endpoints)
    if target.balance != "one":
        return endpoints
    pods = []
    for service, _ in ported:
        with suppress(Forbidden, ConfigError):  # without the right, or a selector, names decide
            pods += _selected_pods(target, service, view)
    return in_kubectl_order(endpoints, pods)


def _service_port(target: Target, service: Object) -> Object:
    spec, owner = service["spec"], f"service/{_name(service)}"
    wanted = service_port_wanted(target, spec.get("ports", ()))
    if is_alias(service) and not (target.name and plan(target, http=False).transports):
        raise ConfigError(f"{owner} is a DNS alias (ExternalName), which neither a pool nor /proxy follows")
    try:
        return find_port(owner, spec.get("ports", ()), wanted)
    except NotFound:
        if spec.get("clusterIP") == "None" and isinstance(wanted, int):
            refuse_udp(owner, spec.get("ports", ()), wanted)
            return {"port": wanted, "undeclared": True}  # a headless Service leads to any port of its pods
        raise


def _slices_query(target: Target, names: list[str]) -> Query:
    labels = f"{_SERVICE_LABEL}={names[0]}" if len(names) == 1 else f"{_SERVICE_LABEL} in ({','.join(names)})"
    return Query(f"/apis/discovery.k8s.io/v1/namespaces/{target.namespace}/endpointslices", labels=labels)


def _origin(target: Target, service: Object) -> tuple[str, int]:
    """An endpoint's `service` and `affinity`."""
    return f"{_name(service)}.{target.namespace}.svc", _affinity(service)


def _affinity(service: Object) -> int:
    if service["spec"].get("sessionAffinity") != "ClientIP":
        return 0
    settings = service["spec"].get("sessionAffinityConfig", {}).get("clientIP") or {}
    return int(settings.get("timeoutSeconds") or _DEFAULT_AFFINITY_SECONDS)


def _sliced_endpoints(
    target: Target, ported: list[tuple[Object, Object]], slices: list[Object]
) -> list[Endpoint]:
    by_name = {_name(service): (service, port) for service, port in ported}
    found: list[Endpoint] = []
    for piece in slices:
        if pair := by_name.get(piece["metadata"].get("labels", {}).get(_SERVICE_LABEL)):
            found += _in_slice(target, piece, *pair)
    if _dials_addresses(target):
        return found
    pods = [endpoint for endpoint in found if endpoint.kind == "pod"]
    if not pods and any(
        endpoint.readiness is Readiness.READY or target.include_unready for endpoint in found
    ):
        fact = f"the endpoints of {target} are not pods"
        if target.pods_only:
            raise ConfigError(fact)
        raise NeedsRelay.because(f"{fact}, so only the relay or the transport direct reaches them")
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
        address = entry["addresses"][0]
        if (
            pod.get("kind") == "Pod"
            and _is_name(pod.get("name"))
            and pod.get("namespace") in (None, target.namespace)
        ):
            uid = pod.get("uid") or f"{target.namespace}/{pod['name']}"
            yield Endpoint("pod", pod["name"], number, str(target.namespace), uid, address, state, *origin)
        else:
            yield Endpoint("host", address, number, "", "", address, state, *origin)


def _selected_endpoints(target: Target, ported: list[tuple[Object, Object]], view: View) -> list[Endpoint]:
    ports = {_name(service): port for service, port in ported}
    selections = _each_with([each for each, _ in ported], lambda each: _selected_pods(target, each, view))
    return [
        endpoint
        for service, pods in selections
        for endpoint in _as_if_sliced(target, pods, service, ports[_name(service)])
    ]


def _as_if_sliced(target: Target, pods: list[Object], service: Object, port: Object) -> Iterator[Endpoint]:
    """What the EndpointSlice controller would make of these pods."""
    spec, wanted, origin = service["spec"], port.get("targetPort") or port["port"], _origin(target, service)
    for pod in _admitted(target, pods, subdomain=_name(service)):
        status = pod["status"]
        declared = (each for each in pod["spec"]["ports"] if each.get("protocol", "TCP") == "TCP")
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
            family = "IPv6" if ":" in address else "IPv4"
            if family in spec.get("ipFamilies", [family]):
                uid = pod["metadata"]["uid"]
                yield Endpoint("pod", _name(pod), number, str(target.namespace), uid, address, state, *origin)


def _workload_pods(target: Target, view: View) -> list[Object]:
    return [
        pod
        for workload in _matching(target, view)
        for pod in owned_pods(target.kind, _name(workload), _selected_pods(target, workload, view))
    ]


def _selected_pods(target: Target, owner: Object, view: View) -> list[Object]:
    return view.objects(Query(collection("pod", target.namespace), labels=pod_selector(target, owner)))


def pod_selector(target: Target, owner: Object) -> str:
    """The selector of a Service or a workload, in kubectl's syntax."""
    selector = owner["spec"].get("selector") or {}
    if target.kind in ("service", "replicationcontroller"):
        selector = {"matchLabels": selector}
    terms = [f"{key}={value}" for key, value in sorted((selector.get("matchLabels") or {}).items())]
    for term in selector.get("matchExpressions") or ():
        key, operator, values = term["key"], term["operator"], ",".join(term.get("values") or ())
        terms.append(
            {"Exists": key, "DoesNotExist": f"!{key}"}.get(operator, f"{key} {operator.lower()} ({values})")
        )
    if not terms:
        raise ConfigError(f"{target.kind}/{_name(owner)} has no selector, so its pods cannot be found")
    return ",".join(terms)


def _admitted(target: Target, pods: list[Object], subdomain: str | None = None) -> list[Object]:
    """The pods that the target does not rule out. A Service knows only the hostnames of its `subdomain`."""

    def hostname(pod: Object) -> str | None:
        return pod["spec"].get("hostname") if subdomain in (None, pod["spec"].get("subdomain")) else None

    if target.hostname:
        pods = [pod for pod in pods if target.hostname in (hostname(pod), _name(pod))]
    if not target.host_network and pods:
        pods = [pod for pod in pods if not pod["spec"].get("hostNetwork")]
        if not pods:
            raise OnHostNetwork(
                f"{target} runs on its node's network; --allow-nodes or allowNodes lets a gateway reach it"
            )
    return pods


def _pod_endpoints(target: Target, pods: list[Object]) -> Iterator[Endpoint]:
    is_named = target.kind == "pod" and target.name is not None
    for pod, port in _each_with(_admitted(target, pods), lambda pod: _pod_port(target, pod)):
        metadata, status = pod["metadata"], pod["status"]
        state = readiness(
            ready=status["ready"],
            serving=status["ready"] or is_named,
            terminating="deletionTimestamp" in metadata,
        )
        if state is not None and status.get("phase") == "Running":
            address = status.get("podIP", "")
            yield Endpoint("pod", _name(pod), port, str(target.namespace), metadata["uid"], address, state)


def _pod_port(target: Target, pod: Object) -> int:
    owner, ports = f"pod/{_name(pod)}", (*pod["spec"]["ports"], *pod["spec"]["initPorts"])
    if isinstance(target.port, int):
        refuse_udp(owner, ports, target.port)
        return target.port
    if target.port is None and target.guess_port:
        return first_port(target, ports)
    return number_of(find_port(owner, ports, target.port))


def _node_endpoint(target: Target, node: Object) -> Endpoint:
    addresses = {entry["type"]: entry["address"] for entry in reversed(node["status"].get("addresses", ()))}
    address = addresses.get("InternalIP") or addresses.get("ExternalIP") or _name(node)
    port = target.port or node["status"].get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port")
    return Endpoint("node", _name(node), port or 10250, address=address)


def _each_with(objects: Iterable[Object], find: Callable[[Object], T]) -> list[tuple[Object, T]]:
    """Pair each object with what `find` gives. One for which it fails is passed over, unless all are."""
    found, errors = [], []
    for item in objects:
        try:
            found.append((item, find(item)))
        except (NotFound, ConfigError) as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    return found


def _name(item: Object) -> str:
    return str(item["metadata"]["name"])


def _is_name(name: object) -> bool:
    """Anyone who may write a slice chooses this text, and it goes into a URL."""
    return isinstance(name, str) and name[:1].isalnum() and name.replace("-", "").replace(".", "").isalnum()
