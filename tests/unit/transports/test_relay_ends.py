"""The start and the end of a relayed connection: an upload is seen through, and what failed stays failed."""

import json
import math
import re
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import trio

import forward
from forward.concurrency.nurseries import open_background
from forward.model.cuts import Cut
from forward.model.errors import Timeout
from forward.transports.relay import client
from tests.support.clients import free_port
from tests.support.exchange import echo, web
from tests.support.process import FORWARD
from tests.support.relay_scene import by_relay, far_clients, open_relay_scene, reset
from tests.support.waiting import wait_until

MB = 1_000_000


class Sink:
    """A pod's port that reads to the end, at a rate and after a pause. `size` is that of all connections."""

    def __init__(self, rate=math.inf, pause=0, half_closes=False):
        self.rate, self.pause, self.half_closes = rate, pause, half_closes
        self.size = self.connections = 0
        self.saw_end = False
        self.done = trio.Event()

    async def __call__(self, stream):
        self.connections += 1
        try:
            if self.half_closes:
                await stream.send_eof()
            await trio.sleep(self.pause)
            async for data in stream:
                self.size += len(data)
                await trio.sleep(len(data) / self.rate)
            self.saw_end = True
        finally:
            self.done.set()

    async def result(self):
        await self.done.wait()
        return self.size, self.saw_end


@asynccontextmanager
async def scene_of(handler):
    async with open_relay_scene() as scene:
        scene.pod_ip = scene.add_pod("web-0")
        scene.port = await scene.listen(scene.pod_ip, handler)
        scene.target = by_relay(scene.port)
        async with scene.connect() as scene.cluster:
            yield scene


async def dial(local):
    return await trio.open_tcp_stream(local.host, local.port)


async def upload(stream, size):
    async with stream:
        await stream.send_all(bytes(size))


def is_probing_a_full_peer(sock):
    _state, _congestion, _retransmits, _probes, backoff = sock.getsockopt(
        socket.IPPROTO_TCP, socket.TCP_INFO, 5
    )
    return backoff > 0


@pytest.fixture
def far():
    with far_clients():
        yield


async def test_an_upload_to_a_server_that_has_half_closed_outlives_a_silent_link(mock_clock):
    sink = Sink(half_closes=True)
    async with scene_of(sink) as scene, scene.cluster.forward_tcp(scene.target) as local:
        near = await dial(local)
        assert await near.receive_some() == b""
        scene.silence()
        await upload(near, 110_000)
        assert await sink.result() == (110_000, True)


async def test_an_upload_goes_on_for_as_long_as_a_slow_pod_reads(mock_clock):
    async with scene_of(sink := Sink(rate=20_000)) as scene:
        await upload(await scene.cluster.open_stream(scene.target), 2 * MB)
        assert sink.size > 1.5 * MB, "closing returned while the upload was still in the relay"
        assert await sink.result() == (2 * MB, True)


async def test_the_relay_sees_an_upload_through_for_a_client_that_did_not_wait(mock_clock):
    async with scene_of(sink := Sink(rate=20_000)) as scene:
        stream = await scene.cluster.open_stream(scene.target)
        await stream.send_all(bytes(2 * MB))
        stream.close()
        await trio.sleep(70)
        assert scene.relays[0].connections == 1
        assert await sink.result() == (2 * MB, True)
        assert scene.relays[0].totals.connections == {"ok": 1}


@pytest.mark.parametrize("pod", [{"pause": 4}, {"rate": 20_000}], ids=["late", "slower than the drain"])
@pytest.mark.parametrize("is_remote", [False, True])
async def test_leaving_a_forward_waits_for_what_a_client_has_left(is_remote, pod, mock_clock, request):
    if is_remote:
        request.getfixturevalue("far")
    async with scene_of(sink := Sink(**pod)) as scene:
        async with scene.connect() as cluster, cluster.forward_tcp(scene.target) as local:
            await upload(await dial(local), MB)
            await trio.sleep(0.1)
        await scene.roll_relay(0)
        assert await sink.result() == (MB, True)


@pytest.mark.parametrize("size", [1000, 70_000, 110_000], ids=["sent", "in the process", "in the socket"])
async def test_a_block_that_gives_an_upload_up_raises_wherever_its_end_waits(size, mock_clock, caplog):
    async with scene_of(Sink()) as scene:
        with pytest.raises(Cut, match="did not all arrive"):
            async with scene.cluster.forward_tcp(scene.target) as local:
                near = await dial(local)
                await trio.sleep(0.1)
                scene.silence(math.inf)
                await upload(near, size)
    assert "are lost" in caplog.text


