"""The account of receipts, against a model of the runtime's five workers."""

from collections import deque
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forward.transports.portforward.receipts import (
    BULK,
    MAX_RECEIPTS,
    SLOW_FRAME,
    STALE_LIMIT,
    Receipts,
    Reuse,
    Upload,
)
from forward.transports.portforward.state import ChannelEvent, Ending
from forward.wire import spdy

DATA = "data"
QUEUE_LIMIT = 50


class Workers:
    """All of a stream's frames go to one worker, and PINGs go to each in turn."""

    def __init__(self, receipts):
        self.queues = [deque() for _ in range(5)]
        self._turns, self._receipts = cycle(self.queues), receipts

    def deal(self, pings):
        for ping in spdy.Decoder().feed(pings):
            next(self._turns).append(ping.id)

    def work(self, worker, frames):
        queue = self.queues[worker]
        for _ in range(min(frames, len(queue))):
            if (frame := queue.popleft()) != DATA:
                self._receipts.note_answer(frame)

    def holds_data(self):
        return any(DATA in queue for queue in self.queues)


workers = st.integers(0, 4)
steps = st.one_of(
    st.tuples(st.just("send"), st.sampled_from([1, 1000, SLOW_FRAME]), st.integers(1, 40)),
    st.tuples(st.just("work"), workers, st.sampled_from([1, 3, 100])),
    st.tuples(st.just("all work but"), workers),
    st.tuples(st.just("keep alive")),
)


@given(st.lists(st.tuples(workers, st.lists(steps, min_size=3, max_size=12)), min_size=2, max_size=6))
def test_a_tunnel_is_reused_only_once_every_frame_is_taken_and_always_then(connections):
    runtime = Workers(receipts := Receipts())
    for own, script in connections:
        receipts.note_begin()
        upload = Upload(receipts)
        for verb, *arguments in script:
            if verb == "send":
                size, count = arguments
                while count and receipts.due < MAX_RECEIPTS:
                    runtime.queues[own].append(DATA)
                    runtime.deal(upload.note_frame(size, False))
                    count -= 1
            elif verb == "work":
                runtime.work(*arguments)
            elif verb == "all work but":
                for worker in {*range(5)} - {*arguments}:
                    runtime.work(worker, 100)
            elif receipts.has_room:
                runtime.deal(receipts.ping())
            assert len(runtime.queues[own]) < QUEUE_LIMIT
        runtime.deal(upload.ask_last_receipt(False))
        receipts.note_end(Reuse.AFTER_RECEIPTS, 1, unread=0, is_stalled=False)
        for worker in sorted(range(5), key=own.__eq__):  # the worker with the data is the last
            assert not (receipts.allows_reuse and runtime.holds_data())
            runtime.work(worker, 1000)
        assert receipts.allows_reuse


@pytest.mark.parametrize(
    ("sizes", "is_answered", "events", "reuse"),
    [
        ([1, 1], False, "", Reuse.AFTER_RECEIPTS),
        ([1], False, "DATA_FIN ERROR_FIN", Reuse.AFTER_RECEIPTS),
        ([1, 1], True, "DATA_FIN ERROR_FIN", Reuse.AFTER_RECEIPTS),
        ([1, 1], False, "DATA_FIN ERROR_FIN", Reuse.NEVER),
        ([1], True, "ERROR_TEXT", Reuse.NEVER),
        ([], False, "RESET", Reuse.NEVER),
        ([BULK], False, "", Reuse.AFTER_VERDICT),
        ([BULK], True, "", Reuse.AFTER_RECEIPTS),
    ],
)
def test_what_a_connections_end_means_for_its_tunnel(sizes, is_answered, events, reuse):
    upload, ending = Upload(Receipts()), Ending()
    for size in sizes:
        upload.note_frame(size, False)
    for name in events.split():
        ending.handle(ChannelEvent[name])
    upload.ask_last_receipt(is_answered)
    assert upload.reuse(ending, is_answered) is reuse


def test_only_the_end_of_the_awaited_error_stream_frees_the_tunnel():
    receipts = Receipts()
    receipts.note_end(Reuse.AFTER_VERDICT, 5, unread=0, is_stalled=False)
    receipts.note_stale(5, 10, is_last=False)
    receipts.note_stale(7, 0, is_last=True)
    assert not receipts.allows_reuse
    receipts.note_stale(5, 0, is_last=True)
    assert receipts.allows_reuse
    receipts.note_stale(7, STALE_LIMIT, is_last=False)
    assert receipts.is_spent
