"""A SPDY/3.1 session as moby/spdystream runs it, which every container runtime uses.

There is no flow control. One reader deals frames to five workers: a stream's by its id, and PINGs in turn.
A worker holds a DATA frame until the stream's owner reads it, and a full queue stops the reader.
"""

import contextlib
import itertools
import struct
import zlib

import trio

DATA, SYN_STREAM, SYN_REPLY, RST_STREAM, PING, GOAWAY = 0, 1, 2, 3, 6, 7
FIN = 1
CANCEL = 5
WORKERS = 5
QUEUE = 50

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


class Stream:
    def __init__(self, session, id, headers):
        self.id, self.headers = id, headers
        self.replied = trio.Event()
        self.finished = False  # whether this side has ended it
        self._session = session
        self._offer, self._frames = trio.open_memory_channel(0)

    async def read(self):
        """The next frame's payload, or b"" once the peer has ended the stream or either side has reset it."""
        with contextlib.suppress(trio.EndOfChannel):
            return await self._frames.receive()
        return b""

    async def write(self, data):
        await self._session.send_data(self.id, data)

    async def close(self):
        if not self.finished:
            self.finished = True
            await self._session.send_data(self.id, b"", FIN)

    async def reset(self):
        self.stop_input()
        if not self.finished:
            self.finished = True
            await self._session.send_control(RST_STREAM, struct.pack("!II", self.id, CANCEL))

    async def hand_over(self, payload):
        with contextlib.suppress(trio.ClosedResourceError):
            await self._offer.send(payload)

    def stop_input(self):
        """Readers get the end, a worker that holds a frame is freed, and later frames are dropped."""
        self._offer.close()
        self._session.streams.pop(self.id, None)


class Session:
    """Either end of a session. `on_stream` is called with each stream that the peer opens."""

    def __init__(self, link, on_stream=None):
        self.streams, self.pings = {}, 0
        self._link, self._on_stream = link, on_stream
        self._buffer = bytearray()
        self._ids = itertools.count(1, 2)
        self._inflate, self._deflate = zlib.decompressobj(zdict=DICTIONARY), zlib.compressobj()
        self._outbox, self._outgoing = trio.open_memory_channel(0)

    async def run(self):
        """Return when the link ends. Frames that the workers have not passed on by then are lost."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._write)
            queues = [trio.open_memory_channel(QUEUE) for _ in range(WORKERS)]
            for _, frames in queues:
                nursery.start_soon(self._work, frames)
            with contextlib.suppress(EOFError):
                await self._deal([queue for queue, _ in queues])
            nursery.cancel_scope.cancel()

    async def open(self, headers):
        stream = Stream(self, next(self._ids), headers)
        self.streams[stream.id] = stream
        await self.send_control(SYN_STREAM, struct.pack("!IIH", stream.id, 0, 0) + self._pack(headers))
        await stream.replied.wait()
        return stream

    async def send_data(self, id, data, flags=0):
        await self._outbox.send(struct.pack("!II", id, flags << 24 | len(data)) + data)

    async def send_control(self, kind, payload):
        await self._outbox.send(struct.pack("!HHI", 0x8003, kind, len(payload)) + payload)

    async def _write(self):  # a task of its own, so that a cancelled sender cannot leave half a frame
        async for frame in self._outgoing:
            await self._link.send_all(frame)

    async def _deal(self, queues):
        turns = itertools.cycle(queues)
        while True:
            first, second = struct.unpack("!II", await self._take(8))
            flags, payload = second >> 24, await self._take(second & 0xFFFFFF)
            kind, id = (first & 0xFFFF, int.from_bytes(payload[:4], "big")) if first >> 31 else (DATA, first)
            if kind == GOAWAY:
                return
            if kind == SYN_STREAM:
                self.streams[id] = Stream(self, id, self._unpack(payload[10:]))
            self.pings += kind == PING
            await (next(turns) if kind == PING else queues[id % WORKERS]).send((kind, id, flags, payload))

    async def _work(self, frames):
        async for kind, id, flags, payload in frames:
            if kind == PING:
                await self.send_control(PING, payload)
            elif stream := self.streams.get(id):
                if kind == SYN_STREAM:
                    await self.send_control(SYN_REPLY, struct.pack("!I", id) + self._pack({}))
                    self._on_stream(stream)
                elif kind == SYN_REPLY:
                    stream.replied.set()
                elif kind == DATA and payload:
                    await stream.hand_over(payload)
                stream.finished |= kind == RST_STREAM
                if kind == RST_STREAM or flags & FIN:
                    stream.stop_input()

    async def _take(self, size):
        while len(self._buffer) < size:
            if not (data := await self._link.receive_some(1 << 18)):
                raise EOFError
            self._buffer += data
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def _pack(self, headers):
        words = [struct.pack("!I", len(word)) + word.encode() for pair in headers.items() for word in pair]
        block = struct.pack("!I", len(headers)) + b"".join(words)
        return self._deflate.compress(block) + self._deflate.flush(zlib.Z_SYNC_FLUSH)

    def _unpack(self, block):
        data, position, words = self._inflate.decompress(block), 4, []
        while position < len(data):
            end = position + 4 + int.from_bytes(data[position : position + 4], "big")
            words.append(data[position + 4 : end].decode())
            position = end
        return dict(zip(words[::2], words[1::2], strict=True))
