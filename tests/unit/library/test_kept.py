"""Clusters and ports that are kept and closed later: by a call, by the interpreter's exit, or in a fork."""

import asyncio
import json
import pickle
import queue
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import forward
from forward import Target
from forward.model.spec import Shutdown
from tests.support.apiserver import Apiserver
from tests.support.clients import is_listening
from tests.support.exchange import echo
from tests.support.styles import leaving_nothing
from tests.support.waiting import wait_until

ECHO, SINK, CLOSED = (Target.pod("web-0", port=port) for port in (1, 2, 9))
SIZE = 3_000_000

both_ways = pytest.mark.parametrize("process", [False, True], ids=["here", "child"])


@pytest.fixture
def api():
    async def sink(stream):
        size = 0
        try:
            async for data in stream:
                size += len(data)
                # The upload must outlast its client. But the pod catches up before the end, since the
                # scripted runtime drops a frame that it is still writing when its tunnel closes.
                if size < SIZE / 2:
                    await trio.sleep(len(data) / SIZE / 2)
        finally:
            api.uploads.put(size)

    api = Apiserver(second=0.2)
    api.uploads = queue.Queue()
    api.add_pod("web-0", {1: echo, 2: sink})
    with api.in_thread():
        yield api


def echoes(local):
    with socket.create_connection((local.host, local.port), timeout=10) as client:
        client.sendall(b"hello")
        return client.recv(5) == b"hello"


def upload(local):
    with socket.create_connection((local.host, local.port)) as client:
        client.sendall(bytes(SIZE))


def run_program(api, body, **names):
    head = """
        import asyncio, ctypes, json, os, signal, socket, sys, forward
        from forward import Target
        ECHO, SINK = Target.pod("web-0", port=1), Target.pod("web-0", port=2)
        globals().update(json.loads(sys.stdin.read()))
    """
    program = textwrap.dedent(head) + textwrap.dedent(body)
    given = json.dumps({"config": api.kubeconfig(), "SIZE": SIZE, **names})
    return subprocess.run(
        [sys.executable, "-c", program], input=given, capture_output=True, text=True, timeout=60
    )


@both_ways
def test_port_and_cluster_last_until_they_are_closed(api, process):
    with leaving_nothing():
        cluster = forward.sync.connect(kubeconfig=api.kubeconfig())
        first, second = cluster.forward_tcp(ECHO, process=process), cluster.forward_tcp(ECHO)
        assert isinstance(first, forward.LocalPort) and echoes(first)
        assert pickle.loads(pickle.dumps(first)) == forward.LocalPort("127.0.0.1", first.port)
        first.close()
        first.close()
        assert not is_listening(first.port) and echoes(second)
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda _: cluster.close(), range(4)))
        assert not is_listening(second.port)
        second.close()
    with pytest.raises(forward.ConfigError, match="ended"):
        cluster.forward_tcp(ECHO)


def test_asyncio_opens_in_one_loop_and_closes_in_another(api):
    async def start():
        cluster = await forward.aio.connect(kubeconfig=api.kubeconfig())
        return cluster, await asyncio.create_task(cluster.forward_tcp(ECHO)), await cluster.forward_tcp(ECHO)

    with leaving_nothing():
        cluster, first, second = asyncio.run(start())
        assert echoes(first)
        asyncio.run(first.aclose())
        assert not is_listening(first.port) and echoes(second)
        asyncio.run(cluster.aclose())
        assert not is_listening(second.port)


def test_collector_closes_nothing(api):
    done = run_program(
        api,
        """
        import gc
        port = forward.sync.connect(kubeconfig=config).forward_tcp(ECHO).port
        gc.collect()
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(b"hello")
            print(client.recv(5))
        """,
    )
    assert (done.stdout, done.stderr, done.returncode) == ("b'hello'\n", "", 0)


def test_close_from_a_finalizer_in_the_clusters_own_thread_does_not_hang(api):
    with leaving_nothing():
        cluster = forward.sync.connect(kubeconfig=api.kubeconfig())
        local = cluster.forward_tcp(ECHO)
        cluster._portal.soon(cluster.close)  # as when the collector runs a `__del__` there
        wait_until(lambda: not is_listening(local.port), 10, what="the port to close")
        cluster.close()


@both_ways
def test_closing_the_cluster_delivers_an_upload_even_after_an_error(api, process):
    with pytest.raises(KeyError), forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
        upload(cluster.forward_tcp(SINK, process=process))
        raise KeyError
    assert api.uploads.get(timeout=10) == SIZE


