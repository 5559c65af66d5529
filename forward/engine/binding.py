"""Moves the process from one set of listening sockets to the next, wholly or not at all."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import trio

from forward.model.errors import ListenError
from forward.model.spec import Listen
from forward.net.listen import Listener
from forward.net.sockets import SocketStream

log = logging.getLogger("forward")


@dataclass(eq=False)
class Binding:
    """An address on which a forward, or the admin server, accepts clients."""

    name: str
    listen: Listen
    resolved: Listen
    """`listen`, with its host names resolved to addresses by `resolve_hosts`."""
    accept: Callable[[SocketStream], None]
    listener: Listener = field(init=False)
    """Set by `rebind`."""
    is_lost: bool = False
    """Whether another program took the address while a failed `rebind` had it closed."""

    @property
    def socket_key(self) -> tuple[Listen, str | None]:
        """A key that is equal for two bindings if one can take over the other's sockets.

        With port 0 the key includes the name, so that each forward keeps the port that the system picked for
        it.
        """
        return self.listen, None if self.listen.port or self.listen.path else self.name


def rebind(old: Sequence[Binding], new: Sequence[Binding], nursery: trio.Nursery) -> None:
    """Listen for `new` instead of `old`, or raise `ListenError` and go on listening for `old`.

    An address that is in both keeps its sockets, so none of its clients is turned away.
    """
    leaving = {binding.socket_key: binding for binding in old if not binding.is_lost}
    listeners = {each: leaving.pop(each.socket_key).listener for each in new if each.socket_key in leaving}
    listeners |= _bind([each for each in new if each not in listeners], list(leaving.values()), nursery)
    for binding in leaving.values():
        binding.listener.close()
    for binding, listener in listeners.items():
        binding.listener, binding.is_lost, listener.on_accept = listener, False, binding.accept


def _bind(wanted: list[Binding], leaving: list[Binding], nursery: trio.Nursery) -> dict[Binding, Listener]:
    # 0.0.0.0:80 cannot be bound while 127.0.0.1:80 is, so an old socket on a wanted port must be closed
    # first. We bind such ports after the others, so that most failures happen before anything is closed. Port
    # 0 comes last, so that the system cannot pick a port that another binding wants.
    leaving_ports = {each.listener.port for each in leaving}
    in_order = sorted(wanted, key=lambda each: (not each.listen.port, each.listen.port in leaving_ports))
    bound: dict[Binding, Listener] = {}
    closed: list[Binding] = []
    try:
        for binding in in_order:
            if port := binding.listen.port:
                for conflict in [
                    each for each in leaving if each.listener.port == port and each not in closed
                ]:
                    conflict.listener.close()
                    closed.append(conflict)
            bound[binding] = Listener(binding.resolved, nursery, SocketStream.abort)
    except ListenError:
        for listener in bound.values():
            listener.close()
        for binding in closed:
            _bind_again(binding, nursery)
        raise
    return bound


def _bind_again(binding: Binding, nursery: trio.Nursery) -> None:
    as_before = replace(binding.listen, port=binding.listener.port, hosts=binding.listener.hosts)
    try:
        binding.listener = Listener(as_before, nursery, binding.accept)
    except ListenError as error:
        binding.is_lost = True
        log.error("%s: another program took its address during a reload: %s", binding.name, error)
