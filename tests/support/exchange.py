"""HTTP/1.1 for the scripted apiserver and its pods, and ready-made pod handlers."""

import json
from http import HTTPStatus

import h11


class Peer:
    """One end of an HTTP connection. Bodies are read whole."""

    def __init__(self, stream, role=h11.SERVER):
        self.stream, self.state = stream, h11.Connection(role)

    async def next_event(self):
        while (event := self.state.next_event()) is h11.NEED_DATA:
            self.state.receive_data(await self.stream.receive_some())
        return event

    async def send(self, *events):
        await self.stream.send_all(b"".join(map(self.state.send, events)))

    async def next_request(self):
        """The head and the body, or None at the connection's end."""
        if self.state.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self.state.start_next_cycle()
        if self.state.our_state is not h11.IDLE:
            return None
        head, body = await self.next_event(), bytearray()
        if not isinstance(head, h11.Request):
            return None
        if self.state.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self.next_event(), h11.Data):
            body += event.data
        self._method = head.method
        return head, bytes(body)

    async def respond(self, status, body, headers=()):
        """`body` is bytes, or a value to send as JSON."""
        kind = "text/plain"
        if not isinstance(body, bytes):
            kind, body = "application/json", json.dumps(body).encode()
        headers = [("Content-Type", kind), ("Content-Length", str(len(body))), *headers]
        head = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers)
        await self.send(head, h11.Data(b"" if self._method == b"HEAD" else body), h11.EndOfMessage())


async def echo(stream):
    async for data in stream:
        await stream.send_all(data)


def greet(text):
    """A pod that speaks first, then echoes."""

    async def handler(stream):
        await stream.send_all(f"{text}\n".encode())
        await echo(stream)

    return handler


def web(answer):
    """An HTTP pod. `answer` is the body of every 200, or a function from (h11.Request, body) to one."""

    async def handler(stream):
        peer = Peer(stream)
        try:
            while request := await peer.next_request():
                await peer.respond(200, answer(*request) if callable(answer) else answer)
        except h11.RemoteProtocolError:
            return

    return handler
