"""The table of a port-forwarded connection's end."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forward.transports.portforward.state import ChannelEvent, ClientState, Ending, PodState


def after(events):
    ending = Ending()
    for name in events.split():
        ending.handle(ChannelEvent[name])
    return ending


@pytest.mark.parametrize(
    ("events", "outcome", "owes_fin"),
    [
        ("DATA_FIN", None, True),
        ("DATA_FIN ERROR_FIN", PodState.ENDED, False),
        ("DATA_FIN ERROR_TEXT ERROR_FIN", PodState.FAILED, False),
        ("DATA_FIN TUNNEL_LOST", PodState.LOST, False),
        ("ERROR_TEXT", None, True),
        ("ERROR_TEXT RESET", PodState.FAILED, False),
        ("ERROR_FIN DATA", None, False),
        ("HALF_CLOSE", None, False),
        ("HALF_CLOSE EVICT", None, False),
        ("HALF_CLOSE TIMEOUT", None, True),
        ("HALF_CLOSE DATA DATA_FIN ERROR_FIN", PodState.ENDED, False),
        ("HALF_CLOSE DATA TIMEOUT DATA_FIN ERROR_FIN", ClientState.TIMED_OUT, False),
        ("HALF_CLOSE TIMEOUT DATA DATA_FIN ERROR_FIN", ClientState.TIMED_OUT, False),
        ("HALF_CLOSE TIMEOUT DATA_FIN ERROR_FIN", ClientState.TIMED_OUT, False),
        ("DATA CLOSE_OR_HALF_CLOSE TIMEOUT", ClientState.EVICTED, False),
        ("CLOSE_OR_HALF_CLOSE EVICT", ClientState.EVICTED, False),
        ("CLOSE_OR_HALF_CLOSE DATA EVICT", None, False),
        ("CLOSE_OR_HALF_CLOSE EVICT CLOSE", ClientState.EVICTED, True),
    ],
)
def test_an_order_of_events_has_its_outcome(events, outcome, owes_fin):
    assert (after(events).outcome, after(events).owes_fin) == (outcome, owes_fin)


@given(st.lists(st.sampled_from(ChannelEvent), max_size=10))
def test_any_order_sends_one_fin_at_most_and_keeps_its_first_outcome(events):
    ending, fins, outcomes = Ending(), 0, set()
    for event in [*events, ChannelEvent.TUNNEL_LOST]:
        ending.handle(event)
        outcomes |= {ending.outcome} - {None}
        if ending.owes_fin:
            ending.note_fin_sent()
            fins += 1
    assert fins <= 1
    assert len(outcomes) == 1
    if ending.outcome is PodState.ENDED:
        assert {ChannelEvent.DATA_FIN, ChannelEvent.ERROR_FIN} <= set(events)
