"""Exec plugins, as real processes."""

import json
import os
import pty
import subprocess
import sys
import time
from pathlib import Path

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from forward.credentials import command
from forward.credentials.cache import Credentials
from forward.credentials.exec_plugin import ExecPlugin
from forward.model.errors import CredentialsError
from forward.model.spec import ClusterSpec
from tests.support.credentials import V1, Authority, Plugin, authorization, document, inline, replace_file
from tests.support.waiting import wait_until

AUTHORITY = Authority()
CA = inline(certificate_authority=AUTHORITY.pem)


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "has_terminal", lambda: False)
    return Plugin(tmp_path)


@pytest.fixture
def credentials(plugin):
    return Credentials(ClusterSpec(document(plugin.user(), **CA)))


async def crowd(credentials, size=20):
    """What each of many callers gets: a header or an error's text."""
    results = []

    async def ask():
        try:
            results.append(authorization(await credentials.current()))
        except CredentialsError as error:
            results.append(str(error))

    async with trio.open_nursery() as nursery:
        for _ in range(size):
            nursery.start_soon(ask)
    return set(results)


async def until(condition):
    return await trio.to_thread.run_sync(wait_until, condition, 10)


def has_ended(pid_file):
    try:
        return Path(f"/proc/{int(pid_file.read_text())}/stat").read_text().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


async def test_one_run_serves_every_caller_until_the_token_expires(
    plugin, credentials, mock_clock, monkeypatch
):
    plugin.answers(token="one", lasts=100)
    assert await crowd(credentials) == {"Bearer one"}
    plugin.answers(token="two", lasts=1000)
    start = time.time()
    for seconds, token, runs in [(90, "one", 1), (100, "two", 2)]:
        mock_clock.jump(seconds)
        monkeypatch.setattr(time, "time", lambda seconds=seconds: start + seconds)
        assert (await crowd(credentials), len(plugin.runs)) == ({f"Bearer {token}"}, runs)


async def test_many_401s_renew_once_and_endless_ones_once_a_second(plugin, credentials, mock_clock):
    plugin.answers(token="one")
    old = await credentials.current()
    plugin.answers(token="two")
    for _ in range(3):
        credentials.rejected(old)
        assert await crowd(credentials) == {"Bearer two"}
    mock_clock.jump(5)
    credentials.rejected(old)
    assert ((await credentials.current()).tls, len(plugin.runs)) == (old.tls, 2)
    for runs in (3, 4):
        for _ in range(10):
            credentials.rejected(await credentials.current())
            await credentials.current()
        assert len(plugin.runs) == runs
        mock_clock.jump(1)


async def test_a_failure_shows_its_message_is_shared_and_passes(plugin, credentials, mock_clock):
    plugin.does(r"echo hunter2; printf 'session expired\n\033run login\n' >&2; exit 3")
    message = f"the exec plugin {plugin.path} failed with status 3: session expired \\x1brun login"
    assert await crowd(credentials) == await crowd(credentials) == {message}
    assert len(plugin.runs) == 1
    plugin.answers(token="one")
    mock_clock.jump(2)
    assert await crowd(credentials) == {"Bearer one"}


async def test_a_token_that_arrives_expired_does_not_cause_a_storm(plugin, credentials, mock_clock):
    plugin.answers(token="one", lasts=-60)
    for _ in range(3):
        assert await crowd(credentials) == {"Bearer one"}
        mock_clock.jump(1)
    assert len(plugin.runs) == 1


async def test_certificates_work_beside_a_token_and_renew(plugin, credentials, mock_clock):
    for name in ("alice", "bob"):
        certificate, key = AUTHORITY.issue(name)
        plugin.answers(token=name, clientCertificateData=certificate.decode(), clientKeyData=key.decode())
        access = await credentials.current()
        assert (authorization(access), await AUTHORITY.identify(access)) == (f"Bearer {name}", name)
        credentials.rejected(access)


async def test_it_gets_its_arguments_environment_and_cluster(plugin, tmp_path):
    plugin.answers(token="one", first=f'echo "$1|$2|$REGION" > {tmp_path}/seen')
    user = plugin.user(
        command="./plugin", args=["a b", 7], env=[{"name": "REGION", "value": "eu"}], provideClusterInfo=True
    )
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": 1}}]
    path = replace_file(tmp_path / "config", document(user | {"as": "bob"}, extensions=extensions, **CA))
    access = await Credentials(ClusterSpec(str(path))).current()
    assert [value for _, value in access.headers] == [b"Bearer one", b"bob"]
    assert (tmp_path / "seen").read_text() == "a b|7|eu\n"
    cluster = {"server": "https://one.test", "config": {"audience": 1}, **CA}
    spec = {"interactive": False, "cluster": cluster}
    assert plugin.runs == [{"apiVersion": V1, "kind": "ExecCredential", "spec": spec}]


