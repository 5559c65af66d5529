"""Requests, streams and local ports, in all three styles, against the scripted apiserver."""

import hashlib
import json
import socket
import threading
from urllib.parse import parse_qsl, unquote

import h11
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import forward
from forward import Target
from forward.calls.call import prepare
from tests.support.apiserver import Apiserver
from tests.support.exchange import Peer, echo, web
from tests.support.styles import STYLES, leaving_nothing

WEB = Target.service("web", port=80)
ECHO, SILENT, HALF, CUT, EARLY = (Target.pod("web-0", port=port) for port in range(1, 6))


def describe(head, body):
    headers = {name.decode(): value.decode() for name, value in head.headers}
    return {
        "method": head.method.decode(),
        "target": head.target.decode(),
        "headers": headers,
        "body": body.decode() if len(body) < 100 else hashlib.sha256(body).hexdigest(),
    }


async def silent(stream):
    async for _ in stream:
        pass


async def cut(stream):
    await stream.receive_some()
    await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nhalf")


async def half(stream):
    await cut(stream)
    await silent(stream)


@pytest.fixture
def api():
    async def early(stream):
        peer, size = Peer(stream), 0
        await peer.next_event()
        await stream.send_all(b"HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n")
        while isinstance(event := await peer.next_event(), h11.Data):
            size += len(event.data)
        api.uploaded = size
        api.upload_ended.set()

    api = Apiserver()
    api.upload_ended = threading.Event()
    api.add_pod("web-0", {8080: web(describe), 1: echo, 2: silent, 3: half, 4: cut, 5: early}, {"app": "web"})
    api.add_service("web", {"app": "web"}, {80: 8080}, labels={"role": "frontend"})
    with api.in_thread():
        yield api


@pytest.fixture(params=STYLES, ids=lambda style: style.name)
def style(request):
    return request.param


@pytest.fixture
def connected(api, style):
    """As a decorator: runs the function with a cluster, and checks that nothing is left."""

    def connected(test):
        async def main():
            async with style.connect(kubeconfig=api.kubeconfig()) as cluster:
                await test(cluster)

        with leaving_nothing():
            style.run(main)

    return connected


async def chunks(*parts):
    for part in parts:
        if isinstance(part, BaseException):
            raise part
        yield part


def test_request_carries_method_path_query_headers_and_json(connected):
    @connected
    async def _(cluster):
        response = await cluster.request(
            "post",
            Target.service(selector={"role": "frontend"}),
            "/a b/ü%2F#?x=1",
            params={"q": "a&b", "many": [1, True], "none": None},
            headers={"X-Mine": "yes"},
            json={"a": 1},
        )
        seen = response.json()
        assert (response.status, response.reason) == (200, "OK")
        assert response.headers["content-TYPE"] == "application/json"
        assert seen["method"] == "POST"
        assert seen["target"] == "/a%20b/%C3%BC%2F%23?x=1&q=a%26b&many=1&many=true"
        assert seen["body"] == '{"a":1}'
        assert seen["headers"].items() >= {"x-mine": "yes", "content-type": "application/json"}.items()


def test_named_proxy_target_costs_one_api_call(api, connected):
    @connected
    async def _(cluster):
        response = await cluster.request("GET", Target.service("web", port=80, transport="proxy"), "/x")
        assert response.json()["target"] == "/x"

    assert [request.target for request in api.requests] == [
        "/api/v1/namespaces/default/services/web:80/proxy/x"
    ]


def test_tunnels_open_only_to_what_is_called(api, connected):
    api.call(api.add_pod, "web-1", {8080: web(describe)}, {"app": "web"})

    @connected
    async def _(cluster):
        assert not api.requests
        await cluster.request("GET", WEB)

    assert len({request.name for request in api.seen(resource="pods/portforward")}) == 1


def test_streamed_body_arrives_whole_and_empty_chunks_do_not_end_it(connected):
    parts = [b"a" * 300_000, b"", bytearray(b"b" * 300_000)]

    @connected
    async def _(cluster):
        seen = (await cluster.request("PUT", WEB, content=chunks(*parts))).json()
        assert seen["body"] == hashlib.sha256(b"".join(parts)).hexdigest()
        assert seen["headers"]["transfer-encoding"] == "chunked"
        async with cluster.stream("PUT", WEB, content=chunks(b"abc"), headers={"Content-Length": "3"}) as r:
            assert json.loads(b"".join([chunk async for chunk in r]))["body"] == "abc"


