"""The connections that threads open during a command's imports."""

import socket
import ssl
import threading

import pytest

from forward.net.hello import Hellos
from tests.support.apiserver import Apiserver
from tests.support.waiting import wait_until


@pytest.fixture
def api():
    with Apiserver(tls=True).in_thread() as api:
        yield api


def hellos_to(api):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return Hellos(2, "127.0.0.1", api.port, context, "localhost")


def test_the_connections_are_taken_once_even_if_their_job_failed(api):
    (hellos := hellos_to(api)).finish_with(lambda opened: 1 / 0)
    hellos.wait()
    taken = hellos.take()
    for hello in taken:
        hello.socket.close()
    assert (len(taken), hellos.take()) == (2, [])


def test_connections_that_are_given_up_before_they_open_are_closed_and_not_used(api, monkeypatch):
    may_connect, connect, sockets, used = threading.Event(), socket.create_connection, [], []

    def connect_late(*arguments):
        may_connect.wait(30)
        sockets.append(sock := connect(*arguments))
        return sock

    monkeypatch.setattr(socket, "create_connection", connect_late)
    (hellos := hellos_to(api)).finish_with(used.append)
    assert hellos.take() == []
    may_connect.set()
    wait_until(lambda: [sock.fileno() for sock in sockets] == [-1, -1])
    assert not used
