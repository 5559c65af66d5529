"""Batches the responses that are ready for several clients, and sends them back to back.

Each send wakes a local client, which on a busy machine takes the CPU from us. Sending responses one by one
would cost two context switches for every request.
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
        """Like `stream.write`, but first lets other tasks run, so that they can add their responses.

        The first of these tasks to resume writes the responses of all.
        """
        if id(stream) == self._last_client:  # with a single client there is nothing to batch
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
