"""A byte stream inside the binary messages of an open WebSocket, as its client."""

from websockets.exceptions import InvalidState
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side, State

from forward.model.cuts import Cut
from forward.net.stream import Data, Layer, Stream

MAX_MESSAGE = 32 * 1024 * 1024


class WebSocketStream(Layer):
    def __init__(self, inner: Stream) -> None:
        super().__init__(inner)
        self._protocol = Protocol(Side.CLIENT, state=State.OPEN, max_size=MAX_MESSAGE)

    def _read(self) -> bytes | None:
        if not (data := self.inner.read()):
            return data
        self._protocol.receive_data(data)
        if self._protocol.parser_exc:
            raise Cut(f"malformed WebSocket frame: {self._protocol.parser_exc}")
        parts = []
        for frame in self._protocol.events_received():
            assert isinstance(frame, Frame)
            if frame.opcode is Opcode.TEXT:
                raise Cut("a text message arrived where bytes were due")
            if frame.opcode in (Opcode.BINARY, Opcode.CONT):
                parts.append(frame.data)
        self._flush()  # answers to the server's pings and close
        return b"".join(parts) or (b"" if self._protocol.close_rcvd else None)

    def write(self, data: Data) -> None:
        try:
            self._protocol.send_binary(data)
        except InvalidState as error:
            raise Cut("the server closed the WebSocket") from error
        self._flush()

    def _flush(self) -> None:
        for data in filter(None, self._protocol.data_to_send()):
            self.inner.write(data)
