"""Cancelling and Ctrl-C at each phase, and what threads add."""

import asyncio
import contextlib
import io
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import forward
from forward import Target
from tests.support.apiserver import Apiserver
from tests.support.exchange import echo, web
from tests.support.styles import STYLES, leaving_nothing
from tests.support.waiting import wait_until

WEB, ECHO, SILENT, HEAD_ONLY = (Target.pod("p", port=port) for port in range(1, 5))


@pytest.fixture
def api():
    async def silent(stream):
        async for _ in stream:
            api.heard = True

    async def head_only(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n")
        await silent(stream)

    api = Apiserver()
    api.heard = False
    api.add_pod("p", {1: web(lambda head, body: head.target + body), 2: echo, 3: silent, 4: head_only})
    with api.in_thread():
        yield api


async def endless():
    while True:
        yield bytes(1000)


async def read_body(cluster, api):
    async with cluster.stream("GET", HEAD_ONLY) as response:
        api.heard = True
        await response.read()


async def read_stream(cluster, api):
    async with cluster.forward_tcp(ECHO), await cluster.open_stream(SILENT) as stream:
        await stream.send_all(b"x")
        await stream.receive_some()


async def read_watch(cluster, api):
    async with cluster.api("configmaps").watch() as events:
        await anext(events)


def get(cluster, api):
    return cluster.request("GET", SILENT)


# What the apiserver leaves unanswered, the work, and how to tell that it has got there.
PHASES = {
    "lookup": ("pods", get, lambda api: api.seen("list")),
    "upgrade": ("pods/portforward", get, lambda api: api.seen(resource="pods/portforward")),
    "upload": (None, lambda cluster, _: cluster.request("PUT", SILENT, content=endless()), None),
    "head": (None, get, None),
    "body": (None, read_body, None),
    "stream": (None, read_stream, None),
    "discovery": ("", lambda cluster, _: cluster.api("jobs").list(), lambda api: api.requests),
    "watch": (None, read_watch, lambda api: api.watches),
}


def interrupt(style, main, is_there):
    """Stop `main` as its style would, once `is_there`. Fails unless it was still running."""
    stop = []

    async def under_trio():
        with trio.CancelScope() as scope:
            token = trio.lowlevel.current_trio_token()
            stop.append(lambda: token.run_sync_soon(scope.cancel))
            await main()
        assert scope.cancelled_caught

    async def under_asyncio():
        task = asyncio.create_task(main())
        stop.append(lambda: task.get_loop().call_soon_threadsafe(task.cancel))
        with pytest.raises(asyncio.CancelledError):
            await task

    async def blocking():
        with pytest.raises(KeyboardInterrupt):
            stop.append(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
            await main()

    with leaving_nothing(), ThreadPoolExecutor(1) as pool:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        try:
            pool.submit(lambda: wait_until(is_there) and stop[0]())
            style.run({"trio": under_trio, "aio": under_asyncio, "sync": blocking}[style.name])
        finally:
            signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
@pytest.mark.parametrize("phase", PHASES)
def test_interruption_leaves_no_thread_task_or_socket(api, style, phase):
    hung, work, is_there = PHASES[phase]
    if hung is not None:
        api.hang(resource=hung)

    async def main():
        async with style.connect(kubeconfig=api.kubeconfig()) as cluster:
            await work(cluster, api)

    interrupt(style, main, lambda: is_there(api) if is_there else api.heard)


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
def test_interrupted_login_ends_its_plugin(style, tmp_path):
    pid = tmp_path / "pid"
    config = Apiserver(tls=True)
    config.url = "https://127.0.0.1:1"  # never dialled
    config = config.kubeconfig()
    plugin = {"command": "sh", "args": ["-c", f"echo $$ > {pid}; exec sleep 60"]}
    config["users"][0]["user"] = {"exec": {"apiVersion": "client.authentication.k8s.io/v1beta1", **plugin}}

    async def main():
        async with style.connect(kubeconfig=config, trusted=True):
            pass

    interrupt(style, main, lambda: pid.exists() and pid.read_text())
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


def test_asyncio_cancellation_at_any_moment_loses_no_byte_or_event(api):
    async def persist(receive):
        patience = 0
        while True:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(receive(), patience := patience + 0.0001)

    async def main():
        async with forward.aio.connect(kubeconfig=api.kubeconfig()) as cluster:
            maps = cluster.api("configmaps")
            async with await cluster.open_stream(ECHO) as stream, maps.watch() as events:
                for number in range(60):
                    await stream.send_all(bytes([number]))
                    assert await persist(stream.receive_some) == bytes([number])
                    await maps.create({"metadata": {"name": f"m{number}"}})
                    assert (await persist(events.__anext__)).object["metadata"]["name"] == f"m{number}"

    asyncio.run(asyncio.wait_for(main(), 30))


def test_threads_share_one_blocking_cluster(api):
    with forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster, ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: cluster.request("PUT", WEB, f"/{n}", content=[b"x"]).text, range(64))
        assert list(answers) == [f"/{n}x" for n in range(64)]


def test_leaving_the_block_wakes_the_threads_that_wait(api):
    def watch(cluster):
        with cluster.api("configmaps").watch() as events:
            next(events)

    with leaving_nothing(), ThreadPoolExecutor(2) as pool:
        with forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
            waiting = [pool.submit(cluster.request, "GET", SILENT, timeout=None), pool.submit(watch, cluster)]
            wait_until(lambda: api.heard and api.watches)
        assert [type(each.exception(10)) for each in waiting] == [forward.ConfigError] * 2


def test_blocking_body_is_read_in_the_callers_thread(api):
    def body():
        yield threading.current_thread().name.encode()

    with forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
        assert cluster.request("PUT", WEB, content=body()).text == f"/{threading.current_thread().name}"
        assert cluster.request("PUT", WEB, content=io.BytesIO(b"a\nb")).text == "/a\nb"
        with pytest.raises(SystemExit):
            cluster.request("PUT", WEB, content=iter(sys.exit, None))


def test_blocking_stream_has_timeouts_and_only_forward_errors(api):
    with forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
        with cluster.open_stream(ECHO) as stream, pytest.raises(forward.Timeout):
            stream.receive_some(timeout=0.05)
        with pytest.raises(forward.ConfigError, match="closed"):
            stream.send_all(b"x")


def test_no_signal_handler_is_set_and_a_name_lookup_leaves_no_thread(api):
    config = api.kubeconfig()
    config["clusters"][0]["cluster"]["server"] = f"http://localhost:{api.port}"
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    with leaving_nothing(), forward.sync.connect(kubeconfig=config) as cluster:
        assert cluster.request("GET", WEB).text == "/"
        assert [signal.getsignal(number) for number in signal.valid_signals()] == handlers
