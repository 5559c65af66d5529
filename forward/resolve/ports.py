"""Finding a port among those that a Service or a pod declares."""

from collections.abc import Sequence

from forward.kube.queries import Object
from forward.model.errors import NotFound
from forward.model.filter import filter_of
from forward.model.target import Target


def find_port(owner: str, ports: Sequence[Object], wanted: int | str | None) -> Object:
    """Return the TCP port whose number or name is `wanted`.

    If `wanted` is None, return the only TCP port. Raises `NotFound` if no port fits, or if `wanted` is None
    and there are several.
    """
    tcp = tcp_ports(ports)
    matches = [port for port in tcp if wanted in (None, port.get("name"), number_of(port))]
    if matches and (wanted is not None or len(matches) == 1):
        return matches[0]
    refuse_udp(owner, ports, wanted)
    has = f"its ports are {', '.join(map(_describe, ports))}" if ports else "it declares no port"
    if wanted is None:
        raise NotFound(f"name a port of {owner}: {has}")
    targeted = next((port for port in tcp if port.get("targetPort") == wanted), None)
    hint = f"; {wanted} is the targetPort of {number_of(targeted)}, so use that" if targeted else ""
    raise NotFound(f"{owner} has no TCP port {wanted}: {has}{hint}")


def refuse_udp(owner: str, ports: Sequence[Object], wanted: int | str | None) -> None:
    """Raise `NotFound` if the wanted port is declared for UDP only.

    An undeclared port is allowed, since a pod may listen on it. A UDP port would refuse every TCP connection.
    """
    matches = [port for port in ports if wanted and wanted in (port.get("name"), number_of(port))]
    if {port.get("protocol") for port in matches} == {"UDP"}:
        raise NotFound(f"port {wanted} of {owner} is UDP only, and only TCP can be forwarded")


def port_wanted(target: Target, ports: Sequence[Object]) -> int | str | None:
    """The port that the target names, or else its filter's default port. None if there is neither."""
    if target.port is None and (filter := filter_of(target)) and filter.default_port:
        return filter.default_port(target, {number_of(port): port.get("name") for port in tcp_ports(ports)})
    return target.port


def tcp_ports(ports: Sequence[Object]) -> list[Object]:
    return [port for port in ports if port.get("protocol", "TCP") == "TCP"]


def number_of(port: Object) -> int:
    return int(port.get("containerPort") or port["port"])


def _describe(port: Object) -> str:
    protocol = "" if port.get("protocol", "TCP") == "TCP" else f"/{port['protocol']}"
    name = f" ({port['name']})" if port.get("name") else ""
    return f"{number_of(port)}{protocol}{name}"
