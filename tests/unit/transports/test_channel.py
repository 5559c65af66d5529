"""A channel and its tunnel, against a container runtime that the test plays by hand."""

import struct

import pytest
import trio
import trio.testing

from forward.kube.endpoint import Endpoint
from forward.model.cuts import ClientCut, Cut, TunnelLost
from forward.model.errors import PodGone, Refused
from forward.transports.portforward import tunnel as tunnels
from forward.transports.portforward.channel import REFUSAL_LAG, Channel
from forward.transports.portforward.receipts import STALE_LIMIT, WINDOW_FRAMES
from forward.transports.portforward.tunnel import Tunnel
from tests.support.streams import unix_pair

POD = Endpoint("pod", "web-0", 80, "default", "uid")
PREAMBLE = b"error forwarding port 80 to pod abc, uid : "


class Runtime:
    def __init__(self):
        link, self.socket = unix_pair()
        self.tunnel = Tunnel(link)
        self.pings, self._buffer = [], b""

    def connect(self, half_close_timeout=15):
        channel = Channel(self.tunnel, POD, half_close_timeout, self)
        self.error_id, self.data_id = self.tunnel.pair.error_id, self.tunnel.pair.data_id
        return channel

    def note_lingering(self, channel):
        pass

    def take_back(self, channel):
        pass

    def heard(self):
        """What has arrived since the last call: SYN, PING, FIN or a payload for each frame."""
        while data := self.socket.read():
            self._buffer += data
        frames = []
        while self._buffer:
            first, second = struct.unpack_from("!II", self._buffer)
            end = 8 + (second & 0xFFFFFF)
            frame, self._buffer = self._buffer[:end], self._buffer[end:]
            if first == 0x80030006:
                self.pings.append(frame)
            frames.append(
                {0x80030001: "SYN", 0x80030006: "PING"}.get(first, "FIN" if second >> 24 else frame[8:])
            )
        return frames

    def answer_pings(self, count=None):
        answered, self.pings = self.pings[:count], self.pings[len(self.pings[:count]) :]
        self.socket.write(b"".join(answered))

    def say(self, payload, fin=False, stream_id=None):
        self.socket.write(struct.pack("!II", stream_id or self.data_id, fin << 24 | len(payload)) + payload)

    def end(self, error=b""):
        self.say(b"", fin=True)
        self.say(error, fin=True, stream_id=self.error_id)


@pytest.fixture
async def runtime():
    runtime = Runtime()
    yield runtime
    runtime.tunnel.close()
    runtime.socket.close()


async def test_first_bytes_leave_with_the_streams_and_one_answered_frame_needs_no_receipt(runtime):
    channel = runtime.connect()
    assert runtime.heard() == []
    await channel.send_all(b"GET")
    assert runtime.heard() == ["SYN", "SYN", b"GET"]
    runtime.say(b"200")
    assert await channel.receive_some() == b"200"
    await channel.aclose()
    assert runtime.heard() == ["FIN"]
    assert runtime.tunnel.is_ready


@pytest.mark.parametrize("follows", [True, False])
async def test_under_demand_a_fin_goes_with_the_next_connection_or_the_next_tick(runtime, follows):
    runtime.tunnel.is_in_demand = True
    async with runtime.connect() as channel:
        await channel.send_all(b"GET")
        runtime.say(b"200")
        await channel.receive_some()
    assert runtime.heard() == ["SYN", "SYN", b"GET"]
    if follows:
        await runtime.connect().send_all(b"PUT")
    else:
        runtime.tunnel.tick()
    assert runtime.heard() == ["FIN", *["FIN", "SYN", "SYN", b"PUT"] * follows]  # data's, then error's


async def test_a_tunnel_is_reused_only_after_all_five_pings_are_back(runtime):
    channel = runtime.connect()
    await channel.send_all(b"one")
    await channel.send_all(b"two")
    channel.close()
    assert runtime.heard()[-6:] == ["FIN", *["PING"] * 5]
    swallowed = runtime.pings.pop(1)
    runtime.answer_pings()
    runtime.tunnel.poll()
    assert not runtime.tunnel.is_ready
    runtime.socket.write(swallowed)
    runtime.tunnel.poll()
    assert runtime.tunnel.is_ready


async def test_an_earlier_connections_frames_never_reach_the_next(runtime):
    runtime.connect().close()
    old = runtime.data_id
    channel = runtime.connect()
    runtime.say(b"theirs", fin=True, stream_id=old)
    runtime.say(b"ours")
    assert await channel.receive_some() == b"ours"


async def test_a_tunnel_retires_after_its_connections_or_an_aborted_download(runtime, monkeypatch):
    channel = runtime.connect()
    channel.close()
    assert not runtime.tunnel.is_spent
    runtime.say(bytes(STALE_LIMIT + 1))
    for _ in range(5):
        runtime.tunnel.poll()
    assert runtime.tunnel.is_spent
    monkeypatch.setattr("forward.transports.portforward.receipts.MAX_CONNECTIONS", 2)
    runtime.connect().close()
    assert runtime.tunnel.is_spent


