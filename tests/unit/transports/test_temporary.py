"""The parts of a temporary relay that need no cluster: its code, its loader, its Job and its progress."""

import json
import re
import socket
import sys
import zlib
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forward.model.errors import ConfigError, RelayFailed, Unavailable
from forward.model.patch import merge_patch
from forward.model.spec import ClusterSpec
from forward.model.target import Target
from forward.transports.relay.temporary import loader, manifest, progress
from forward.transports.relay.temporary.code import pack_code
from forward.transports.relay.temporary.job import Job
from forward.wire.relay.greeting import NOT_OWNER, Greeting, parse_greeting
from tests.support.clients import connect, free_port, is_listening
from tests.support.process import FORWARD, Process
from tests.support.streams import read_exactly, tcp_pair

SECRET = "s" * loader.SECRET_BYTES


@contextmanager
def run_pod(monkeypatch, folder, seconds=60):
    """The container's command as a process, which sees nothing but the standard library."""
    for name, value in {
        "LOADER_PORT": free_port(),
        "RELAY_PORT": free_port(),
        "WAIT_SECONDS": seconds,
    }.items():
        monkeypatch.setattr(manifest, name, value)
    [container] = manifest.relay_pod("any", pack_code(), SECRET, {})["spec"]["containers"]
    arguments = [word.replace(loader.FOLDER, str(folder)) for word in container["command"][1:]]
    with Process(sys.executable, *arguments, cwd=folder) as process:
        yield process


def answer(port, data):
    with suppress(ConnectionError), connect(port, data) as connection:
        connection.shutdown(socket.SHUT_WR)
        return connection.recv(4096)
    return b""


def test_the_loader_runs_only_its_owners_own_code_and_the_relay_serves_only_its_owner(monkeypatch, tmp_path):
    archive = pack_code().archive
    other = zlib.compress(json.dumps({"forward/__init__.py": ""}).encode())
    with run_pod(monkeypatch, tmp_path) as pod:
        pod.wait_for(lambda: is_listening(manifest.LOADER_PORT), "the loader")
        with connect(manifest.LOADER_PORT):  # one that stays silent keeps nobody out
            for upload in (
                b"t" * 64 + archive,
                SECRET.encode() + other,
                SECRET.encode() + archive[:-1] + b"!",
            ):
                assert answer(manifest.LOADER_PORT, upload) == b""
                assert not list(tmp_path.iterdir())
            assert answer(manifest.LOADER_PORT, SECRET.encode() + archive), pod
        assert not is_listening(manifest.LOADER_PORT)
        for secret, refusal in (("", NOT_OWNER), ("t" * 64, NOT_OWNER), (SECRET, "")):
            greeted = answer(manifest.RELAY_PORT, Greeting(secret=secret).encode())
            assert parse_greeting(greeted)[0].refusal == refusal
        assert pod.stop() == 0 and SECRET not in pod.stderr


def test_a_pod_that_gets_no_code_ends(monkeypatch, tmp_path):
    with run_pod(monkeypatch, tmp_path, seconds=0.1) as pod:
        assert pod.wait() == 1 and "no code has come" in pod.stderr


def test_the_code_is_found_without_metadata_and_is_the_same_on_every_platform(tmp_path):
    files = json.loads(zlib.decompress(pack_code().archive))
    assert {"trio/_core/_io_epoll.py", "trio/_core/_io_windows.py"} <= files.keys()
    assert all(name.endswith(".py") and "\\" not in name for name in files)
    for name, text in files.items():  # as a bare copy that git has checked out on Windows
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8", newline="\r\n")
    program = "from forward.transports.relay.temporary.code import *; print(zlib.crc32(pack_code().archive))"
    with Process(sys.executable, "-S", "-B", "-c", program, cwd=tmp_path, env={"PYTHONPATH": None}) as copy:
        assert (copy.wait(), copy.stdout) == (0, f"{zlib.crc32(pack_code().archive)}\n"), copy


def job(*patches):
    return manifest.relay_job("it", manifest.relay_pod("image", pack_code(), SECRET, {}), patches)


def test_the_job_holds_no_secret_and_nothing_that_the_kubelet_would_expand():
    assert not re.search(rf"{SECRET}|\$\(|\$\$", json.dumps(job()))


def test_a_patch_merges_as_kubectls_does_and_cannot_remove_the_labels():
    container = {"name": "relay", "resources": {"limits": {"memory": "1Gi", "cpu": None}}}
    spec = {"containers": [container], "tolerations": [{"operator": "Exists"}], "nodeSelector": None}
    pod = job({"metadata": {"labels": {"$patch": "replace", "a": "b"}}, "spec": spec})["spec"]["template"]
    [merged] = pod["spec"]["containers"]
    assert (merged["image"], merged["resources"]["limits"]) == ("image", {"memory": "1Gi"})
    assert pod["spec"]["tolerations"] == spec["tolerations"] and "nodeSelector" not in pod["spec"]
    assert pod["metadata"]["labels"] == {"a": "b"} | job()["metadata"]["labels"]


