"""The timer that registrations share. The pump's tests cover the steps."""

import sys

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import MockClock

from forward.concurrency.nurseries import open_background
from forward.net.poller import SOON_SECONDS, Poller, Registration

moments = st.integers(0, 20).map(lambda count: count * SOON_SECONDS / 7)


@pytest.mark.skipif(sys.platform != "linux", reason="the poller needs epoll")
@given(st.lists(st.tuples(moments, moments), max_size=8))
def test_each_registration_ends_at_its_own_time_whatever_the_others_do(plans):
    async def follow(poller, start, ends_after):
        await trio.sleep(start)
        registration = Registration(poller)
        registration.end_soon()
        with trio.move_on_after(ends_after):
            await registration.wait()
        assert trio.current_time() == pytest.approx(start + min(ends_after, SOON_SECONDS))

    async def main():
        poller = Poller()
        async with open_background() as background, trio.open_nursery() as nursery:
            background.start_soon(poller.run)
            for plan in plans:
                nursery.start_soon(follow, poller, *plan)
        assert not poller._deadlines

    trio.run(main, clock=MockClock(autojump_threshold=0))
