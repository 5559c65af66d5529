"""Files that the system provides, and files for libraries that take nothing but a path."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

HOSTS = Path("/etc/hosts")
# macOS keeps the system's authorities in the Keychain, which kubectl reads and OpenSSL does not.
HAS_KEYCHAIN = sys.platform == "darwin"


def try_lock(file: FileIO) -> bool:
    """Lock the file until it is closed. Returns False if another process has locked it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def memory_file(text: str) -> Iterator[str]:
    """A path from which `text` can be read at least once. OpenSSL is given keys by path only."""
    if hasattr(os, "memfd_create"):
        writer = os.memfd_create("pem")
        reader = os.dup(writer)
    else:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)  # nobody reads yet, so what does not fit must fail rather than wait
    try:
        with open(writer, "wb") as file:
            file.write(text.encode(errors="replace"))
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)
