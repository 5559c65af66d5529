"""The cluster DNS names of a namespace's Services, and of the members of headless ones."""

import logging
from collections.abc import Iterator
from contextlib import suppress

from forward.kube.client import ApiClient, Object
from forward.kube.watch import Query, list_all
from forward.model.errors import Forbidden, NotFound, printable
from forward.model.names import target_for_host
from forward.model.target import Target
from forward.resolve.hints import with_hint
from forward.resolve.lookups import collection

log = logging.getLogger("forward")


async def survey(api: ApiClient, namespace: str, selector: str | None) -> dict[str, list[int]]:
    """Each name with its TCP ports, sorted by Service. What is left out is logged. Raises if all is."""
    wanted = Target("service", None if selector else "any", selector=selector, namespace=namespace)  # checks
    services, _ = await list_all(api, Query(collection("service", namespace), labels=wanted.selector))
    if not services and selector:
        missing = NotFound(f"no service has the labels {selector} in namespace {namespace}")
        raise await with_hint(api, wanted, missing)
    ports = {each["metadata"]["name"]: _ports(each, namespace) for each in services}
    headless = {each["metadata"]["name"] for each in services if each["spec"].get("clusterIP") == "None"}
    members = await _members(api, namespace) if any(ports[name] for name in headless) else set()
    found = {}
    for service in sorted(filter(ports.get, ports)):
        own = sorted(member for owner, member in members if owner == service) if service in headless else []
        for name in (service, *(f"{member}.{service}" for member in own)):
            if target_for_host(host := f"{name}.{namespace}.svc", None):  # the text goes into a file
                found[host] = ports[service]
    if not found:
        raise NotFound(
            f"namespace {namespace} has no service to forward to; check the namespace and the context"
        )
    return found


def _ports(service: Object, namespace: str) -> list[int]:
    name, spec = service["metadata"]["name"], service["spec"]
    if (name, namespace) == ("kubernetes", "default"):
        return []
    ports = [int(port["port"]) for port in spec.get("ports") or () if port.get("protocol", "TCP") == "TCP"]
    if spec.get("type") == "ExternalName" or not ports:
        why = (
            "is only a DNS alias (ExternalName)" if spec.get("type") == "ExternalName" else "has no TCP port"
        )
        log.warning("service/%s %s, so it is left out", printable(name), why)
        return []
    return sorted(ports)


async def _members(api: ApiClient, namespace: str) -> set[tuple[str, str]]:
    """Pairs of a Service and a pod's hostname, ready or not."""
    with suppress(Forbidden):
        slices, _ = await list_all(
            api, Query(f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices")
        )
        return {pair for each in slices for pair in _in_slice(each)}
    try:
        pods, _ = await list_all(api, Query(collection("pod", namespace)), trim=_naming)
    except Forbidden as error:
        log.warning("the members of headless services are left out: %s", error)
        return set()
    return {(pod["subdomain"], pod["hostname"]) for pod in pods if pod["subdomain"] and pod["hostname"]}


def _in_slice(piece: Object) -> Iterator[tuple[str, str]]:
    service = (piece["metadata"].get("labels") or {}).get("kubernetes.io/service-name", "")
    return ((service, each["hostname"]) for each in piece.get("endpoints") or () if each.get("hostname"))


def _naming(pod: Object) -> Object:
    return {key: pod["spec"].get(key) for key in ("subdomain", "hostname")}