@pytest.mark.parametrize("half_closes", [False, True])
async def test_leaving_a_forward_soon_resets_a_far_client_that_only_listens(half_closes, far, mock_clock):
    async with scene_of(Sink(pause=math.inf)) as scene:
        async with scene.cluster.forward_tcp(scene.target) as local:
            near = await dial(local)
            await near.send_all(b"question")
            if half_closes:
                await near.send_eof()
            await trio.sleep(1)
            left_at = trio.current_time()
        assert trio.current_time() - left_at < 3
        with pytest.raises(trio.BrokenResourceError):
            await near.receive_some()


async def test_a_draining_relay_stays_until_the_pod_has_the_upload(mock_clock):
    async with scene_of(sink := Sink(rate=100_000)) as scene:
        stream = await scene.cluster.open_stream(scene.target)
        await stream.send_all(bytes(1_500_000))
        stream.close()
        await scene.roll_relay(120)
        assert sink.size > 1_100_000, "the relay left while the upload was in its socket"
        assert await sink.result() == (1_500_000, True)


@pytest.mark.parametrize("cause", ["stall", "drain"])
async def test_giving_up_is_a_reset_and_both_ends_count_the_loss(cause, mock_clock, caplog):
    async with scene_of(sink := Sink(pause=100)) as scene:
        stream = await scene.cluster.open_stream(scene.target)
        await stream.send_all(bytes(MB))
        await trio.sleep(1)
        # The kernel sends the last bytes that fit by the real clock, which could be between the two counts.
        wait_until(lambda: is_probing_a_full_peer(scene.relays[0].destinations[0].socket))
        if cause == "drain":
            scene.nursery.start_soon(scene.roll_relay, 5)
        with pytest.raises(Cut, match=r"up to \d+ bytes are lost") as told:
            await stream.aclose()
        size, saw_end = await sink.result()
    assert not saw_end
    assert f"up to {MB - size} bytes" in str(told.value)
    assert re.search(rf"session 1 to \S+: {MB - size} bytes are lost", caplog.text)


async def test_a_last_word_to_a_server_that_has_closed_is_no_failure(mock_clock):
    async with scene_of(lambda stream: stream.send_all(b"bye")) as scene:
        stream = await scene.cluster.open_stream(scene.target)
        assert [data async for data in stream] == [b"bye"]
        await upload(stream, 24)


@pytest.mark.parametrize("watch", ["current", "behind", "behind, and pods may not be read"])
async def test_a_connection_whose_pod_went_on_a_silent_link_moves_to_another(watch, mock_clock):
    async with open_relay_scene() as scene, scene.connect() as cluster:
        port = await scene.listen(scene.add_pod("web-0"), stranger := Sink())
        scene.api.add_service("web", {"app": "web"}, {80: port})
        target = forward.Target.service("web", port=80, transport="relay")
        async with cluster.forward_tcp(target) as local:
            await trio.sleep(7)  # so that a watch which hangs now is not yet replaced when the link is
            scene.silence()
            await upload(await dial(local), 1000)
            await trio.sleep(4)
            if watch != "current":
                scene.api.hang_watches()
            if "may not" in watch:
                scene.api.forbid(resource="pods")
            scene.api.delete("pods", "web-0")
            await scene.listen(scene.add_pod("web-1"), successor := Sink(), port)
            with trio.move_on_after(60):
                await successor.done.wait()
            assert (stranger.connections, successor.size) == (0, 1000)


async def test_the_connect_timeout_holds_on_a_silent_link_and_the_request_never_runs(mock_clock):
    async with scene_of(sink := Sink()) as scene:
        async with scene.cluster.forward_http(scene.target, timeout=5) as local:
            scene.silence(40)
            near, started = await dial(local), trio.current_time()
            await near.send_all(b"POST /pay HTTP/1.1\r\nHost: web\r\nContent-Length: 0\r\n\r\n")
            assert (await near.receive_some()).startswith(b"HTTP/1.1 504")
            assert 5 <= trio.current_time() - started < 7
            await trio.sleep(70)
        assert scene.relays[0].totals.resumptions and not sink.connections


