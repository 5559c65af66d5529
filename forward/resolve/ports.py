"""Finding a port among those that a Service or a pod declares."""

from collections.abc import Sequence

from forward.kube.client import Object
from forward.model.errors import NotFound
from forward.model.target import Target

_USUAL: dict[str, tuple[int | str, ...]] = {
    "http": (80, "http", "web", "http-web", "www", "ui", 8080),
    "https": (443, "https", 8443),
}


def find_port(owner: str, ports: Sequence[Object], wanted: int | str | None) -> Object:
    """The TCP port with this number or name, or the only one if none is wanted."""
    tcp = [port for port in ports if port.get("protocol", "TCP") == "TCP"]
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
    """A port need not be declared, but one that is declared for UDP alone would refuse every connection."""
    matches = [port for port in ports if wanted and wanted in (port.get("name"), number_of(port))]
    if {port.get("protocol") for port in matches} == {"UDP"}:
        raise NotFound(f"port {wanted} of {owner} is UDP only, and only TCP can be forwarded")


def service_port_wanted(target: Target, ports: Sequence[Object]) -> int | str | None:
    if target.port is not None or not target.guess_port:
        return target.port
    tcp = [port for port in ports if port.get("protocol", "TCP") == "TCP"]
    declared = {key for port in tcp for key in (port.get("name"), number_of(port))}
    return next((usual for usual in _USUAL[target.scheme] if usual in declared), None)


def first_port(target: Target, ports: Sequence[Object]) -> int:
    """As the apiserver's /proxy picks a pod's."""
    tcp = (number_of(port) for port in ports if port.get("protocol", "TCP") == "TCP")
    return next(tcp, 443 if target.scheme == "https" else 80)


def number_of(port: Object) -> int:
    return int(port.get("containerPort") or port["port"])


def _describe(port: Object) -> str:
    protocol = "" if port.get("protocol", "TCP") == "TCP" else f"/{port['protocol']}"
    name = f" ({port['name']})" if port.get("name") else ""
    return f"{number_of(port)}{protocol}{name}"
