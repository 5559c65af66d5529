"""This process's limits and terminal, and the programs that it starts."""

import errno
import os
import resource
import shutil
from contextlib import suppress

WANTED_DESCRIPTORS = 65536


def descriptor_limit() -> int:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1 << 31 if most == resource.RLIM_INFINITY else most


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    ceiling = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, WANTED_DESCRIPTORS)
    for wanted in (min(ceiling, 10240), ceiling):  # macOS refuses more than the first
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def on_terminal(descriptor: int = 0) -> bool:
    """Whether standard input, or another descriptor, is a terminal that this process may read from."""
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:
        return False


def has_terminal() -> bool:
    """Whether a command could prompt on /dev/tty, as it can under ssh's `ProxyCommand` or in a pipe."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return on_terminal(terminal.fileno())
    except OSError:
        return on_terminal()


def find_program(command: str) -> str:
    """In our PATH, as kubectl does. `Popen` would search the PATH that the command is given."""
    if not (program := command if os.path.dirname(command) else shutil.which(command)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    return program
