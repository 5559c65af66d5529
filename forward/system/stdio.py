"""Standard input and output."""

import errno
import sys

from forward.system.processes import on_terminal

OUTPUT_ENCODING = "utf-8" if sys.platform == "win32" else None
"""The encoding of our output. None means the locale's, which on Windows lacks most characters."""


def takes_bytes(descriptor: int) -> bool:
    """Whether encoded text can be written to the descriptor. A Windows console needs Python's file object."""
    return sys.platform != "win32" or not on_terminal(descriptor)


def is_broken_pipe(error: BaseException | None) -> bool:
    """Whether a write failed because the reader has left."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return True
    return isinstance(error, ConnectionError)
