"""Turns a failure to write to standard output, such as a full disk, into a clear error for any command."""

import errno
import io
import logging
import os
import select
import sys
from contextlib import suppress
from typing import Any

import click

from forward.model.errors import ForwardError
from forward.system.stdio import OUTPUT_ENCODING, is_broken_pipe, takes_bytes

log = logging.getLogger("forward")


class OutputError(ForwardError):
    pass


class _Stdout(io.FileIO):
    _has_failed = False

    def write(self, data: Any) -> int:
        # Drop all writes after a failure. Python flushes again at exit, and would print a second error.
        if self._has_failed:
            return len(data)
        try:
            # None means that the write would block: another process has made the descriptor non-blocking.
            while (written := super().write(data)) is None:
                select.select([], [self], [])
        except OSError as error:
            self._has_failed = True
            if is_broken_pipe(error):  # click exits quietly on EPIPE, which suits `| head`
                raise BrokenPipeError(errno.EPIPE, error.strerror) from None
            raise OutputError(f"cannot write to standard output: {str(error.strerror).lower()}") from None
        return written


def guard() -> None:
    # If stdout is closed, Python sets it to None and click drops the output silently. So we put a read-only
    # file in its place, which makes every write fail.
    old = sys.stdout
    if old and not takes_bytes(old.fileno()):
        return
    raw = _Stdout(old.fileno() if old else os.open(os.devnull, os.O_RDONLY), "w", closefd=False)
    encoding, errors = (OUTPUT_ENCODING or old.encoding, old.errors) if old else ("utf-8", "replace")
    sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), encoding, errors, line_buffering=True)


def announce(lines: list[str], *, err: bool = False) -> None:
    """Print the addresses that a command listens on.

    A failure to print raises nothing, so that the command keeps serving, as kubectl does.
    """
    try:
        with suppress(OSError):
            click.echo("\n".join(lines), err=err)
    except OutputError as error:
        log.warning("%s; it would have said: %s", error, "; ".join(lines))
