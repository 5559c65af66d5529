"""What the scripted apiserver can put under a tunnel: a WebSocket, and a link that dies silently."""

import contextlib

import trio
from websockets.exceptions import InvalidState
from websockets.frames import Opcode
from websockets.protocol import Protocol, Side


class Link:
    """Once frozen, it carries nothing either way, and does not show that the other side has gone."""

    def __init__(self, stream):
        self._stream, self.frozen = stream, False
        self.thawed = trio.Event()
        """Once set, what the client sent meanwhile arrives after all."""

    async def send_all(self, data):
        if not self.frozen:
            await self._stream.send_all(data)

    async def receive_some(self, max_bytes=None):
        data = await self._stream.receive_some(max_bytes)
        if self.frozen:
            await self.thawed.wait()
        return data


class WebSocketLink:
    """The server's side of a byte stream in binary messages."""

    def __init__(self, stream):
        self._stream, self._protocol = stream, Protocol(Side.SERVER, max_size=None)

    async def send_all(self, data):
        with contextlib.suppress(InvalidState):  # the client has closed, as the reader will find
            self._protocol.send_binary(data)
        await self._stream.send_all(b"".join(self._protocol.data_to_send()))

    async def receive_some(self, max_bytes=None):
        while not self._protocol.close_rcvd and (data := await self._stream.receive_some(max_bytes)):
            self._protocol.receive_data(data)
            frames = self._protocol.events_received()
            if payload := b"".join(f.data for f in frames if f.opcode in (Opcode.BINARY, Opcode.CONT)):
                return payload
        return b""
