"""What a process can learn about its own pod without calling the apiserver."""

import os
from ipaddress import IPv6Address
from pathlib import Path

IPV6_ADDRESSES = Path("/proc/net/if_inet6")


def in_a_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST") and os.environ.get("KUBERNETES_SERVICE_PORT"))


def in_an_ipv6_pod() -> bool:
    """Whether we run in a pod that has an IPv6 address.

    A link-local address does not count. IPv4 pods have one too, and a NetworkPolicy may not protect it.
    """
    if not (in_a_pod() and IPV6_ADDRESSES.exists()):
        return False
    addresses = (IPv6Address(int(line.split()[0], 16)) for line in IPV6_ADDRESSES.read_text().splitlines())
    return any(not (address.is_loopback or address.is_link_local) for address in addresses)
