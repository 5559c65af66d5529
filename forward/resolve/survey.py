"""Lists the names that the cluster's DNS would resolve in some namespaces.

These are Services, their *members* (pods with a hostname, such as `db-0.db`) and *aliases* (ExternalName
Services).
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from forward.kube.client import ApiClient
from forward.kube.queries import SERVICE_LABEL, Object, Query
from forward.kube.watch import list_all
from forward.model.dns import ServiceName, parse_service_name
from forward.model.errors import Forbidden, NotFound, printable
from forward.model.target import Target
from forward.resolve.aliases import MAX_ALIASES, is_alias
from forward.resolve.hints import with_hint

log = logging.getLogger("forward")


class Record(NamedTuple):
    name: ServiceName
    ports: dict[int, int]
    """Maps each TCP port that a client may connect to, to the Service's port that it stands for."""


class _LeftOut(Exception):
    """Why a Service gets no record."""


async def survey(api: ApiClient, namespaces: Sequence[str | None], selector: str | None) -> list[Record]:
    """Return a record for each Service and member in `namespaces`, where None means all namespaces.

    A Service that cannot be forwarded is left out with a warning. Raises `NotFound` if no record remains.
    """
    records: list[Record] = []
    problems = []
    for namespace in namespaces:
        # Building a `Target` validates the namespace and the selector, which go into a URL.
        wanted = Target("service", None if selector else "any", selector=selector, namespace=namespace)
        services, _ = await list_all(api, Query(_path(namespace, "services"), labels=wanted.selector))
        if found := await _records(api, namespace, services):
            records += found
        elif selector and namespace and not services:
            missing = NotFound(f"no service has the labels {selector} in namespace {namespace}")
            problems.append(str(await with_hint(api, wanted, missing)))
        else:
            where = f"namespace {namespace}" if namespace else "the cluster"
            problems.append(f"{where} has no service to forward to; check the namespace and the context")
    if not records:
        raise NotFound("\n".join(problems))
    for problem in problems:
        log.warning("%s", problem)
    return records


async def _records(api: ApiClient, namespace: str | None, services: list[Object]) -> list[Record]:
    known = {_name_of(service): service for service in services}
    members = await _members(api, namespace) if services else {}
    records = []
    for name in sorted(known, key=lambda name: (name.namespace, name.service)):
        if (name.service, name.namespace) == ("kubernetes", "default"):
            continue
        service = known[name]
        try:
            ports = await _alias_ports(api, service, known) if is_alias(service) else _ports(service)
            if not ports:
                raise _LeftOut("has no TCP port")
        except _LeftOut as why:
            log.warning("%s is left out: it %s", printable(str(name)), printable(str(why), 500))
            continue
        # The name of a member or of a headless Service leads to a pod, so clients use the pod's own port.
        at_pods = _target_ports(service) | ports
        records.append(Record(name, at_pods if service["spec"].get("clusterIP") == "None" else ports))
        records += [Record(name._replace(member=each), at_pods) for each in sorted(members.get(name, ()))]
    # The names are written to a hosts file, so invalid names are dropped.
    return [record for record in records if parse_service_name(str(record.name), None) == record.name]


async def _alias_ports(api: ApiClient, service: Object, known: dict[ServiceName, Object]) -> dict[int, int]:
    """Return the ports of an ExternalName Service.

    Such a Service often declares no port, and then gets the ports of the Service that it leads to. Raises
    `_LeftOut` if the aliases form a loop, or lead outside the cluster while no relay is configured.
    """
    cluster, ports = api.credentials.spec, _ports(service)
    for _ in range(MAX_ALIASES):
        host = service["spec"].get("externalName", "")
        if (name := parse_service_name(host, cluster.cluster_domain)) is None:
            if cluster.relay or cluster.temporary_relay:
                return ports
            cure = "--temporary-relay or --relay" + ", or --cluster-domain" * bool(
                parse_service_name(host, None)
            )
            raise _LeftOut(f"is an alias (ExternalName) of {host}, outside the cluster, and needs {cure}")
        if (found := known.get(name._replace(member=None)) or await _get(api, name)) is None:
            return ports
        service, ports = found, ports or _ports(found)
        if not is_alias(service):
            return ports
    raise _LeftOut("is an alias (ExternalName) that leads in a loop")


async def _members(api: ApiClient, namespace: str | None) -> dict[ServiceName, set[str]]:
    """The hostnames of each Service's pods, ready or not."""
    members: dict[ServiceName, set[str]] = defaultdict(set)
    with suppress(Forbidden):
        slices, _ = await list_all(
            api, Query(_path(namespace, "endpointslices", "/apis/discovery.k8s.io/v1"))
        )
        for piece in slices:
            service = (piece["metadata"].get("labels") or {}).get(SERVICE_LABEL, "")
            hostnames = {each["hostname"] for each in piece.get("endpoints") or () if each.get("hostname")}
            members[ServiceName(None, service, piece["metadata"]["namespace"])] |= hostnames
        return members
    try:
        pods, _ = await list_all(api, Query(_path(namespace, "pods")), trim=_naming)
    except Forbidden as error:
        log.warning("the members of StatefulSets are left out: %s", error)
        return {}
    for pod in pods:
        if pod["subdomain"] and pod["hostname"]:
            members[ServiceName(None, pod["subdomain"], pod["namespace"])].add(pod["hostname"])
    return members


async def _get(api: ApiClient, name: ServiceName) -> Object | None:
    with suppress(Forbidden, NotFound):
        return await api.call("GET", _path(name.namespace, f"services/{name.service}"))
    return None


def _path(namespace: str | None, resource: str, base: str = "/api/v1") -> str:
    return f"{base}/namespaces/{namespace}/{resource}" if namespace else f"{base}/{resource}"


def _name_of(service: Object) -> ServiceName:
    return ServiceName(None, service["metadata"]["name"], service["metadata"]["namespace"])


def _tcp(service: Object) -> list[Object]:
    return [port for port in service["spec"].get("ports") or () if port.get("protocol", "TCP") == "TCP"]


def _ports(service: Object) -> dict[int, int]:
    return {int(port["port"]): int(port["port"]) for port in _tcp(service)}


def _target_ports(service: Object) -> dict[int, int]:
    numbered = (port for port in _tcp(service) if isinstance(port.get("targetPort"), int))
    return {port["targetPort"]: int(port["port"]) for port in numbered}


def _naming(pod: Object) -> Object:
    names = {key: pod["spec"].get(key) for key in ("subdomain", "hostname")}
    return names | {"namespace": pod["metadata"]["namespace"]}
