"""Responses that break HTTP's rules, as a strict client gets them through an http forward."""

import h11
import pytest
import trio

from forward.engine import open_engine
from forward.model.spec import ClusterSpec, ForwardSpec
from forward.model.target import Target
from tests.support.apiserver import Apiserver

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKS = b"\r\n\r\n5\r\nhello\r\n0\r\n\r\n"
SIZED = b"\r\nContent-Length: 5\r\n\r\nhello"


async def passed_on(answer):
    """The status, headers and body that the client reads when the pod sends `answer`."""

    async def pod(stream):
        await stream.receive_some()
        await stream.send_all(answer)
        await stream.receive_some()

    parser = h11.Connection(h11.CLIENT)
    async with Apiserver().running() as api, open_engine({None: ClusterSpec(api.kubeconfig())}) as engine:
        api.add_pod("web", {80: pod})
        forward = await engine.add(ForwardSpec("any", protocol="http", target=Target.pod("web", port=80)))
        async with await trio.open_tcp_stream("127.0.0.1", forward.listener.port) as stream:
            headers = [("Host", "localhost"), ("Connection", "close")]
            await stream.send_all(parser.send(h11.Request(method="GET", target="/", headers=headers)))
            with trio.fail_after(10):
                parser.receive_data(b"".join([chunk async for chunk in stream]))
    head = parser.next_event()
    body = b"".join(event.data for event in iter(parser.next_event, h11.EndOfMessage()))
    return head.status_code, [item for item in head.headers if item[0] != b"connection"], body


@pytest.mark.parametrize(
    ("rest", "kept"),
    [
        (b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked" + CHUNKS, b"transfer-encoding"),
        (b"Transfer-Encoding: identity, Chunked,chunked" + CHUNKS, b"transfer-encoding"),
        (b"Transfer-Encoding: identity" + SIZED, b"content-length"),
        (b"Cache Control: none\r\n folded\r\nX-App/Version: 1\r\n: nameless" + SIZED, b"content-length"),
    ],
)
async def test_a_response_that_curl_reads_is_mended_and_passed_on(rest, kept):
    status, headers, body = await passed_on(OK + rest)
    assert (status, [name for name, _ in headers], body) == (200, [kept], b"hello")


@pytest.mark.parametrize(
    ("answer", "is_http"),
    [
        (OK + b"Content-Length: 4" + SIZED, True),
        (OK + b"Transfer-Encoding: gzip, chunked" + CHUNKS, True),
        (b"\x15\x03\x01\x00\x02\x02\x46", False),  # a TLS alert
        (b"\0\0\0\4\0\0\0\0\0", False),  # HTTP/2's first frame
        (b"SSH-2.0-OpenSSH\r\n", False),
    ],
)
async def test_the_hint_about_tls_and_grpc_is_only_for_an_answer_that_is_not_http(answer, is_http):
    status, _, body = await passed_on(answer)
    assert (status, b"TLS or gRPC" in body) == (502, not is_http)
