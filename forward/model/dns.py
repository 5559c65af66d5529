"""The syntax of the names in a cluster's DNS."""

import re
from typing import NamedTuple

from forward.model.arguments import check_type
from forward.model.errors import ConfigError
from forward.model.words import DNS_LABEL

CLUSTER_DOMAIN = "cluster.local"
"""The default cluster domain."""

_SERVICE = re.compile(rf"(?:({DNS_LABEL})\.)?({DNS_LABEL})\.({DNS_LABEL})\.svc((?:\.{DNS_LABEL})*)")
_NAME = re.compile(rf"(?:{DNS_LABEL}\.)*(?![0-9]+\.?$){DNS_LABEL}\.?", re.ASCII | re.IGNORECASE)


class ServiceName(NamedTuple):
    member: str | None
    service: str
    namespace: str

    def __str__(self) -> str:
        return ".".join(filter(None, (*self, "svc")))


def parse_service_name(host: str, domain: str | None) -> ServiceName | None:
    """Read `[MEMBER.]SERVICE.NAMESPACE.svc[.DOMAIN]`. With `domain` None, any domain will do."""
    name = host.lower().removesuffix(".")
    match = _SERVICE.fullmatch(name if domain is None else name.removesuffix(f".{domain}"))
    if not (match and host.isascii()) or (domain is not None and match[4]):
        return None
    return ServiceName(match[1], match[2], match[3])


def parse_hostname(text: str) -> str:
    """Return a name as a pod's `hostAliases` take it: in lower case, with no final dot."""
    name = text.lower().removesuffix(".")
    if len(name) > 253 or not _NAME.fullmatch(text):
        raise ConfigError(
            f"{text!r} is not a host name", cure="write it like db.data.svc, with no port or wildcard"
        )
    if name == "localhost":
        raise ConfigError("localhost has its address already", cure="drop it")
    return name


def parse_domain(text: str) -> str:
    """Return a cluster domain in lower case, with no dot at either end."""
    check_type("cluster_domain", text, str, "text")
    if len(text) > 253 or not _NAME.fullmatch(text.removeprefix(".")):
        raise ConfigError(f"{text!r} is not a cluster domain", cure=f"write it like {CLUSTER_DOMAIN}")
    return text.lower().strip(".")
