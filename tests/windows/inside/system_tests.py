"""Our use of Windows' sockets, signals, pipes and files."""

import os
import signal
import ssl
import sys
from io import FileIO
from pathlib import Path

import pytest
import trio
import trio.testing

from forward import CredentialsError
from forward.concurrency.signals import receive_signals
from forward.credentials import command
from forward.credentials.certificates import load_certificate
from forward.system.files import key_file, kube_file, try_lock
from tests.support.streams import tcp_pair

KEYS = Path(os.environ["KEYS"])


async def test_a_socket_keeps_trios_stream_contract():
    async def make():
        return tcp_pair()

    await trio.testing.check_half_closeable_stream(make, None)


async def test_unread_bytes_are_counted():
    near, far = tcp_pair()
    await far.send_all(b"abc")
    await near.readable()
    assert (near.waiting(), near.read()) == (3, b"abc")
    far.close()
    near.close()


async def test_ctrl_break_stands_for_sigterm():
    with receive_signals(signal.SIGTERM) as signals:
        signal.raise_signal(signal.SIGBREAK)
        assert await anext(signals) == signal.SIGTERM


@pytest.mark.parametrize("kind", ["rsa", "ec", "pkcs8"])
def test_a_key_is_on_the_disk_briefly_and_only_encrypted(kind):
    certificate, key = KEYS / f"{kind}.crt", (KEYS / f"{kind}.key").read_text()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    load_certificate(context, certificate.read_text(), key)
    with key_file(key) as (path, passphrase):
        stored = Path(path).read_text()
        assert passphrase not in stored and key.splitlines()[1] not in stored
        with pytest.raises(ssl.SSLError):
            context.load_cert_chain(certificate, path, "another passphrase")
    assert not Path(path).parent.exists()


def test_a_plugin_that_hangs_is_ended(monkeypatch):
    for name in ("TIMEOUT", "TERMINAL_TIMEOUT"):
        monkeypatch.setattr(command, name, 0.5)
    with pytest.raises(CredentialsError, match="did not finish"):
        command.Commands().run("it", [sys.executable, "-Sc", "import time; time.sleep(600)"], {})


def test_a_lock_keeps_out_another_writer_but_no_reader(tmp_path):
    (hosts := tmp_path / "hosts").write_bytes(b"lines")
    with FileIO(hosts, "r+") as first, FileIO(hosts, "r+") as second:
        assert (try_lock(first), try_lock(second)) == (True, False)
        assert first.readall() == hosts.read_bytes() == b"lines"


def test_home_counts_only_if_it_has_a_kubeconfig(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Path(kube_file("config")) == Path.home() / ".kube/config"
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").touch()
    assert Path(kube_file("config")) == tmp_path / ".kube/config"
