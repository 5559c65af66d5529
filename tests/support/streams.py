"""Connected pairs of the product's own streams."""

import socket

from forward.net.sockets import SocketStream


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        far, _ = listener.accept()
    for sock in (near, far):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return SocketStream(near), SocketStream(far)


def unix_pair():
    return tuple(map(SocketStream, socket.socketpair()))


async def read_all(stream):
    return b"".join([chunk async for chunk in stream])


async def read_exactly(stream, size):
    data = b""
    while len(data) < size:
        chunk = await stream.receive_some(size - len(data))
        assert chunk, f"the stream ended after {data[-100:]!r}"
        data += chunk
    return data
