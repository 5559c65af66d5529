"""Connects to a destination: resolves its name, checks the addresses, and dials an allowed address.

The name is never resolved a second time, so a changed DNS answer cannot bypass the check.
"""

import errno
import socket
from collections.abc import Awaitable, Callable
from functools import lru_cache
from ipaddress import ip_address

import trio

from forward.model.errors import Overloaded, Refused, Timeout
from forward.net.sockets import describe
from forward.relay.policy import Address, Policy
from forward.transports.relay.destination import DestinationStream
from forward.wire.relay.frames import Destination
from forward.wire.relay.session import RelayConnection

# The DNS timeout when a client only asks whether the rules allow a destination, and does not connect to it.
CHECK_SECONDS = 1
MAX_CONNECT_SECONDS = 60

LookUp = Callable[[str], Awaitable[list[Address]]]


async def dial(connection: RelayConnection, policy: Policy, look_up: LookUp) -> DestinationStream:
    port, seconds = connection.destination.port, min(connection.destination.timeout, MAX_CONNECT_SECONDS)
    deadline = trio.current_time() + (seconds or CHECK_SECONDS)
    addresses = await _addresses(connection.destination, policy, look_up, deadline)
    failure: Exception = Timeout(f"no answer within {seconds:g} s")
    if not seconds:
        # A timeout of 0 only asks whether the rules allow the destination. The client reads this Timeout as a
        # yes, since a refusal would have been raised above.
        raise failure
    for tried, address in enumerate(addresses):
        share = max(deadline - trio.current_time(), 0) / (len(addresses) - tried)
        try:
            return await _connect(connection, address, port, share)
        except trio.TooSlowError:
            continue
        except OSError as error:
            is_ours = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
            failure = (Overloaded if is_ours else Refused)(describe(error))
    raise failure


@lru_cache(1024)
def is_own(address: Address) -> bool:
    """Whether the address belongs to this pod. We try to bind it, which works only for a local address."""
    try:
        with socket.socket(_family(address)) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            return False
        raise Overloaded(describe(error)) from error
    return True


async def _addresses(
    destination: Destination, policy: Policy, look_up: LookUp, deadline: float
) -> list[Address]:
    host, port = destination.host, destination.port
    try:
        return policy.allowed([ip_address(host)], port)
    except ValueError:
        policy.check_name(host, port)
    with trio.move_on_at(deadline):
        return policy.allowed(await look_up(host.lower()), port, host)
    raise Timeout("the relay's lookup of that name timed out")


async def _connect(
    connection: RelayConnection, address: Address, port: int, seconds: float
) -> DestinationStream:
    stream = DestinationStream(socket.socket(_family(address)), connection)
    try:
        await stream.connect(address, port, seconds)
    except BaseException:
        stream.close()
        raise
    return stream


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6