@pytest.mark.parametrize("sender", ["timed out", "closed", "closed, and its pod went"])
async def test_a_hop_that_delivers_an_old_link_late_opens_only_what_is_still_wanted(sender, mock_clock):
    async with scene_of(sink := Sink()) as scene, scene.cluster.forward_tcp(scene.target, timeout=5) as local:
        scene.silence(30)
        near = await dial(local)
        await near.send_all(b"pay")
        if sender != "timed out":
            await near.aclose()
        await trio.sleep(15)
        if "went" in sender:
            scene.api.delete("pods", "web-0")
            await scene.listen(scene.add_pod("web-1"), Sink(), scene.port)
        scene.api.thaw_tunnels()
        await trio.sleep(50)
        assert scene.relays[0].totals.resumptions
        assert (sink.connections, sink.size) == ((1, 3) if sender == "closed" else (0, 0))


async def test_a_connection_that_was_never_confirmed_may_have_arrived(mock_clock):
    async with scene_of(echo) as scene:
        await (await scene.cluster.open_stream(scene.target)).aclose()
        scene.silence(60)
        stream = await scene.cluster.open_stream(scene.target)
        await stream.send_all(b"pay")
        with pytest.raises(Timeout, match="did not confirm") as told:
            await stream.receive_some()
        assert told.value.may_have_arrived


@pytest.mark.parametrize("is_open", [False, True])
async def test_what_a_client_sent_on_a_silent_link_before_its_reset_never_arrives(is_open, mock_clock):
    async with scene_of(sink := Sink()) as scene, scene.cluster.forward_tcp(scene.target) as local:
        if not is_open:
            scene.silence()
        near = await dial(local)
        await trio.sleep(0.1)
        scene.silence()
        await near.send_all(b"pay")
        await trio.sleep(1)
        await reset(near)
        await trio.sleep(30)
        assert scene.relays[0].totals.resumptions
        assert (sink.connections, sink.size, sink.saw_end) == (is_open, 0, False)


async def test_a_client_that_closed_cleanly_is_delivered_even_after_its_connect_timeout(mock_clock):
    async with scene_of(sink := Sink()) as scene, scene.cluster.forward_tcp(scene.target, timeout=5) as local:
        scene.silence(40)
        await upload(await dial(local), 1000)
        assert await sink.result() == (1000, True)


async def test_links_that_are_greeted_and_carry_nothing_do_not_restart_the_resume_clock(mock_clock):
    async def freeze_each_link_once_greeted(self, link):
        is_greeted = await greet(self, link)
        scene.silence()
        return is_greeted

    greet = client.SessionClient._greet
    async with scene_of(echo) as scene:
        stream = await scene.cluster.open_stream(scene.target)
        await stream.send_all(b"hello")
        await stream.receive_some()
        with pytest.MonkeyPatch.context() as patch, trio.fail_after(140):
            patch.setattr(client.SessionClient, "_greet", freeze_each_link_once_greeted)
            scene.silence()
            await stream.send_all(b"anyone?")
            with pytest.raises(Cut, match=r"within 120 s|given up waiting"):
                await stream.receive_some()


async def test_after_a_sleep_no_connection_is_put_on_a_session_that_may_have_ended(mock_clock, monkeypatch):
    async with scene_of(echo) as scene:
        await (await scene.cluster.open_stream(scene.target)).aclose()
        scene.silence()
        for _ in range(200):
            scene.relays[0].tick()
        woken = client.time.time() + 200
        monkeypatch.setattr(client, "time", SimpleNamespace(time=lambda: woken))
        stream = await scene.cluster.open_stream(scene.target)
        await stream.send_all(b"hello")
        assert await stream.receive_some() == b"hello"
        assert scene.relays[0].totals.sessions == {"expired": 1}


LEAVES_A_CLUSTER_OPEN = """
import sys, forward.sync
block = forward.sync.connect(kubeconfig=sys.argv[1], relay="door")
cluster = block.__enter__()
target = forward.Target.pod("web-0", port=int(sys.argv[2]), transport="relay")
assert cluster.request("GET", target).status == 200
"""


@pytest.mark.parametrize("program", ["request", "library"])
async def test_a_process_that_exits_closes_its_connections_and_says_goodbye(program, tmp_path):
    async with open_relay_scene() as scene:
        port = str(await scene.listen(scene.add_pod("web-0"), web(b"hello")))
        scene.api.write_kubeconfig(kubeconfig := tmp_path / "kubeconfig")
        flags = ["--kubeconfig", kubeconfig, "--relay=door", "--transport=relay"]
        await trio.run_process(
            [FORWARD, "request", "web-0", port, "/", *flags]
            if program == "request"
            else [sys.executable, "-c", LEAVES_A_CLUSTER_OPEN, kubeconfig, port]
        )
        [relay] = scene.relays
        relay.drain()
        with trio.move_on_after(10):
            await relay.drained.wait()
        assert (relay.totals.sessions, relay.totals.connections) == ({"goodbye": 1}, {"ok": 1})