async def test_a_tunnel_retires_if_two_frames_may_have_followed_the_pods_end(runtime):
    """Teleport would answer the PINGs itself, and hide the worker that those frames have blocked."""
    channel = runtime.connect()
    await channel.send_all(b"one")
    await channel.send_all(b"two")
    runtime.end()
    assert await channel.receive_some() == b""
    channel.close()
    assert runtime.tunnel.is_spent


async def test_a_tunnel_retires_with_a_stalled_download_that_is_still_in_the_kernel(runtime):
    channel = runtime.connect()
    await channel.send_all(b"GET")
    runtime.say(bytes(60_000))
    while channel.pair.received < tunnels.UNREAD_LIMIT:
        runtime.tunnel.poll(is_ahead=True)
    channel.read()
    channel.close()
    assert runtime.tunnel.is_spent


async def test_an_upload_pauses_at_two_receipts_and_a_mere_sender_reads_them(runtime, nursery):
    channel = runtime.connect()

    async def upload():
        while True:
            await channel.send_all(b"x")

    nursery.start_soon(upload)
    await trio.testing.wait_all_tasks_blocked()
    assert runtime.heard() == ["SYN", "SYN", *([b"x"] * WINDOW_FRAMES + ["PING"] * 5) * 2]
    runtime.answer_pings(5)
    await trio.testing.wait_all_tasks_blocked(0.01)
    assert runtime.heard() == [b"x"] * WINDOW_FRAMES + ["PING"] * 5
    nursery.cancel_scope.cancel()


async def test_a_dialogue_needs_no_pings(runtime):
    channel = runtime.connect()
    for _ in range(3 * WINDOW_FRAMES):
        await channel.send_all(b"?")
        runtime.say(b"!")
        assert await channel.receive_some() == b"!"
    assert "PING" not in runtime.heard()


async def test_the_datas_end_counts_only_once_the_error_stream_has_ended_empty(runtime):
    channel = runtime.connect()
    await channel.send_all(b"x")
    runtime.say(b"", fin=True)
    assert channel.read() is None
    runtime.say(b"", fin=True, stream_id=runtime.error_id)
    assert channel.read() == b""


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (b'failed to connect to localhost:80 inside namespace "x": connection refused', Refused),
        (b'failed to find sandbox "x" in store: not found', PodGone),
        (b'network namespace for sandbox "x" is closed', PodGone),
        (b"read: connection reset by peer\x1b[2J", Cut),
    ],
)
async def test_the_runtimes_words_tell_whether_anything_was_delivered(runtime, text, kind):
    channel = runtime.connect()
    runtime.end(PREAMBLE + text)
    with pytest.raises(kind, match="pod web-0:80") as raised:
        await channel.receive_some()
    assert type(raised.value) is kind
    assert str(raised.value).isprintable()


async def test_what_arrived_before_a_tunnel_broke_is_read_and_then_the_cut(runtime):
    channel = runtime.connect()
    await channel.send_all(b"x")
    runtime.heard()
    runtime.say(b"part")
    runtime.socket.close()
    assert await channel.receive_some() == b"part"
    with pytest.raises(TunnelLost):
        await channel.receive_some()


@pytest.mark.parametrize(("answers", "ticks"), [(False, 15), (True, 16)])
async def test_a_half_close_is_held_until_the_pod_has_been_quiet(runtime, answers, ticks):
    channel = runtime.connect(half_close_timeout=15)
    await channel.send_all(b"x")
    await channel.send_eof()
    if answers:
        runtime.say(b"answer")
        await channel.receive_some()
    waited = 0
    while "FIN" not in runtime.heard() and waited < 99:
        runtime.answer_pings()
        channel.tick()
        waited += 1
    assert waited == ticks


async def test_giving_up_on_a_half_closed_client_without_an_answer_is_a_cut(runtime, mock_clock):
    channel = runtime.connect(half_close_timeout=1)
    await channel.send_eof()
    channel.tick()
    mock_clock.jump(1)
    runtime.end()
    with pytest.raises(Cut, match=r"did not answer within 1 s.*--transport relay"):
        await channel.receive_some()


@pytest.mark.parametrize("maybe_closed", [False, True])
async def test_giving_up_after_an_answer_is_a_cut_too(runtime, maybe_closed):
    channel = runtime.connect(half_close_timeout=1)
    await channel.send_all(b"?")
    runtime.say(b"part")
    assert await channel.receive_some() == b"part"
    await channel.send_eof(maybe_closed=maybe_closed)
    channel.tick()
    channel.tick()
    runtime.end()
    with pytest.raises(Cut) as raised:
        await channel.receive_some()
    # A client that has probably left is not worth a line in the log.
    assert isinstance(raised.value, ClientCut) == maybe_closed
    assert ("--transport relay" in str(raised.value)) != maybe_closed


