"""Host names: the target that a cluster DNS name means, and the local address that stands in for a name.

Nothing is looked up. The chart's templates follow the same rules.
"""

import re
from collections.abc import Iterable
from hashlib import sha256
from typing import Any

from forward.model.errors import ConfigError
from forward.model.spec import ForwardSpec, Listen
from forward.model.target import Target

_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_SERVICE = re.compile(
    rf"(?:(?P<hostname>{_LABEL})\.)?(?P<service>{_LABEL})\.(?P<namespace>{_LABEL})\.svc(?:\.cluster\.local)?\.?",
    re.ASCII | re.IGNORECASE,
)
_HOSTNAME = re.compile(rf"(?:{_LABEL}\.)*(?![0-9]+\.?$){_LABEL}\.?", re.ASCII | re.IGNORECASE)
_DOMAIN = ".cluster.local"
_LOOPBACK_FOR = {"localhost": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def target_for_host(host: str, port: int | None, **target_fields: Any) -> Target | None:
    """The target that `[HOSTNAME.]SERVICE.NAMESPACE.svc[.cluster.local]` names; None for any other host."""
    match = _SERVICE.fullmatch(host)
    if match is None:
        return None
    hostname, service, namespace = (part and part.lower() for part in match.groups())
    return Target("service", service, namespace=namespace, hostname=hostname, port=port, **target_fields)


def parse_hostname(text: str) -> str:
    """Return a name as a pod's `hostAliases` take it: in lower case, with no final dot."""
    name = text.lower().removesuffix(".")
    if len(name) > 253 or not _HOSTNAME.fullmatch(text):
        raise ConfigError(f"{text!r} is not a host name; write it like db.data.svc, with no port or wildcard")
    if name == "localhost":
        raise ConfigError("localhost has its address already; drop it")
    return name


def short_name(name: str) -> str:
    """What the address is made from, so that both spellings of a cluster DNS name get the same one."""
    return name.removesuffix(_DOMAIN)


def address_for(name: str) -> str:
    """A loopback address that depends on the name alone. It is never in 127.0.0.0/16, which others use."""
    first, second, third = sha256(short_name(name).encode()).digest()[:3]
    return f"127.{1 + first % 254}.{second}.{1 + third % 254}"


def spellings(name: str) -> tuple[str, ...]:
    """All the names that one stands for."""
    if not _SERVICE.fullmatch(name):
        return (name,)
    short = short_name(name)
    return short, short.removesuffix(".svc"), short + _DOMAIN


def reached_at(listen: Listen) -> str:
    """The host at which this machine reaches a TCP listener."""
    return _LOOPBACK_FOR.get(listen.hosts[0], listen.hosts[0])


def host_aliases(forwards: Iterable[ForwardSpec]) -> dict[str, list[str]]:
    """Each address with its names, in the config's order: the lines of /etc/hosts."""
    aliases: dict[str, list[str]] = {}
    for forward in forwards:
        for name in forward.hostnames:
            names = aliases.setdefault(reached_at(forward.listen), [])
            names += [spelling for spelling in spellings(name) if spelling not in names]
    return aliases
