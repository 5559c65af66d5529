"""The socket to a relayed connection's destination, such as a database's pod."""

import errno
import socket
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

import trio

from forward.model.cuts import Cut
from forward.net.sockets import SMALLEST_READ, SocketStream
from forward.system.sockets import CONNECTING, is_writable, keep_alive, reset_on_close
from forward.wire.relay.session import RelayConnection

# Up to this many bytes may go unread without counting as a lost upload. Clients often send a final message,
# such as TLS's close_notify, to a server that has already closed.
MAX_UNREAD_AT_CLOSE = 1024


class DestinationStream(SocketStream):
    """A socket that reads only about as much as the relayed connection has room to send on.

    A stalled download then waits in the kernel, rather than in our memory.
    """

    def __init__(self, sock: socket.socket, connection: RelayConnection) -> None:
        super().__init__(sock)
        self._connection = connection
        self._delivered = 0
        self._needs_keep_alive = False

    def tick(self) -> None:
        """Turn keep-alives on. A connection that ends before its first tick is spared the system calls."""
        if self._needs_keep_alive:
            self._needs_keep_alive = False
            with suppress(OSError):
                keep_alive(self.socket, idle=30, interval=10)

    def _read(self) -> bytes | None:
        if self._read_size > SMALLEST_READ:
            self._read_size = max(min(self._read_size, self._connection.room), SMALLEST_READ)
        return super()._read()

    def _charge(self, size: int) -> None:
        """Do not charge the memory budget.

        A queued upload already counts against its flow-control window. If it were charged too, one stalled
        upload would shrink the reads of every client.
        """

    def peer_has_left(self) -> bool | None:
        """True if the socket has failed, or else None, which means that we cannot tell.

        A remote peer's close looks like a half-close, until the peer refuses a write or a keep-alive probe.
        """
        return self.has_failed() or None

    def delivered(self) -> int:
        """How many bytes the destination has acknowledged."""
        if not self.closed:
            unsent = max(self.unsent() - self._sent_eof, 0)  # the kernel counts a FIN as one byte
            self._delivered = self.bytes_sent - unsent
        return self._delivered

    def has_stopped_reading(self) -> bool:
        """Whether the destination has closed the connection.

        Raises `Cut` if the destination left part of the upload unread. After a clean close, up to
        `MAX_UNREAD_AT_CLOSE` unread bytes are tolerated.
        """
        if not self.has_failed():
            return False
        sent = max(self._connection.arrived, self._connection.awaited)
        if sent - self.delivered() > (0 if self.is_reset() else MAX_UNREAD_AT_CLOSE):
            raise Cut("the destination closed the connection before it had read everything")
        return True

    async def deliver(self) -> None:
        """Wait until the destination has acknowledged all that was written.

        Unsent bytes would be lost if the relay exited, or if the destination sent anything after our close.
        """
        if not self.unsent():
            return
        if self._connection.peer_ended:
            with suppress(Cut):
                await self.send_eof()
        for pause in polling_pauses():
            if self.has_stopped_reading() or not self.unsent():
                return
            with trio.move_on_after(pause):
                with suppress(Cut):
                    # Discard the answer, or the destination may block and stop reading.
                    while await self.receive():
                        pass
                await trio.sleep_forever()

    def _release(self) -> None:
        self.delivered()  # save the count now, since a closed socket cannot be asked
        super()._release()

    async def connect(self, address: IPv4Address | IPv6Address, port: int, seconds: float) -> None:
        """Raises `OSError`, or `trio.TooSlowError` if there is no answer within `seconds`."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._needs_keep_alive = True
        reset_on_close(self.socket)  # if the relay dies, the destination must see a reset and not a clean end
        if (code := self.socket.connect_ex((str(address), port))) == CONNECTING:
            # A destination on the same machine has answered by the time that `connect` returns.
            if not is_writable(self.socket):
                self._is_known_to_trio = True
                with trio.fail_after(seconds):
                    await trio.lowlevel.wait_writable(self.socket)
            code = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # The connection was made and then reset. Whatever the destination sent before the reset can still be
        # read.
        if code in (errno.ECONNRESET, errno.EPIPE):
            self._translate(OSError(code, ""))
        elif code:
            raise OSError(code, "")


def polling_pauses() -> Iterator[float]:
    """Yield growing pauses for polling a socket, since the kernel has no event for an acknowledgement."""
    pause = 0.001
    while True:
        yield pause
        pause = min(pause * 2, 0.25)
