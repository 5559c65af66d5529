"""DNS lookups, with a limit for each session so that one client's slow names delay nobody else's.

A lookup runs in a thread and cannot be cancelled. So it counts toward the limits until the system's resolver
returns, even if no connection is waiting for it any more.
"""

import socket
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from socket import getaddrinfo

import trio

from forward.concurrency.threads import start_thread
from forward.model.errors import NotFound, Overloaded
from forward.net.sockets import describe
from forward.relay.policy import Address

# The most names that one session may be looking up at a time. Further lookups wait.
SESSION_LOOKUPS = 16
# The most names that all sessions together may be looking up at a time. Further lookups fail.
MAX_LOOKUPS = 256

HOSTS_FILE = Path("/etc/hosts")


@dataclass
class _Lookup:
    done: trio.Event = field(default_factory=trio.Event)
    result: list[Address] | BaseException = field(default_factory=list)


class Lookups:
    """Connections that want the same name at the same time wait for one lookup. No answer is cached."""

    def __init__(self) -> None:
        self._running: dict[str, _Lookup] = {}

    async def find(self, places: trio.Semaphore, name: str) -> list[Address]:
        """Return a name's addresses, or raise `NotFound` or `Overloaded`. The caller must apply a timeout.

        `places` limits the session's concurrent lookups.
        """
        if name not in self._running:
            await places.acquire()
            if name in self._running:
                places.release()
            else:
                self._start(places, name)
        lookup = self._running[name]
        await lookup.done.wait()
        if isinstance(lookup.result, BaseException):
            raise NotFound(f"the relay cannot look that name up: {describe(lookup.result)}")
        return lookup.result

    def _start(self, places: trio.Semaphore, name: str) -> None:
        def finish(result: list[Address] | BaseException) -> None:
            lookup = self._running.pop(name)
            lookup.result = result
            lookup.done.set()
            places.release()

        try:
            if len(self._running) >= MAX_LOOKUPS:
                raise Overloaded(f"the relay is waiting for {MAX_LOOKUPS} name lookups already")
            start_thread(partial(_resolve, name), finish, "forward lookup")
        except BaseException:
            places.release()
            raise
        self._running[name] = _Lookup()


def _resolve(name: str) -> list[Address]:
    """Resolve a name. A name with two or more dots is first tried without the search domains.

    With a pod's `ndots:5`, a namespace called `internal` could otherwise answer for `db.example.internal`.
    """
    if name.count(".") >= 2 and not name.endswith((".", ".svc")) and not _is_in_hosts_file(name):
        try:
            return _ask_resolver(name + ".")
        except socket.gaierror as error:
            if error.errno not in (socket.EAI_NONAME, socket.EAI_NODATA):
                raise  # a DNS outage must not let a search domain answer for the name
    return _ask_resolver(name)


def _is_in_hosts_file(name: str) -> bool:
    """Whether /etc/hosts lists the name, as it does for a pod's `hostAliases`.

    The resolver would not find such an entry if we added a final dot to the name.
    """
    with suppress(OSError):
        lines = HOSTS_FILE.read_text(errors="replace").lower().splitlines()
        return any(name in line.partition("#")[0].split() for line in lines)
    return False


def _ask_resolver(name: str) -> list[Address]:
    found = getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))
