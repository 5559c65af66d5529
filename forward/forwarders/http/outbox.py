"""Answers to many clients, sent back to back.

A send wakes a local client, which on a busy machine takes the processor from us. Answered one by one, every
request would cost two switches of process, and be handled with cold caches.
"""

from dataclasses import dataclass

import trio

from forward.net.stream import Data, Stream


@dataclass(slots=True)
class _Answer:
    stream: Stream
    data: Data
    is_held: bool = True
    error: Exception | None = None


class Outbox:
    def __init__(self) -> None:
        self._held: list[_Answer] = []
        self._last_client = 0

    async def write(self, stream: Stream, data: Data) -> None:
        """As `stream.write`, one pass of the event loop later. The first task to resume writes for all."""
        if id(stream) == self._last_client:  # a client that is alone has nothing to gain
            stream.write(data)
            return
        self._last_client = id(stream)
        self._held.append(answer := _Answer(stream, data))
        await trio.lowlevel.cancel_shielded_checkpoint()
        if answer.is_held:
            self._flush()
        if answer.error:
            raise answer.error

    def _flush(self) -> None:
        held, self._held = self._held, []
        for answer in held:
            answer.is_held = False
            try:
                answer.stream.write(answer.data)
            except Exception as error:
                answer.error = error