def test_streamed_body_survives_a_pod_that_refuses(api, connected):
    api.call(api.add_pod, "web-1", {}, {"app": "web"})

    @connected
    async def _(cluster):
        for _ in range(2):  # one of them starts at the pod that refuses
            response = await cluster.request("POST", WEB, content=chunks(b"a", b"b", b"c"))
            assert response.json()["body"] == "abc"

    assert len({request.name for request in api.seen(resource="pods/portforward")}) == 2


def test_upload_goes_on_after_an_early_yes(api, connected):
    @connected
    async def _(cluster):
        response = await cluster.request("POST", EARLY, content=chunks(*[bytes(100_000)] * 20))
        assert response.status == 202
        assert api.upload_ended.wait(10)
        assert api.uploaded == 2_000_000


@pytest.mark.parametrize("error", [ValueError("mine"), forward.Unavailable("another cluster's")], ids=repr)
def test_exception_from_a_body_iterator_leaves_as_itself(connected, error):
    @connected
    async def _(cluster):
        with pytest.raises(type(error)) as caught:
            await cluster.request("POST", WEB, content=chunks(b"a", error))
        assert caught.value is error
        assert (await cluster.request("GET", WEB)).status == 200


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()], ids=repr)
def test_callers_exception_leaves_every_block_unwrapped(api, style, error):
    async def main():
        with pytest.raises(type(error)) as caught:
            async with (
                style.connect(kubeconfig=api.kubeconfig()) as cluster,
                cluster.forward_tcp(ECHO),
                cluster.api("pods").watch(),
                cluster.stream("GET", HALF),
                await cluster.open_stream(ECHO),
            ):
                raise error
        assert caught.value is error

    with leaving_nothing():
        style.run(main)


def test_timeout_names_what_did_not_happen(api, connected):
    api.call(api.add_service, "empty", {"app": "none"}, {80: 80})

    @connected
    async def _(cluster):
        await (await cluster.open_stream(SILENT)).aclose()  # so that the short limit is not spent on a lookup
        with pytest.raises(forward.Timeout, match=r"pod/web-0 did not answer within 0\.3 s"):
            await cluster.request("GET", SILENT, timeout=0.3)
        with pytest.raises(forward.NoEndpoint, match="service/empty has no ready pod"):
            await cluster.request("GET", Target.service("empty"), timeout=0.3)


def test_read_that_timed_out_loses_nothing(connected):
    @connected
    async def _(cluster):
        await (await cluster.open_stream(HALF)).aclose()  # so that the short limit is not spent on a lookup
        async with cluster.stream("GET", HALF, timeout=0.3) as response:
            with pytest.raises(forward.Timeout):
                await response.read()
            assert await anext(response) == b"half"


def test_body_has_a_limit_of_its_own_and_says_that_the_head_came(api, connected):
    async def pausing(stream):
        await cut(stream)
        await trio.sleep(0.5)
        await stream.send_all(b"rest")

    api.call(api.add_pod, "logs", {80: pausing})
    logs = Target.pod("logs", port=80)

    @connected
    async def _(cluster):
        with pytest.raises(
            forward.Timeout, match=r"answered, but sent no more of the body within 0\.1 s"
        ) as caught:
            async with cluster.stream("GET", HALF, body_timeout=0.1) as response:
                await response.read()
        assert type(caught.value) is forward.Timeout
        await (await cluster.open_stream(logs)).aclose()  # so that the short limit is not spent on a lookup
        async with cluster.stream("GET", logs, timeout=0.3, body_timeout=None) as response:
            assert await response.read() == b"halfrest"
        with pytest.raises(forward.Timeout, match=r"answered, but did not finish within 0\.3 s"):
            await cluster.request("GET", HALF, timeout=0.3, body_timeout=None)


def test_cut_or_oversized_body_never_passes_for_whole(connected):
    @connected
    async def _(cluster):
        with pytest.raises(forward.Cut):
            await cluster.request("GET", CUT)
        with pytest.raises(forward.ResponseError, match="larger than 7 bytes; raise max_size"):
            await cluster.request("GET", HALF, max_size=7)  # by its length, with no wait for the rest
        async with cluster.stream("GET", HALF) as response:
            with pytest.raises(forward.ResponseError, match="larger than 3 bytes"):
                await response.read(3)


def test_stream_echoes_and_a_closed_port_refuses_on_first_use(connected):
    @connected
    async def _(cluster):
        async with await cluster.open_stream(ECHO) as stream:
            await stream.send_all(b"hello")
            assert await stream.receive_some(2) == b"he"
            assert await stream.receive_some() == b"llo"
        async with await cluster.open_stream(Target.pod("web-0", port=9)) as stream:
            with pytest.raises(forward.Refused):
                await stream.receive_some()


