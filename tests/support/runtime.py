"""The container runtime's side of port-forward: SPDY/3.1, as containerd speaks it.

Like containerd it has no flow control, never passes a half-close on, and cuts a connection one second after
the client's FIN. Unlike it, it announces a pod's close at once, and late DATA does no harm.
"""

import contextlib
import struct
import zlib

import trio

SYN_STREAM, SYN_REPLY, RST_STREAM, PING, GOAWAY = 1, 2, 3, 6, 7
FIN = 1

# The header dictionary of the SPDY/3 specification, which kubectl compresses with.
_WORDS = (
    "options,head,post,put,delete,trace,accept,accept-charset,accept-encoding,accept-language,accept-ranges,"
    "age,allow,authorization,cache-control,connection,content-base,content-encoding,content-language,"
    "content-length,content-location,content-md5,content-range,content-type,date,etag,expect,expires,from,"
    "host,if-match,if-modified-since,if-none-match,if-range,if-unmodified-since,last-modified,location,"
    "max-forwards,pragma,proxy-authenticate,proxy-authorization,range,referer,retry-after,server,te,trailer,"
    "transfer-encoding,upgrade,user-agent,vary,via,warning,www-authenticate,method,get,status,200 OK,version,"
    "HTTP/1.1,url,public,set-cookie,keep-alive,origin"
)
DICTIONARY = b"".join(struct.pack("!I", len(word)) + word.encode() for word in _WORDS.split(",")) + (
    b"100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505"
    b"203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request401 Unauthorized"
    b"403 Forbidden404 Not Found500 Internal Server Error501 Not Implemented503 Service Unavailable"
    b"Jan Feb Mar Apr May Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMT"
    b"chunked,text/html,image/png,image/jpg,image/gif,application/xml,application/xhtml+xml,text/plain,"
    b"text/javascript,publicprivatemax-age=gzip,deflate,sdchcharset=utf-8charset=iso-8859-1,utf-,*,enq=0."
)


class PodGone(Exception):
    pass


class PodStream(trio.abc.Stream):
    """One forwarded connection, as a pod's handler sees it."""

    def __init__(self, tunnel, stream_id):
        self._tunnel, self._id = tunnel, stream_id
        self.inbox, self._received = trio.open_memory_channel(50)
        self._rest = b""
        self.ended = trio.CancelScope()  # by the handler, or by the client
        self.closed = False

    async def send_all(self, data):
        for start in range(0, len(data), 32768):
            if self.closed:
                raise trio.BrokenResourceError
            await self._tunnel.send_data(self._id, bytes(data[start : start + 32768]))

    async def wait_send_all_might_not_block(self):
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes=None):
        await trio.lowlevel.checkpoint_if_cancelled()
        with contextlib.suppress(trio.EndOfChannel):
            self._rest = self._rest or await self._received.receive()
        data = self._rest[:max_bytes]
        self._rest = self._rest[len(data) :]
        return data

    def stop_reading(self):
        self._received.close()

    async def aclose(self):
        self.ended.cancel()
        await trio.lowlevel.checkpoint()


