"""Finds where an ExternalName Service (an *alias*) leads.

A name like `db.data.svc.cluster.local` is parsed as another Service. Any other is left for the relay to look
up, so this module makes no DNS queries.
"""

from dataclasses import replace

from forward.kube.queries import Object
from forward.model.errors import ConfigError, NeedsRelay
from forward.model.filter import filter_of
from forward.model.names import target_for_host
from forward.model.plan import plan
from forward.model.target import Target
from forward.resolve.ports import find_port, number_of

MAX_ALIASES = 8
"""The longest chain of ExternalName Services that is followed."""


def is_alias(service: Object) -> bool:
    return bool(service["spec"].get("type") == "ExternalName")


def follow_alias(target: Target, service: Object, cluster_domain: str) -> Target:
    """Return the target that an ExternalName points to: another Service of the cluster, or a host.

    An ExternalName does not map ports, but it may give names to port numbers. Raises `NeedsRelay` for a host
    that the target's transport cannot reach, and `ConfigError` if the alias cannot be followed.
    """
    owner, name = f"service/{service['metadata']['name']}", service["spec"].get("externalName", "")
    if filter_of(target) or not name:
        raise ConfigError(f"{owner} is only a DNS alias (ExternalName), and has no pods of its own")
    declared = service["spec"].get("ports", ())
    port = target.port
    if declared and not isinstance(port, int):
        port = number_of(find_port(owner, declared, port))
    if other := target_for_host(name, None, cluster_domain):
        return replace(
            target,
            name=other.name,
            selector=None,
            namespace=other.namespace,
            hostname=other.hostname,
            port=port,
        )
    if not plan(target, http=True).transports[0].dials_addresses:
        raise NeedsRelay(f"{owner} is an alias (ExternalName) of {name}, which only the relay reaches")
    if not isinstance(port, int):
        raise ConfigError(f"{owner} declares no port, so give the port of {name} as a number")
    return Target.host(name, port=port)
