"""`forward hosts --write` and `--remove`, on files of the test's own."""

import fcntl
import resource

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from forward.cli import hosts_file
from forward.cli.hosts_file import with_block
from forward.cli.root import group
from forward.model.errors import ConfigError, ForwardError
from tests.support.running import save

THEIRS = b"# caf\xe9\n127.0.0.1\tlocalhost\n"


@pytest.fixture
def hosts(tmp_path):
    (path := tmp_path / "hosts").write_bytes(THEIRS)
    return path


@pytest.fixture
def config(tmp_path):
    def write(*names, file="f.yaml", address="127.0.0.9"):
        forward = {"name": "a", "listen": f"{address}:1", "hostnames": names, "target": {"name": "a"}}
        return save(tmp_path / file, {"forwards": [forward]})

    return write


def run(config, flag, path):
    result = CliRunner().invoke(group, ["hosts", "-f", str(config), flag, str(path)], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (0, "")


def entries(hosts):
    return [line for line in hosts.read_bytes().splitlines() if not line.startswith(b"#")][1:]


def test_each_config_replaces_and_removes_its_own_block(hosts, config, caplog):
    run(config("old", "older"), "--write", hosts)
    run(other := config("other", file="g.yaml"), "--write", hosts)
    run(first := config("new"), "--write", hosts)
    assert entries(hosts) == [b"127.0.0.9 new", b"127.0.0.9 other"]
    first.unlink()
    run(first, "--remove", hosts)
    assert entries(hosts) == [b"127.0.0.9 other"]
    run(other, "--remove", hosts)
    assert (hosts.read_bytes(), caplog.text) == (THEIRS, "")
    run(other, "--remove", hosts)
    assert "has no block of" in caplog.text


def test_the_file_keeps_its_links_and_mode(hosts, config, tmp_path):
    hosts.chmod(0o640)
    (tmp_path / "hard").hardlink_to(hosts)
    (tmp_path / "soft").symlink_to(hosts)
    run(config("a"), "--write", tmp_path / "soft")
    assert entries(tmp_path / "hard") == [b"127.0.0.9 a"]
    assert hosts.stat().st_mode & 0o777 == 0o640


def test_a_name_that_another_line_has_is_pointed_out(hosts, config, caplog):
    run(config("db", "web"), "--write", hosts)
    run(config("db", "cache", file="g.yaml", address="127.0.0.8"), "--write", hosts)
    assert caplog.messages == [f"other lines of {hosts} give another address to db"]


texts = st.lists(st.sampled_from([b"\n", b"\r\n", b"a", b"\xff", b"# END forward", b" "])).map(b"".join)


@given(texts, texts, st.text())
def test_whatever_surrounds_a_block_is_kept(before, after, owner):
    written = with_block(before, owner, ["1 first", "2 first"])
    assert written.startswith(before)
    assert written.splitlines()[-3:-1] == [b"1 first", b"2 first"]
    replaced = with_block(written + after, owner, ["3 second"])
    assert b"first" not in replaced and replaced.count(b"3 second") == 1
    assert with_block(replaced, owner, []) in (before + end + after for end in (b"", b"\n", b"\r\n"))


@pytest.mark.parametrize("order", [[0, 1], [1, 2], [2, 1, 0], [0, 1, 0, 1, 2]])
def test_a_block_with_broken_marks_is_left_alone(hosts, config, order):
    run(config("a"), "--write", hosts)
    block = hosts.read_bytes().splitlines(keepends=True)[2:]
    hosts.write_bytes(broken := b"".join(block[index] for index in order) + THEIRS)
    with pytest.raises(ConfigError, match="by hand"):
        run(config("b"), "--write", hosts)
    assert hosts.read_bytes() == broken


def test_a_wrong_config_or_a_wrong_file_changes_nothing(hosts, config, tmp_path):
    with pytest.raises(ConfigError, match="not a host name"):
        run(config("a b"), "--write", hosts)
    with pytest.raises(ConfigError, match="the config itself"):
        run(config("a"), "--write", config("a"))
    with pytest.raises(ForwardError, match="cannot change"):
        run(config("a"), "--remove", tmp_path / "missing")
    assert hosts.read_bytes() == THEIRS and not (tmp_path / "missing").exists()


def test_a_file_that_cannot_grow_is_left_as_it_was(hosts):
    hosts_file.write_block(str(hosts), "f.yaml", ["127.0.0.9 a"])
    hosts.write_bytes(before := hosts.read_bytes() + THEIRS)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 5, limits[1]))
    try:
        with pytest.raises(ForwardError, match="too large"):
            hosts_file.write_block(str(hosts), "f.yaml", ["127.0.0.9 a"] * 9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert hosts.read_bytes() == before


def test_a_file_that_stays_locked_is_not_written(hosts, config, monkeypatch):
    monkeypatch.setattr(hosts_file, "LOCK_SECONDS", 0)
    with hosts.open() as other, pytest.raises(ForwardError, match="keeps it locked"):
        fcntl.flock(other, fcntl.LOCK_EX)
        run(config("a"), "--write", hosts)
    assert hosts.read_bytes() == THEIRS