UPLOADS = {
    "blocking": """
        local = forward.sync.connect(kubeconfig=config).forward_tcp(SINK, process=process)
        with socket.create_connection((local.host, local.port)) as client:
            client.sendall(bytes(SIZE))
    """,
    "asyncio": """
        async def main():
            cluster = await forward.aio.connect(kubeconfig=config)
            local = await cluster.forward_tcp(SINK, process=process)
            with socket.create_connection((local.host, local.port)) as client:
                client.sendall(bytes(SIZE))
        asyncio.run(main())
    """,
    "socket left open": """
        local = forward.sync.connect(kubeconfig=config).forward_tcp(SINK, process=process)
        client = socket.create_connection((local.host, local.port))
        client.sendall(bytes(SIZE))
    """,
    "stream left open": """
        stream = forward.sync.connect(kubeconfig=config).open_stream(SINK)
        stream.send_all(bytes(SIZE))
    """,
    "exit in the block": """
        with forward.sync.connect(kubeconfig=config) as cluster, cluster.forward_tcp(SINK) as local:
            with socket.create_connection((local.host, local.port)) as client:
                client.sendall(bytes(SIZE))
            sys.exit()
    """,
}


@pytest.mark.parametrize(
    ("name", "process"), [*((name, False) for name in UPLOADS), ("socket left open", True)]
)
def test_exit_with_an_open_port_delivers_a_finished_upload(api, name, process):
    done = run_program(api, UPLOADS[name], process=process)
    assert (done.stderr, done.returncode) == ("", 0)
    assert api.uploads.get(timeout=10) == SIZE


@both_ways
def test_exit_does_not_wait_for_an_idle_client_or_an_unread_download(api, process):
    async def source(stream):
        await stream.receive_some()
        while True:
            await stream.send_all(bytes(65536))

    api.call(api.add_pod, "web-1", {1: source})
    started = time.monotonic()
    done = run_program(
        api,
        """
        import contextlib, threading
        def receive(stream):
            with contextlib.suppress(forward.ForwardError):
                stream.receive_some()
        cluster, clients = forward.sync.connect(kubeconfig=config), []
        for target in (ECHO, Target.pod("web-1", port=1)):
            local = cluster.forward_tcp(target, process=process)
            clients.append(socket.create_connection((local.host, local.port)))
            clients[-1].sendall(b"hello")
            clients[-1].recv(5)
            clients.append(cluster.open_stream(target))
            clients[-1].send_all(b"hello")
        # A thread that waits on a stream holds nothing up either.
        quiet = cluster.open_stream(SINK)
        quiet.send_all(b"hello")
        threading.Thread(target=receive, args=[quiet], daemon=True).start()
        """,
        process=process,
    )
    assert (done.stderr, done.returncode) == ("", 0)
    assert time.monotonic() - started < Shutdown.drain


@both_ways
def test_forked_child_may_exit_in_the_block_and_holds_no_port_or_connection(api, process):
    done = run_program(
        api,
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        ready, parents = socket.socketpair()
        with forward.sync.connect(kubeconfig=config) as cluster:
            with cluster.forward_tcp(ECHO, process=process) as local:
                with cluster.open_stream(ECHO), cluster.api("pods").watch():
                    if not os.fork():
                        sys.exit()
                print(os.wait()[1])
                client = socket.create_connection((local.host, local.port), timeout=10)
                client.sendall(b"hello")
                print(client.recv(5))
                if not os.fork():
                    parents.close()
                    ready.send(b"!"), ready.recv(1), os._exit(0)
                parents.recv(1)
        for attempt in (lambda: client.recv(1), lambda: socket.create_connection((local.host, local.port))):
            try:
                attempt()
            except OSError as error:
                print(type(error).__name__)
        """,
        process=process,
    )
    assert done.stderr == ""
    assert done.stdout.split() == ["0", "b'hello'", "ConnectionResetError", "ConnectionRefusedError"]


def test_trio_connect_under_asyncio_names_the_right_module():
    async def main():
        await forward.connect()

    with pytest.raises(forward.ConfigError, match=r"under asyncio, use forward\.aio\.connect"):
        asyncio.run(main())


@both_ways
def test_last_error_is_there_as_soon_as_the_client_fails_and_goes_with_a_success(api, process):
    with forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
        local = cluster.forward_tcp(CLOSED, process=process, timeout=0.5)
        assert local.last_error is None
        with pytest.raises(ConnectionResetError):
            echoes(local)
        assert isinstance(local.last_error, forward.Refused)
        api.call(api.add_pod, "web-0", {9: echo})
        wait_until(lambda: echoes(local), 10, what="the port to open", ignore=OSError)
        assert local.last_error is None
