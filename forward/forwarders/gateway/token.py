"""The token that a gateway's clients must send. It is reloaded when its file changes."""

import base64
import binascii
import hashlib
import hmac
import logging
import re
import time
from pathlib import Path

from forward.concurrency.threads import SharedJob
from forward.model.errors import ConfigError
from forward.text.files import read_text

log = logging.getLogger("forward")

RECHECK_SECONDS = 1
# The longest password that SOCKS5 carries.
MAX_LENGTH = 255


class Token:
    def __init__(self, path: Path) -> None:
        """Read the token's file. This blocks."""
        self._path = path
        self._digest: bytes | None = _read_digest(path)
        self._read_at = time.monotonic()
        self._reading = SharedJob("forward token")

    def is_login(self, user: bytes, password: bytes) -> bool:
        """Whether the user name or the password is the token.

        `http://TOKEN@host` sends it as the user name.
        """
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
        await self._reading.wait()

    def refresh_soon(self) -> None:
        """Start reading the file again in a thread, unless that was done within the last second."""
        if not self._reading.is_running and time.monotonic() - self._read_at >= RECHECK_SECONDS:
            self._reading.start(lambda: _read_digest(self._path), self._take)

    def _matches(self, offered: bytes) -> bool:
        # Digests all have the same length, so the time taken does not reveal the token's length.
        return hmac.compare_digest(hashlib.sha256(offered).digest(), self._digest or b"")

    def _take(self, result: bytes | BaseException) -> None:
        if isinstance(result, BaseException) and self._digest:
            log.warning("the gateway refuses every client for now: %s", result)
        self._digest = result if isinstance(result, bytes) else None
        self._read_at = time.monotonic()


def _read_digest(path: Path) -> bytes:
    text = read_text(path).strip()
    if not re.fullmatch(rf"[!-~]{{1,{MAX_LENGTH}}}", text):
        raise ConfigError(
            f"{path} must hold one token of 1 to {MAX_LENGTH} ASCII characters, with no spaces",
            cure="make one with: openssl rand -hex 32",
        )
    return hashlib.sha256(text.encode()).digest()
