"""Derives a forward's listening address, and any missing fields of its target, from its `hostnames`."""

from ipaddress import ip_address
from typing import Any

from forward.config import model
from forward.config.place import Place
from forward.model import spec
from forward.model.names import address_for, reached_at, short_name, spellings, target_for_host


class Addresses:
    """Assigns each forward its listening address, and checks that no host name gets two addresses."""

    def __init__(self) -> None:
        # For each derived address, the host name that it was derived from, and that name's place in the file.
        self._first_names: dict[str, tuple[str, Place]] = {}
        self._addresses: dict[str, tuple[str, Place]] = {}  # each host name's address, and its place

    def assign(self, forward: model.Forward, domain: str, at: Place) -> spec.Listen:
        listen = forward.listen
        if not forward.hostnames:
            return listen
        # Look at the text as written. Only a bare port gets a derived address, and after parsing, `5432` can
        # no longer be told from `localhost:5432`.
        if str((at / "listen").node).strip().isdigit():
            address = self._own_address(short_name(forward.hostnames[0], domain), at / "hostnames" / 0)
            listen = spec.Listen(listen.port, (address,))
        elif listen.path is not None or not _is_address(reached_at(listen)):
            raise (at / "listen").error("a host name needs an IP address to lead to; write PORT or IP:PORT")
        for index, name in enumerate(forward.hostnames):
            for spelling in spellings(name, domain):
                self._claim(spelling, reached_at(listen), at / "hostnames" / index)
        return listen

    def _own_address(self, name: str, at: Place) -> str:
        address = address_for(name)
        other_name, other = self._first_names.setdefault(address, (name, at))
        if other_name != name:
            raise at.error(
                f"{name} and {other_name} on line {other.line} collide, as both come to {address};"
                " give one an address of your choice, as in listen: 127.0.1.1:PORT"
            )
        return address

    def _claim(self, name: str, address: str, at: Place) -> None:
        earlier, other = self._addresses.setdefault(name, (address, at))
        if earlier != address:
            raise at.error(
                f"{name} would have two addresses, {address} here and {earlier} on line {other.line};"
                " give both forwards the same first name, or the same host in listen"
            )


def implied_by_hostnames(forward: model.Forward, target: model.Target, domain: str) -> dict[str, Any]:
    """Return the target's fields, filled in from the first host name that is a cluster DNS name.

    For example, `db.data.svc` implies the name `db` and the namespace `data`. Fields that the file sets win.
    The result is empty if there is no such host name, or if the target is a URL, a node or a host.
    """
    named = next(filter(None, (target_for_host(name, None, domain) for name in forward.hostnames)), None)
    if named is None or target.url or target.kind in ("node", "host"):
        return {}
    implied = {
        "namespace": target.namespace or (None if target.all_namespaces else named.namespace),
        "port": target.port or forward.listen.port or None,
    }
    if target.kind == "pod" and target.selector is None:
        return implied | {"name": target.name or named.hostname or named.name}
    name = target.name or (None if target.selector else named.name)
    return implied | {"name": name, "hostname": named.hostname}


def _is_address(host: str) -> bool:
    try:
        return bool(ip_address(host))
    except ValueError:
        return False
