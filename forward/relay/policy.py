"""Which destinations the relay may connect to. No I/O."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from forward.model.errors import ConfigError, NotAllowed

Address = IPv4Address | IPv6Address

_NAME = re.compile(r"(?!.{254})([a-z0-9_][-a-z0-9_]{0,62}\.)*[a-z_0-9][-a-z0-9_]{0,62}")
_RULE = re.compile(
    r"(?:\[(?P<bracketed>[^]]+)\](?P<prefix>/\d+)?|(?P<host>[^:]+))(?::(?P<port>\d{1,5}))?", re.ASCII
)

# Addresses that are refused whatever the rules say. Most clouds serve their metadata, credentials included,
# on a link-local address.
_NEVER = {
    "a loopback address": ("127.0.0.0/8", "::1"),
    "a link-local address": ("169.254.0.0/16", "fe80::/10"),
    "a multicast or broadcast address": ("224.0.0.0/4", "255.255.255.255", "ff00::/8"),
    "an unspecified address": ("0.0.0.0/8", "::"),
    "a cloud's metadata address": (
        "100.100.100.200",  # Alibaba
        "168.63.129.16",  # Azure
        "192.0.0.192",  # Oracle
        "fd00:c1::a9fe:a9fe",
        "fd00:ec2::/32",  # AWS
        "fd20:ce::254",  # Google
        "fd00:42::42",  # Scaleway
        "fd00:a9fe:a9fe::1",  # Akamai
    ),
}
_NEVER_NETWORKS = [(ip_network(text), what) for what, texts in _NEVER.items() for text in texts]
# One cloud serves its metadata at this address, but other clusters may assign it to a pod. So it is allowed
# only by a rule that names exactly this address.
_METADATA_OR_POD = IPv4Address("100.96.0.96")
# Addresses in these networks hold an IPv4 address in their last 32 bits, which must be checked too. They are
# NAT64's networks, and the old "IPv4-compatible" range.
_HOLD_IPV4 = [IPv6Network(text) for text in ("64:ff9b::/96", "64:ff9b:1::/48", "::/96")]


@dataclass(frozen=True)
class Rule:
    hosts: IPv4Network | IPv6Network | str
    """Addresses, a name, or `*.suffix`."""
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Rule":
        match = _RULE.fullmatch(rule := text.strip().lower())
        host = (match["host"] or match["bracketed"] + (match["prefix"] or "")) if match else rule
        port = int(match["port"]) if match and match["port"] else None
        if port is not None and not 0 < port < 65536:
            raise ConfigError(f"the port in the rule {text!r} is not from 1 to 65535")
        try:
            network = ip_network(host, strict=False)
        except ValueError:
            name = host.removesuffix(".")
            if _NAME.fullmatch(name.removeprefix("*.")) and not name.rpartition(".")[2].isdigit():
                return cls(name, port)
            raise ConfigError(
                f"{text!r} is not a rule: write an address, a CIDR, a name or *.suffix, then perhaps :PORT"
                " (with IPv6 in brackets)"
            ) from None
        if network.network_address != ip_address(host.partition("/")[0]):
            raise ConfigError(
                f"the rule {text!r} has bits set past its prefix", cure=f"did you mean {network}?"
            )
        return cls(network, port)

    def covers_name(self, name: str) -> bool:
        hosts = self.hosts
        return isinstance(hosts, str) and (name.endswith(hosts[1:]) if hosts[0] == "*" else name == hosts)

    def covers_address(self, address: Address) -> bool:
        return not isinstance(self.hosts, str) and address in self.hosts

    def names_exactly(self, address: Address) -> bool:
        return not isinstance(self.hosts, str) and address in self.hosts and self.hosts.num_addresses == 1


class Policy:
    def __init__(self, rules: Iterable[Rule], is_own: Callable[[Address], bool]) -> None:
        """`is_own` says whether an address is the relay's own."""
        self._rules, self._is_own = tuple(rules), is_own
        # The rules never change, and most connections go to the same few addresses.
        self._cached_verdict = lru_cache(1024)(self._verdict)

    def check_name(self, name: str, port: int) -> None:
        """Raise `NotAllowed` if no rule could allow `name`, whatever it resolves to.

        Call before the lookup.
        """
        if not _NAME.fullmatch(name := _plain(name)):
            raise NotAllowed("that is neither a host name nor an address")
        if not any(
            rule.covers_name(name) or not isinstance(rule.hosts, str) for rule in self._rules_for(port)
        ):
            raise _no_rule()

    def allowed(self, addresses: Iterable[Address], port: int, name: str = "") -> list[Address]:
        """Return the `addresses` that may be dialled, or raise `NotAllowed` if there are none.

        `name` is the host name that resolved to them. It is empty if the client asked for an address.
        """
        passed, refusal = [], None
        for address in map(_unmapped, addresses):
            is_covered, what = self._cached_verdict(address, port, name)
            if what:
                refusal = NotAllowed(f"the relay never connects to {what}")
            elif is_covered:
                passed.append(address)
        if not passed:
            raise refusal or _no_rule()
        return passed

    def _verdict(self, address: Address, port: int, name: str) -> tuple[bool, str | None]:
        """Return whether a rule covers the address, and what kind of forbidden address it is, if any."""
        rules = self._rules_for(port)
        is_covered = any(rule.covers_name(_plain(name)) or rule.covers_address(address) for rule in rules)
        is_named = any(rule.names_exactly(address) for rule in rules)
        return is_covered, self._forbidden_kind(address, is_named=is_named)

    def _rules_for(self, port: int) -> list[Rule]:
        return [rule for rule in self._rules if rule.port in (None, port)]

    def _forbidden_kind(self, address: Address, *, is_named: bool) -> str | None:
        for network, what in _NEVER_NETWORKS:
            if address in network:
                return what
        if address == _METADATA_OR_POD and not is_named:
            return "a cloud's metadata address, unless a rule names exactly that address"
        if any(address in network for network in _HOLD_IPV4):
            return self._forbidden_kind(IPv4Address(int(address) & 0xFFFF_FFFF), is_named=is_named)
        return "an address of its own" if self._is_own(address) else None


def _no_rule() -> NotAllowed:
    return NotAllowed("no rule of the relay allows it", cure="add one to the `allow` of the relay's chart")


def _plain(name: str) -> str:
    return name.lower().removesuffix(".")


def _unmapped(address: Address) -> Address:
    """Convert an IPv4-mapped address to IPv4, and drop any IPv6 zone, so that addresses compare equal."""
    return address.ipv4_mapped or IPv6Address(int(address)) if isinstance(address, IPv6Address) else address
