"""The connections that threads open during a command's imports."""

import socket
import ssl
import threading
from contextlib import suppress

import pytest

from forward.net.hello import Hellos
from tests.support.apiserver import Apiserver
from tests.support.waiting import wait_until


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr("forward.net.hello.STRAGGLER_SECONDS", 30)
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


def test_a_connection_that_fails_at_once_does_not_hurry_the_others(api, monkeypatch):
    failures, connect = [ConnectionResetError()], socket.create_connection

    def fail_or_dawdle(*arguments):
        with suppress(IndexError):
            raise failures.pop()
        wait_until(lambda: created and created[0]._opening == 1)
        return connect(*arguments)

    created = []
    monkeypatch.setattr("forward.net.hello.STRAGGLER_SECONDS", 0)
    monkeypatch.setattr(socket, "create_connection", fail_or_dawdle)
    created.append(hellos := hellos_to(api))
    hellos.finish_with(None)
    hellos.wait()
    [hello] = hellos.take()
    hello.socket.close()
