"""The config file and the files that it names, and whether they have changed."""

import os
from hashlib import sha256
from pathlib import Path

from forward.config.load import check_file, parse_config, read_ca
from forward.forwarders.registry import make_forwarder, needs_of
from forward.model.config import Config
from forward.model.errors import ConfigError
from forward.text.files import read_text

Contents = dict[Path, bytes | None]
"""A hash of each file's text, by path. The hash is None if the file cannot be read."""


class Source:
    """Loads the config file, and detects changes to it. Every method blocks.

    Changes are found by comparing content. A modification time can miss a swapped symlink, or two writes
    within one clock tick.
    """

    def __init__(self, path: str, cluster_domain: str | None = None) -> None:
        """`cluster_domain` replaces the file's top-level `clusterDomain`."""
        self.path, self._cluster_domain = path, cluster_domain
        self.loaded: Contents = {}
        """The hashes of the files that the last `load` read, even if that `load` failed."""
        # Do not resolve symlinks. Kubernetes updates a mounted ConfigMap by pointing a symlink at a new
        # folder, so a resolved path would go stale.
        self._file = Path(path).absolute()

    def load(self) -> Config:
        if self.loaded and self._file.exists() and not self._file.is_file():
            raise ConfigError(f"{self.path} is not a regular file, so it is read only once")
        # Hash the file before parsing it. If the file is written between the two steps, the next `look` then
        # sees a change, and the file is loaded again.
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
        """Read a CA file, or raise `ConfigError`.

        A bad file is added to `loaded`, so that fixing the file triggers a reload. A good file needs no
        reload when it changes, since a forward rereads its own files.
        """
        if path.is_fifo():
            return ""  # reading a pipe would leave nothing for the forward to read
        digest = _digest(path)
        try:
            return read_ca(path)
        except ConfigError:
            self.loaded[path] = digest
            raise

    def _check_file(self, path: Path) -> None:
        """Raise `ConfigError` unless a key or token file is readable.

        A missing file is added to `loaded`, so that creating the file triggers a reload. An existing file
        needs no reload when it changes, since a forward rereads its own files.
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
