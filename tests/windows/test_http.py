"""The main HTTP tests, again with `forward` on Windows."""

# This one goes first. A later test leaves a request open for a while, and the balancer then avoids its pod.
from tests.e2e.test_http import test_requests_of_one_connection_spread_over_the_pods  # noqa: F401

# isort: split
from tests.e2e.test_http import (  # noqa: F401
    app,
    test_app_gets_the_request_as_it_was_sent,
    test_bodies_stream_both_ways_at_once,
    test_body_cut_short_never_looks_whole,
    test_body_of_unknown_length_arrives_whole,
    test_concurrent_clients_get_their_own_answers,
    test_event_arrives_long_before_its_stream_ends,
    test_http_1_0_client_is_reset_when_a_body_is_cut,
    test_our_own_failure_is_marked_and_says_why_in_one_line,
    test_post_that_may_have_been_delivered_is_not_sent_again,
    test_posts_never_fail_because_the_app_closed_an_idle_connection,
    test_websocket_keeps_its_query_and_echoes,
)