def test_local_port_closes_with_its_block(connected):
    @connected
    async def _(cluster):
        async with cluster.forward_http(WEB) as local:
            assert local.url == f"http://127.0.0.1:{local.port}"
            assert (await cluster.request("GET", Target.url(local.url), "/x")).json()["target"] == "/x"
            with pytest.raises(forward.ListenError):
                async with cluster.forward_tcp(WEB, port=local.port):
                    pass
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", local.port))


def test_what_was_left_open_ends_with_the_block(api, style):
    async def main():
        async with style.connect(kubeconfig=api.kubeconfig()) as cluster:
            stream = await cluster.open_stream(Target.url(api.url))
            pods = cluster.api("pods")
        for late in (lambda: cluster.request("GET", WEB), lambda: cluster.open_stream(WEB), pods.list):
            with pytest.raises(forward.ConfigError, match=r"after its `connect\(\)` block ended"):
                await late()
        return stream

    with leaving_nothing():
        kept = style.run(main)  # noqa: F841, so that it is not the garbage collector that closes it


def test_bad_arguments_are_refused_before_anything_is_sent(api, connected):
    @connected
    async def _(cluster):
        for arguments, options, message in [
            (("GET /x", WEB), {}, "not an HTTP method"),
            (("GET", "svc/web"), {}, "Target.parse"),
            (("GET", WEB, "http://web/"), {}, "Target.url"),
            (("GET", WEB), {"headers": {"A": "secret\r\nB: c"}}, "one line"),
            (("GET", WEB), {"headers": {"Authorization: secret": ""}}, "one word"),
            (("GET", WEB), {"timeout": 0}, "above 0"),
            (("PUT", WEB), {"json": {1, 2}}, "as JSON"),
            (("PUT", WEB), {"json": 1, "content": "x"}, "not both"),
            (("PUT", WEB), {"content": {"a": 1}}, "as json"),
            (("PUT", WEB), {"content": 7}, "iterator of bytes"),
        ]:
            with pytest.raises(forward.ConfigError, match=message) as caught:
                await cluster.request(*arguments, **options)
            assert "secret" not in str(caught.value)

    assert not api.requests


def test_parsed_kubeconfig_reads_a_file_only_if_trusted(api, style, tmp_path):
    (token := tmp_path / "token").write_text("secret")
    config = api.kubeconfig()
    config["users"][0]["user"] = {"tokenFile": str(token)}

    @style.run
    async def _():
        with pytest.raises(forward.ConfigError, match="trusted"):
            async with style.connect(kubeconfig=config):
                pass
        async with style.connect(kubeconfig=config, trusted=True) as cluster:
            assert await cluster.api("pods").get("web-0")


def test_kubeconfig_text_is_refused_without_being_quoted():
    for text in ("apiVersion: v1\ntoken: secret", '{"token": "secret"}', b"token: secret"):
        with pytest.raises(forward.ConfigError, match="a path or a dict") as caught:
            forward.connect(kubeconfig=text)
        assert "secret" not in str(caught.value)


async def test_request_in_a_task_that_outlives_the_block_ends_with_it(api):
    async def wait(cluster):
        with pytest.raises(forward.ConfigError, match="block ended"):
            await cluster.request("GET", SILENT, timeout=None)

    async with trio.open_nursery() as nursery, forward.connect(kubeconfig=api.kubeconfig()) as cluster:
        nursery.start_soon(wait, cluster)
        await cluster.request("GET", WEB)


@given(st.text(st.characters(codec="utf-8")), st.lists(st.tuples(st.text("ab&= é", min_size=1), st.text())))
def test_any_path_and_params_stay_text(path, params):
    path = "/" + path.replace("?", "").replace("%", "")
    sent, _, query = prepare("GET", WEB, path, None, params=params).path.decode("ascii").partition("?")
    h11.Request(method="GET", target=sent + query, headers=[("Host", "x")])
    assert unquote(sent) == path
    assert parse_qsl(query, keep_blank_values=True) == params


def test_response_decodes_and_raises_typed_errors():
    headers = forward.Headers([(b"Content-Type", b"text/plain; charset=latin-1"), *[(b"A", b"secret")] * 2])
    response = forward.Response(503, "Busy", headers, b"\xe9")
    assert response.text == "é"
    assert (headers["a"], headers.get_all("a"), len(headers)) == ("secret, secret", ["secret"] * 2, 2)
    assert "secret" not in repr(headers)
    with pytest.raises(forward.ResponseError, match="is not JSON"):
        response.json()
    with pytest.raises(forward.ResponseError, match="503 Busy") as caught:
        response.raise_for_status()
    assert caught.value.status == 503
