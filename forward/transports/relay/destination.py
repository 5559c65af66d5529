"""The socket to which a connection of a session is joined."""

import errno
import socket
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

import trio

from forward.model.errors import Cut
from forward.net.sockets import SMALLEST_READ, SocketStream
from forward.system.sockets import CONNECTING, keep_alive, reset_on_close
from forward.wire.relay.session import RelayConnection

# Up to this many bytes may go unread without counting as a lost upload. Clients often send a final message,
# such as TLS's close_notify, to a server that has already closed.
MAX_UNREAD_AT_CLOSE = 1024


class DestinationStream(SocketStream):
    """Reads no more than its connection can send, so that a stalled download waits in the kernel."""

    def __init__(self, sock: socket.socket, connection: RelayConnection) -> None:
        super().__init__(sock)
        self._connection = connection
        self._delivered = 0

    def _read(self) -> bytes | None:
        if self._read_size > SMALLEST_READ:
            self._read_size = max(min(self._read_size, self._connection.room), SMALLEST_READ)
        return super()._read()

    def _charge(self, size: int) -> None:
        """Do not charge the memory budget, because a queued upload already counts against its window.

        Otherwise one stalled upload would shrink the reads of every client.
        """

    def peer_has_left(self) -> bool | None:
        """Another pod's close looks like a half-close, until it refuses a write or a keep-alive probe."""
        return self.has_failed() or None

    def delivered(self) -> int:
        """How many bytes the destination has acknowledged."""
        if not self.closed:
            unsent = max(self.unsent() - self._sent_eof, 0)  # the kernel counts a FIN as one byte
            self._delivered = self.bytes_sent - unsent
        return self._delivered

    def has_stopped_reading(self) -> bool:
        """Whether the destination has gone, with no real loss. Raises `Cut` if it left an upload unread."""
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
                    while await self.receive():  # drain its answer, or it may stop reading
                        pass
                await trio.sleep_forever()

    def _release(self) -> None:
        self.delivered()  # a closed socket can no longer tell
        super()._release()

    async def connect(self, address: IPv4Address | IPv6Address, port: int) -> None:
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive(self.socket, idle=30, interval=10)
        reset_on_close(self.socket)  # so that the relay's death never looks like an end
        if (code := self.socket.connect_ex((str(address), port))) == CONNECTING:
            self._is_known_to_trio = True
            await trio.lowlevel.wait_writable(self.socket)
            code = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code in (errno.ECONNRESET, errno.EPIPE):  # it did connect, and what it sent first can be read
            self._translate(OSError(code, ""))
        elif code:
            raise OSError(code, "")


def polling_pauses() -> Iterator[float]:
    """Yield growing pauses for polling a socket, since the kernel has no event for an acknowledgement."""
    pause = 0.001
    while True:
        yield pause
        pause = min(pause * 2, 0.25)
