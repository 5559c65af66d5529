import contextlib
import errno
import os
import socket
import ssl
import sys
from types import SimpleNamespace

import pytest
import trio
import trio.testing
import trustme
import truststore
from hypothesis import given
from hypothesis import strategies as st
from websockets.protocol import Protocol, Side, State

from forward import Cut, TlsError
from forward.http.client import HttpConnection
from forward.http.messages import Body, Request
from forward.http.pool import ConnectionPool
from forward.net.tls import start_tls
from forward.net.tls_context import client_context
from forward.net.websocket import WebSocketStream
from tests.support.streams import read_all, read_exactly, tcp_pair, unix_pair

CA = trustme.CA()


@pytest.mark.parametrize("pair", [tcp_pair, unix_pair])
async def test_sockets_keep_trios_stream_contract(pair):
    async def make():
        return pair()

    await trio.testing.check_half_closeable_stream(make, None)


@pytest.mark.parametrize("pair", [tcp_pair, unix_pair])
async def test_a_close_is_told_from_a_half_close_on_linux(pair):
    near, far = pair()
    await near.send_eof()
    assert await far.receive() == b""
    assert far.peer_has_left() is (False if sys.platform == "linux" else None)
    near.close()
    assert far.peer_has_left() is (True if sys.platform == "linux" else None)
    far.close()


@pytest.mark.parametrize("first", ["read", "write"])
async def test_a_reset_never_reads_as_an_end_whichever_call_met_it_first(first):
    near, far = tcp_pair()
    far.abort()
    await near.readable()
    with pytest.raises(Cut, match="reset"):
        near.read() if first == "read" else near.write(b"x")
    with pytest.raises(Cut, match="reset"):
        near.read()
    near.close()


async def test_an_end_in_good_order_stays_one_though_a_later_write_fails():
    near, far = tcp_pair()
    far.write(b"whole")
    far.close()
    with pytest.raises(Cut, match="broken pipe"):
        await near.send_all(bytes(64 << 20))
    assert await read_all(near) == b"whole"
    near.close()


async def test_a_request_larger_than_the_send_buffer_goes_out_whole(nursery):
    near, far = unix_pair()
    near.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)

    async def serve():
        await read_exactly(far, 60_000)
        await far.send_all(b"HTTP/1.1 204 \r\n\r\n")

    nursery.start_soon(serve)
    request = Request(b"POST", b"/", [(b"Content-Length", b"60000")], Body([bytes(60_000)]))
    async with near, far:
        with trio.fail_after(5):
            assert (await HttpConnection(near).send(request, nursery)).status == 204


async def test_a_pool_passes_over_an_old_connection_though_the_newest_is_dead(mock_clock):
    pool, pairs = ConnectionPool(), [unix_pair(), unix_pair()]
    for near, _ in pairs:
        mock_clock.jump(3)
        pool.put(HttpConnection(near))
    pairs[1][1].close()
    assert pool.take_recent(1) is None
    assert pool.take_recent(4).stream is pairs[0][0]
    for end in pairs[0]:
        end.close()


async def test_closing_with_bytes_unsent_resets_the_peer():
    near, far = tcp_pair()
    near.write(bytes(64 << 20))
    near.close()
    with pytest.raises(Cut):
        await read_all(far)
    far.close()


async def tls_pair(nursery, ca=CA, name="app.test"):
    near, far = tcp_pair()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    CA.issue_cert("app.test").configure_cert(context)
    server = trio.SSLStream(far, context, server_side=True, https_compatible=True)

    async def accept():
        try:
            await server.do_handshake()
        except trio.BrokenResourceError:
            far.close()

    nursery.start_soon(accept)
    return await start_tls(near, client_context(ca and ca.cert_pem.bytes().decode()), name), server


async def test_tls_carries_many_records_each_way_and_then_the_end(nursery):
    client, server = await tls_pair(nursery)
    data = os.urandom(1 << 20)

    async def echo():
        await server.send_all(await read_exactly(server, len(data)))
        await server.unwrap()

    nursery.start_soon(echo)
    await client.send_all(data)
    assert await read_all(client) == data
    client.close()


