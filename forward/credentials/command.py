"""Runs a credential helper from a worker thread, with limits on its time and output.

Another thread can kill the helper with `Commands.stop`.
"""

import os
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from forward.model.errors import CredentialsError, printable
from forward.system.processes import (
    find_program,
    has_terminal,
    kill_with_children,
    readable_pipes,
    without_terminal,
)

TIMEOUT = 60
TERMINAL_TIMEOUT = 300
"""The timeout when there is a terminal, since a person may be typing a password or using a browser."""
MAX_OUTPUT = 1024 * 1024

_QUIET = 0.25
_MESSAGE_LENGTH = 2000


class Commands:
    def __init__(self) -> None:
        self.stopped = False
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def run(
        self, what: str, argv: Sequence[str], env: Mapping[str, str], *, interactive: bool = False
    ) -> bytes:
        """Run a command and return its standard output. `what` names the command in error messages.

        Raises `OSError` if the command cannot start, and `CredentialsError` if it fails or exceeds a limit.
        """
        terminal = has_terminal()
        with self._lock:
            if self.stopped:
                raise CredentialsError(f"{what} is no longer needed")
            process = self._process = subprocess.Popen(
                [find_program(argv[0]), *argv[1:]],
                env={**os.environ, **env},
                stdin=None if interactive else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # In a session of its own, the helper can be killed with all its children. But such a session
                # has no terminal to prompt on, so we use one only if we have no terminal either.
                **({} if terminal else without_terminal()),
            )
        output, errors = bytearray(), bytearray()
        with process:
            try:
                problem = _collect(process, output, errors, TERMINAL_TIMEOUT if terminal else TIMEOUT)
            finally:
                self._kill()
        if problem is None and process.returncode == 0:
            return bytes(output)
        problem = problem or f"failed with status {process.returncode}"
        # Keep the end of stderr, where a program usually prints why it failed.
        message = printable(bytes(errors[-_MESSAGE_LENGTH:]), _MESSAGE_LENGTH)
        raise CredentialsError(f"{what} {problem}: {message}" if message else f"{what} {problem}")

    def stop(self) -> None:
        """Kill the running command, if there is one, and make later calls of `run` fail."""
        self.stopped = True
        self._kill()

    def _kill(self) -> None:
        with self._lock:
            if self._process and self._process.poll() is None:
                kill_with_children(self._process)


def _collect(
    process: subprocess.Popen[bytes], output: bytearray, errors: bytearray, timeout: float
) -> str | None:
    """Read the output until the process ends. Return None, or the reason why we stopped early."""
    assert process.stdout and process.stderr
    deadline = time.monotonic() + timeout
    shown = 0
    pipes = {process.stdout.fileno(): output, process.stderr.fileno(): errors}
    while time.monotonic() < deadline:
        if not pipes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_QUIET)
                return None
            continue
        ended = process.poll() is not None
        ready = readable_pipes(pipes, 0 if ended else _QUIET)
        for descriptor in ready:
            data = os.read(descriptor, 65536)
            pipes[descriptor].extend(data)
            if not data:
                del pipes[descriptor]
        if len(output) + len(errors) > MAX_OUTPUT:
            return "printed more than 1 MiB"
        if not ready and ended:  # it has exited, but a background child still holds the pipes open
            return None
        if not ready and shown < len(errors):
            # The helper wrote to stderr and then went quiet. That is a prompt or a login code, so show it.
            with suppress(OSError):
                os.write(2, errors[shown:])
            shown = len(errors)
    return f"did not finish within {timeout:g} s"
