"""Helpers for credentials that are reloaded from files or a Secret, which may change or be deleted."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from forward.credentials.entry import Files
from forward.model.arguments import FilePath
from forward.model.errors import ConfigError, Forbidden, ForwardError, NotFound, Unauthorized, copy_error

log = logging.getLogger("forward")

T = TypeVar("T")

GRACE_SECONDS = 30
"""How long credentials stay in use after their file or Secret is deleted, in case it is re-created."""


class Gone(ConfigError):
    """A file cannot be opened, or a Secret holds nothing of use."""


def read_credential(files: Files, path: FilePath) -> str:
    try:
        text = files.read(str(path))
    except ConfigError as error:
        if isinstance(error.__cause__, OSError):
            raise Gone(error.fact, cure=error.cure) from None
        raise
    if not text.strip():
        raise ConfigError(f"{path} is empty")
    return text


@contextmanager
def pointing_to(source: object) -> Iterator[None]:
    try:
        yield
    except ForwardError as error:
        raise copy_error(error, cure=f"check {source}") from None


class LastGood(Generic[T]):
    """Keeps the last value that loaded.

    A load may catch files in mid-change, as when a certificate is written a moment before its key.
    """

    def __init__(self, what: str) -> None:
        self.value: T | None = None
        self.loss: ForwardError | None = None
        """The error that says that the value's file or Secret is gone or may no longer be read, or None.

        Only a successful load clears this, so a broken replacement cannot keep revoked credentials in use.
        """
        self._what = what
        self._problem: str | None = None

    def update(self, load: Callable[[], T]) -> T:
        try:
            self.value, self.loss, self._problem = load(), None, None
        except ForwardError as error:
            if self.value is None:
                raise
            if isinstance(error, Gone | Forbidden | NotFound | Unauthorized):
                self.loss = copy_error(error)
            if str(error) != self._problem:
                self._problem = str(error)
                limit = f", for {GRACE_SECONDS} s at most" if self.loss else ""
                log.warning("keeping the last good %s%s: %s", self._what, limit, error)
        return self.value
