"""Runs in the pod: reads a length and that many bytes, and answers with their CRC-32."""

import socket
import zlib

buffer = memoryview(bytearray(1 << 20))
with socket.create_server(("", 9000)) as server:
    while True:
        with server.accept()[0] as client:
            try:
                left, crc = int.from_bytes(client.recv(8, socket.MSG_WAITALL), "big"), 0
                while left and (size := client.recv_into(buffer[:left])):
                    left, crc = left - size, zlib.crc32(buffer[:size], crc)
                client.sendall(crc.to_bytes(4, "big"))
            except OSError:
                pass
