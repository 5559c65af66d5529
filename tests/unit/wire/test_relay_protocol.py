"""The relay's protocol with no I/O: two sessions, a link that is cut at will, and the test's own clock."""

import contextlib
import hashlib
import random
from collections import deque

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from forward.wire.relay import frames
from forward.wire.relay.frames import AMOUNT, COUNT, Cause, Destination, ProtocolError, Reset, frame
from forward.wire.relay.greeting import Greeting, VersionError, parse_greeting
from forward.wire.relay.session import IDLE_TICKS, OVERDRAFT, Session
from forward.wire.relay.windows import INITIAL_CREDIT, KIB, MIB, MIN_SEND_WINDOW, WindowBudget

DB = Destination("db.example.internal", 5432, 10)
OPEN = frame(frames.OPEN, 1, DB.encode())
RELAYS_FIRST = 0x8000_0001


class Ends:
    """A client and a relay. `wires[end]` is what is on its way to that end."""

    def __init__(self, budget=32 * MIB, exposed=()):
        self.now = 0.0
        self.client, self.relay = (
            Session(WindowBudget(budget), lambda: self.now, is_relay=r, exposed=exposed)
            for r in (False, True)
        )
        self.other = {self.client: self.relay, self.relay: self.client}
        self.wires = {end: bytearray() for end in self.other}
        if exposed:
            self.cut()  # for the greetings

    def open(self, by=None):
        near = (by := by or self.client).open(DB)
        self.exchange()
        (far := self.other[by].connections[near.id]).confirm()
        self.exchange()
        return near, far

    def move(self, to, size=None):
        wire = self.wires[to]
        while data := self.other[to].outgoing():
            wire += data
        data = bytes(wire[:size])
        del wire[:size]
        to.receive(data)
        return len(data)

    def exchange(self):
        while self.move(self.relay) + self.move(self.client):
            pass

    def cut(self):
        greetings = {end: end.greeting() for end in self.other}
        for end, other in self.other.items():
            self.wires[end].clear()
            end.resume(greetings[other])

    def tick(self, count=1):
        for _ in range(count):
            self.now += 1
            self.client.tick()
            self.relay.tick()
            self.exchange()


class Flow:
    """Random bytes from one end of a connection to the other."""

    def __init__(self, source, sink, size):
        self.source, self.sink, self.left = source, sink, size
        self.sent, self.received, self.has_ended = hashlib.sha256(), hashlib.sha256(), False

    def write(self, rng):
        if self.left and not self.source.outbox:
            data = rng.randbytes(min(self.left, rng.choice([1, 100, 5000, 70_000, 300_000])))
            self.left -= len(data)
            self.sent.update(data)
            self.source.write(data)
            if not self.left:
                self.source.end()

    def read(self):
        self.received.update(data := self.sink.read())
        self.has_ended = self.sink.peer_ended and not data