@pytest.mark.parametrize("is_remote", [False, True])
async def test_a_drain_goes_on_while_a_pod_reads_what_a_client_has_left(is_remote, mock_clock, request):
    if is_remote:
        request.getfixturevalue("far")
    async with scene_of(sink := Sink(rate=20_000)) as scene, scene.cluster.forward_tcp(scene.target) as local:
        await upload(await dial(local), MB)
        await trio.sleep(0.1)
        [running] = scene.cluster._engine.forwards.values()
        running.stop(5)  # as for SIGTERM or a reload
        assert await sink.result() == (MB, True)


async def test_an_exit_waits_for_a_pod_that_pauses_for_longer_than_the_drain(mock_clock):
    async with scene_of(sink := Sink()) as scene:
        async with scene.cluster.forward_tcp(scene.target) as local:
            near = await dial(local)
            await trio.sleep(0.1)
            scene.silence(35)
            await upload(near, 110_000)
        assert await sink.result() == (110_000, True)


@pytest.mark.parametrize("how", ["run -- COMMAND", "run", "tcp", "tcp, signalled twice", "tcp, half read"])
async def test_a_process_that_loses_an_upload_does_not_exit_0(how, tmp_path):
    async with open_relay_scene() as scene:
        arrived = trio.Event()

        async def stall(stream):
            await stream.receive_some(1)
            arrived.set()
            await trio.sleep_forever()

        port = await scene.listen(scene.add_pod("web-0"), stall)
        local = forward.LocalPort("127.0.0.1", free_port())
        target = {"kind": "pod", "name": "web-0", "port": port, "transport": "relay"}
        config = {
            "forwards": [{"name": "a", "listen": local.port, "target": target}],
            "shutdown": {"drain": 0.5},
        }
        (tmp_path / "forward.yaml").write_text(json.dumps(config))
        scene.api.write_kubeconfig(kubeconfig := tmp_path / "kubeconfig")
        argv = {
            "run": ["run", "-f", tmp_path / "forward.yaml"],
            "tcp": ["tcp", "web-0", f"{local.port}:{port}", "--transport=relay", "--drain-timeout=0.5s"],
        }[how[:3]] + ["--relay=door", "--kubeconfig", kubeconfig]
        if "COMMAND" in how:
            argv += ["--", "sh", "-c", "read line; exit 0"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        async with open_background() as nursery:
            process = await nursery.start(partial(trio.run_process, [FORWARD, *argv], check=False, **pipes))
            while not scene.links and process.returncode is None:  # noqa: ASYNC110
                await trio.sleep(0.05)
            with trio.move_on_after(1 if "half read" in how else math.inf):  # until every buffer is full
                await upload(await dial(local), 100 * MB if "half read" in how else 500_000)
            await arrived.wait()
            if "COMMAND" in how:
                await process.stdin.aclose()
            else:
                process.terminate()
            log = b""
            async for data in process.stderr:
                if b"waiting for a pod" in (log := log + data):
                    break
            if "twice" in how:
                process.terminate()
            else:
                scene.relays[0].stop()
            async for data in process.stderr:
                log += data
            assert await process.wait() == 1, log
            assert "twice" in how or log.count(b"bytes are lost") == 1, log


async def test_a_signal_during_the_start_does_not_hide_an_upload_that_waits_for_a_pod(tmp_path):
    async with open_relay_scene() as scene, open_background() as nursery:
        scene.api.add_service("web", {"app": "web"}, {80: 8080})
        scene.api.write_kubeconfig(kubeconfig := tmp_path / "kubeconfig")
        local = forward.LocalPort("127.0.0.1", free_port())
        argv = ["tcp", "svc/web", f"{local.port}:80", "--connect-timeout=3s", "--kubeconfig", kubeconfig]
        run = partial(trio.run_process, [FORWARD, *argv], check=False, stderr=subprocess.PIPE)
        process = await nursery.start(run)
        assert b"waiting up to" in await process.stderr.receive_some()
        await upload(await dial(local), 1000)
        process.terminate()
        assert await process.wait() == 1
