"""`forward http` on the real cluster."""

import hashlib
import http.client
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from websockets.sync.client import connect as connect_websocket

from tests.support.clients import (
    HttpClient,
    connect,
    fetch,
    is_listening,
    read_exactly,
    read_to_end,
    read_until,
)
from tests.support.cluster import run, unique
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("near_and_far")
MIB = 1 << 20


@pytest.fixture(scope="module")
def app(module_forward):
    process = module_forward("http", "service", "-l", "role=fixture", ":http", ":brief", ":closed")
    return SimpleNamespace(
        process=process, **dict(zip(["http", "brief", "closed"], process.ports, strict=True))
    )


def send(port, line, *headers, body=b""):
    head = "".join(f"{each}\r\n" for each in [f"{line} HTTP/1.1", "Host: app.test", *headers, ""])
    return connect(port, head.encode() + body)


def read_head(connection):
    return read_until(connection, b"\r\n\r\n").lower()


def test_requests_of_one_connection_spread_over_the_pods(app, kubectl):
    with HttpClient(app.http) as client:
        answers = Counter(client.fetch().json()["pod"] for _ in range(100))
    assert answers.keys() == kubectl.pods("app=app")
    assert min(answers.values()) >= 20


def test_app_gets_the_request_as_it_was_sent(app):
    target, body = "/a%2Fb//c/../d?x=1&x=%2F+2&dryRun", os.urandom(100_000)
    headers = {"Host": "shop.test:81", "Authorization": "Bearer the-callers", "Cookie": "a=b"}
    seen = fetch(app.http, target, "PUT", body, headers).json()
    assert (seen["method"], seen["target"], seen["sha256"]) == (
        "PUT",
        target,
        hashlib.sha256(body).hexdigest(),
    )
    assert {name: seen["headers"].get(name.lower()) for name in headers} == headers


def test_app_gets_no_header_that_was_not_sent(app):
    assert fetch(app.http).json()["headers"].keys() - {"connection"} == {"host", "accept-encoding"}


def test_client_gets_html_location_and_cors_untouched(app):
    assert fetch(app.http, "/html").text.startswith('<a href="/next">next</a>')
    moved = fetch(app.http, "/moved")
    assert (moved.status, moved.headers["Location"]) == (302, "/next")
    cors = fetch(app.http, "/cors").headers
    assert (cors["Access-Control-Allow-Origin"], cors["Access-Control-Allow-Methods"]) == ("*", "PUT")
    assert "Cache-Control" not in cors


def test_apps_own_503_is_not_marked_as_ours(app):
    response = fetch(app.http, "/status/503")
    assert (response.status, response.text, response.headers["Retry-After"]) == (503, "from the app\n", "7")
    assert "Proxy-Status" not in response.headers


def test_our_own_failure_is_marked_and_says_why_in_one_line(app):
    response = fetch(app.closed)
    assert response.status == 502
    assert "error=" in response.headers["Proxy-Status"]
    assert "refused" in response.text.lower()
    assert len(response.text.splitlines()) == 1


def test_post_that_may_have_been_delivered_is_not_sent_again(app, kubectl):
    key = unique("post")
    response = fetch(app.http, f"/record/{key}?drop=1", "POST", b"once")
    assert response.status == 502
    assert "Proxy-Status" in response.headers
    assert kubectl("logs", "-l", "app=app", "--tail=-1").count(key) == 1


def test_upload_that_was_accepted_early_reaches_a_slow_app_whole(forward, namespace):
    namespace.deploy("app", replicas=1)
    port = forward("http", "-n", namespace.name, "svc/app", ":http").port
    sizes = [3 * MIB, 4 * MIB, 5 * MIB]  # around what the pod's socket and the tunnel hold between them
    with ThreadPoolExecutor() as pool:
        statuses = pool.map(lambda size: fetch(port, "/accept/it/5", "POST", bytes(size)).status, sizes)
        assert set(statuses) == {202}
    wait_until(lambda: sorted(fetch(port, "/records/it").json()) == sizes, deadline=15, what="whole bodies")


