"""From a target, whose namespace is set, to its endpoints. No I/O: the objects come from a view."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from forward.errors import ConfigError, Forbidden, ForwardError, NotFound
from forward.kube.client import Object
from forward.kube.endpoint import Endpoint
from forward.kube.rights import is_fully_named
from forward.kube.watch import Query
from forward.plan import plan
from forward.resolve.mirrors import View
from forward.resolve.ports import find_port, first_port, number_of, service_port_wanted
from forward.target import KINDS, Target

Rule = Callable[[Target, View], list[Endpoint]]
T = TypeVar("T")

_SERVICE_LABEL = "kubernetes.io/service-name"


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
    if target.kind == "service":
        if target.name and target.host_network:
            view.expect(_slices_query(target, [target.name]))
        return _service_endpoints(target, _matching(target, view), view)
    if target.kind == "node":
        return [_node_endpoint(target, node) for node in _matching(target, view)]
    if target.kind == "pod":
        return _pod_endpoints(target, _matching(target, view), target.port)
    return [
        endpoint
        for workload in _matching(target, view)
        for endpoint in _pod_endpoints(target, _selected_pods(target, workload, view), target.port)
    ]


def proxy_endpoints(target: Target, view: View) -> list[Endpoint]:
    """What to name in a /proxy path."""
    if endpoint := _findable_by_apiserver(target):
        return [endpoint]
    if target.kind == "node":
        return [Endpoint("node", _name(node), target.port) for node in _matching(target, view)]
    if target.hostname or not target.host_network:
        return stream_endpoints(target, view)
    return declared_endpoints(target, view)


def declared_endpoints(target: Target, view: View) -> list[Endpoint]:
    """A Service itself, with its own port, or else the pods."""
    if target.kind != "service":
        return stream_endpoints(target, view)
    services = _matching(target, view)
    return [
        Endpoint("service", _name(service), number_of(port), str(target.namespace))
        for service, port in _with_port(services, lambda service: _service_port(target, service))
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


def _service_endpoints(target: Target, services: list[Object], view: View) -> list[Endpoint]:
    ported = _with_port(services, lambda service: _service_port(target, service))
    # A slice does not say whether a pod is on its node's network.
    if target.host_network:
        try:
            slices = view.objects(_slices_query(target, sorted(map(_name, services))))
        except Forbidden:
            pass  # kubectl needs no such right, so neither do we
        else:
            return _sliced_endpoints(target, {_name(service): port for service, port in ported}, slices)
    found: dict[Endpoint, Endpoint] = {}  # a pod that two Services select counts for the first
    for service, port in ported:
        pods, wanted = _selected_pods(target, service, view), port.get("targetPort") or port["port"]
        for endpoint in _pod_endpoints(target, pods, wanted, strict=False):
            found.setdefault(endpoint, endpoint._replace(service=f"{_name(service)}.{target.namespace}.svc"))
    return list(found.values())


def _service_port(target: Target, service: Object) -> Object:
    spec, owner = service["spec"], f"service/{_name(service)}"
    wanted = service_port_wanted(target, spec.get("ports", ()))
    if spec.get("type") == "ExternalName":
        raise ConfigError(f"{owner} is only a DNS alias (ExternalName); forward to its URL instead")
    try:
        return find_port(owner, spec.get("ports", ()), wanted)
    except NotFound:
        if spec.get("clusterIP") == "None" and isinstance(wanted, int):
            return {"port": wanted, "undeclared": True}  # a headless Service leads to any port of its pods
        raise


def _slices_query(target: Target, names: list[str]) -> Query:
    labels = f"{_SERVICE_LABEL}={names[0]}" if len(names) == 1 else f"{_SERVICE_LABEL} in ({','.join(names)})"
    return Query(f"/apis/discovery.k8s.io/v1/namespaces/{target.namespace}/endpointslices", labels=labels)


def _sliced_endpoints(target: Target, ports: dict[str, Object], slices: list[Object]) -> list[Endpoint]:
    found: dict[tuple[str, int | str | None], Endpoint] = {}
    for piece in sorted(slices, key=lambda piece: piece.get("addressType", "")):  # IPv4 first
        if port := ports.get(name := piece["metadata"].get("labels", {}).get(_SERVICE_LABEL)):
            for endpoint in _ready_in_slice(target, piece, port):
                endpoint = endpoint._replace(service=f"{name}.{target.namespace}.svc")
                found.setdefault((endpoint.uid or endpoint.address, endpoint.port), endpoint)
    if plan(target, http=True).transports[0].dials_addresses:
        return list(found.values())
    pods = [endpoint for endpoint in found.values() if endpoint.kind == "pod"]
    if found and not pods:
        raise ConfigError(
            f"the endpoints of {target} are not pods, so only the transport direct reaches them"
        )
    return pods


def _ready_in_slice(target: Target, piece: Object, port: Object) -> Iterator[Endpoint]:
    numbers = {(entry.get("name") or ""): entry.get("port") for entry in piece.get("ports", ())}
    if not (number := port["port"] if "undeclared" in port else numbers.get(port.get("name", ""))):
        return
    for entry in piece.get("endpoints", ()):
        conditions, pod = entry.get("conditions") or {}, entry.get("targetRef") or {}
        if conditions.get("ready") is False or conditions.get("terminating") or not entry.get("addresses"):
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
            yield Endpoint("pod", pod["name"], number, str(target.namespace), uid, address)
        else:
            yield Endpoint("host", address, number, address=address)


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


def _pod_endpoints(
    target: Target, pods: list[Object], wanted: int | str | None, *, strict: bool = True
) -> list[Endpoint]:
    """Unless `strict`, a port that no pod declares leaves no endpoints, as it does for a Service."""
    if target.hostname:
        pods = [pod for pod in pods if target.hostname in (pod["spec"].get("hostname"), _name(pod))]
    if not target.host_network and pods:
        pods = [pod for pod in pods if not pod["spec"].get("hostNetwork")]
        if not pods:
            raise OnHostNetwork(
                f"{target} runs on its node's network; --allow-nodes or allowNodes lets a gateway reach it"
            )

    def number(pod: Object) -> int:
        if isinstance(wanted, int):
            return wanted
        if wanted is None and target.guess_port:
            return first_port(target, pod["spec"].get("ports", ()))
        return number_of(find_port(f"pod/{_name(pod)}", pod["spec"].get("ports", ()), wanted))

    try:
        ported = _with_port(pods, number)
    except NotFound:
        if strict:
            raise
        return []
    # Whoever names a pod wants that pod, ready or not.
    named = target.kind == "pod" and target.name is not None
    return [
        Endpoint(
            "pod",
            _name(pod),
            port,
            str(target.namespace),
            pod["metadata"]["uid"],
            pod["status"].get("podIP", ""),
        )
        for pod, port in ported
        if pod["status"].get("phase") == "Running"
        and (named or pod["status"]["ready"])
        and "deletionTimestamp" not in pod["metadata"]
    ]


def _node_endpoint(target: Target, node: Object) -> Endpoint:
    addresses = {entry["type"]: entry["address"] for entry in reversed(node["status"].get("addresses", ()))}
    address = addresses.get("InternalIP") or addresses.get("ExternalIP") or _name(node)
    port = target.port or node["status"].get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port")
    return Endpoint("node", _name(node), port or 10250, address=address)


def _with_port(objects: Iterable[Object], find: Callable[[Object], T]) -> list[tuple[Object, T]]:
    """Pair the objects with their ports. One that lacks the port is passed over, unless all do."""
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
