"""The connection between the scripted runtime and a pod's handler, with a loopback socket's buffers."""

import trio

BUFFER = 512 * 1024
# Of a full buffer, this much has reached the reader's side, where a reset cannot destroy it.
ARRIVED = 256 * 1024


class _Direction:
    def __init__(self):
        self.data = bytearray()
        self.ended = self.abandoned = False
        self.error = None  # comes after the data
        self._changed = trio.lowlevel.ParkingLot()

    def update(self, **changes):
        vars(self).update(changes)
        self._changed.unpark_all()

    async def until(self, condition):
        await trio.lowlevel.checkpoint()
        while not condition():
            await self._changed.park()


class PodSocket(trio.abc.HalfCloseableStream):
    """One end. What breaks it is the argument of its BrokenResourceError."""

    def __init__(self, incoming, outgoing):
        self._in, self._out = incoming, outgoing

    @classmethod
    def pair(cls):
        one, other = _Direction(), _Direction()
        return cls(one, other), cls(other, one)

    async def send_all(self, data):
        for start in range(0, len(data), BUFFER):
            await self.wait_send_all_might_not_block()
            if self._out.ended:
                raise trio.BrokenResourceError("write: broken pipe")
            if self._out.abandoned:  # the first write to a closed peer succeeds, and draws a reset
                del self._in.data[ARRIVED:]
                self._out.update(ended=True)
            else:
                self._out.data += data[start : start + BUFFER]
                self._out.update()

    async def wait_send_all_might_not_block(self):
        out = self._out
        await out.until(lambda: len(out.data) < BUFFER or out.ended or out.abandoned)

    async def receive_some(self, max_bytes=None):
        source = self._in
        await source.until(lambda: source.data or source.ended or source.abandoned)
        if not source.data and source.error:
            raise trio.BrokenResourceError(source.error)
        data = bytes(source.data[:max_bytes])
        del source.data[: len(data)]
        source.update()
        return data

    async def send_eof(self):
        self._out.update(ended=True)
        await trio.lowlevel.checkpoint()

    def close(self):
        self._out.update(ended=True)
        self._in.update(abandoned=True, data=bytearray())

    def reset(self, error="read: connection reset by peer"):
        self._out.update(error=error)
        self._in.update(ended=True)
        self.close()

    async def aclose(self):
        self.close()
        await trio.lowlevel.checkpoint()