def test_chunked_request_keeps_its_trailers(app):
    body = b"3\r\none\r\n3\r\ntwo\r\n0\r\nX-Sum: 6\r\n\r\n"
    headers = {"Transfer-Encoding": "chunked", "Trailer": "X-Sum"}
    seen = fetch(app.http, "/", "POST", body, headers).json()
    assert seen["sha256"] == hashlib.sha256(b"onetwo").hexdigest()
    assert {name.lower(): value for name, value in seen["trailers"].items()} == {"x-sum": "6"}


def test_chunked_response_keeps_its_trailers(app):
    with send(app.http, "GET /trailers", "TE: trailers") as connection:
        assert b"transfer-encoding: chunked" in read_head(connection)
        assert read_head(connection).endswith(b"two\r\n0\r\nx-sum: 6\r\n\r\n")


def test_early_hints_come_before_the_answer(app):
    with send(app.http, "GET /hints") as connection:
        hints = read_head(connection)
        assert hints.startswith(b"http/1.1 103")
        assert b"link: </script>; rel=preload" in hints
        assert read_head(connection).startswith(b"http/1.1 200")


def test_client_that_expects_100_continue_gets_it(app):
    with send(app.http, "POST /", "Expect: 100-continue", "Content-Length: 4") as connection:
        assert read_head(connection).startswith(b"http/1.1 100")
        connection.sendall(b"body")
        assert read_head(connection).startswith(b"http/1.1 200")
        assert read_until(connection, hashlib.sha256(b"body").hexdigest().encode())


def test_event_arrives_long_before_its_stream_ends(app):
    with send(app.http, "GET /events/2?every=60") as connection:
        assert b"text/event-stream" in read_head(connection)
        assert read_until(connection, b"data: 0\n\n")


def test_bodies_stream_both_ways_at_once(app):
    with send(app.http, "POST /mirror", "Transfer-Encoding: chunked") as connection:
        for word in (b"ping", b"pong"):
            connection.sendall(b"4\r\n%b\r\n" % word)
            assert read_until(connection, word)
        connection.sendall(b"0\r\n\r\n")
        assert read_until(connection, b"0\r\n\r\n") == b"\r\n0\r\n\r\n"


def test_large_bodies_are_never_held_whole(app):
    before, block, count = app.process.memory(), os.urandom(MIB), 96
    peak, digest = before, hashlib.sha256()

    def upload():
        nonlocal peak
        for _ in range(count):
            digest.update(block)
            peak = max(peak, app.process.memory())
            yield block

    seen = fetch(app.http, "/", "POST", upload(), {"Content-Length": str(count * MIB)}).json()
    assert seen["sha256"] == digest.hexdigest()
    with send(app.http, f"GET /bytes/{count * MIB}") as connection:
        head, digest = read_head(connection), hashlib.sha256()
        for _ in range(count):
            peak = max(peak, app.process.memory())
            digest.update(read_exactly(connection, MIB))
    assert digest.hexdigest().encode() in head
    assert peak - before < 32 * MIB


@pytest.mark.parametrize("framing", ["chunked", "close"])
def test_body_of_unknown_length_arrives_whole(app, framing):
    response = fetch(app.http, f"/bytes/1000000?framing={framing}")
    assert hashlib.sha256(response.body).hexdigest() == response.headers["X-Sha256"]


@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_body_cut_short_never_looks_whole(app, framing):
    with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
        fetch(app.http, f"/bytes/1000000?framing={framing}&cut=1")


def test_http_1_0_client_is_reset_when_a_body_is_cut(app):
    # For this client a clean close would mean that the body is complete.
    request = b"GET /bytes/1000000?framing=chunked&cut=1 HTTP/1.0\r\n\r\n"
    with connect(app.http, request) as connection, pytest.raises(ConnectionResetError):
        read_to_end(connection)


