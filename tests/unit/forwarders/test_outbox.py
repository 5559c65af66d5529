import pytest
import trio
import trio.testing

from forward import Cut
from forward.forwarders.http.outbox import Outbox
from tests.support.streams import read_exactly, unix_pair


@pytest.fixture
async def pairs():
    made = [unix_pair() for _ in range(8)]
    yield made
    for pair in made:
        for end in pair:
            end.close()


async def test_the_answers_of_one_pass_have_all_left_when_the_first_returns(pairs):
    outbox, sent = Outbox(), []

    async def answer(stream, number):
        await outbox.write(stream, b"%d" % number)
        sent.append(sum(ours.bytes_sent for ours, _ in pairs))

    async with trio.open_nursery() as nursery:
        for number, (ours, _) in enumerate(pairs):
            nursery.start_soon(answer, ours, number)
    assert sent == [8] * 8
    assert [theirs.read() for _, theirs in pairs] == [b"%d" % number for number in range(8)]


async def test_an_error_goes_to_the_task_whose_client_broke(pairs):
    outbox, failed = Outbox(), set()

    async def answer(number):
        try:
            await outbox.write(pairs[number][0], b"x")
        except Cut:
            failed.add(number)

    for _, theirs in pairs[::2]:
        theirs.close()
    async with trio.open_nursery() as nursery:
        for number in range(8):
            nursery.start_soon(answer, number)
    assert failed == {0, 2, 4, 6}
    assert [theirs.read() for _, theirs in pairs[1::2]] == [b"x"] * 4


async def test_cancelling_leaves_nothing_behind_to_be_sent_later(pairs):
    ours, theirs = pairs[0]
    with trio.move_on_after(0):
        await Outbox().write(ours, b"whole")
    assert theirs.read() == b"whole"


async def test_a_client_that_is_alone_is_answered_at_once(pairs):
    outbox, (ours, theirs) = Outbox(), pairs[0]
    await outbox.write(ours, b"1")
    with trio.testing.assert_no_checkpoints():
        await outbox.write(ours, b"2")
    assert await read_exactly(theirs, 2) == b"12"
