"""What stalled and aborted connections hold. The soak has the process's own figures."""

import contextlib
import gc
import socket

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

import forward
from forward import ConfigError, Cut, Target, pump
from forward.cli import ports
from forward.model.spec import parse_size
from forward.net.budget import budget
from forward.net.sockets import LARGEST_READ, SMALLEST_READ
from forward.net.stream import Stream
from forward.system.sockets import reset_on_close
from tests.support.apiserver import Apiserver
from tests.support.streams import read_exactly, tcp_pair, unix_pair

UNITS = {
    "": 1,
    "k": 1000,
    "Ki": 1 << 10,
    "M": 10**6,
    " MB": 10**6,
    "Mi": 1 << 20,
    "MiB": 1 << 20,
    "Gi": 1 << 30,
}


async def flood(stream):
    with contextlib.suppress(Cut, trio.ClosedResourceError):
        while True:
            await stream.send_all(bytes(1 << 20))


async def test_stalled_readers_share_one_budget_and_give_it_back(monkeypatch):
    count, before = 40, budget.held
    monkeypatch.setattr(budget, "limit", before + (1 << 20))
    ends = [(*unix_pair(), *tcp_pair()) for _ in range(count)]
    for *_, server in ends:  # as plain sockets, which are not counted themselves
        with contextlib.suppress(BlockingIOError):
            while True:
                server.socket.send(bytes(1 << 20))
    async with trio.open_nursery() as nursery:
        for _, near, far, _ in ends:
            nursery.start_soon(pump, near, far)
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert 0 < budget.held - before <= 1 << 20
        assert sum(
            far.bytes_received - near.bytes_sent for _, near, far, _ in ends
        ) < count * SMALLEST_READ + (1 << 20)
        await read_exactly(ends[0][0], 1 << 20)
        nursery.cancel_scope.cancel()
    for client, *_, server in ends:
        client.close(), server.close()
    assert budget.held == before


async def test_a_lone_download_grows_to_the_largest_read(nursery):
    near, far = tcp_pair()
    far.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * LARGEST_READ)
    nursery.start_soon(flood, near)
    async with near, far:
        for _ in range(10):
            await trio.testing.wait_all_tasks_blocked()
            await far.receive()
        assert far._read_size == LARGEST_READ


@pytest.mark.parametrize("protocol", ["tcp", "http"])
@pytest.mark.parametrize("breaker", ["client", "link"])
async def test_an_aborted_download_is_freed_without_the_collector(protocol, breaker):
    async def download(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            await stream.send_all(bytes(1 << 16))

    async with Apiserver().running() as api, forward.connect(kubeconfig=api.kubeconfig()) as cluster:
        api.add_pod("web", {80: download})
        gc.collect()
        gc.disable()
        try:
            async with getattr(cluster, f"forward_{protocol}")(Target.pod("web", port=80)) as local:
                client = await trio.open_tcp_stream("127.0.0.1", local.port)
                async with client:
                    await client.send_all(b"GET / HTTP/1.1\r\nHost: web\r\n\r\n")
                    await read_exactly(client, 500_000)
                    reset_on_close(client.socket)
                    if breaker == "link":
                        api.cut_connections()
                        with pytest.raises(trio.BrokenResourceError):
                            while await client.receive_some():
                                pass
            gc.set_debug(gc.DEBUG_SAVEALL)
            gc.collect()
            assert [each for each in gc.garbage if isinstance(each, Stream)] == []
        finally:
            gc.set_debug(0)
            gc.garbage.clear()
            gc.enable()


@given(number=st.integers(0, 999_999), unit=st.sampled_from(list(UNITS.items())))
def test_a_size_is_read_in_any_of_its_units(number, unit):
    assert parse_size(f"{number}{unit[0]}") == number * unit[1]


@pytest.mark.parametrize("text", ["", "Mi", "-1", "1.5Gi", "16m", "16 apples"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ConfigError, match="is not a size"):
        parse_size(text)


def test_the_flag_sets_the_budget(monkeypatch):
    monkeypatch.setattr(budget, "limit", 0)
    ports.tcp.make_context("tcp", ["svc/web", "80", "--memory-budget", "64Mi"])
    assert budget.limit == 64 << 20