async def test_only_a_change_to_its_own_entry_runs_it_again(plugin, tmp_path, mock_clock):
    plugin.answers(token="one")
    credentials = Credentials(ClusterSpec(str(tmp_path / "config")))
    for args, unrelated, runs in [([], 1, 1), ([], 2, 1), (["--other"], 2, 2)]:
        replace_file(tmp_path / "config", document(plugin.user(args=args), **CA) | {"preferences": unrelated})
        mock_clock.jump(2)
        await credentials.current()
        assert len(plugin.runs) == runs


@pytest.mark.parametrize("flags", [{"token": "flag"}, {"server": "http://one.test"}])
async def test_it_is_skipped_where_its_answer_would_not_be_used(plugin, flags):
    await Credentials(ClusterSpec(document(plugin.user(), **CA), **flags)).current()
    assert plugin.runs == []


def _printing(status, version=V1):
    return f"printf %s '{json.dumps({'apiVersion': version, 'status': status})}'"


@pytest.mark.parametrize(
    ("script", "settings", "message"),
    [
        ("", {"command": "no-such-plugin", "installHint": "brew\ninstall it"}, "not found: brew install it"),
        ("", {"command": "/dev/null"}, "permission denied"),
        ("", {"interactiveMode": "Always"}, "not a terminal"),
        ("echo hunter2", {}, "other than an ExecCredential"),
        ("yes hunter2", {}, "more than 1 MiB"),
        (_printing({"token": "hunter2"}, V1 + "beta1"), {}, "did not answer in"),
        (_printing({}), {}, "neither a token"),
        (_printing({"clientKeyData": "hunter2"}), {}, "only one of"),
        (_printing({"clientKeyData": "hunter2", "clientCertificateData": "x"}), {}, "not valid PEM"),
        (_printing({"token": "hunter2", "expirationTimestamp": "soon"}), {}, "RFC 3339"),
        (_printing({"token": "hunter2\nX: y"}), {}, "not one line"),
    ],
)
async def test_a_bad_plugin_is_an_error_that_shows_no_output(plugin, script, settings, message):
    plugin.does(script)
    with pytest.raises(CredentialsError, match=message) as caught:
        await Credentials(ClusterSpec(document(plugin.user(**settings), **CA))).current()
    assert "hunter2" not in str(caught.value)


@given(st.binary() | st.builds(lambda status: _printing(status)[11:-1].encode(), st.just({}) | st.text()))
def test_output_without_a_credential_is_always_a_credentials_error(output):
    with pytest.raises(CredentialsError):
        ExecPlugin("plugin", [], {}, V1, "Never", "", None).read_output(output)


async def test_a_hung_plugin_shows_its_prompt_and_is_ended_with_its_children(
    plugin, credentials, tmp_path, monkeypatch, capfd
):
    monkeypatch.setattr(command, "TIMEOUT", 1)
    plugin.does(f"echo enter ABCD >&2; sleep 60 & echo $! > {tmp_path}/pid; wait")
    with pytest.raises(CredentialsError, match="did not finish within 1 s: enter ABCD"):
        await credentials.current()
    assert capfd.readouterr().err == "enter ABCD\n"
    await until(lambda: has_ended(tmp_path / "pid"))


async def test_an_agent_left_running_does_not_hold_up_the_answer(plugin, credentials, tmp_path):
    plugin.answers(token="one", first=f"sleep 60 & echo $! > {tmp_path}/pid")
    assert await crowd(credentials) == {"Bearer one"}
    assert not has_ended(tmp_path / "pid")
    os.kill(int((tmp_path / "pid").read_text()), 9)


async def test_the_run_outlives_the_caller_that_started_it(plugin, credentials, tmp_path, nursery):
    plugin.answers(token="one", first=f"until [ -e {tmp_path}/go ]; do sleep 0.02; done")
    async with trio.open_nursery() as impatient:
        impatient.start_soon(credentials.current)
        await until(lambda: plugin.runs)
        nursery.start_soon(credentials.current)
        await trio.testing.wait_all_tasks_blocked()
        impatient.cancel_scope.cancel()
    (tmp_path / "go").touch()
    assert (await crowd(credentials), len(plugin.runs)) == ({"Bearer one"}, 1)


