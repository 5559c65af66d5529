"""Listening sockets."""

import errno
import logging
import os
import socket
import stat
from collections.abc import Callable
from contextlib import suppress

import trio

from forward.model.errors import ListenError
from forward.model.spec import Listen
from forward.model.target import join_host_port
from forward.net.forks import close_in_forks
from forward.net.pod import in_an_ipv6_pod
from forward.net.sockets import SocketStream, describe
from forward.system.processes import descriptor_limit
from forward.system.sockets import DENIED_PORT_CURE, allow_rebinding, keep_alive, reset_on_close, unix_socket

log = logging.getLogger("forward")

BACKLOG = 4096
ACCEPT_BATCH = 64
FREE_PORT_ATTEMPTS = 10
OUT_OF_DESCRIPTORS_PAUSE = 0.1
# File descriptors that accepted clients may not use. If clients took them all, no tunnel could be opened, and
# every client would time out.
RESERVED_DESCRIPTORS = 64

_NO_IPV6 = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
_CURES = {
    errno.EADDRINUSE: "stop what holds it, or choose another; port 0 picks a free one",
    errno.EACCES: DENIED_PORT_CURE,
    errno.EADDRNOTAVAIL: "choose an address of this machine",
}


class Listener:
    """The bound sockets of one address. Accepts in `nursery` until it is closed."""

    def __init__(
        self, listen: Listen, nursery: trio.Nursery, on_accept: Callable[[SocketStream], None]
    ) -> None:
        """Each of `listen.hosts` must be an IP address or `localhost`, as `resolve_hosts` returns them."""
        self.on_accept = on_accept
        self._path = listen.path
        self._sockets = [_bind_unix(listen.path)] if listen.path else _bind_tcp(listen)
        self.port: int = 0 if listen.path else self._sockets[0].getsockname()[1]
        self.hosts = () if listen.path else tuple(sock.getsockname()[0] for sock in self._sockets)
        self.addresses = tuple(join_host_port(host, self.port) for host in self.hosts) or (str(listen),)
        self._starved = self._crowded = False
        for sock in self._sockets:
            close_in_forks(sock)
            nursery.start_soon(self._serve, sock)

    def close(self) -> None:
        """Stop listening. Clients in the kernel's accept queue are accepted first, so they are not reset."""
        while self._sockets:
            sock = self._sockets.pop()
            self._accept(sock, BACKLOG)
            _close(sock, self._path)

    async def _serve(self, sock: socket.socket) -> None:
        try:
            with suppress(trio.ClosedResourceError):
                while sock in self._sockets:
                    await trio.lowlevel.wait_readable(sock)
                    if sock in self._sockets and not self._accept(sock, ACCEPT_BATCH):
                        await trio.sleep(OUT_OF_DESCRIPTORS_PAUSE)
        finally:
            if sock in self._sockets:
                self._sockets.remove(sock)
                _close(sock, self._path)

    def _accept(self, sock: socket.socket, limit: int) -> bool:
        """Accept up to `limit` waiting clients.

        Returns False if the system is out of descriptors or memory.
        """
        ceiling = _descriptor_ceiling()
        for _ in range(limit):
            try:
                if self._crowded and _next_descriptor(sock) >= ceiling:
                    raise OSError(errno.EMFILE, "only the reserve is left")
                client, _address = sock.accept()
            except BlockingIOError:
                self._starved = False
                break
            except ConnectionError:
                continue  # the client disconnected while it was in the accept queue
            except OSError as error:
                if not self._starved:
                    log.warning(
                        "%s: clients must wait: %s; see ulimit -n", self.addresses[0], describe(error)
                    )
                self._starved = True
                return False
            # The kernel hands out the lowest free descriptor, so a high number shows that few are left.
            self._crowded = client.fileno() >= ceiling - 1 or self._starved
            self.on_accept(SocketStream(client, is_client=True))
        return True


