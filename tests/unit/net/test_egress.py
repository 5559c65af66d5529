"""Connecting through scripted proxies, for the answers that real ones do not give on demand."""

import ssl
from contextlib import suppress
from functools import partial

import pytest
import trio
import trustme

from forward.model.errors import ConfigError, Refused, TlsError, Unavailable
from forward.net.egress import open_connection, plain_http_proxy
from forward.net.tls_context import client_context
from forward.wire.socks import Reply, encode_reply
from tests.support.clients import free_port
from tests.support.environment import set_environment

OK = b"HTTP/1.0 200 Connection established\r\n\r\n"


@pytest.fixture
async def proxy(nursery, monkeypatch):
    """Starts a proxy that gives each answer after one read. Returns its address and what it read."""
    set_environment(monkeypatch)

    async def start(*answers, tls=None):
        heard = []

        async def serve(stream):
            if tls:
                stream = trio.SSLStream(stream, tls, server_side=True, https_compatible=True)
            with suppress(trio.BrokenResourceError):
                for answer in answers:
                    heard.append(await stream.receive_some())
                    await stream.send_all(answer)

        [listener] = await nursery.start(partial(trio.serve_tcp, serve, 0, host="127.0.0.1"))
        return f"127.0.0.1:{listener.socket.getsockname()[1]}", heard

    return start


async def first_bytes(host="api.test", port=6443, **options):
    async with await open_connection(host, port, secure=True, **options) as stream:
        return await stream.receive_some()


async def test_connect_sends_the_password_and_keeps_early_bytes(proxy):
    address, heard = await proxy(b"HTTP/1.1 100 Wait\r\n\r\n" + OK + b"hello")
    assert await first_bytes("fd00::1", proxy_url=f"http://me:p%40ss@{address}") == b"hello"
    assert heard == [
        b"CONNECT [fd00::1]:6443 HTTP/1.1\r\nHost: [fd00::1]:6443\r\n"
        b"Proxy-Authorization: Basic bWU6cEBzcw==\r\n\r\n"
    ]


async def test_socks_leaves_the_name_to_the_proxy_and_keeps_early_bytes(proxy):
    address, heard = await proxy(b"\5\2", b"\1\0", encode_reply(Reply.SUCCEEDED) + b"hello")
    assert await first_bytes(proxy_url=f"socks5://me:pw@{address}") == b"hello"
    assert heard[1:] == [b"\1\2me\2pw", b"\5\1\0\3\x08api.test\x19\x2b"]


async def test_the_environment_is_read_at_each_call(proxy, monkeypatch):
    for name in (b"one", b"two"):
        address, _ = await proxy(OK + name)
        monkeypatch.setenv("HTTPS_PROXY", address)
        assert await first_bytes() == name


async def test_an_https_proxy_is_verified_by_the_clusters_or_the_systems_authority(
    proxy, monkeypatch, tmp_path
):
    ca, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    address, heard = await proxy(OK + b"hello", tls=tls)
    connect = partial(first_bytes, proxy_url=f"https://me:hunter2@{address}")
    right, wrong = (client_context(each.cert_pem.bytes().decode()) for each in (ca, trustme.CA()))

    with pytest.raises(TlsError, match=f"proxy https://{address}.*not trusted"):
        await connect(proxy_tls=wrong)
    assert heard == []
    assert await connect(proxy_tls=right) == b"hello"
    ca.cert_pem.write_to_path(tmp_path / "ca")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca"))
    assert await connect(proxy_tls=wrong) == b"hello"


@pytest.mark.parametrize(
    ("scheme", "answers", "kind", "message"),
    [
        ("http", [b"HTTP/1.1 407 hunter2\r\n\r\n"], ConfigError, "rejects the user or password"),
        ("http", [b"HTTP/1.1 403 No\r\n\r\n"], Refused, "forbids CONNECT.*NO_PROXY"),
        ("http", [b"HTTP/1.1 503 No\r\n\r\n"], Unavailable, "answered CONNECT with 503"),
        ("http", [b"SSH-2.0-hunter2\r\n\r\n"], Unavailable, "does not answer in HTTP"),
        ("http", [b"HTTP/1.1 200 OK\r\nA: " + b"a" * 70_000], Unavailable, "does not answer in HTTP"),
        ("http", [b""], Unavailable, "closed the connection"),
        ("socks5", [b"\5\2", b"\1\1"], ConfigError, "rejects the user or password"),
        ("socks5", [b"\5\0", encode_reply(Reply.CONNECTION_REFUSED)], Refused, "connection refused"),
        ("socks5", [b"\5\0", b"\5\x63\0"], Unavailable, "general failure"),
        ("socks5", [b"HTTP/1.1 400 What\r\n\r\n"], Unavailable, "does not speak SOCKS5"),
    ],
)
async def test_a_refusal_names_both_ends_but_no_password(proxy, scheme, answers, kind, message):
    address, _ = await proxy(*answers)
    with pytest.raises(kind, match=f"api.test:6443 by the proxy {scheme}://{address}: .*{message}") as caught:
        await first_bytes(proxy_url=f"{scheme}://me:hunter2@{address}")
    assert "hunter2" not in str(caught.value)


async def test_a_proxy_that_is_down_is_not_taken_for_a_refusing_server():
    with pytest.raises(Unavailable, match=r"proxy http://127.0.0.1:\d+ is out of reach"):
        await first_bytes(proxy_url=f"127.0.0.1:{free_port()}")


async def test_a_cancelled_handshake_closes_its_socket():
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener, trio.open_nursery() as nursery:
        nursery.start_soon(partial(first_bytes, proxy_url=f"127.0.0.1:{listener.socket.getsockname()[1]}"))
        accepted = await listener.accept()
        await accepted.receive_some()
        nursery.cancel_scope.cancel()
    async with accepted:
        with trio.fail_after(5), pytest.raises(trio.BrokenResourceError):
            await accepted.receive_some()


def test_only_http_proxies_take_requests_in_absolute_form(monkeypatch):
    set_environment(monkeypatch, HTTP_PROXY="me:pw@p:3128")
    proxy = plain_http_proxy("a.test", 80)
    assert (proxy.host, proxy.port, proxy.authorization) == ("p", 3128, b"Basic bWU6cHc=")
    assert plain_http_proxy("a.test", 80, "socks5://p") is None
    assert plain_http_proxy("localhost", 80) is None
