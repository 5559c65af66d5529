"""Which ports of which pods a gateway's clients may reach, and which one they get if they name none."""

from collections.abc import Mapping
from dataclasses import dataclass

from forward.model.filter import PodPort
from forward.model.plan import RELAY_LABEL, RELAY_PORT
from forward.model.target import Target

ADMIN_PORT_NAME = "forward-admin"

_USUAL_PORTS: dict[str, tuple[int | str, ...]] = {
    "http": (80, "http", "web", "http-web", "www", "ui", 8080),
    "https": (443, "https", 8443),
}


@dataclass(frozen=True)
class PortRules:
    allows_nodes: bool
    allows_admin_port: bool
    """True if the request is safe to send to a sidecar's admin port: plain HTTP, not to /quit or /status."""

    def __call__(self, port: PodPort) -> str | None:
        """Return why the gateway refuses the port, or None if the port is allowed."""
        if port.host_network and not self.allows_nodes:
            return (
                f"pod/{port.pod} runs on its node's network;"
                " --allow-nodes or allowNodes lets a gateway reach it"
            )
        # The relay trusts whoever can port-forward to it. A client that reached the relay's port through us
        # could bypass our policy and reach everything that the relay can.
        if RELAY_PORT in port.names and RELAY_LABEL in port.labels.items():
            return f"{port} is the relay's own port, to which the gateway never connects"
        if ADMIN_PORT_NAME in port.names and not self.allows_admin_port:
            return (
                f"{port} is named {ADMIN_PORT_NAME}, on which the gateway carries no /quit, no /status"
                " and no raw stream; ask for /metrics by plain HTTP"
            )
        # Port-forward, unlike the other transports, connects to the pod's loopback. An undeclared port there
        # may be private, such as a sidecar proxy that adds its own credentials to every request.
        if port.transport == "portforward" and not port.is_declared:
            return (
                f"{port} is not declared and may be meant for that pod alone, so the gateway does not"
                " port-forward to it; list it under the container's ports, or give it a Service"
            )
        return None


def usual_port(target: Target, declared: Mapping[int, str | None]) -> int | None:
    """Pick a port for a target that names none. `declared` maps port numbers to their names.

    For a Service, this is a port that is usual for the scheme, or None if it has no such port. For a pod,
    this is the first declared port, as with the apiserver's /proxy, or else 80 or 443.
    """
    usual = _USUAL_PORTS[target.scheme]
    if target.kind == "pod":
        return next(iter(declared), int(usual[0]))
    return next((number for key in usual for number, name in declared.items() if key in (number, name)), None)
