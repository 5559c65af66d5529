"""The config file and the files that it names, and whether they have changed."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from forward.config.text import read_text
from forward.errors import ConfigError, ForwardError, printable
from forward.net.sockets import describe
from forward.spec import Config

Contents = dict[Path, bytes | None]
"""A hash of each file's text, or None for one that cannot be read."""

PARSE_SECONDS = 60


class Source:
    """Goes by content, which a symlink swap, a rename and a write within one clock tick all change alike.

    Every method blocks.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.loaded: Contents = {}
        """What the last `load` read, whether or not it succeeded."""
        # Not resolved: the folder behind a ConfigMap's symlinks changes with every update.
        self._file = Path(path).absolute()
        self._parser: subprocess.Popen[bytes] | None = None

    def prepare(self) -> None:
        """Start the next `load`'s child now, so that its imports run beside ours. It ends when we do."""
        with suppress(OSError):  # `load` will say it
            self._parser = _start_parser()

    def load(self) -> Config:
        if self.loaded and self._file.exists() and not self._file.is_file():
            raise ConfigError(f"{self.path} is not a regular file, so it is read only once")
        # Each is noted before it is read, so a write in between is found by the next look.
        self.loaded = {self._file: digest(self._file)}
        result, named = self._parse(read_text(self.path))
        self.loaded = named | self.loaded
        if isinstance(result, ConfigError):
            raise result
        return result

    def look(self) -> Contents:
        return {path: digest(path) for path in self.loaded}

    def _parse(self, text: str) -> tuple[Config | ConfigError, Contents]:
        """In a child process, or the libraries that check a file would stay: a quarter of our memory."""
        question = pickle.dumps((text, self.path, self._file.parent))
        prepared, self._parser = self._parser, None
        try:
            with prepared or _start_parser() as child:
                try:
                    output, errors = child.communicate(question, PARSE_SECONDS)
                finally:
                    child.kill()
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ForwardError(f"cannot parse {self.path}: {describe(error)}") from error
        if child.returncode:
            last_words = printable(errors.strip().rpartition(b"\n")[2])
            raise ForwardError(f"cannot parse {self.path}: {last_words or f'status {child.returncode}'}")
        answer: tuple[Config | ConfigError, Contents] = pickle.loads(output)
        return answer


def _start_parser() -> subprocess.Popen[bytes]:
    command, pipe = [sys.executable, "-P", "-m", "forward.daemon.parser"], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)


def digest(path: Path) -> bytes | None:
    try:
        # Looking would empty a pipe.
        return sha256(read_text(path).encode()).digest() if os.path.isfile(path) else None
    except ConfigError:
        return None
