"""Keeps a gateway's clients off the admin server of a sidecar, which trusts whatever port-forward brings.

It goes by the pod and port number that a target comes to, so the way in which they were named is all one.
"""

from contextlib import suppress

from forward.kube.endpoint import Endpoint
from forward.kube.watch import Query
from forward.model.errors import ConfigError, Forbidden, ForwardError, NotFound
from forward.model.target import Target
from forward.resolve.lookups import collection
from forward.resolve.mirrors import View
from forward.resolve.ports import number_of
from forward.resolve.rules import stream_endpoints

ADMIN_PORT_NAME = "forward-admin"


class OnAdminPort(ForwardError):
    """No right is missing, and no transport would help."""

    reason = "rejected"


def without_admin_ports(target: Target, endpoints: list[Endpoint], view: View) -> list[Endpoint]:
    """Those of a rule's endpoints that are no admin port. Raises if that leaves none."""
    if target.kind == "node" or not endpoints:
        return endpoints
    if not any(endpoint.uid for endpoint in endpoints):
        # The apiserver is left to find the pod, which takes no right to look. It dials the pod's own address,
        # so where we may not look, the admin server still refuses.
        with suppress(Forbidden, NotFound, ConfigError):
            _filter(target, stream_endpoints(target, view), view)
        return endpoints
    return _filter(target, endpoints, view)


def _filter(target: Target, endpoints: list[Endpoint], view: View) -> list[Endpoint]:
    marks = {ADMIN_PORT_NAME} | {
        port.get("targetPort") or port["port"]
        for service in view.looked_at(collection("service", target.namespace))
        for port in service["spec"].get("ports", ())
        if port.get("name") == ADMIN_PORT_NAME
    }
    path = collection("pod", target.namespace)
    pods = {pod["metadata"]["uid"]: [pod] for pod in view.looked_at(path)}
    allowed, refused = [endpoint for endpoint in endpoints if endpoint.kind != "pod"], None
    for endpoint in (each for each in endpoints if each.kind == "pod"):
        for pod in pods.get(endpoint.uid) or view.objects(Query(path, endpoint.name)):
            names = {
                port.get("name") for port in pod["spec"].get("ports", ()) if number_of(port) == endpoint.port
            }
            if marks.isdisjoint({endpoint.port, *names}):
                allowed.append(endpoint)
            else:
                refused = endpoint
    if refused and not allowed:
        raise OnAdminPort(
            f"{refused} is a port named {ADMIN_PORT_NAME}, on which the gateway carries no /quit, no /status"
            " and no raw stream; ask for /metrics by plain HTTP"
        )
    return allowed
