"""The work. Each function returns its figures by row, or raises `Wrong`: a fast failure must not win."""

import contextlib
import re
import selectors
import socket
import statistics
import time
import zlib

from tests.bench.contenders import start
from tests.bench.stage import SINK_PORT
from tests.soak.relay import Relay as Link
from tests.support import network
from tests.support.cluster import run
from tests.support.process import Process

WRK_SECONDS = 3
TRANSFERS = 2

# Adding up in `done` costs nothing; checking each body in Lua would halve the load.
_WRK_REPORT = """
done = function(summary, latency)
  local e = summary.errors
  io.write(string.format("REPORT %d %d %d %d %d\\n", summary.requests, summary.duration, summary.bytes,
    e.connect + e.read + e.write + e.status + e.timeout, latency:percentile(99)))
end
"""


class Wrong(Exception):
    pass


def download(name, stage):
    with start(name, stage) as peer:
        small_request(peer, stage)
        buffer = memoryview(bytearray(1 << 20))
        cpu, began = peer.cpu_seconds(), time.perf_counter()
        with _connect(peer) as sock:
            for _ in range(TRANSFERS):
                sock.sendall(_request(peer, "/files/random"))
                head, body = _read_head(sock)
                _check(b" 200 " in head and stage.file.startswith(body), "the download's head")
                at = len(body)
                while at < len(stage.file):
                    size = sock.recv_into(buffer)
                    _check(size and stage.file.startswith(buffer[:size], at), "the downloaded bytes")
                    at += size
        seconds, total = time.perf_counter() - began, TRANSFERS * len(stage.file)
        return {"download": total / seconds / 1e6, "cpu": (peer.cpu_seconds() - cpu) / (total / 2**30)}


def upload(name, stage):
    crc = 0
    for _ in range(TRANSFERS):
        crc = zlib.crc32(stage.file, crc)
    with start(name, stage, SINK_PORT) as peer:
        _upload(peer, b"warm", 1, zlib.crc32(b"warm"))
        began = time.perf_counter()
        _upload(peer, stage.file, TRANSFERS, crc)
        return {"upload": TRANSFERS * len(stage.file) / (time.perf_counter() - began) / 1e6}


def one_connection(name, stage):
    with start(name, stage) as peer:
        return {"requests 1": _wrk(peer, stage, 1)[0]}


def many_connections(name, stage):
    with _start_afresh(name, stage) as peer:
        return {"requests 32": _wrk(peer, stage, 32)[0], "memory": peer.peak_megabytes()}


def new_connections(name, stage):
    with start(name, stage) as peer:
        return {"connections": _wrk(peer, stage, 8, close=True)[0]}


def new_connections_from_far_clients(name, stage):
    with start(name, stage) as peer, network.at("far"):
        return {"far connections": _wrk(peer, stage, 8, close=True)[0]}


def download_from_afar(name, stage):
    with start(name, stage, kubeconfig=stage.far_kubeconfig) as peer, _connect(peer) as sock:
        sock.sendall(_request(peer, "/files/1g") * 3)  # a fast contender is through one file within the time
        _read_for(sock, 2)  # for every window on the way to open
        return {"far download": _read_for(sock, WRK_SECONDS) / 1e6}


def beside_a_running_download(name, stage):
    with start(name, stage) as peer:
        urls = [f"http://127.0.0.1:{peer.port}/files/1g"] * 4
        with Process("curl", "-fsS", *(word for url in urls for word in ("-o", "/dev/null", url))) as curl:
            p99 = _wrk(peer, stage, 4)[1]
            _check(curl.status is None, "the download beside it")
        return {"p99 running": p99}


def across_a_cut_link(name, stage):
    with (
        Link() as link,
        start(name, stage, kubeconfig=link.kubeconfig(stage.folder)) as peer,
        _connect(peer) as sock,
    ):
        _ask(sock, peer, stage)
        time.sleep(1.5)  # a link that has only just come is replaced after a pause
        began = time.perf_counter()
        link.cut()
        _ask(sock, peer, stage)
        return {"cut link": (time.perf_counter() - began) * 1000}


def first_byte_from_afar(name, stage):
    with start(name, stage, kubeconfig=stage.far_kubeconfig) as peer:
        small_request(peer, stage)
        times = []
        for _ in range(7):
            time.sleep(0.1)
            began = time.perf_counter()
            small_request(peer, stage)
            times.append(time.perf_counter() - began)
        return {"first byte": statistics.median(times) * 1000}


def beside_a_stalled_download(name, stage):
    with start(name, stage) as peer:
        alone = _wrk(peer, stage, 4)[1]
        with _connect(peer) as stalled:
            stalled.sendall(_request(peer, "/files/1g"))
            time.sleep(1)  # until every buffer on the way is full
            return {"p99 alone": alone, "p99 stalled": _wrk(peer, stage, 4)[1]}


