"""HTTP behaviours. `/NAME/ARGUMENT?option=value` calls `page_NAME`; any other path describes the request."""

import base64
import hashlib
import json
import select
import struct
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl

from state import POD, blocks, record, records, stopping, unready

HTML = b'<a href="/next">next</a><p id="said">nothing</p><script src="/script"></script>'
SCRIPT = b"""
const socket = new WebSocket(`ws://${location.host}/ws?from=browser`);
socket.onmessage = (event) => { document.getElementById("said").textContent = event.data; };
"""


def serve(connection, idle_timeout=300):
    Handler(connection, connection.getpeername(), idle_timeout)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __init__(self, connection, peer, idle_timeout):
        self.idle_timeout = idle_timeout
        super().__init__(connection, peer, None)

    def handle(self):
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        poll.register(stopping, select.POLLIN)
        self.handle_one_request()
        while not self.close_connection and self.connection.fileno() in dict(
            poll.poll(self.idle_timeout * 1000)
        ):
            self.handle_one_request()

    def __getattr__(self, name):
        if name.startswith("do_"):  # every method
            return self.route
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def route(self):
        self.target = self.requestline.split()[1]  # `self.path` has been tidied
        path, _, query = self.target.partition("?")
        name, *arguments = path.removeprefix("/").split("/")
        self.options = dict(parse_qsl(query))
        self.trailers = []
        if page := getattr(self, f"page_{name}", None):
            if name not in ("mirror", "accept"):
                self.digest_body()
            page(*arguments)
        else:
            self.describe()

    def body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", "").lower():
            yield from self.exactly(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.line().partition(b";")[0], 16):
            yield from self.exactly(size)
            self.line()
        while line := self.line().strip():
            self.trailers.append(line.decode().split(": ", 1))

    def line(self):
        if line := self.rfile.readline():
            return line
        raise ConnectionError("the request was cut")

    def exactly(self, size):
        while size:
            if not (data := self.rfile.read1(min(size, 1 << 18))):
                raise ConnectionError("the request was cut")
            size -= len(data)
            yield data

    def digest_body(self):
        size, digest = 0, hashlib.sha256()
        for data in self.body():
            size += len(data)
            digest.update(data)
        return {"size": size, "sha256": digest.hexdigest()}

    def head(self, status, headers):
        self.send_response_only(status)
        for name, value in {"X-Pod": POD, "X-Method": self.command, **headers}.items():
            self.send_header(name, value)
        if stopping.is_set and "Connection" not in headers:
            self.send_header("Connection", "close")
        self.end_headers()

    def reply(self, body, status=200, headers=None):
        self.head(status, {"Content-Type": "text/plain", "Content-Length": len(body), **(headers or {})})
        if self.command != "HEAD":
            self.wfile.write(body)

    def reply_json(self, value):
        self.reply(json.dumps(value).encode(), headers={"Content-Type": "application/json"})

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def describe(self):
        request = {"pod": POD, "method": self.command, "target": self.target, **self.digest_body()}
        headers = {name.lower(): ", ".join(self.headers.get_all(name)) for name in self.headers}
        self.reply_json({**request, "headers": headers, "trailers": dict(self.trailers)})

    def page_ready(self, change=None):
        """The readiness probe; `/ready/off` and `/ready/on` switch it."""
        if change:
            (unready.set if change == "off" else unready.clear)()
        self.reply(b"", 503 if unready.is_set() and not change else 200)

    def page_html(self):
        self.reply(HTML, headers={"Content-Type": "text/html"})

    def page_script(self):
        self.reply(SCRIPT, headers={"Content-Type": "text/javascript"})

    def page_moved(self):
        self.reply(b"", 302, {"Location": "/next"})

    def page_cors(self):
        self.reply(b"", headers={"Access-Control-Allow-Origin": "*", "Access-Control-Allow-Methods": "PUT"})

    def page_status(self, status):
        self.reply(b"from the app\n", int(status), {"Retry-After": "7"})

    def page_slow(self, seconds):
        time.sleep(float(seconds))
        self.reply(POD.encode())

    def page_record(self, key):
        """Note the delivery; with `?drop=1`, close without an answer."""
        record(key, self.command)
        if "drop" in self.options:
            self.close_connection = True
        else:
            self.reply(POD.encode())

    def page_accept(self, key, seconds):
        """Say yes, then read the body after a pause, and note its size. Options: after (seconds), keep."""
        time.sleep(float(self.options.get("after", 0)))
        self.reply(b"", 202, {} if "keep" in self.options else {"Connection": "close"})
        time.sleep(float(seconds))
        record(key, self.digest_body()["size"])

    def page_records(self, key):
        self.reply_json(records.get(key, []))

    def page_hints(self):
        self.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </script>; rel=preload\r\n\r\n")
        self.reply(b"after hints")

    def page_trailers(self):
        self.head(200, {"Transfer-Encoding": "chunked", "Trailer": "X-Sum"})
        self.chunk(b"one")
        self.chunk(b"two")
        self.wfile.write(b"0\r\nX-Sum: 6\r\n\r\n")

    def page_mirror(self):
        """Send the request's body back as it arrives."""
        self.head(200, {"Transfer-Encoding": "chunked"})
        for data in self.body():
            self.chunk(data)
        self.chunk(b"")

    def page_events(self, count):
        """Server-sent events, `?every=` seconds apart."""
        self.head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for number in range(int(count)):
            time.sleep(float(self.options.get("every", 0.1)) if number else 0)
            self.chunk(b"data: %d\n\n" % number)
        self.chunk(b"")

    def page_bytes(self, size):
        """A body whose digest is in `X-Sha256`. Options: seed, framing, pause (per block), cut (at half)."""
        size, seed = int(size), int(self.options.get("seed", 0))
        framing = self.options.get("framing", "length")
        digest = hashlib.sha256()
        for block in blocks(size, seed):
            digest.update(block)
        framings = {
            "length": {"Content-Length": size},
            "chunked": {"Transfer-Encoding": "chunked"},
            "close": {"Connection": "close"},
        }
        self.head(200, {"X-Sha256": digest.hexdigest(), **framings[framing]})
        write = self.chunk if framing == "chunked" else self.wfile.write
        for block in blocks(size // 2 if "cut" in self.options else size, seed):
            write(block)
            if "pause" in self.options:
                time.sleep(float(self.options["pause"]))
        if "cut" in self.options:
            self.close_connection = True
        else:
            write(b"")

    def page_upgrade(self):
        """Switch to whatever protocol was asked for, and echo."""
        self.head(101, {"Connection": "Upgrade", "Upgrade": self.headers["Upgrade"]})
        self.close_connection = True
        while data := self.rfile.read1(1 << 18):
            self.wfile.write(data)

    def page_ws(self):
        """A WebSocket that says the request's target, then echoes."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.head(101, {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Accept": accept})
        self.close_connection = True
        text, close, ping, pong = 0x81, 0x88, 0x89, 0x8A
        self.send_frame(text, self.target.encode())
        kind = None
        while kind != close:
            kind, size = self.read(2)
            size &= 0x7F
            if size >= 126:
                size = int.from_bytes(self.read(2 if size == 126 else 8), "big")
            mask = self.read(4)
            payload = bytes(byte ^ mask[index % 4] for index, byte in enumerate(self.read(size)))
            self.send_frame(pong if kind == ping else kind, payload)

    def read(self, size):
        return b"".join(self.exactly(size))

    def send_frame(self, kind, payload):
        size = len(payload)
        if size < 126:
            header = struct.pack("!BB", kind, size)
        elif size < 1 << 16:
            header = struct.pack("!BBH", kind, 126, size)
        else:
            header = struct.pack("!BBQ", kind, 127, size)
        self.wfile.write(header + payload)
