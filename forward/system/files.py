"""Files that the system provides, and temporary files for OpenSSL, which loads keys only from a path."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

if sys.platform == "win32":
    import base64
    import hashlib
    import msvcrt
    import secrets
    import tempfile
    import textwrap

    from forward.system import windows

    HOSTS = Path(os.path.expandvars(r"%SystemRoot%\System32\drivers\etc\hosts"))
    AS_ROOT = "as an administrator"
else:
    import fcntl

    HOSTS = Path("/etc/hosts")
    AS_ROOT = "with sudo"

# macOS keeps the system's authorities in the Keychain, which kubectl reads and OpenSSL does not.
HAS_KEYCHAIN = sys.platform == "darwin"

# The offset to lock on Windows. A lock there blocks readers of the locked bytes, so it lies far past the
# file's end.
_LOCKED_BYTE = 1 << 30


def kube_file(name: str) -> str:
    """Return the path of a file in ~/.kube.

    Windows has several candidates for the home folder. As in kubectl, we use the first that has a
    .kube/config.
    """
    homes: list[str | None] = []
    if sys.platform == "win32":
        homes = [os.environ.get("HOME"), os.environ.get("HOMEDRIVE", "") + os.environ.get("HOMEPATH", "")]
    found = (home for home in homes if home and os.path.exists(os.path.join(home, ".kube", "config")))
    return os.path.join(next(found, os.path.expanduser("~")), ".kube", name)


def try_lock(file: FileIO) -> bool:
    """Lock a newly opened file until it is closed. Returns False if another process holds the lock."""
    if sys.platform == "win32":
        with suppress(OSError):
            file.seek(_LOCKED_BYTE)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            file.seek(0)
            return True
    else:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


@contextmanager
def pem_file(text: str) -> Iterator[str]:
    """Yield a path from which `text` can be read at least once. Only on Windows is `text` put on disk."""
    if sys.platform == "win32":
        with tempfile.TemporaryDirectory(prefix="forward-", ignore_cleanup_errors=True) as folder:
            (path := Path(folder, "pem")).write_bytes(text.encode(errors="replace"))
            yield str(path)
        return
    if hasattr(os, "memfd_create"):
        writer = os.memfd_create("pem")
        reader = os.dup(writer)
    else:
        reader, writer = os.pipe()
        # Nothing reads the pipe yet, so a write that does not fit must fail, or it would block forever.
        os.set_blocking(writer, False)
    try:
        with open(writer, "wb") as file:
            file.write(text.encode(errors="replace"))
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)


@contextmanager
def key_file(block: str) -> Iterator[tuple[str, str | None]]:
    """Yield a path to a private key's PEM block, and its passphrase. A key on disk is always encrypted."""
    passphrase = None
    if sys.platform == "win32":
        # This is OpenSSL's traditional format for encrypted keys. Its key derivation is weak, but the
        # passphrase is long and random, so it cannot be guessed.
        passphrase, iv = secrets.token_hex(32), secrets.token_bytes(16)
        key = hashlib.md5(passphrase.encode() + iv[:8]).digest()
        begin, *lines, end = block.splitlines()
        body = base64.b64encode(windows.encrypt_aes_cbc(key, iv, base64.b64decode("".join(lines)))).decode()
        headers = f"Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,{iv.hex().upper()}\n"
        block = "\n".join([begin, headers, *textwrap.wrap(body, 64), end, ""])
    with pem_file(block) as path:
        yield path, passphrase
