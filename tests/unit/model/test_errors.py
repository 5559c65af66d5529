"""What an error carries, and the rule for trying again."""

import pickle

import pytest

from forward.kube.status import api_error
from forward.model.cuts import Cut, TunnelLost
from forward.model.errors import NeedsRelay, NoEndpoint, Refused, TlsError, Unavailable, copy_error, may_retry


def test_a_copy_can_add_to_the_fact_and_replace_the_cure():
    error = api_error(403, "bob cannot list pods")
    assert str(copy_error(error, " (twice)")) == "bob cannot list pods (twice); grant that in a Role"
    assert str(copy_error(error, cure="ask alice")) == "bob cannot list pods; ask alice"
    assert (error.fact, error.cure) == ("bob cannot list pods", "grant that in a Role")


@pytest.mark.parametrize(
    "error", [api_error(429, "busy", 3), NeedsRelay("far"), Cut("lost", cure="wait", may_have_arrived=False)]
)
def test_an_error_crosses_to_another_process_whole(error):
    arrived = pickle.loads(pickle.dumps(error))
    assert (type(arrived), str(arrived), vars(arrived)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize(
    ("error", "get", "post", "post_by_fallback"),
    [
        (Refused(), True, True, True),
        (NoEndpoint(), True, True, True),
        (Unavailable(), True, True, True),
        (api_error(429, "busy"), True, True, True),
        (api_error(403, "no"), False, False, True),
        (TlsError(), False, False, True),
        (TunnelLost(), True, False, False),
        (TunnelLost(may_have_arrived=False), True, True, True),
    ],
)
def test_what_may_have_arrived_is_sent_again_only_if_that_does_no_harm(error, get, post, post_by_fallback):
    assert may_retry(error, repeatable=True) is get
    assert may_retry(error) is post
    assert may_retry(error, by_fallback=True) is post_by_fallback
    assert not may_retry(error, replayable=False, by_fallback=True)
