"""Cluster DNS names, read as targets. Nothing is looked up."""

import re
from typing import Any

from forward.target import Target

_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_SERVICE = re.compile(
    rf"(?:(?P<hostname>{_LABEL})\.)?(?P<service>{_LABEL})\.(?P<namespace>{_LABEL})\.svc(?:\.cluster\.local)?\.?",
    re.ASCII | re.IGNORECASE,
)


def target_for_host(host: str, port: int | None, **target_fields: Any) -> Target | None:
    """The target that `[HOSTNAME.]SERVICE.NAMESPACE.svc[.cluster.local]` names; None for any other host."""
    match = _SERVICE.fullmatch(host)
    if match is None:
        return None
    hostname, service, namespace = (part and part.lower() for part in match.groups())
    return Target("service", service, namespace=namespace, hostname=hostname, port=port, **target_fields)
