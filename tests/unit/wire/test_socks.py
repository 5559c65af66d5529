"""The SOCKS5 handshake, from both sides."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forward.wire.socks import Reply, SocksAuthError, SocksClient, SocksError, SocksServer, encode_reply

hosts = st.ip_addresses().map(str) | st.from_regex(r"[g-z][a-z0-9.-]{0,254}", fullmatch=True)
logins = st.none() | st.tuples(st.binary(max_size=255), st.binary(max_size=255))


def feed(side, data, size):
    for start in range(0, len(data), size):
        side.receive_data(data[start : start + size])


@given(hosts, st.integers(0, 65535), logins, st.integers(1, 600), st.binary())
def test_the_two_sides_agree_however_the_bytes_are_split(host, port, login, size, payload):
    client = SocksClient(host, port, login)
    server = SocksServer(login and (lambda *given: given == login))
    for _ in range(3):
        feed(server, client.data_to_send(), size)
        feed(client, server.data_to_send(), size)
    assert (server.done, server.host, server.port, client.done) == (True, host, port, False)
    feed(client, encode_reply(Reply.SUCCEEDED) + payload, size)
    assert (client.done, client.trailing_data) == (True, payload)


def test_the_bytes_are_those_of_the_rfcs():
    request = b"\5\2\0\2" + b"\1\2me\2pw" + b"\5\1\0\3\3web\0\x50"
    client = SocksClient("web", 80, (b"me", b"pw"))
    client.receive_data(b"\5\2\1\0")
    assert client.data_to_send() == request
    server = SocksServer(lambda user, password: (user, password) == (b"me", b"pw"))
    server.receive_data(request + b"early")
    assert (server.data_to_send(), server.trailing_data) == (b"\5\2\1\0", b"early")
    assert encode_reply(Reply.CONNECTION_REFUSED) == b"\5\5\0\1\0\0\0\0\0\0"


@pytest.mark.parametrize(("sent", "answer"), [(b"\5\1\0", b"\5\xff"), (b"\5\1\2\1\2me\2no", b"\5\2\1\1")])
def test_a_client_without_the_password_never_gets_through(sent, answer):
    server = SocksServer(lambda user, password: password == b"pw")
    with pytest.raises(SocksAuthError):
        server.receive_data(sent)
    server.receive_data(b"\5\1\0\3\3web\0\x50")
    assert (server.data_to_send(), server.done) == (answer, False)


@pytest.mark.parametrize(
    ("sent", "reply"),
    [
        (b"\5\2\0\3\3web\0\x50", Reply.COMMAND_NOT_SUPPORTED),
        (b"\5\1\0\x09", Reply.ADDRESS_NOT_SUPPORTED),
        (b"\5\1\0\3\3w\nb\0\x50", Reply.HOST_UNREACHABLE),
        (b"\5\1\0\3\0\0\x50", Reply.HOST_UNREACHABLE),
        (b"\4", Reply.GENERAL_FAILURE),
    ],
)
def test_the_server_says_why_it_refuses_a_request(sent, reply):
    server = SocksServer()
    with pytest.raises(SocksError):
        server.receive_data(b"\5\1\0" + sent)
    assert server.data_to_send() == b"\5\0" + encode_reply(reply)


def test_the_client_reports_the_proxys_reason():
    with pytest.raises(SocksError, match="connection refused") as caught:
        SocksClient("web", 80).receive_data(b"\5\0" + encode_reply(Reply.CONNECTION_REFUSED))
    assert caught.value.reply is Reply.CONNECTION_REFUSED


@given(st.sampled_from([b"", b"\5", b"\5\1\0\5\1\0", b"\5\1\2\1", b"\5\0\5"]), st.binary(max_size=600))
def test_any_bytes_end_a_handshake_or_leave_little_buffered(start, rest):
    for side in (SocksServer(), SocksClient("web", 80, (b"me", b"pw"))):
        with suppress(SocksError):
            side.receive_data(start + rest)
            assert side.done or len(side.trailing_data) < 255
