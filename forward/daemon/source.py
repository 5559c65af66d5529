"""The config file and the files that it names, and whether they have changed."""

import os
from hashlib import sha256
from pathlib import Path

from forward.config.load import check_file, parse_config, read_ca
from forward.forwarders.registry import make_forwarder, needs_of
from forward.model.errors import ConfigError
from forward.model.spec import Config
from forward.text.files import read_text

Contents = dict[Path, bytes | None]
"""A hash of each file's text, or None for one that cannot be read."""


class Source:
    """Loads the config file, and detects changes to it. Every method blocks.

    It compares content, since a modification time misses a symlink swap, or two writes in one clock tick.
    """

    def __init__(self, path: str, cluster_domain: str | None = None) -> None:
        """`cluster_domain` replaces the file's top-level `clusterDomain`."""
        self.path, self._cluster_domain = path, cluster_domain
        self.loaded: Contents = {}
        """What the last `load` read, whether or not it succeeded."""
        # Not resolved: the folder behind a ConfigMap's symlinks changes with every update.
        self._file = Path(path).absolute()

    def load(self) -> Config:
        if self.loaded and self._file.exists() and not self._file.is_file():
            raise ConfigError(f"{self.path} is not a regular file, so it is read only once")
        # A file is hashed before it is parsed, so a write in between is found by the next look.
        self.loaded = {self._file: _digest(self._file)}
        return parse_config(
            read_text(self.path),
            self.path,
            self._file.parent,
            make_forwarder,
            cluster_domain=self._cluster_domain,
            needs_of=needs_of,
            read_ca=self._read_ca,
            check_file=self._check_file,
        )

    def look(self) -> Contents:
        return {path: _digest(path) for path in self.loaded}

    def _read_ca(self, path: Path) -> str:
        """Read a CA file.

        Only a bad one is watched for changes here, since a forward rereads its own files.
        """
        if path.is_fifo():
            return ""  # reading it would leave nothing for the forward
        digest = _digest(path)
        try:
            return read_ca(path)
        except ConfigError:
            self.loaded[path] = digest
            raise

    def _check_file(self, path: Path) -> None:
        """Check a key or token file.

        Only a missing one is watched here, since a forward rereads its own files.
        """
        try:
            check_file(path)
        except ConfigError:
            self.loaded[path] = None
            raise


def _digest(path: Path) -> bytes | None:
    try:
        # Reading a pipe empties it, so only a regular file is hashed.
        return sha256(read_text(path).encode()).digest() if os.path.isfile(path) else None
    except ConfigError:
        return None
