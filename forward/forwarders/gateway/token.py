"""The secret that clients must show, kept current with its file."""

import base64
import binascii
import hashlib
import hmac
import logging
import re
import time
from pathlib import Path

import trio

from forward.concurrency.threads import start_thread
from forward.model.errors import ConfigError
from forward.text.files import read_text

log = logging.getLogger("forward")

RECHECK_SECONDS = 1
# The longest password that SOCKS5 carries.
MAX_LENGTH = 255


class Token:
    def __init__(self, path: Path) -> None:
        """Blocks."""
        self._path = path
        self._digest: bytes | None = _read_digest(path)
        self._read_at = time.monotonic()
        self._refreshed: trio.Event | None = None

    def is_login(self, user: bytes, password: bytes) -> bool:
        """Either half may hold the token, since `http://TOKEN@host` makes it the user."""
        return self._matches(user) | self._matches(password)

    def is_in(self, authorization: bytes) -> bool:
        """Whether the value of an `Authorization` or `Proxy-Authorization` header holds the token."""
        scheme, _, value = authorization.rpartition(b" ")
        if scheme.strip().lower() != b"basic":
            return self._matches(value)
        try:
            login = base64.b64decode(value + b"==")
        except binascii.Error:
            login = b""
        user, _, password = login.partition(b":")
        return self.is_login(user, password) | self._matches(value)

    async def refresh(self) -> None:
        self.refresh_soon()
        if self._refreshed is not None:
            await self._refreshed.wait()

    def refresh_soon(self) -> None:
        """For the connections that are open already. One thread reads the file for all who ask."""
        if self._refreshed is None and time.monotonic() - self._read_at >= RECHECK_SECONDS:
            refreshed = trio.Event()

            def finish(_: object) -> None:
                self._refreshed = None
                refreshed.set()

            start_thread(self._reload, finish, "forward token")
            self._refreshed = refreshed

    def _matches(self, offered: bytes) -> bool:
        # Digests are all of one length, so the comparison's time tells nothing.
        return hmac.compare_digest(hashlib.sha256(offered).digest(), self._digest or b"")

    def _reload(self) -> None:
        try:
            self._digest = _read_digest(self._path)
        except ConfigError as error:
            if self._digest:
                log.warning("the gateway refuses every client for now: %s", error)
            self._digest = None
        self._read_at = time.monotonic()


def _read_digest(path: Path) -> bytes:
    text = read_text(path).strip()
    if not re.fullmatch(rf"[!-~]{{1,{MAX_LENGTH}}}", text):
        raise ConfigError(
            f"{path} must hold one token of 1 to {MAX_LENGTH} ASCII characters, with no spaces;"
            " make one with: openssl rand -hex 32"
        )
    return hashlib.sha256(text.encode()).digest()