def start_up(name, stage):
    with start(name, stage) as peer:
        small_request(peer, stage)
        return {"start-up": (time.perf_counter() - peer.started) * 1000}


def start_for_a_service(name, stage):
    ways = {
        "service start": None,
        "far service start": stage.far_kubeconfig,
        "login service start": stage.login_kubeconfig,
    }
    figures = {}
    for row, kubeconfig in ways.items():
        with start(name, stage, kubeconfig=kubeconfig, service="web") as peer:
            small_request(peer, stage)
            figures[row] = (time.perf_counter() - peer.started) * 1000
    return figures


def cold_burst(name, stage):
    with start(name, stage) as peer:
        small_request(peer, stage)
        return {"burst": sorted(burst(peer, stage, 100, hold=False))[98] * 1000}


def held_connections(name, stage):
    figures = {}
    for count in (100, 1000):
        with _start_afresh(name, stage) as peer:
            small_request(peer, stage)
            before = peer.peak_megabytes()
            figures[f"{count} connections, time"] = max(burst(peer, stage, count, hold=True))
            figures[f"{count} connections, memory"] = peer.peak_megabytes() - before
    return figures


def small_request(peer, stage, close=False):
    """Returns the size of the whole response."""
    with _connect(peer) as sock:
        return _ask(sock, peer, stage, close)


def _ask(sock, peer, stage, close=False):
    sock.sendall(_request(peer, "/", close))
    head, body = _read_head(sock)
    while len(body) < len(stage.answer) and (more := sock.recv(4096)):
        body += more
    _check(body == stage.answer, "a small response")
    return len(head) + len(body)


def burst(peer, stage, count, hold):
    """Connect `count` times at once, and return the seconds until each answer."""
    times = []
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        began = time.perf_counter()
        for _ in range(count):
            sock = stack.enter_context(_connect(peer))
            sock.sendall(_request(peer, "/"))
            selector.register(sock, selectors.EVENT_READ, bytearray())
        while len(times) < count:
            _check(ready := selector.select(30), "a burst's answers")
            for key, _ in ready:
                _check(data := key.fileobj.recv(4096), "a burst's answer")
                key.data.extend(data)
                if key.data.endswith(stage.answer):
                    times.append(time.perf_counter() - began)
                    selector.unregister(key.fileobj)
                    if not hold:
                        key.fileobj.close()
    return times


def _start_afresh(name, stage):
    if name == "forward relay":
        stage.renew_relay()
    return start(name, stage)


def _read_for(sock, seconds):
    """Bytes a second."""
    buffer, total, began = bytearray(1 << 20), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        _check(size := sock.recv_into(buffer), "a long download")
        total += size
    return total / elapsed


def _wrk(peer, stage, connections, close=False):
    """Requests a second, and their p99 in milliseconds."""
    size = small_request(peer, stage, close)
    script = stage.folder / "report.lua"
    script.write_text(_WRK_REPORT)
    argv = [
        "wrk",
        "-t1",
        f"-c{connections}",
        "--timeout=2s",
        "-s",
        script,
        *["-H", "Connection: close"] * close,
    ]
    url = f"http://127.0.0.1:{peer.port}{peer.prefix}/"
    run(*argv, "-d1s", url)  # opens whatever the contender opens, and lets it settle
    report = re.search(r"REPORT (.*)", run(*argv, f"-d{WRK_SECONDS}s", url))
    requests, microseconds, received, errors, p99 = map(int, report[1].split())
    _check(requests and not errors, f"wrk's run ({requests} requests, {errors} errors)")
    _check(0 <= received - requests * size <= connections * size, "the number of bytes that wrk read")
    return requests / microseconds * 1e6, p99 / 1000


def _upload(peer, data, times, crc):
    with _connect(peer) as sock:
        sock.sendall((times * len(data)).to_bytes(8, "big"))
        view = memoryview(data)
        for at in [*range(0, len(data), 1 << 20)] * times:
            sock.sendall(view[at : at + (1 << 20)])
        _check(sock.recv(4) == crc.to_bytes(4, "big"), "the upload's checksum")


def _connect(peer):
    return socket.create_connection(("127.0.0.1", peer.port), timeout=5)


def _request(peer, path, close=False):
    closing = "Connection: close\r\n" * close
    return f"GET {peer.prefix}{path} HTTP/1.1\r\nHost: 127.0.0.1:{peer.port}\r\n{closing}\r\n".encode()


def _read_head(sock):
    data = b""
    while b"\r\n\r\n" not in data:
        _check(more := sock.recv(4096), "a response's head")
        data += more
    head, end, body = data.partition(b"\r\n\r\n")
    return head + end, body


def _check(condition, what):
    if not condition:
        raise Wrong(f"{what}: wrong or missing")