@settings(max_examples=10)
@given(
    st.integers(),
    st.lists(st.sampled_from(["client", "relay"]), min_size=1, max_size=4),
    st.sampled_from([0, MIB, 32 * MIB]),
)
@example(0, ["relay", "client"], MIB)
def test_checksummed_streams_both_ways_survive_hundreds_of_cuts_at_random_points(seed, openers, budget):
    rng, ends, cuts = random.Random(seed), Ends(budget, [DB.port] * ("relay" in openers)), 0
    pairs = [ends.open(getattr(ends, opener)) for opener in openers]
    flows = [Flow(*each, 3 * MIB // len(pairs)) for pair in pairs for each in (pair, pair[::-1])]
    for _ in range(200_000):
        if all(flow.has_ended for flow in flows):
            break
        rng.choice(flows).write(rng)
        rng.choice(flows).read()
        end = rng.choice(list(ends.other))
        ends.move(end, rng.choice([1, 3, 9, 17, rng.randrange(2000), rng.randrange(30_000)]))
        ends.now += rng.choice([0, 0.001])
        if rng.random() < 0.01:
            end.tick()
        if rng.random() < 0.25:
            ends.cut()
            cuts += 1
        assert 0 <= end.budget.used <= budget
    assert cuts > 300
    assert all(flow.has_ended and flow.sent.digest() == flow.received.digest() for flow in flows)
    for near, far in pairs:
        near.close()
        far.close()
    ends.tick(IDLE_TICKS + 1)
    assert [(end.budget.used, end.connections, end.written - end.acknowledged) for end in ends.other] == [
        (0, {}, 0)
    ] * 2


def test_a_cut_at_any_byte_of_a_short_connection_loses_and_repeats_nothing():
    for point in range(100):
        ends = Ends()
        near = ends.client.open(DB)
        near.write(b"question")
        near.end()
        ends.move(ends.relay, point)
        ends.cut()
        ends.exchange()
        [far] = ends.relay.connections.values()
        assert (far.destination, far.read(), far.peer_ended) == (DB, b"question", True)
        far.confirm()
        far.write(b"answer")
        far.abort(Reset(Cause.BROKEN, "why"))
        ends.move(ends.client, point)
        ends.cut()
        ends.exchange()
        assert (near.is_open, near.read(), near.peer_ended, near.reset) == (
            True,
            b"answer",
            False,
            (0, "why"),
        )


@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize("by_relay", [True, False])
def test_nothing_more_arrives_of_a_connection_that_was_given_up_wherever_the_link_was_cut(is_new, by_relay):
    for point in range(130):
        ends = Ends(exposed=[DB.port] * by_relay)
        opener, dialer = (ends.relay, ends.client) if by_relay else (ends.client, ends.relay)
        kept, far_kept = ends.open(opener)
        near = opener.open(DB) if is_new else ends.open(opener)[0]
        kept.write(b"before ")
        near.write(b"POST /pay")
        near.end()
        late = opener.open(DB)
        late.write(b"late")
        kept.write(b"after")
        ends.move(dialer, point)
        far = dialer.connections.get(near.id)
        before = far and (far.arrived, far.peer_ended)
        near.abort(Reset(Cause.BROKEN))
        for size in (point % 7, point % 11, None):
            ends.cut()
            ends.move(dialer, size)
        assert dialer.connections.get(near.id) is far
        assert not far or (far.reset and (far.arrived, far.peer_ended) == before)
        assert (far_kept.read(), dialer.connections[late.id].read()) == (b"before after", b"late")
        assert max(kept.sent_until, late.sent_until, late.opened_until) <= dialer.received


@pytest.mark.parametrize("kind", [frames.END, frames.CLOSE])
def test_an_end_that_comes_before_opened_is_a_reset(kind):
    client = Ends().client
    near = client.open(DB)
    client.receive(frame(kind, near.id))
    assert near.reset and not near.peer_ended


def test_a_receipt_is_asked_only_of_a_peer_that_lists_the_feature():
    ends = Ends()
    near, far = ends.open()
    near.write(b"upload")
    assert not near.ask_for_receipt()
    ends.cut()
    assert near.ask_for_receipt() and not far.ask_for_receipt()
    ends.exchange()
    far.give_receipt(4)
    ends.exchange()
    assert (far.awaited, near.delivered) == (6, 4)


def test_the_bytes_of_version_1_are_these():
    ends = Ends()
    near = ends.client.open(Destination("db", 5432, 1.5))
    near.write(b"hi")
    near.end()
    near.close()
    ends.client.say_goodbye()
    assert ends.client.outgoing() == bytes.fromhex(
        "01000008 00000001 1538 000005dc 6462  00000002 00000001 6869  03000000 00000001  04000000 00000001"
        "0a000000 00000000"
    )
    assert (
        Greeting(token="t", received=7).encode() == b'forward-relay\n\0\1\0\x1d{"token": "t", "received": 7}'
    )


def test_closing_with_bytes_still_waiting_for_credit_is_a_reset():
    ends = Ends()
    near, far = ends.open()
    near.write(bytes(INITIAL_CREDIT + 1))
    near.close()
    ends.exchange()
    assert far.reset and not far.peer_ended


def test_the_end_of_a_session_resets_all_but_what_the_peer_had_closed():
    ends = Ends()
    (closed, whole), (_, cut) = ends.open(), ends.open()
    closed.write(b"all of it")
    closed.close()
    ends.exchange()
    ends.relay.end("gone")
    assert (whole.read(), whole.reset, cut.reset) == (b"all of it", None, (Cause.BROKEN, "gone"))


def download(ends, pairs, seconds, *, delay, rate=10**9, after_a_second=lambda: None):
    """Over a link of that one-way delay and rate. Returns the last second's bytes, and its longest queue."""
    step, block, free_at = 0.001, bytes(512 * KIB), 0
    links, got, queued = {end: deque() for end in ends.other}, 0, 0
    for done, remaining in enumerate(reversed(range(round(seconds / step)))):
        ends.now += step
        if done == 1 / step:
            after_a_second()
        for near, far in pairs:
            got += len(near.read()) * (remaining * step < 1)
            near.settle()
            while not far.outbox:
                far.write(block)
        if data := ends.relay.outgoing():
            queued = max(queued, (free_at - ends.now) * (remaining * step < 1))
            for start in range(0, len(data), 32 * KIB):
                piece = data[start : start + 32 * KIB]
                free_at = max(free_at, ends.now) + len(piece) / rate
                links[ends.client].append((free_at + delay, piece))
        links[ends.relay].append((ends.now + delay, ends.client.outgoing()))
        for end, link in links.items():
            while link and link[0][0] <= ends.now:
                end.receive(link.popleft()[1])
    for end, link in links.items():
        ends.wires[end] += b"".join(data for _, data in link)
    return got, queued


def test_windows_grow_to_fill_a_long_link_and_an_idle_connection_gives_that_up():
    ends = Ends()
    near, far = ends.open()
    got, _ = download(ends, [(near, far)], 1.8, delay=0.025, rate=100e6)
    assert got > 90e6
    while far.outbox or ends.wires[ends.client] or near.read():
        ends.exchange()
        near.read()
    ends.tick(IDLE_TICKS + 1)
    assert (far.credit, ends.client.budget.free, ends.relay.budget.free) == (
        INITIAL_CREDIT,
        32 * MIB,
        32 * MIB,
    )


def test_downloads_keep_little_queued_on_a_link_that_they_fill():
    ends = Ends()
    got, queued = download(ends, [ends.open() for _ in range(4)], 2, delay=0.002, rate=50e6)
    assert got > 45e6
    assert queued < 0.02


@pytest.mark.parametrize("rate", [50e6, 300e6], ids=["short of window", "short of credit"])
def test_a_download_queues_more_only_while_it_is_the_one_connection(rate):
    ends = Ends()
    _, queued = download(ends, [ends.open()], 1.5, delay=0.002, rate=rate)
    assert 0.03 < queued < 0.06
    ends = Ends()
    got, queued = download(
        ends, [ends.open()], 2.2, delay=0.002, rate=rate, after_a_second=lambda: ends.client.open(DB)
    )
    assert got > 0.9 * rate
    assert queued < 0.02


def test_a_small_write_passes_downloads_that_wait_for_their_turn():
    ends = Ends()
    *downloads, (near, far) = [ends.open() for _ in range(11)]
    for _, source in downloads:
        source.write(bytes(MIB))
    far.write(b"row")
    assert ends.move(ends.client) < MIN_SEND_WINDOW + INITIAL_CREDIT + KIB
    assert near.read() == b"row"


def test_stalled_readers_hold_half_of_the_budget_at_most_and_leave_the_rest_to_one_that_reads():
    ends, block, endless = Ends(), bytes(512 * KIB), bytes(32 * MIB)
    for _ in range(100):
        near, far = ends.open()
        absorbed = 0
        while absorbed < 3 * MIB:  # as by the kernel's buffers
            if not far.outbox:
                far.write(block)
            ends.exchange()
            absorbed += len(near.read())
            near.settle()
        far.write(endless)
    ends.tick(IDLE_TICKS + 1)
    assert 16 * MIB <= ends.client.budget.free < 17 * MIB
    got, _ = download(ends, [ends.open()], 2, delay=0.002, rate=100e6)
    assert got > 90e6


def test_a_peer_that_acknowledges_nothing_is_sent_a_bounded_amount():
    relay = Ends().relay
    for number in range(1, 200):
        relay.receive(
            frame(frames.OPEN, number, DB.encode()) + frame(frames.CREDIT, number, AMOUNT.pack(MIB))
        )
        while not relay.connections[number].outbox:
            relay.connections[number].write(bytes(1000))
    assert relay.written < MIN_SEND_WINDOW + OVERDRAFT + 2 * KIB
    with pytest.raises(ProtocolError, match="does not acknowledge"):
        for _ in range(10_000):
            relay.receive(frame(frames.OPEN, 1000, DB.encode()))
            relay.connections[1000].abort(Reset(Cause.NOT_ALLOWED, "x" * 500))


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        (frame(frames.DATA, 1, bytes(INITIAL_CREDIT + 1)), "ignored its credit"),
        (frame(frames.END, 1) + frame(frames.DATA, 1, b"x"), "after its end"),
        (frame(frames.CREDIT, 1, AMOUNT.pack(2**31)), "too much credit"),
        (frame(frames.RETURN, 1, AMOUNT.pack(INITIAL_CREDIT + 1)), "never had"),
        (frame(frames.CREDIT, 1, b"x"), "wrong length"),
        (frame(frames.RESET, 1), "no cause"),
        (frame(frames.RESET, 1, bytes(600))[:8], "too long"),
        (frame(frames.ACK, 0, COUNT.pack(1)), "counts 1 bytes"),
        (frame(77), "kind 77"),
        (OPEN, "out of place"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_peer_that_breaks_a_rule_is_told_apart(sent, complaint):
    relay = Ends().relay
    relay.receive(OPEN)
    with pytest.raises(ProtocolError, match=complaint):
        relay.receive(sent)


@pytest.mark.parametrize(
    ("exposed", "features", "number", "complaint"),
    [
        ([], ["expose"], 1, "out of place"),
        ([], ["expose"], RELAYS_FIRST, "out of place"),
        ([DB.port], [], RELAYS_FIRST, "out of place"),
        ([DB.port], ["expose"], 1, "out of place"),
        ([443], ["expose"], RELAYS_FIRST, "port 5432, which is not exposed"),
    ],
)
def test_a_relay_can_open_only_an_exposed_port_with_a_number_of_its_own(exposed, features, number, complaint):
    client = Session(WindowBudget(0), float, is_relay=False, exposed=exposed)
    client.resume(Greeting(features=features))
    with pytest.raises(ProtocolError, match=complaint):
        client.receive(frame(frames.OPEN, number, DB.encode()))
    assert not (client.connections or client.take_changed())


def test_the_upper_numbers_are_the_relays_only_where_ports_are_exposed():
    upper = frame(frames.OPEN, RELAYS_FIRST, DB.encode())
    (relay := Ends().relay).receive(upper)  # as from a client of the first release
    assert not relay.connections[RELAYS_FIRST].is_ours
    with pytest.raises(ProtocolError, match="out of place"):
        Ends(exposed=[443]).relay.receive(upper)


plausible = st.builds(
    frame,
    st.sampled_from([*range(14), frames.ACK, frames.PING]),
    st.sampled_from([0, 1, 2, RELAYS_FIRST, RELAYS_FIRST + 1]),
    st.binary(max_size=12) | st.integers(0, 2 * INITIAL_CREDIT).map(AMOUNT.pack) | st.just(b""),
)


@settings(max_examples=300)
@given(st.lists(plausible | st.binary(), max_size=20), st.booleans())
def test_garbage_is_a_protocol_error_at_worst_and_costs_the_budget_nothing(pieces, is_from_relay):
    end = Ends(exposed=[DB.port]).client if is_from_relay else Ends().relay
    with contextlib.suppress(ProtocolError):
        for piece in [frame(frames.OPEN, RELAYS_FIRST if is_from_relay else 1, DB.encode()), *pieces]:
            end.receive(piece)
            for connection in end.take_changed():
                connection.write(connection.read())
                connection.settle()
            end.outgoing()
            assert end.budget.used >= 0
    end.end("over")
    for connection in list(end.connections.values()):
        connection.close()
    assert end.budget.used == 0


greetings = st.builds(
    Greeting, token=st.text(max_size=40), received=st.integers(0, 2**63), refusal=st.text(max_size=9)
)


@given(greetings, st.binary())
def test_a_greeting_reads_back_once_it_is_whole(greeting, rest):
    data = greeting.encode()
    assert not any(parse_greeting(data[:size]) for size in range(len(data)))
    assert parse_greeting(data + rest) == (greeting, rest)


def greeting_of(body, version=1):
    return b"forward-relay\n" + version.to_bytes(2) + len(body).to_bytes(2) + body


@given(
    st.binary()
    | st.binary().map(greeting_of)
    | st.text('{}[]":,0.ntoke').map(lambda t: greeting_of(t.encode()))
)
def test_garbage_for_a_greeting_is_a_protocol_error_at_worst(data):
    with contextlib.suppress(ProtocolError):
        assert parse_greeting(data) in (None, (Greeting(), b""))


@pytest.mark.parametrize(
    "body", [b'{"received": "7"}', b'{"given_up": [[]]}', b'{"token": []}', b"[" * 4000, b"{}" + b" " * 5000]
)
def test_a_greeting_of_the_wrong_shape_is_refused(body):
    with pytest.raises(ProtocolError):
        parse_greeting(greeting_of(body))


def test_a_later_peer_may_add_keys_features_and_causes_but_not_change_the_version():
    later = greeting_of(b'{"token": "t", "features": ["udp"], "colour": 1}')
    assert parse_greeting(later) == (Greeting(token="t", features=["udp"]), b"")
    assert Reset.decode(b"\x63new") == (Cause.BROKEN, "new")
    with pytest.raises(VersionError, match=r"version 2 .* this end speaks 1"):
        parse_greeting(greeting_of(b"{}", version=2))
