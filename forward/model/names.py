"""Host names: the target that a cluster DNS name means, and the local address that stands in for a name.

Nothing is looked up. The chart's templates follow the same rules.
"""

from collections.abc import Iterable
from hashlib import sha256
from typing import Any

from forward.model.dns import CLUSTER_DOMAIN, parse_service_name
from forward.model.spec import ForwardSpec, Listen
from forward.model.target import Target

_LOOPBACK_FOR = {"localhost": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def target_for_host(
    host: str, port: int | None, domain: str = CLUSTER_DOMAIN, **target_fields: Any
) -> Target | None:
    """The target that a name in the DNS of a cluster with this domain means. None for any other host."""
    if (name := parse_service_name(host, domain)) is None:
        return None
    return Target(
        "service", name.service, namespace=name.namespace, hostname=name.member, port=port, **target_fields
    )


def short_name(name: str, domain: str) -> str:
    """Strip the cluster domain, so that both spellings of a cluster DNS name hash to the same address."""
    return name.removesuffix(f".{domain}")


def address_for(short: str) -> str:
    """Return a loopback address that is derived from the name's hash, and so is the same everywhere.

    The address is never in 127.0.0.0/16, where other programs listen, such as systemd-resolved on 127.0.0.53.
    """
    first, second, third = sha256(short.encode()).digest()[:3]
    return f"127.{1 + first % 254}.{second}.{1 + third % 254}"


def spellings(name: str, domain: str) -> tuple[str, ...]:
    """Return all the spellings of a host name. A cluster DNS name has three, and any other has one."""
    if not parse_service_name(name, domain):
        return (name,)
    short = short_name(name, domain)
    return short, short.removesuffix(".svc"), f"{short}.{domain}"


def reached_at(listen: Listen) -> str:
    """The host at which this machine reaches a TCP listener."""
    return _LOOPBACK_FOR.get(listen.hosts[0], listen.hosts[0])


def host_aliases(forwards: Iterable[ForwardSpec]) -> dict[str, list[str]]:
    """Map each listening address to its host names, in the config's order, as lines of /etc/hosts do."""
    aliases: dict[str, list[str]] = {}
    for forward in forwards:
        domain = forward.domain_of(forward.target.cluster if forward.target else None)
        for name in forward.hostnames:
            names = aliases.setdefault(reached_at(forward.listen), [])
            names += [spelling for spelling in spellings(name, domain) if spelling not in names]
    return aliases