_KEYS = st.sampled_from(["containers", "name", "env", "spec", "$patch"])
_VALUES = st.recursive(
    st.sampled_from([None, 1, "relay", "delete", "replace"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
)


@given(first=_VALUES, second=_VALUES)
def test_any_patch_is_applied_or_refused_and_changes_neither_side(first, second):
    before = json.dumps([first, second])
    with suppress(ConfigError):
        merge_patch(merge_patch({"containers": [{"name": "relay"}]}, first), second)
    assert json.dumps([first, second]) == before


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ([], "must be a mapping"),
        ({"tolerations": []}, "under spec or metadata"),
        ({"spec": {1j}}, "holds a set"),
    ],
)
def test_a_patch_that_is_no_pods_is_refused_at_once(patch, words):
    with pytest.raises(ConfigError, match=words):
        ClusterSpec(relay_pod=patch)


def test_a_pod_that_fits_no_node_is_waited_for_while_a_node_is_coming():
    pod = {"metadata": {}, "status": {"conditions": [{"reason": "Unschedulable", "message": "0/3 nodes"}]}}
    assert progress.awaited(pod, [], 1) == progress.awaited(pod, [{"reason": "TriggeredScaleUp"}], 200)
    with pytest.raises(RelayFailed, match="fits no node: 0/3 nodes"):
        progress.awaited(pod, [], 200)


def test_a_pull_is_shown_and_an_old_python_is_named():
    pulling = {"reason": "Pulling", "message": 'Pulling image "python"\x1b'}
    assert progress.awaited({"metadata": {}}, [pulling], 9) == r'its pod to start: Pulling image "python"\x1b'
    program = f"import sys; sys.version_info = (3, 9); exec({pack_code().loader!r})"
    with Process(sys.executable, "-c", program) as old:
        state = {"terminated": {"exitCode": old.wait(), "message": old.stderr}}
    pod = {"metadata": {}, "status": {"containerStatuses": [{"name": "relay", "state": state}]}}
    with pytest.raises(RelayFailed, match=r"needs Python 3\.11 or later, and this image has .*--relay-image"):
        progress.awaited(pod, [], 1)


def test_auto_prefers_it_unless_a_token_would_cross_the_network_in_the_clear(tmp_path):
    def ways(**settings):
        planned = ClusterSpec(temporary_relay=True).plan(Target.service("web", **settings), http=True)
        return [spec.name for spec in planned.transports]

    assert ways() == ["relay", "portforward", "proxy"]
    assert ways(token_file=tmp_path / "token") == ways(transport="portforward") == ["portforward"]


@pytest.mark.parametrize(
    ("flags", "variable", "status", "words"),
    [
        ((), None, 2, "; add --temporary-relay"),
        ((), "door", 0, "is valid"),
        ((), "no/namespace", 2, "not a valid namespace"),
        (("--relay", "door"), "no/namespace", 0, "is valid"),
        (("--temporary-relay",), "door", 0, "is valid"),
        (("--temporary-relay", "--relay", "door"), None, 2, "not both"),
        (("--relay-image", "python"), "door", 2, "add --temporary-relay"),
        (("--temporary-relay", "--relay-pod", "absent"), None, 2, "cannot read absent"),
    ],
)
def test_the_flags_and_the_variable_choose_the_relay(tmp_path, flags, variable, status, words):
    (tmp_path / "f").write_text(
        "forwards: [{name: db, listen: 5432, target: {kind: host, name: db, port: 1}}]"
    )
    with Process(
        FORWARD, "run", "-f", "f", "--check", *flags, env={"FORWARD_RELAY": variable}, cwd=tmp_path
    ) as run:
        assert run.wait() == status and words in run.stdout + run.stderr


@pytest.mark.parametrize("failures", [1, 2])
async def test_the_way_to_the_loader_gets_a_second_try(failures, autojump_clock):
    ours, loader = tcp_pair()
    loader.write(b"listening")
    outcomes = [Unavailable("the apiserver is out of reach")] * failures + [ours]

    async def open_tunnel(*_):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    upload = Job(None, "default", "relay")._upload(SimpleNamespace(open=open_tunnel), None, "secret", b"code")
    async with ours, loader:
        if failures == 1:
            assert await upload
            assert await read_exactly(loader, 10) == b"secretcode"
        else:
            with pytest.raises(Unavailable, match="out of reach"):
                await upload
