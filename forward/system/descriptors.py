"""A pipe, a file or a terminal as a trio stream."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import trio

_READ_SIZE = 64 * 1024


class _ThreadedStream:
    """Stands in for `trio.lowlevel.FdStream` on Windows.

    It uses threads, because Windows can wait on an inherited pipe or console only by blocking.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._in_use = threading.Lock()

    def fileno(self) -> int:
        return self._descriptor

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await trio.to_thread.run_sync(self._read, max_bytes or _READ_SIZE, abandon_on_cancel=True)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.to_thread.run_sync(self._write, memoryview(data), abandon_on_cancel=True)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    def close(self) -> None:
        """Close the descriptor, unless a thread is blocked on it. Closing it would then block too."""
        if self._in_use.acquire(blocking=False):
            os.close(self._descriptor)

    def _read(self, size: int) -> bytes:
        with self._using():
            return os.read(self._descriptor, size)

    def _write(self, data: memoryview) -> None:
        with self._using():
            while data:
                data = data[os.write(self._descriptor, data) :]

    @contextmanager
    def _using(self) -> Iterator[None]:
        if not self._in_use.acquire(blocking=False):
            raise trio.ClosedResourceError("the stream is closed")
        try:
            yield
        except OSError as error:
            raise trio.BrokenResourceError from error
        finally:
            self._in_use.release()


if sys.platform == "win32":
    DescriptorStream = _ThreadedStream
else:
    DescriptorStream = trio.lowlevel.FdStream