async def test_the_last_caller_to_leave_ends_the_run_and_the_next_starts_afresh(
    plugin, credentials, tmp_path
):
    pid = tmp_path / "pid"
    plugin.does(f"sleep 60 & echo $! > {pid}; wait")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(credentials.current)
        await until(lambda: pid.exists() and pid.read_text())
        plugin.answers(token="one")
        nursery.cancel_scope.cancel()
    assert await crowd(credentials) == {"Bearer one"}
    await until(lambda: has_ended(pid))


@pytest.mark.parametrize(("mode", "typed"), [("IfAvailable", "123456"), ("Always", "123456"), ("Never", "")])
def test_the_terminal_is_lent_as_the_mode_says(plugin, tmp_path, mode, typed):
    plugin.answers(token="one", first=f'read code; printf %s "$code" > {tmp_path}/typed')
    path = replace_file(tmp_path / "config", document(plugin.user(interactiveMode=mode), **CA))
    program = (
        "import fcntl, sys, termios, trio; from forward.credentials.cache import *\n"
        "fcntl.ioctl(0, termios.TIOCSCTTY, 0); trio.run(Credentials(ClusterSpec(sys.argv[1])).current)"
    )
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        keys.write(b"123456\n")
        subprocess.run([sys.executable, "-c", program, path], stdin=stdin, start_new_session=True, check=True)
    assert ((tmp_path / "typed").read_text(), plugin.runs[0]["spec"]) == (typed, {"interactive": bool(typed)})


def test_a_plugin_can_prompt_on_the_terminal_while_stdin_is_a_pipe(plugin, tmp_path):
    plugin.answers(token="one", first=f'read code < /dev/tty; printf %s "$code" > {tmp_path}/typed')
    path = replace_file(tmp_path / "config", document(plugin.user(interactiveMode="IfAvailable"), **CA))
    program = (
        "import fcntl, sys, termios, trio; from forward.credentials.cache import *\n"
        "fcntl.ioctl(1, termios.TIOCSCTTY, 0); trio.run(Credentials(ClusterSpec(sys.argv[1])).current)"
    )
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as screen:
        keys.write(b"123456\n")
        argv = [sys.executable, "-c", program, path]
        subprocess.run(argv, input=b"data\n", stdout=screen, start_new_session=True, check=True)
    assert ((tmp_path / "typed").read_text(), plugin.runs[0]["spec"]) == ("123456", {"interactive": False})


async def test_the_command_is_looked_up_in_our_path_and_not_in_the_one_that_it_is_given(
    plugin, tmp_path, monkeypatch
):
    def with_path(path):
        user = plugin.user(command="plugin", env=[{"name": "PATH", "value": path}])
        return Credentials(ClusterSpec(document(user, **CA)))

    plugin.answers(token="$PATH")
    with pytest.raises(CredentialsError, match="was not found"):
        await with_path(f"{tmp_path}:/bin").current()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert authorization(await with_path("/bin").current()) == "Bearer /bin"


async def test_a_kubeconfig_cut_off_among_the_plugins_arguments_keeps_the_last_good_token(
    plugin, tmp_path, mock_clock, caplog
):
    plugin.answers(token="good", first='[ "$1" = --cluster=prod ] || exit 1')
    path = replace_file(tmp_path / "config", document(plugin.user(args=["--cluster=prod"]), **CA))
    credentials = Credentials(ClusterSpec(str(path)))
    good = await credentials.current()
    replace_file(path, document(plugin.user(args=["--clu"]), **CA))
    for _ in range(2):
        mock_clock.jump(2)
        assert await credentials.current() is good
    assert (len(plugin.runs), len(caplog.records)) == (3, 1)
    credentials.rejected(good)
    with pytest.raises(CredentialsError):
        await credentials.current()


async def test_a_probe_is_not_given_a_token_that_has_expired(plugin, credentials, mock_clock, monkeypatch):
    plugin.answers(token="one", lasts=30)
    access, start = await credentials.current(), time.time()
    assert credentials.recent() is None, "the apiserver has yet to accept it"
    credentials.accepted(access)
    for seconds, expected in [(20, access), (30, None)]:
        mock_clock.jump(seconds)
        monkeypatch.setattr(time, "time", lambda seconds=seconds: start + seconds)
        assert credentials.recent() is expected
