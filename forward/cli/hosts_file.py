"""Edits one config's block in a hosts file, and keeps all other lines byte for byte.

A block is the lines between a `# BEGIN forward` and an `# END forward` comment that name the config.
"""

import json
import os
import stat
import time
from collections.abc import Sequence
from io import FileIO

from forward.model.errors import ConfigError, ForwardError
from forward.net.sockets import describe
from forward.system.files import AS_ROOT, try_lock

MAX_BYTES = 256 * 1024 * 1024  # hosts files that block advertising run to tens of megabytes
LOCK_SECONDS = 5


def write_block(path: str, config: str, lines: Sequence[str]) -> bool:
    """In the hosts file at `path`, replace the block of the config file `config` with `lines`.

    If `lines` is empty, the block is removed. Returns whether the hosts file changed. Raises `ForwardError`
    if the hosts file cannot be changed.
    """
    try:
        with FileIO(os.open(path, os.O_RDWR | (os.O_CREAT if lines else 0), 0o644), "r+") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
                raise ConfigError(f"it is not a regular file of at most {MAX_BYTES >> 20} MiB")
            if os.path.exists(config) and os.path.samestat(status, os.stat(config)):
                raise ConfigError("it is the config itself", cure="name a hosts file, such as /etc/hosts")
            _lock(file)
            old = file.readall()
            new = with_block(old, os.path.abspath(config), lines)
            if new != old:
                _overwrite(file, len(old), new)
            return new != old
    except ConfigError as error:
        raise ConfigError(f"cannot change {path}: {error}") from None
    except OSError as error:
        cure = f"; run this {AS_ROOT}" if isinstance(error, PermissionError) else ""
        raise ForwardError(f"cannot change {path}: {describe(error)}{cure}") from error


def with_block(content: bytes, owner: str, lines: Sequence[str]) -> bytes:
    """Return `content` with `lines` as the block of the config file `owner`.

    An existing block is replaced where it stands, and a new block is appended. Empty `lines` remove the
    block. Raises `ConfigError` if `content` is binary, or if the block's BEGIN and END lines do not pair up.
    """
    if b"\0" in content:
        raise ConfigError("it is not a plain text file")
    # The file name is written as JSON, so that a line break in the name cannot end the comment.
    begin, end = (f"# {word} forward {json.dumps(owner)}".encode() for word in ("BEGIN", "END"))
    old = content.splitlines(keepends=True)
    newline = b"\r\n" if old and old[0].endswith(b"\r\n") else b"\n"
    block = [line + newline for line in (begin, *map(str.encode, lines), end)] if lines else []
    marks = [index for index, line in enumerate(old) if line.strip() in (begin, end)]
    if not marks:
        lacks_newline = block and old and not content.endswith(b"\n")
        return b"".join([content, newline if lacks_newline else b"", *block])
    if [old[index].strip() for index in marks] != [begin, end]:
        raise ConfigError(
            f"the block that is marked on line {marks[0] + 1} needs one BEGIN line and then one END line",
            cure="remove that block by hand",
        )
    return b"".join([*old[: marks[0]], *block, *old[marks[1] + 1 :]])


def _lock(file: FileIO) -> None:
    """Lock the file, so that two runs of `forward hosts` cannot undo each other's change.

    Raises `TimeoutError` if another program holds the lock for more than `LOCK_SECONDS`.
    """
    deadline = time.monotonic() + LOCK_SECONDS
    while not try_lock(file):
        if time.monotonic() > deadline:
            raise TimeoutError("another program keeps it locked")
        time.sleep(0.02)


def _overwrite(file: FileIO, old_size: int, new: bytes) -> None:
    """Change the file in place, so that it is a valid hosts file after each step.

    The usual way, renaming a new file over the old file, fails on a bind mount such as a container's
    /etc/hosts. A rename would also leave hard links, and containers that mount the file, with the old
    content.
    """
    # First grow the file with blank lines, so that a full disk fails before anything is overwritten.
    try:
        _write_all(file, b"\n" * (len(new) - old_size))
    except OSError:
        file.truncate(old_size)
        raise
    file.seek(0)
    _write_all(file, new.ljust(old_size, b"\n"))
    file.truncate(len(new))
    os.fsync(file.fileno())


def _write_all(file: FileIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