@pytest.mark.parametrize("says_close", [True, False])
async def test_a_body_that_ends_with_its_connection_is_whole_only_after_a_tls_close(nursery, says_close):
    client, server = await tls_pair(nursery)

    async def answer():
        await server.receive_some()
        await server.send_all(b"HTTP/1.1 200 OK\r\n\r\nbody")
        await (server.unwrap() if says_close else server.transport_stream.aclose())

    nursery.start_soon(answer)
    response = await HttpConnection(client).send(Request(b"GET", b"/", [(b"Host", b"app.test")]), nursery)
    with contextlib.closing(response), contextlib.nullcontext() if says_close else pytest.raises(Cut):
        assert await response.receive_all(100) == b"body"


@pytest.mark.parametrize(("ca", "name"), [(trustme.CA(), "app.test"), (CA, "other.test")])
async def test_tls_refuses_another_authority_or_name(nursery, ca, name):
    with pytest.raises(TlsError, match=f"TLS to {name} failed: its certificate is not trusted"):
        await tls_pair(nursery, ca, name)


@given(messages=st.lists(st.binary(min_size=1, max_size=300), min_size=1), step=st.integers(1, 400))
async def test_websocket_messages_become_one_stream_and_pings_are_answered(messages, step):
    near, far = unix_pair()
    client, server = WebSocketStream(near), Protocol(Side.SERVER, state=State.OPEN)
    server.send_ping(b"there?")
    for message in messages:
        server.send_binary(message)
    wire, received = b"".join(server.data_to_send()), b""
    for start in range(0, len(wire), step):
        far.write(wire[start : start + step])
        received += client.read() or b""
    assert received == b"".join(messages)
    await client.send_all(b"reply")
    server.receive_data(far.read())
    assert [frame.data for frame in server.events_received()] == [b"there?", b"reply"]
    near.close(), far.close()


async def test_a_text_message_cuts_a_websocket_stream():
    near, far = unix_pair()
    far.write(b"\x81\x02hi")
    with pytest.raises(Cut, match="text message"):
        await WebSocketStream(near).receive()
    near.close(), far.close()


async def test_on_macos_the_systems_authorities_come_from_truststore(nursery, monkeypatch, tmp_path):
    monkeypatch.setattr("forward.net.tls_context.HAS_KEYCHAIN", True)
    with pytest.raises(TlsError, match="not trusted"):
        await tls_pair(nursery, None)
    CA.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    client, server = await tls_pair(nursery, None)
    await client.send_all(b"x")
    assert await server.receive_some() == b"x"
    assert isinstance(client_context(), truststore.SSLContext)
    client.close()


async def test_on_macos_unsent_bytes_are_a_socket_option(monkeypatch):
    near, far = unix_pair()
    async with near, far:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "darwin")
            patch.setattr(near, "socket", SimpleNamespace(getsockopt=lambda _, name: {0x1024: 7}[name]))
            assert near.unsent() == 7


async def test_on_macos_a_close_behind_unread_bytes_is_no_reset(monkeypatch):
    near, far = tcp_pair()
    far.write(b"whole")
    far.close()
    await near.readable()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.delattr("select.poll")  # there it reports a hang-up for any FIN
        assert (near.has_failed(), near.is_reset(), near.peer_has_left()) == (False, False, None)
    assert await read_all(near) == b"whole"
    near.close()


async def test_an_end_that_was_read_stays_one_where_a_write_after_it_is_called_a_reset(monkeypatch):
    near, far = tcp_pair()
    far.close()
    assert await near.receive() == b""
    with monkeypatch.context() as patch:  # Linux says EPIPE, and macOS and Windows say this
        patch.setattr(near, "socket", SimpleNamespace(getsockopt=lambda *_: errno.ECONNRESET))
        assert (near.has_failed(), near.is_reset()) == (True, False)
    assert near.read() == b""
    near.close()