def test_websocket_keeps_its_query_and_echoes(app):
    with connect_websocket(f"ws://127.0.0.1:{app.http}/ws?a=1&b=%2F", proxy=None) as websocket:
        assert websocket.recv(10) == "/ws?a=1&b=%2F"
        for message in ("text", os.urandom(100_000)):
            websocket.send(message)
            assert websocket.recv(10) == message


def test_any_other_upgrade_becomes_a_byte_stream(app):
    with send(app.http, "GET /upgrade", "Connection: Upgrade", "Upgrade: own/1") as connection:
        assert b"upgrade: own/1" in read_head(connection)
        connection.sendall(b"not http\n")
        assert read_until(connection) == b"not http\n"


def test_http_2_is_passed_through(forward, kubectl):
    process = forward("http", "deploy/web", ":8081")
    answer = run("curl", "-sS", "-m20", "--http2-prior-knowledge", "-w", "%{http_version}", process.url)
    pod, version = answer.split()
    assert version == "2"
    assert pod in kubectl.pods("app=web")


def test_posts_never_fail_because_the_app_closed_an_idle_connection(app):
    # The app closes after 0.2 s, and the runtime hides that for 1 s more: the pauses fall on all sides.
    with HttpClient(app.brief) as client:
        for pause in (0, 0.05, 0.1, 0.15, 0.19, 0.21, 0.3, 0.6, 1.1, 1.3):
            time.sleep(pause)
            for _ in range(2):  # one for each pod
                assert client.fetch("/", "POST", b"body").json()["size"] == 4


def test_put_too_large_to_repeat_never_gets_a_connection_that_may_be_closed(app):
    with HttpClient(app.brief) as client:
        for _ in range(2):  # one for each pod
            client.fetch()
        time.sleep(0.4)  # the app has closed both, and the runtime has yet to show it
        assert client.fetch("/", "PUT", bytes(MIB)).status == 200


def test_request_with_two_framings_gets_400(app):
    with send(app.http, "POST /", "Content-Length: 5", "Transfer-Encoding: chunked", body=b"0\r\n\r\n") as c:
        head = read_head(c)
    assert head.startswith(b"http/1.1 400")
    assert b"x-pod" not in head


@pytest.mark.parametrize(("kib", "status"), [(60, 200), (65, 431)])
def test_head_is_limited_to_64_kib(app, kib, status):
    with send(app.http, "GET /", *(f"X-Pad-{n:02}: {'x' * 1012}" for n in range(kib))) as connection:
        head = read_head(connection)
    assert head.startswith(b"http/1.1 %d" % status)
    assert (b"x-pod" in head) == (status == 200)


def test_head_that_never_ends_gets_408_even_if_it_drips(app):
    with connect(app.http, b"GET / HTTP/1.1\r\nX-Slow: ", timeout=1) as connection:

        def answer():
            connection.sendall(b"x")
            return connection.recv(100)

        assert wait_until(answer, 20, ignore=TimeoutError).startswith(b"HTTP/1.1 408")


def test_sigterm_finishes_the_open_request_and_waits_for_no_idle_client(forward):
    process = forward("http", "svc/app", ":80")
    with HttpClient(process.port) as idle, send(process.port, "GET /events/2?every=1") as busy:
        assert idle.fetch().status == 200
        read_until(busy, b"data: 0\n\n")
        process.signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(process.port), 10, what="the listener to close")
        assert read_to_end(busy).endswith(b"data: 1\n\n\r\n0\r\n\r\n")
        busy.close()
        assert process.wait(10) == 0


def test_concurrent_clients_get_their_own_answers(app):
    def client(number):
        with HttpClient(app.http) as connection:
            return [connection.fetch(f"/{number}/{turn}").json()["target"] for turn in range(10)]

    with ThreadPoolExecutor(16) as pool:
        assert [*pool.map(client, range(16))] == [[f"/{n}/{turn}" for turn in range(10)] for n in range(16)]