def _descriptor_ceiling() -> int:
    most = descriptor_limit()
    return most - min(RESERVED_DESCRIPTORS, most // 4)


def _next_descriptor(sock: socket.socket) -> int:
    socket.close(descriptor := socket.dup(sock.fileno()))
    return descriptor


async def resolve_hosts(listen: Listen) -> Listen:
    """Resolve host names to addresses in advance, so that binding never blocks on DNS."""
    hosts = []
    for host in listen.hosts:
        try:
            found = (
                [] if host == "localhost" else await trio.socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
            )
        except (OSError, UnicodeError) as error:
            raise ListenError(f"cannot listen on {host!r}: {describe(error)}") from error
        hosts += [str(entry[4][0]) for entry in found] or [host]
    return Listen(listen.port, tuple(dict.fromkeys(hosts)), listen.path)


def _hosts_to_bind(hosts: tuple[str, ...]) -> list[str]:
    # In a pod, people write 0.0.0.0 to mean the pod's address, and the kubelet may probe the pod's IPv6
    # address, so we listen on `::` too. Outside a pod an IPv6 address may be public, so the user has to ask
    # for it.
    if "0.0.0.0" in hosts and not any(":" in host for host in hosts) and in_an_ipv6_pod():
        hosts += ("::",)
    loopbacks = [own for own, every in (("127.0.0.1", "0.0.0.0"), ("::1", "::")) if every not in hosts]
    named = [loopbacks if host == "localhost" else [host] for host in hosts]
    return list(dict.fromkeys(host for pair in named for host in pair))


def _bind_tcp(listen: Listen) -> list[socket.socket]:
    hosts = _hosts_to_bind(listen.hosts)
    # With port 0, the port that the system picks for the first address may be in use on the next address. We
    # then start again with another port.
    attempts = 1 if listen.port else FREE_PORT_ATTEMPTS
    sockets: list[socket.socket] = []
    while len(sockets) < len(hosts):
        host, port = hosts[len(sockets)], sockets[0].getsockname()[1] if sockets else listen.port
        try:
            sockets.append(_bind_host(host, port, alone=len(hosts) == 1))
        except OSError as error:
            if host == "::1" and host not in listen.hosts and error.errno in _NO_IPV6:
                hosts.remove(host)
                continue
            while sockets:
                sockets.pop().close()
            attempts -= 1
            if not attempts or error.errno != errno.EADDRINUSE:
                raise _failure(
                    join_host_port(host, port), error, _loopback_cure(host, port, error)
                ) from error
    return sockets


def _bind_host(host: str, port: int, *, alone: bool) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        allow_rebinding(sock)
        if ":" in host:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not alone)
        # Accepted sockets inherit these options, which saves system calls for each client.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive(sock, idle=30, interval=10)  # a client that vanishes is dropped after a minute
        reset_on_close(sock)  # `SocketStream.close` undoes this, so a crash never looks like a clean end
        sock.bind((host, port))
        sock.listen(BACKLOG)
    except OSError:
        sock.close()
        raise
    sock.setblocking(False)
    return sock


def _bind_unix(path: str) -> socket.socket:
    sock = unix_socket(path)
    try:
        _remove_if_stale(path)
        sock.bind(path)
        os.chmod(path, 0o600)  # before `listen`, so that no other user can connect first
        sock.listen(BACKLOG)
    except OSError as error:
        sock.close()
        raise _failure(f"unix:{path}", error) from error
    sock.setblocking(False)
    return sock


def _remove_if_stale(path: str) -> None:
    """Delete a socket file on which nothing listens, such as one left by a killed process."""
    with suppress(FileNotFoundError), unix_socket(path) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _close(sock: socket.socket, path: str | None) -> None:
    trio.lowlevel.notify_closing(sock)
    sock.close()
    if path:
        with suppress(OSError):
            os.unlink(path)


def _loopback_cure(host: str, port: int, error: OSError) -> str | None:
    """Return advice for a failed bind to a loopback address other than 127.0.0.1, or else None.

    Such an address, like 127.0.0.2, stands for a host name. Its clients connect by that name and a fixed
    port, so the usual advice to choose another address or port would not help.
    """
    if not host.startswith("127.") or host == "127.0.0.1":
        return None
    return {
        errno.EADDRNOTAVAIL: f"macOS has only 127.0.0.1 until you run: sudo ifconfig lo0 alias {host}",
        errno.EACCES: f"run as root, or on Linux set the sysctl net.ipv4.ip_unprivileged_port_start={port}",
        errno.EADDRINUSE: "stop what holds it, which may be a server that listens on all addresses",
    }.get(error.errno or 0)


def _failure(address: str, error: OSError, cure: str | None = None) -> ListenError:
    cure = cure or _CURES.get(error.errno or 0)
    return ListenError(f"cannot listen on {address}: {describe(error)}" + (f"; {cure}" if cure else ""))
