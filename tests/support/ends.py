"""The ends of a connection in the stateful property tests."""

import math
import random

import trio

import forward

LOUD = (forward.ForwardError, trio.BrokenResourceError)


class End:
    """One end of a connection. It reads all the time, unless paused, and carries out its orders in turn."""

    def __init__(self, seed):
        self.sent, self.received = bytearray(), bytearray()
        self.ending = self.half_closed_at = self.error = None
        self.saw_end = False
        self.bytes_per_second = math.inf
        self.paused_at = self.resumed_at = None
        self.is_reading = trio.Event()
        self.is_reading.set()
        self.done = trio.Event()
        self._random = random.Random(seed)
        self._order, self._orders = trio.open_memory_channel(math.inf)
        self._receiving, self._sending = trio.CancelScope(), trio.CancelScope()
        self._stopped_reading = trio.Event()

    def tell(self, verb, *arguments):
        if verb == "pause":
            self.is_reading = trio.Event() if self.is_reading.is_set() else self.is_reading
            self.paused_at = trio.current_time() if self.paused_at is None else self.paused_at
            self._receiving.cancel()  # which must lose nothing
        elif verb == "resume":
            self.resumed_at = self.resumed_at if self.is_reading.is_set() else trio.current_time()
            self.is_reading.set()
        elif verb == "read slowly":
            (self.bytes_per_second,) = arguments
        elif verb == "cancel":
            self._sending.cancel()
        else:
            self._order.send_nowait((verb, *arguments))

    async def run(self, stream):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._read, stream)
            with self._sending:
                try:
                    self.ending = await self._obey(stream)
                except LOUD as error:
                    self.error = error
                    self.ending = "close"
            self.ending = self.ending or "abort"
            nursery.cancel_scope.cancel()

    async def _obey(self, stream):
        async for verb, *arguments in self._orders:
            if verb == "send" and self.half_closed_at is None:
                size, times = arguments
                for _ in range(times):
                    self.sent += (data := self._random.randbytes(size))
                    await stream.send_all(data)
            elif verb == "half-close" and self.half_closed_at is None:
                self.half_closed_at = trio.current_time()
                await stream.send_eof()
            elif verb == "read to the end":
                await self._stopped_reading.wait()
            elif verb in ("close", "abort", "fail"):
                return verb
        raise AssertionError

    async def _read(self, stream):
        try:
            while not self.saw_end:
                await self.is_reading.wait()
                with trio.CancelScope() as self._receiving:
                    self.received += (data := await stream.receive_some())
                    self.saw_end = not data
                    if pause := len(data) / self.bytes_per_second:
                        await trio.sleep(pause)
        except LOUD as error:
            self.error = error
        self._stopped_reading.set()


def is_prefix(part, whole):
    return whole.startswith(part)  # in a function, so that a failure does not print megabytes
