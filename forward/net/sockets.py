"""A connected socket as a stream, and how to get one."""

import errno
import socket
from collections import deque
from contextlib import suppress
from functools import cached_property

import trio
from trio.lowlevel import notify_closing, wait_readable, wait_writable

from forward.model.cuts import ClientCut, Cut
from forward.model.errors import Refused, Unavailable
from forward.model.target import join_host_port
from forward.net.budget import budget
from forward.net.forks import close_in_forks
from forward.net.poller import Registration, Step
from forward.net.stream import Data, Layer, Stream
from forward.system.peer import peer_has_closed
from forward.system.sockets import (
    error_text,
    keep_alive,
    reset_on_close,
    set_tcp_option,
    unacknowledged_bytes,
    unread_bytes,
)

# Reads start small, since `recv` allocates the whole size that it is asked for. The size grows each time a
# read fills its buffer.
SMALLEST_READ = 16 * 1024
LARGEST_READ = 512 * 1024
# The size of a read when the memory budget is used up. It completes one TLS record at most, which keeps
# OpenSSL's input buffer small.
STARVED_READ = 8 * 1024


class SocketStream(Stream):
    """A TCP or Unix socket, which it owns."""

    def __init__(self, sock: socket.socket, *, is_client: bool = False) -> None:
        sock.setblocking(False)
        close_in_forks(sock)
        self.socket, self._is_client = sock, is_client
        self.bytes_received = 0
        self.bytes_sent = 0
        self.has_ended = False
        """Whether we have read the peer's EOF."""
        self._fd = sock.fileno()
        self._queue: deque[memoryview] = deque()
        self._held = 0  # bytes charged to the memory budget
        self._has_dropped = False
        self._read_size = SMALLEST_READ
        self._failure: str | None = None
        self._has_failed = self._is_presumed_gone = False
        self._departure: trio.CancelScope | None = None  # the scope of `wait_for_peer_to_leave`
        self._sent_at_end = 0
        self._registration: Registration | None = None
        # Whether trio has ever waited on this socket. If it has not, `notify_closing` would make a system
        # call that fails, so `wake` skips it.
        self._is_known_to_trio = False

    def _read(self) -> bytes | None:
        if self._read_size > SMALLEST_READ or budget.held:
            self._read_size = max(min(self._read_size, budget.share(self.bytes_received)), STARVED_READ)
        try:
            data = self.socket.recv(self._read_size)
        except BlockingIOError:
            return None
        except OSError as error:
            raise self._translate(error) from error
        size = len(data)
        self.bytes_received += size
        if size == self._read_size:
            self._read_size = min(size * 4, LARGEST_READ)
        elif not size:
            self.has_ended = True
            if self._failure:
                raise self._cut(self._failure)
        elif size < 1024:
            self._read_size = SMALLEST_READ
        return data

    async def _readable(self) -> None:
        if self.closed:
            raise trio.ClosedResourceError("the stream is closed")
        self._is_known_to_trio = True
        await wait_readable(self._fd)

    def shrink_reads(self) -> None:
        """Go back to the smallest read, because the next bytes may stay in memory for a long time."""
        self._read_size = SMALLEST_READ

    def write(self, data: Data) -> None:
        if self._queue:
            self._flush()
        if (sent := 0 if self._queue else self._send(data)) < len(data):
            self._queue.append(memoryview(data)[sent:])
            self._charge(max(len(data) - SMALLEST_READ, 0))  # the view keeps all of `data` alive

    async def drain(self) -> None:
        while self._queue:
            self._is_known_to_trio = True
            await wait_writable(self._fd)
            self._flush()
        if self._has_dropped:
            raise trio.ClosedResourceError("the stream is closed")

    def register(self, registration: Registration, step: Step) -> None:
        if self._unread or self.closed:
            registration.end()
        else:
            self._registration = registration
            registration.add(self._fd, step)

    def unregister(self, registration: Registration) -> None:
        registration.remove(self._fd)

    def is_drained(self) -> bool:
        return not (self._queue or self._has_dropped)

    def _flush(self) -> None:
        while self._queue:
            sent = self._send(self._queue[0])
            if sent < len(self._queue[0]):
                self._queue[0] = self._queue[0][sent:]
                return
            self._queue.popleft()
        self._charge(-self._held)

    def _charge(self, size: int) -> None:
        if size:
            self._held += size
            budget.add(size)

    def _send(self, data: Data) -> int:
        try:
            sent = self.socket.send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise self._translate(error) from error
        self.bytes_sent += sent
        return sent

    def _write_eof(self, *, maybe_closed: bool = False) -> None:
        self._flush()  # bytes are still queued only if a send failed, and this raises that error
        try:
            self.socket.shutdown(socket.SHUT_WR)
        except OSError as error:
            raise self._translate(error) from error

    def close(self) -> None:
        if self.closed:
            return
        # Reset the connection if a clean end would mislead the peer: either queued bytes will never be sent,
        # or a peer that we presumed gone may still be waiting for the rest of its answer.
        if self._queue or (self._is_presumed_gone and not self._sent_eof):
            self.abort()
        else:
            reset_on_close(self.socket, False)
            self._release()

    def abort(self) -> None:
        reset_on_close(self.socket)
        self._release()

    def _release(self) -> None:
        if not self.closed:
            self.closed = True
            self.wake()
            self._has_dropped = bool(self._queue)
            self._queue.clear()
            self._charge(-self._held)
            self.socket.close()

    def wake(self) -> None:
        """Raise `ClosedResourceError` in any task that waits on the socket, but leave the socket open."""
        if self._is_known_to_trio:
            notify_closing(self._fd)
        if self._registration:
            self._registration.end()

    @cached_property
    def is_remote(self) -> bool:
        """Whether we cannot inspect the peer's socket, for example because it is on another machine.

        `peer_has_left` then cannot tell a close from a half-close.
        """
        return peer_has_closed(self.socket) is None

    def peer_has_left(self) -> bool | None:
        left = peer_has_closed(self.socket)
        return True if left is None and self._is_presumed_gone else left

    async def wait_for_peer_to_leave(self) -> None:
        self._sent_at_end = self.bytes_sent
        with trio.CancelScope() as self._departure:
            await super().wait_for_peer_to_leave()

    @property
    def seems_gone(self) -> bool:
        """Whether a remote peer has sent FIN, and has been sent nothing since.

        Such a peer has probably closed. Only sending to it would tell, since a closed socket answers with a
        reset.
        """
        is_awaited = self._departure is not None and self.is_remote and not self._is_presumed_gone
        return is_awaited and self.bytes_sent == self._sent_at_end

    def presume_gone(self) -> None:
        """Treat a remote peer's FIN as a close.

        In case it was only a half-close, our `close` then sends a reset.
        """
        self._is_presumed_gone = True
        if self._departure and self.is_remote:
            self._departure.cancel()

    def break_off(self, why: str) -> None:
        """Make the next read raise `Cut`, as if the peer had reset the connection.

        Call this only when no input is waiting, since a read would return that input first.
        """
        self._failure = self._failure or why
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)

    def has_failed(self) -> bool:
        """Whether the peer takes no more bytes, because it has reset the connection or closed its socket."""
        if not self.closed and (code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
            self._translate(OSError(code, ""))
        return self._has_failed

    def is_reset(self) -> bool:
        """Whether the peer has reset the connection. Unlike a read, this sees a reset behind unread bytes."""
        return self.has_failed() and self._failure is not None

    def has_input(self) -> bool:
        """Whether bytes or the end are waiting to be read."""
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError as error:
            self._translate(error)
        return self._failure is None

    def waiting(self) -> int:
        """How many bytes have arrived, and lie unread in the kernel."""
        return unread_bytes(self.socket)

    def unsent(self) -> int:
        """How many written bytes the next hop has yet to acknowledge."""
        return unacknowledged_bytes(self.socket, self.bytes_sent)

    def _translate(self, error: OSError) -> Exception:
        if self.closed:
            return trio.ClosedResourceError("the stream is closed")
        self._has_failed = True
        # The kernel reports a reset only once, to whichever call comes first, and later reads see a clean
        # end. So we remember the failure. EPIPE is not a reset: Linux gives it for a write to a peer that
        # closed cleanly. macOS and Windows report that case as a reset, so we recognise it by having already
        # read the peer's end.
        follows_end = self.has_ended and isinstance(error, ConnectionError)
        if not follows_end and error.errno not in (errno.EPIPE, errno.ENOTCONN):
            self._failure = self._failure or describe(error)
        return self._cut(describe(error))

    def _cut(self, why: str) -> Cut:
        return ClientCut(f"the client broke off: {why}") if self._is_client else Cut(why)


async def connect_tcp(host: str, port: int) -> SocketStream:
    """Connect without a proxy. Raises `Refused` or `Unavailable`. The caller must apply a timeout."""
    try:
        connected = await trio.open_tcp_stream(host, port)
    except (OSError, UnicodeError) as error:
        cause: BaseException = error.__cause__ or error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        kind = Refused if isinstance(cause, ConnectionRefusedError) else Unavailable
        raise kind(f"cannot connect to {join_host_port(host, port)}: {describe(cause)}") from error
    return outgoing_stream(socket.socket(fileno=connected.socket.detach()))


def outgoing_stream(sock: socket.socket) -> SocketStream:
    """Set the options for a TCP connection that this machine has opened, and return it as a stream."""
    set_tcp_option(sock, "TCP_NODELAY", 1)
    with suppress(OSError):  # if the socket is already reset, its first read or write reports that
        keep_alive(sock, idle=5, interval=2)  # often enough to keep a NAT's entry fresh, too
    # With trio's TCP_NOTSENT_LOWAT, an upload would wake its task every 16 KiB.
    set_tcp_option(sock, "TCP_NOTSENT_LOWAT", 2 * LARGEST_READ)
    return SocketStream(sock)


def socket_under(stream: Stream) -> SocketStream:
    """The socket at the bottom of a stream that this machine accepted or connected."""
    while isinstance(stream, Layer):
        stream = stream.inner
    assert isinstance(stream, SocketStream)
    return stream


def limit_ack_wait(stream: Stream, seconds: int) -> None:
    """Make the kernel drop the connection if sent bytes go unacknowledged for `seconds`.

    The limit also applies when the peer is alive but not reading. 0 turns the limit off.
    """
    set_tcp_option(socket_under(stream).socket, "TCP_USER_TIMEOUT", seconds * 1000)


def describe(error: BaseException) -> str:
    """The system's words for an error, without its number."""
    if isinstance(error, OSError) and error.errno:
        return (error_text(error.errno) if error.errno > 0 else str(error.strerror)).lower()
    return str(error)
