"""Tells a peer's close from its half-close.

Both read as the same EOF, but for a peer on this machine we can ask the kernel.
"""

import select
import socket
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_TCP_LISTEN = 10
_ANY = 0xFFFFFFFF

_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_REQUEST = struct.Struct("=BBxxI4s16s16sIII")  # inet_diag_req_v2
_REPLY = struct.Struct("=4xH10xxB66xI")  # of nlmsghdr and inet_diag_msg: type, state, inode


class _Reserved(threading.local):
    """The netlink sockets that this thread keeps open. Threads share none, or replies could be mixed up."""

    def __init__(self) -> None:
        self.sockets: list[socket.socket] = []


_reserved = _Reserved()


@contextmanager
def reserve_lookup_socket() -> Iterator[socket.socket | None]:
    """Keep a socket open for `peer_has_closed`, so that it works when no file descriptor is free.

    Otherwise every client that closes would then be held as half-closed, and so keep its descriptors just
    when they are needed. This yields None on a system that has no such lookup.
    """
    try:
        sock = _open_netlink()
    except OSError:
        sock = None
    if sock is None:
        yield None
        return
    sockets = _reserved.sockets
    with closing(sock):
        sockets.append(sock)
        try:
            yield sock
        finally:
            sockets.remove(sock)


def peer_has_closed(sock: socket.socket) -> bool | None:
    """Whether the peer has closed its socket.

    Returns None if we cannot tell, because the peer is on another machine or this is not Linux.
    """
    if sys.platform != "linux":
        return None
    try:
        if sock.family == socket.AF_UNIX:
            poller = select.poll()
            poller.register(sock, select.POLLHUP)
            return any(events & select.POLLHUP for _, events in poller.poll(0))
        peer = sock.getpeername()
    except (OSError, ValueError):
        return True  # no longer connected
    try:
        return _is_orphan(sock.family, peer, sock.getsockname())
    except (OSError, struct.error):
        return None


def _is_orphan(family: int, local: tuple[str, int], remote: tuple[str, int]) -> bool | None:
    """Whether the socket from `local` to `remote` is closed, or None if the kernel does not list it.

    A socket that its process has closed stays listed for a while, but has no inode.
    """
    request = _REQUEST.pack(
        family,
        socket.IPPROTO_TCP,
        _ANY,
        struct.pack("!HH", local[1], remote[1]),
        socket.inet_pton(family, local[0]),
        socket.inet_pton(family, remote[0]),
        0,
        _ANY,
        _ANY,
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with nullcontext(_reserved.sockets[0]) if _reserved.sockets else _open_netlink() as kernel:
        kernel.send(header + request)
        kind, state, inode = _REPLY.unpack_from(kernel.recv(512))
    if kind != _SOCK_DIAG_BY_FAMILY or state == _TCP_LISTEN:
        return None
    return bool(inode == 0)


def _open_netlink() -> socket.socket:
    if sys.platform != "linux":
        raise OSError("only Linux has netlink")
    return socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG)
