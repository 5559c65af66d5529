"""Keeps a gateway's clients off the relay's port, where a port-forward is all the login that there is."""

from contextlib import suppress

from forward.kube.endpoint import Endpoint
from forward.kube.watch import Query
from forward.model.errors import Forbidden, ForwardError
from forward.model.plan import RELAY_LABEL, RELAY_PORT
from forward.model.target import Target
from forward.resolve.lookups import collection
from forward.resolve.mirrors import View
from forward.resolve.ports import number_of


class OnRelayPort(ForwardError):
    """No right is missing, and no transport would help."""

    reason = "rejected"


def refuse_relay_ports(target: Target, endpoints: list[Endpoint], view: View) -> None:
    """An endpoint with no UID is for /proxy, which cannot reach a pod's loopback."""
    if not (names := {endpoint.name for endpoint in endpoints if endpoint.uid}):
        return
    path = collection("pod", target.namespace)
    pods = view.looked_at(path)
    if not names <= {pod["metadata"]["name"] for pod in pods}:  # they came from slices
        with suppress(Forbidden):  # then no raw stream is opened either: see `admin_ports`
            pods = view.objects(Query(path, labels="=".join(RELAY_LABEL)))
    doors = {
        (pod["metadata"]["name"], number_of(port))
        for pod in pods
        for port in pod["spec"]["ports"]
        if port.get("name") == RELAY_PORT and RELAY_LABEL in pod["metadata"].get("labels", {}).items()
    }
    for endpoint in endpoints:
        if (endpoint.name, endpoint.port) in doors:
            raise OnRelayPort(f"{endpoint} is the relay's own port, to which the gateway never connects")
