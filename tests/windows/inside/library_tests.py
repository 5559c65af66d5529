"""The library in a program that runs on Windows, against the real cluster."""

import hashlib
import os
import signal
import socket
import threading
import time

import httpx
import pytest

import forward
from forward import Target
from tests.support.clients import connect, fetch, read_exactly
from tests.support.styles import STYLES

APP, WEB = Target.service("app", port=80), Target.service(selector="role=frontend", port=80)
ECHO = Target.service("app", port="echo")


@pytest.fixture(scope="module")
def cluster():
    with forward.sync.connect() as cluster:
        yield cluster


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
def test_each_style_requests_streams_and_forwards(style):
    async def main():
        async with style.connect() as cluster:
            answer = await cluster.request("PUT", APP, content=(body := os.urandom(3 << 20)))
            assert answer.json()["sha256"] == hashlib.sha256(body).hexdigest()
            assert (await cluster.api("services").get("web"))["kind"] == "Service"
            async with await cluster.open_stream(ECHO) as stream:
                await stream.send_all(b"x")
                assert await stream.receive_some() == b"x"
            for listen in (cluster.forward_tcp, cluster.forward_http):
                async with listen(WEB) as local:
                    assert (await cluster.request("GET", Target.url(local.url))).text.startswith("web-")
            with pytest.raises(forward.Cut):
                await cluster.request("GET", APP, "/bytes/100000?cut=1&framing=chunked")

    style.run(main)


@pytest.mark.parametrize("process", [False, True])
def test_a_port_is_kept_and_closed_later(cluster, process):
    local = cluster.forward_tcp(ECHO, process=process)
    with connect(local.port, b"\r\n\x1a") as connection:
        assert read_exactly(connection, 3) == b"\r\n\x1a"
    local.close()
    socket.create_server(("127.0.0.1", local.port)).close()


def test_a_port_that_we_listen_on_is_not_taken_a_second_time(cluster):
    with cluster.forward_tcp(WEB) as local:
        with pytest.raises(forward.ListenError, match="stop what holds it"):
            cluster.forward_tcp(ECHO, port=local.port)
        assert fetch(local.port).text.startswith("web-")


def test_httpx_reaches_a_service(cluster):
    with httpx.Client(transport=forward.httpx.Transport(cluster)) as client:
        assert client.get("http://web.default.svc/").text.startswith("web-")


def test_ctrl_c_interrupts_a_blocking_call(cluster):
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        cluster.request("GET", APP, "/slow/25")
    assert time.monotonic() - started < 20
