"""Programs run in the background, `forward` above all."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.waiting import wait_until

FORWARD = Path(sys.executable).with_name("forward")


class Process:
    """A running program. Leaving its `with` block kills it and its children.

    `env` is added to this process's environment; a value of None removes the variable.
    """

    def __init__(self, *argv, env=None, cwd=None, input=""):
        self.argv = [str(argument) for argument in argv]
        merged = {
            name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None
        }
        self._folder = tempfile.TemporaryDirectory(prefix="forward-test-")
        stdin, self._stdout, self._stderr = (Path(self._folder.name, name) for name in ("in", "out", "err"))
        stdin.write_bytes(input.encode() if isinstance(input, str) else input)
        with stdin.open("rb") as in_, self._stdout.open("ab") as out, self._stderr.open("ab") as err:
            self._popen = subprocess.Popen(
                self.argv, env=merged, cwd=cwd, stdin=in_, stdout=out, stderr=err, start_new_session=True
            )
        self.pid = self._popen.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says EPERM for a dead group
            os.killpg(self.pid, signal.SIGKILL)
        self._popen.wait()
        self._folder.cleanup()

    def __str__(self):
        return f"$ {' '.join(self.argv)}\n{self.stdout[-4000:]}{self.stderr[-8000:]}[status: {self.status}]"

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    @property
    def status(self):
        """The exit status, or None while it runs."""
        return self._popen.poll()

    @property
    def ports(self):
        """The local ports announced so far, in order."""
        return [*dict.fromkeys(map(int, re.findall(r"^Forwarding from \S+:(\d+) ", self.stdout, re.M)))]

    @property
    def port(self):
        return self.ports[0]

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def wait_for(self, condition, what, deadline=30, **options):
        """Like `wait_until`, but fail at once if the program ends first."""

        def check():
            ended = self.status is not None
            result = condition()
            assert result or not ended, f"ended before {what}:\n{self}"
            return result

        return wait_until(check, deadline, what=what, **options)

    def wait_for_ports(self, count=1, deadline=30):
        self.wait_for(lambda: len(self.ports) >= count, f"{count} forwarded port(s)", deadline)
        return self

    def wait_for_log(self, pattern, deadline=30):
        """Wait until stderr matches the regular expression, and return the match."""
        return self.wait_for(lambda: re.search(pattern, self.stderr), f"{pattern!r} in the log", deadline)

    def signal(self, number):
        self._popen.send_signal(number)

    def wait(self, deadline=30):
        return self._popen.wait(deadline)

    def stop(self, deadline=30):
        self.signal(signal.SIGTERM)
        return self.wait(deadline)

    def memory(self):
        """Resident bytes."""
        return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) * 1024

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))


class Forward:
    """Starts the installed command, through a `spawn` function that owns the processes."""

    def __init__(self, spawn):
        self._spawn = spawn
        self.started = []

    def __call__(self, *arguments, **options):
        """Start it, and wait until each `[LOCAL]:REMOTE` is announced."""
        ports = sum(bool(re.fullmatch(r"\d*:[\w-]+", str(argument))) for argument in arguments)
        return self.start(*arguments, **options).wait_for_ports(max(ports, 1))

    def start(self, *arguments, **options):
        """Start it, and wait for nothing."""
        self.started.append(self._spawn(FORWARD, *arguments, **options))
        return self.started[-1]

    def run(self, *arguments, deadline=30, **options):
        """Run it to its end."""
        process = self.start(*arguments, **options)
        process.wait(deadline)
        return process
