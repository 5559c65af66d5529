"""A stand-in for the NAT, VPN or load balancer on the way to the test cluster's apiserver."""

import contextlib
import json
import math
import socket
import struct
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.support import cluster


@dataclass(eq=False)
class _Link:
    near: socket.socket
    far: socket.socket
    client_port: int
    moved_at: float = field(default_factory=time.monotonic)
    swallows: bool = False

    def end(self):
        for each in (self.near, self.far):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class Relay:
    """Relays TCP within its `with` block. It ends a link on which no byte has moved for `idle_limit`."""

    def __init__(self, idle_limit=math.inf):
        self.attempts = []
        """When each client connected."""
        self.timed_out = 0
        self._idle_limit, self._links, self._table = idle_limit, set(), None
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._listener.settimeout(0.2)
        self.port = self._listener.getsockname()[1]
        self._until_cut, self._counting, self._has_cut = math.inf, threading.Lock(), threading.Event()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        self._listener.close()
        self.restore()
        self.cut()

    def kubeconfig(self, folder, original=None):
        """The path of a kubeconfig, by default the administrator's, that leads through the relay."""
        config = yaml.safe_load(Path(original or cluster.state("kubeconfig")).read_text())
        config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{self.port}"
        path = folder / f"relay-{self.port}"
        path.write_text(json.dumps(config))
        return path

    def cut(self):
        for link in list(self._links):
            link.end()

    def cut_after(self, size):
        """Pass `size` more bytes, either way, and end the link that has the next. Waits for that."""
        with self._counting:
            self._has_cut.clear()
            self._until_cut = size
        assert self._has_cut.wait(60), "the links stand still"

    def swallow(self):
        """The present links go on acknowledging bytes, and pass none on. New ones work."""
        for link in list(self._links):
            link.swallows = True

    def drop(self, *, new_links_too=False):
        """Drop every packet of the present links, until `restore`."""
        assert cluster.in_cluster(), "this would change the machine's own firewall"
        ports = ", ".join(str(link.client_port) for link in list(self._links))
        clients = "1-65535" if new_links_too else f"{{ {ports} }}"
        self._table = f"relay{self.port}"
        rules = f"""table ip {self._table} {{
            chain input {{
                type filter hook input priority 0
                ip daddr 127.0.0.1 tcp dport {self.port} tcp sport {clients} drop
                ip saddr 127.0.0.1 tcp sport {self.port} tcp dport {clients} drop
            }}
        }}"""
        cluster.run("nft", "-f", "-", input=rules + "\n")

    def restore(self):
        if self._table:
            cluster.run("nft", "delete", "table", "ip", self._table)
            self._table = None

    def _accept(self):
        while not self._stop.is_set():
            with contextlib.suppress(TimeoutError):
                near, (_, port) = self._listener.accept()
                self.attempts.append(time.monotonic())
                threading.Thread(target=self._serve, args=[near, port], daemon=True).start()
            for link in list(self._links):
                if time.monotonic() - link.moved_at > self._idle_limit:
                    self.timed_out += 1
                    self._links.discard(link)
                    link.end()

    def _serve(self, near, port):
        with near, socket.socket() as far:
            if far.connect_ex(("127.0.0.1", cluster.APISERVER_PORT)):
                near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return
            self._links.add(link := _Link(near, far, port))
            back = threading.Thread(target=self._carry, args=[link, far, near], daemon=True)
            back.start()
            self._carry(link, near, far)
            back.join()
            self._links.discard(link)

    def _carry(self, link, source, sink):
        with contextlib.suppress(OSError):
            self._copy(link, source, sink)
        if not link.swallows:
            link.end()

    def _copy(self, link, source, sink):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            link.moved_at = time.monotonic()
            passing = self._before_cut(len(data))
            if not link.swallows:
                sink.sendall(data[:passing])
            if passing < len(data):
                break

    def _before_cut(self, size):
        with self._counting:
            passing = min(size, self._until_cut)
            self._until_cut -= size
            if passing < size:
                self._until_cut = math.inf
                self._has_cut.set()
        return passing
