"""Pumps between standard input and output and one connection, for `forward stdio`."""

import os
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import trio

from forward.cli.interrupts import STOP_SIGNALS
from forward.cli.process import unless_signalled
from forward.concurrency.signals import receive_signals
from forward.dial.dialers import open_dialers
from forward.dial.head_start import HeadStart
from forward.model.cuts import ClientCut, Cut
from forward.model.spec import ClusterSpec, Timeouts
from forward.model.target import Target
from forward.net.foreign import ForeignStream
from forward.net.pump import pump
from forward.net.sockets import describe
from forward.system.descriptors import DescriptorStream
from forward.system.stdio import is_broken_pipe

STDIN, STDOUT = 0, 1


async def carry(
    head_start: HeadStart, cluster: ClusterSpec, target: Target, timeouts: Timeouts
) -> bool | None:
    """Return True after a clean end, False if the local side broke off, and None after a signal.

    A signal prints no error, because ssh sends SIGHUP to its proxy command at the end of every session.
    """
    with receive_signals(*STOP_SIGNALS) as signals:
        return await unless_signalled(signals, partial(_connect, head_start, cluster, target, timeouts))


async def _connect(head_start: HeadStart, cluster: ClusterSpec, target: Target, timeouts: Timeouts) -> bool:
    async with open_dialers(cluster) as dialers:
        dialers.take_over(head_start)
        await dialers.start()
        upstream = await dialers.get(target).open_stream(timeouts)
        with closing(_Stdio()) as client:
            try:
                # Through the relay, a server's close looks like a half-close. So this goes on until stdin
                # ends, the server refuses a write, or a keep-alive probe finds the server gone.
                await pump(_StillListening(client), upstream)
            except ClientCut:
                if client.failure is None or is_broken_pipe(client.failure):
                    return False  # print no error: the reader closed the pipe on purpose, as `| head` does
                raise Cut(f"standard input or output failed: {describe(client.failure)}") from None
    return True


class _StillListening(ForeignStream):
    """A client stream that still waits for an answer after its input has ended.

    The end of input then counts as a half-close, and not as a client that has left. So an answer that never
    comes is reported as an error.
    """

    def peer_has_left(self) -> bool:
        return False


class _Stdio(trio.abc.HalfCloseableStream):
    """Standard input and output as one stream. They may be pipes, files, a terminal or a single socket."""

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._input = DescriptorStream(os.dup(STDIN))
        self._output = DescriptorStream(os.dup(STDOUT))
        # Point descriptor 1 at the null device, so that `_output` is our only descriptor for the output. The
        # reader of a pipe sees the end of file only when every descriptor that writes to the pipe is closed.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), STDOUT)

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        with self._noting_failure():
            return await self._input.receive_some(max_bytes)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with self._noting_failure():
            await self._output.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._output.wait_send_all_might_not_block()

    async def send_eof(self) -> None:
        with suppress(OSError), _as_socket(self._output.fileno()) as sock:
            sock.shutdown(socket.SHUT_WR)
        await self._output.aclose()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    def close(self) -> None:
        # Close in the reverse order of opening. Each stream restores the blocking mode that it found, and on
        # a terminal both streams share that mode. The other order would leave the terminal non-blocking.
        self._output.close()
        self._input.close()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            self.failure = self.failure or error.__cause__
            self.close()  # close both directions, or a task could wait on the other forever
            raise trio.BrokenResourceError from error


@contextmanager
def _as_socket(descriptor: int) -> Iterator[socket.socket]:
    """Use a descriptor as a socket, and leave it open. Raises `OSError` if it is not a socket."""
    sock = socket.socket(fileno=descriptor)
    try:
        yield sock
    finally:
        sock.detach()
