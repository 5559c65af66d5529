"""The main TCP tests, again with `forward` on Windows."""

from tests.e2e.test_tcp import (  # noqa: F401
    app,
    test_64_mib_echoed_both_ways_at_once_come_back_equal,
    test_closed_port_resets_the_client_and_the_listener_goes_on,
    test_connections_spread_over_the_pods_of_a_service_found_by_its_own_label,
    test_half_closed_client_gets_the_answer_and_then_a_reset_if_the_pod_never_closes,
    test_reader_that_starts_late_gets_the_last_byte,
    test_reset_by_the_pod_resets_that_client_alone,
    test_server_may_speak_first,
    test_thirty_aborted_downloads_leave_the_next_one_working,
    test_upload_to_a_slow_pod_survives_an_immediate_close,
)
