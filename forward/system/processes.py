"""This process's limits, signals and terminal, and the programs that it starts."""

import errno
import os
import selectors
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from forward.model.errors import Unsupported

WANTED_DESCRIPTORS = 65536
_UNLIMITED = 1 << 31
_PIPE_POLL_SECONDS = 0.01
_STATUS_CONTROL_C_EXIT = 0xC000013A

if sys.platform == "win32":
    from forward.system import windows

    SIGHUP = SIGQUIT = SIGUSR1 = SIGUSR2 = None
    # Windows cannot send SIGTERM. A program asks another to stop by sending Ctrl-Break.
    SIGBREAK = signal.SIGBREAK
    LONGEST_WAIT = 0.1
    """The longest that the main thread may block at a time, since Ctrl-C does not interrupt it on Windows."""
    _TERMINAL = "CONIN$"
else:
    import resource

    SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2 = signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2
    SIGBREAK = LONGEST_WAIT = None
    _TERMINAL = "/dev/tty"


def descriptor_limit() -> int:
    if sys.platform == "win32":
        return _UNLIMITED
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _UNLIMITED if most == resource.RLIM_INFINITY else most


def raise_descriptor_limit() -> None:
    if sys.platform == "win32":
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    ceiling = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, WANTED_DESCRIPTORS)
    for wanted in (min(ceiling, 10240), ceiling):  # macOS may refuse a limit above 10240
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def on_terminal(descriptor: int = 0) -> bool:
    """Whether standard input, or another descriptor, is a terminal that this process may read from."""
    if sys.platform == "win32":
        return windows.is_console(descriptor)
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:
        return False


def has_terminal() -> bool:
    """Whether a command could prompt on /dev/tty, as it can under ssh's `ProxyCommand` or in a pipe."""
    try:
        with open(_TERMINAL, "rb", buffering=0) as terminal:
            return on_terminal(terminal.fileno())
    except OSError:
        return on_terminal()


def reaches_children(number: int) -> bool:
    """Whether our children have got this signal too, as they do when a key on the terminal sends it."""
    if sys.platform == "win32":
        return True
    return number in (signal.SIGINT, SIGQUIT) and any(map(on_terminal, range(3)))


def find_program(command: str) -> str:
    """Find a program in our PATH, as kubectl does. `Popen` would search the PATH given to the command."""
    if sys.platform == "win32":
        # `Popen` would not find a script such as az.cmd. Also, both `Popen` and `shutil.which` search the
        # current folder, and so could run an untrusted file.
        folders = [""] if os.path.dirname(command) else filter(os.path.isabs, os.get_exec_path())
        endings = os.environ.get("PATHEXT", ".COM;.EXE;.BAT;.CMD").split(os.pathsep)
        names = [command] * ("." in os.path.basename(command)) + [command + each for each in endings if each]
        paths = (os.path.abspath(os.path.join(folder, name)) for folder in folders for name in names)
        program = next(filter(os.path.isfile, paths), None)
    else:
        program = command if os.path.dirname(command) else shutil.which(command)
    if not program:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    return program


def as_shell_would_run(command: Sequence[str]) -> Sequence[str]:
    """The arguments for `Popen`, which on Windows finds neither npm.cmd nor any other script by itself."""
    if sys.platform == "win32":
        with suppress(FileNotFoundError):
            return [find_program(command[0]), *command[1:]]
    return command


def python_command(module: str, purpose: str) -> list[str]:
    """Return a command that runs `main` of `module` in a new Python, from this same copy of the package.

    Raises `Unsupported` if there is no interpreter to start, as in a PyInstaller build.
    """
    if getattr(sys, "frozen", False) or not sys.executable:
        raise Unsupported(f"{purpose} needs a Python interpreter to start, and this program has none")
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"
    return [sys.executable, "-c", program, *map(os.fspath, sys.path)]


def shell_status(returncode: int) -> int:
    """A child's exit status as a shell reports it, and as `sys.exit` can pass it on."""
    if sys.platform == "win32":
        if returncode == _STATUS_CONTROL_C_EXIT:
            return 128 + signal.SIGINT
        return returncode - (1 << 32) if returncode >= 1 << 31 else returncode
    return 128 - returncode if returncode < 0 else returncode


def without_terminal() -> dict[str, Any]:
    """Options for `Popen` that keep a child from our terminal, and from its Ctrl-C."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NO_WINDOW}
    return {"start_new_session": True}


def kill_with_children(process: subprocess.Popen[bytes]) -> None:
    """Kill a process and its children.

    Outside Windows, the children are killed only if the process was started with `without_terminal`.
    """
    with suppress(OSError):
        if sys.platform == "win32":
            taskkill = os.path.expandvars(r"%SystemRoot%\System32\taskkill.exe")
            argv = [taskkill, "/F", "/T", "/PID", str(process.pid)]
            subprocess.run(argv, capture_output=True, **without_terminal())
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def readable_pipes(descriptors: Collection[int], timeout: float) -> list[int]:
    """Return the pipes that have bytes or have ended. The list is empty if none does within `timeout`."""
    if sys.platform == "win32":  # where `select` takes only sockets
        deadline = time.monotonic() + timeout
        while not (ready := [*filter(windows.is_pipe_readable, descriptors)]) and time.monotonic() < deadline:
            time.sleep(_PIPE_POLL_SECONDS)
        return ready
    with selectors.PollSelector() as selector:
        for descriptor in descriptors:
            selector.register(descriptor, selectors.EVENT_READ)
        return [key.fd for key, _ in selector.select(timeout)]


def is_ignored(number: int) -> bool:
    """Whether the process ignores this signal, as it may under `nohup` or after a script's `&`.

    Installing a handler would undo that setting, for child processes too.
    """
    return signal.getsignal(number) is signal.SIG_IGN
