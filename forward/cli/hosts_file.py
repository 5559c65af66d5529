"""One config's marked block in a hosts file. All other lines are kept byte for byte."""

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
    """Make `lines` the block of the config file `config`; with none, remove the block.

    Returns whether that changed the file.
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
    """Return `content` with the block of `owner` replaced in place, or appended if it is new."""
    if b"\0" in content:
        raise ConfigError("it is not a plain text file")
    # As JSON, no file name can break out of the comment.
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
    """Wait for another `forward hosts`, so that neither undoes the other's change."""
    deadline = time.monotonic() + LOCK_SECONDS
    while not try_lock(file):
        if time.monotonic() > deadline:
            raise TimeoutError("another program keeps it locked")
        time.sleep(0.02)


def _overwrite(file: FileIO, old_size: int, new: bytes) -> None:
    """Change the file in place, such that it is a valid hosts file after each step.

    A rename cannot replace a bind mount, as /etc/hosts is in a container. It would also part the file
    from its links, and from the containers that mount it.
    """
    # Blank lines claim the space first, so that a full disk fails before anything is overwritten.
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