async def test_a_pods_own_end_stays_clean_however_late_the_client_reads_it(runtime):
    channel = runtime.connect(half_close_timeout=1)
    await channel.send_all(b"?")
    runtime.say(b"whole")
    await channel.receive_some()
    await channel.send_eof()
    runtime.say(b"", fin=True)
    for _ in range(3):
        channel.tick()
    runtime.say(b"", fin=True, stream_id=runtime.error_id)
    assert await channel.receive_some() == b""


async def test_a_silent_tunnel_is_dead_within_15_ticks(runtime):
    for _ in range(tunnels.PING_TICKS + 1):
        runtime.tunnel.tick()
    assert not runtime.tunnel.is_ready
    assert not runtime.tunnel.failure
    for _ in range(10):
        runtime.tunnel.tick()
    assert "silent" in runtime.tunnel.failure


async def test_a_stalled_upload_is_not_death_and_never_fills_the_stuck_workers_queue(runtime):
    channel = runtime.connect()
    for _ in range(2 * WINDOW_FRAMES):
        channel.write(b"x")
    seen, stuck, kept_alive = 0, 2 * WINDOW_FRAMES, []
    for _ in range(3600):
        kept_alive.append(bool(runtime.heard()))
        for ping in runtime.pings:
            seen += 1
            stuck += seen % 5 == 0
            if seen % 5:
                runtime.socket.write(ping)
        runtime.pings.clear()
        channel.tick()
    assert not runtime.tunnel.failure
    assert stuck < 50
    assert any(kept_alive[-5:])


async def test_a_stalled_download_is_not_death_and_buffers_little(runtime):
    channel = runtime.connect()
    runtime.say(bytes(4 << 20))
    for _ in range(100):
        runtime.socket.write(b"")
        runtime.heard()
        channel.tick()
    assert not runtime.tunnel.failure
    assert len(channel.read()) <= 2 * tunnels.INBOX_LIMIT


def download(runtime, channel, ticks):
    """The pod sends, and the client reads it all that many seconds later."""
    runtime.say(bytes(64 << 10))
    for _ in range(ticks):
        channel.tick()
    while channel.read():
        pass


@pytest.mark.parametrize("is_half_closed", [False, True])
async def test_a_tunnel_may_be_silent_for_minutes_after_a_stall_but_not_for_ever(runtime, is_half_closed):
    channel = runtime.connect()
    await channel.send_all(b"GET")
    if is_half_closed:
        await channel.send_eof()
    download(runtime, channel, ticks=15)
    kept_alive = []
    for _ in range(250):
        channel.tick()
        kept_alive.append(bool(runtime.heard()))
    assert channel.read() is None
    assert any(kept_alive[-5:])
    for _ in range(60):
        channel.tick()
        runtime.heard()
    with pytest.raises(TunnelLost):
        channel.read()


async def test_a_stall_does_not_excuse_a_next_hop_that_acknowledges_nothing(runtime, monkeypatch):
    channel = runtime.connect()
    download(runtime, channel, ticks=15)
    monkeypatch.setattr(runtime.tunnel._socket, "unsent", lambda: 34)
    for _ in range(15):
        channel.tick()
    assert "silent" in runtime.tunnel.failure


@pytest.mark.parametrize("has_stalled", [False, True])
async def test_a_download_that_is_moving_again_is_found_dead_within_15_ticks(runtime, has_stalled):
    channel = runtime.connect()
    download(runtime, channel, ticks=15 * has_stalled)
    for _ in range(5):
        download(runtime, channel, ticks=1)
        runtime.heard()
        runtime.answer_pings()
        channel.read()
    for _ in range(15):
        channel.tick()
    assert "silent" in runtime.tunnel.failure


async def test_an_upload_that_outran_its_window_beside_an_unread_download_is_not_death(runtime):
    channel = runtime.connect()
    for _ in range(100 * WINDOW_FRAMES):
        channel.write(b"x")
        runtime.heard()
    assert len(runtime.pings) == 15
    for _ in range(100):
        channel.tick()
    assert not runtime.tunnel.failure


async def test_closing_waits_for_the_receipt_and_wakes_a_receiver(runtime, nursery):
    channel, events = runtime.connect(), []

    async def receive():
        with pytest.raises(trio.ClosedResourceError):
            await channel.receive_some()
        events.append("woken")

    async def close():
        await channel.aclose()
        events.append("closed")

    await channel.send_all(b"last words")
    nursery.start_soon(receive)
    await trio.testing.wait_all_tasks_blocked()
    nursery.start_soon(close)
    await trio.testing.wait_all_tasks_blocked()
    for _ in range(2):  # a pod that has said nothing takes two
        assert "closed" not in events
        runtime.heard()
        runtime.answer_pings()
        await trio.testing.wait_all_tasks_blocked(0.01)
    await trio.testing.wait_all_tasks_blocked(2 * REFUSAL_LAG)
    assert sorted(events) == ["closed", "woken"]
    assert runtime.tunnel.is_ready
