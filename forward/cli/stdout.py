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
        if self._has_failed:  # Python flushes once more at exit, and would print that error too
            return len(data)
        try:
            while (written := super().write(data)) is None:  # another process has made it non-blocking
                select.select([], [self], [])
        except OSError as error:
            self._has_failed = True
            if is_broken_pipe(error):  # click then ends quietly, as befits `| head`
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
    """Print where a command listens. As with kubectl, it keeps serving even if the output fails."""
    try:
        with suppress(OSError):
            click.echo("\n".join(lines), err=err)
    except OutputError as error:
        log.warning("%s; it would have said: %s", error, "; ".join(lines))
