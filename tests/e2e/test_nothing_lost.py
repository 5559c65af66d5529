"""An upload arrives, and a cut shows, however awkward the app, the link or our own end."""

import hashlib
import os
import signal
import time

import pytest

from tests.soak.relay import Relay
from tests.support.clients import HttpClient, connect, fetch, greeting, read_exactly, read_to_end
from tests.support.cluster import unique
from tests.support.process import FORWARD
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def pod(kubectl):
    return min(kubectl.pods("app=app"))


def test_an_upload_that_a_kept_alive_app_accepted_early_survives_the_next_request(forward, namespace):
    namespace.deploy("app", replicas=1)
    port = forward("http", "-n", namespace.name, "svc/app", ":http").port
    with HttpClient(port) as client:
        assert [client.fetch().status for _ in range(2)] == [200, 200]
        assert client.fetch("/accept/it/6?keep=1&after=1", "POST", bytes(5_000_000)).status == 202

    def records():
        assert fetch(port, "/", "POST", b"another client's").status == 200
        return fetch(port, "/records/it").json()

    assert wait_until(records, what="the app's record") == [5_000_000]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGKILL"])
def test_a_download_is_reset_however_the_process_dies(forward, name, tmp_path):
    process = forward("tcp", "svc/app", ":script", cwd=tmp_path)  # for SIGQUIT's core
    with connect(process.port, b"send %d\n" % (1 << 30)) as connection:
        read_exactly(connection, 1000)
        process.signal(signal.Signals[name])
        with pytest.raises(ConnectionResetError):
            while connection.recv(1 << 20):
                pass


def test_under_nohup_a_hang_up_ends_nothing(spawn):
    process = spawn("nohup", FORWARD, "tcp", "svc/app", ":greet")
    process.wait_for_ports()
    process.signal(signal.SIGHUP)
    assert greeting(process.port).startswith("app-")


class SlowLink(Relay):
    """Takes what comes at once, as a deep buffer does, and passes the upload on at 25 kB/s."""

    def _copy(self, link, source, sink):
        if source is link.far:
            super()._copy(link, source, sink)
        else:
            while data := source.recv(1 << 20):
                for start in range(0, len(data), 2500):
                    sink.sendall(part := data[start : start + 2500])
                    time.sleep(len(part) / 25_000)


def test_an_upload_over_a_slow_link_arrives(forward, pod, tmp_path):
    key, data = unique("slow"), os.urandom(450_000)
    http = forward("tcp", pod, ":http").port
    with SlowLink() as link:
        process = forward("tcp", pod, ":script", "--kubeconfig", link.kubeconfig(tmp_path))
        with connect(process.port, f"sink {key} 100000000\n".encode() + data):
            pass
        received = wait_until(lambda: fetch(http, f"/records/{key}").json(), 60, what="the pod's record")
    assert received == [{"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}]
    assert "silent" not in process.stderr


def test_an_https_body_that_ends_with_no_tls_close_is_a_cut(forward):
    port = forward("http", "svc/app", ":https", "--scheme", "https").port
    assert len(fetch(port, "/bytes/100000").body) == 100_000
    request = b"GET /bytes/100000?framing=close&cut=1 HTTP/1.0\r\n\r\n"
    with connect(port, request) as connection, pytest.raises(ConnectionResetError):
        read_to_end(connection)