class Tunnel:
    """One upgraded connection. `find_handler(port)` gives a pod's handler, or None, or raises PodGone."""

    def __init__(self, stream, find_handler):
        self._stream, self._find_handler = stream, find_handler
        self._buffer = bytearray()
        self._inflate, self._deflate = zlib.decompressobj(zdict=DICTIONARY), zlib.compressobj()
        self._pairs, self._streams = {}, {}
        self._outbox, self._outgoing = trio.open_memory_channel(0)
        self.connections = self.pings = 0
        self.closed = False

    async def serve(self):
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                with contextlib.suppress(EOFError):
                    await self._read(nursery)
                nursery.cancel_scope.cancel()
        finally:
            self.closed = True

    async def send_data(self, stream_id, data, flags=0):
        await self._outbox.send(struct.pack("!II", stream_id, flags << 24 | len(data)) + data)

    async def _send_control(self, kind, payload):
        await self._outbox.send(struct.pack("!HHI", 0x8003, kind, len(payload)) + payload)

    async def _write(self):  # a task of its own, so that a cancelled handler cannot leave half a frame
        async for frame in self._outgoing:
            await self._stream.send_all(frame)

    async def _take(self, size):
        while len(self._buffer) < size:
            if not (data := await self._stream.receive_some(1 << 18)):
                raise EOFError
            self._buffer += data
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    async def _read(self, nursery):
        while True:
            first, second = struct.unpack("!II", await self._take(8))
            flags, payload = second >> 24, await self._take(second & 0xFFFFFF)
            kind, subject = first & 0xFFFF, int.from_bytes(payload[:4], "big")
            if not first >> 31:
                if stream := self._streams.get(first):
                    with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                        if payload:
                            await stream.inbox.send(payload)
                    if flags & FIN:
                        stream.ended.deadline = trio.current_time() + 1
            elif kind == SYN_STREAM:
                await self._open(nursery, subject, self._headers(payload[10:]))
            elif kind == RST_STREAM and subject in self._streams:
                self._streams[subject].ended.cancel()
            elif kind == PING:
                self.pings += 1
                await self._send_control(PING, payload)
            elif kind == GOAWAY:
                return

    def _headers(self, block):
        data, position, words = self._inflate.decompress(block), 4, []
        while position < len(data):
            end = position + 4 + int.from_bytes(data[position : position + 4], "big")
            words.append(data[position + 4 : end].decode())
            position = end
        return dict(zip(words[::2], words[1::2], strict=True))

    async def _open(self, nursery, stream_id, headers):
        no_headers = self._deflate.compress(bytes(4)) + self._deflate.flush(zlib.Z_SYNC_FLUSH)
        await self._send_control(SYN_REPLY, struct.pack("!I", stream_id) + no_headers)
        pair = self._pairs.setdefault(headers["requestid"], {})
        pair[headers["streamtype"]] = stream_id
        if headers["streamtype"] == "data":
            self._streams[stream_id] = PodStream(self, stream_id)
        if len(pair) == 2:
            del self._pairs[headers["requestid"]]
            self.connections += 1
            nursery.start_soon(self._forward, nursery, int(headers["port"]), pair["data"], pair["error"])

    async def _forward(self, nursery, port, data_id, error_id):
        stream, problem = self._streams[data_id], None

        async def run(handler):
            nonlocal problem
            try:
                await handler(stream)
            except ConnectionResetError:
                problem = _in_pod(
                    f"read tcp4 127.0.0.1:40000->127.0.0.1:{port}: read: connection reset by peer"
                )
            except trio.BrokenResourceError:
                pass  # it wrote after the end
            finally:
                stream.stop_reading()
                stream.ended.cancel()

        try:
            if handler := self._find_handler(port):
                nursery.start_soon(run, handler)
                with stream.ended:
                    await trio.sleep_forever()
            else:
                problem = _in_pod(
                    f'failed to connect to localhost:{port} inside namespace "sandbox", '
                    f"IPv4: dial tcp4 127.0.0.1:{port}: connect: connection refused "
                    f"IPv6 dial tcp6 [::1]:{port}: connect: connection refused "
                )
        except PodGone:
            problem = 'failed to find sandbox "sandbox" in store: not found'
        if problem:
            stream.stop_reading()
        stream.closed = True
        stream.inbox.close()
        del self._streams[data_id]
        await self.send_data(data_id, b"", FIN)
        if problem:
            text = f"error forwarding port {port} to pod sandbox, uid : {problem}"
            await self.send_data(error_id, text.encode())
        await self.send_data(error_id, b"", FIN)


def _in_pod(problem):
    return f'failed to execute portforward in network namespace "/var/run/netns/cni-0": {problem}'
