"""`process=True`: a port that a child process serves with its parent's credentials."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

import forward
from forward import Target
from tests.support.apiserver import Apiserver
from tests.support.clients import fetch, is_listening
from tests.support.credentials import Plugin
from tests.support.exchange import echo, web
from tests.support.styles import STYLES, leaving_nothing
from tests.support.waiting import wait_until

ECHO, WEB, CLOSED = (Target.pod("web-0", port=port) for port in (1, 2, 9))


@pytest.fixture
def api():
    api = Apiserver(tls=True, second=0.2)
    api.add_pod("web-0", {1: echo, 2: web(b"hello")})
    with api.in_thread():
        yield api


def echoes(port):
    with socket.create_connection(("127.0.0.1", port), timeout=20) as client:
        client.sendall(b"hello")
        return client.recv(5) == b"hello"


def children(pid="self"):
    return {
        int(each)
        for path in Path(f"/proc/{pid}/task").glob("*/children")
        for each in path.read_text().split()
    }


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
def test_child_serves_http_and_ends_with_the_block(api, style):
    def check(local):
        [child] = children() - before
        for part in ("cmdline", "environ"):
            assert api.token.encode() not in Path(f"/proc/{child}/{part}").read_bytes()
        # Under trio, this blocks the only thread that could serve the port in this process.
        assert urllib.request.urlopen(local.url, timeout=20).read() == b"hello"

    async def main():
        async with (
            style.connect(kubeconfig=api.kubeconfig()) as cluster,
            cluster.forward_http(WEB, process=True) as local,
        ):
            check(local)

    before = children()
    with leaving_nothing():
        style.run(main)
    assert children() == before


def test_childs_errors_and_log_lines_are_the_parents(api, caplog):
    before = children()
    with forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
        with pytest.raises(forward.NotFound, match="no pod is named wbe"):
            cluster.forward_tcp(Target.pod("wbe", port=1), process=True, timeout=0.5)
        assert children() == before
        local = cluster.forward_tcp(CLOSED, process=True, timeout=0.5)
        with pytest.raises(ConnectionResetError):
            echoes(local.port)
        wait_until(lambda: "refused" in caplog.text, 10, what="the child's warning")
        [child] = children() - before
        os.kill(child, signal.SIGKILL)
        wait_until(lambda: "child process" in str(local.last_error), 10, what="its end to be noticed")
    assert [each.levelno for each in caplog.records if "child process" in each.message] == [logging.WARNING]


def test_cancelling_the_start_leaves_no_child(api):
    async def main():
        async with forward.aio.connect(kubeconfig=api.kubeconfig()) as cluster:
            opening = asyncio.create_task(cluster.forward_tcp(ECHO, process=True))
            await asyncio.to_thread(wait_until, lambda: children() - before, 10, what="the child")
            opening.cancel()
            await asyncio.wait([opening])
            assert opening.cancelled() and children() == before

    before = children()
    api.hang("list", "pods")
    with leaving_nothing():
        asyncio.run(main())


def echo_on_new_tunnels(port, stack):
    """More connections at once than there are spare tunnels, so that the apiserver sees the credentials."""
    for _ in range(12):
        client = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=20))
        client.sendall(b"hello")
        assert client.recv(5) == b"hello"


def test_parent_renews_a_refused_token_and_a_lasting_refusal_comes_through(api, tmp_path):
    def rotate(token):
        plugin.answers(token=token)
        api.token = token

    config, plugin = api.kubeconfig(), Plugin(tmp_path)
    config["users"][0]["user"] = plugin.user()
    rotate("first")
    with forward.sync.connect(kubeconfig=config, trusted=True) as cluster, ExitStack() as stack:
        tunnelled = cluster.forward_tcp(ECHO, process=True)
        proxied = cluster.forward_http(replace(WEB, transport="proxy"), process=True)
        rotate("second")
        echo_on_new_tunnels(tunnelled.port, stack)
        assert len(plugin.runs) == 2
        rotate("third")
        assert fetch(proxied.port).text == "hello"
        api.token = "withheld"
        with pytest.raises(ConnectionResetError):
            echo_on_new_tunnels(tunnelled.port, stack)
        assert isinstance(tunnelled.last_error, forward.Unauthorized)


PARENT = """
import ctypes, json, socket, sys, time, forward
cluster = forward.sync.connect(kubeconfig=json.loads(sys.argv[1]))
local = cluster.forward_tcp(forward.Target.pod("web-0", port=1), process=True)
with socket.create_connection((local.host, local.port)) as client:
    client.sendall(b"hello")
    # PyDLL keeps the GIL, as psycopg's cancel() does.
    received = ctypes.PyDLL(None).recv(client.fileno(), ctypes.create_string_buffer(9), 9, 0)
print(received, local.port, flush=True)
time.sleep(300)
"""


def test_child_serves_a_parent_that_cannot_run_and_ends_with_it(api):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, json.dumps(api.kubeconfig())], stdout=subprocess.PIPE
    ) as parent:
        try:
            received, port = map(int, parent.stdout.readline().split())
            assert received == 5
            [child] = children(parent.pid)
            parent.send_signal(signal.SIGSTOP)
            with ExitStack() as stack:
                echo_on_new_tunnels(port, stack)
        finally:
            parent.kill()
    wait_until(lambda: not is_running(child), 10, what="the child to end")
    assert not is_listening(port)


def is_running(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def test_frozen_program_is_told_that_it_has_no_interpreter(api, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
        with pytest.raises(forward.Unsupported, match="needs a Python interpreter"):
            cluster.forward_tcp(ECHO, process=True)
        assert echoes(cluster.forward_tcp(ECHO).port)
