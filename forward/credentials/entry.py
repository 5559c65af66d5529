"""The parts of a kubeconfig, and the files that they name."""

import base64
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from forward.model.errors import ConfigError
from forward.model.spec import BOOLEANS
from forward.text.files import MAX_BYTES, decode_text, read_text

_FLAGS = {**BOOLEANS, "y": True, "n": False, "": False}  # kubectl reads YAML 1.1


class Files:
    """Reads files. A regular file is read again on every call.

    A pipe, as in `--kubeconfig <(...)`, can be read only once, so its content is cached.
    """

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self._pipes: dict[str, str] = {}

    def read(self, path: str, limit: int = MAX_BYTES, *, lossy: bool = False) -> str:
        if path in self._pipes:
            return self._pipes[path]
        text = read_text(path, limit, lossy=lossy)
        self.seen.add(path)
        if os.path.exists(path) and not os.path.isfile(path):
            self._pipes[path] = text
        return text


@dataclass(frozen=True)
class Entry:
    """A map from a kubeconfig.

    Its errors name the key and its place, but never a value, which may be secret.
    """

    values: Mapping[str, Any] = field(repr=False)
    where: str
    file: str | None = None
    """The absolute path of the kubeconfig that holds this entry, or None if it came from no file."""

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.where}: {problem}")

    def has(self, *keys: str) -> bool:
        return any(self.values.get(key) not in (None, "") for key in keys)

    def updated(self, changes: Mapping[str, Any]) -> "Entry":
        return replace(self, values={**self.values, **changes})

    def text(self, key: str) -> str:
        return self._as_text(key, self.values.get(key))

    def texts(self, key: str) -> list[str]:
        return [self._as_text(key, item) for item in self._list(key)]

    def flag(self, key: str) -> bool:
        if (flag := _FLAGS.get(self.text(key).lower())) is None:
            raise self.error(f"{key} must be true or false")
        return flag

    def child(self, key: str) -> "Entry":
        return self._as_entry(key, self.values.get(key))

    def children(self, key: str) -> list["Entry"]:
        return [self._as_entry(f"each of {key}", item) for item in self._list(key)]

    def path(self, key: str) -> str:
        """Return the path under `key`. A relative path starts at the folder of this entry's kubeconfig."""
        return os.path.join(os.path.dirname(self.file or ""), self.text(key))

    def pem(self, key: str, files: Files) -> str | None:
        """Return the PEM text from `KEY-data` or from the file named by `KEY`, or None if neither is set."""
        data = self.text(f"{key}-data")
        if data and self.has(key):
            raise self.error(f"{key} and {key}-data are both set; remove one")
        if self.has(key):
            if not (text := self.read(key, files, lossy=True)).strip():
                raise self.error(f"{key}: {self.path(key)} is empty")
            return text
        if not data or "-----BEGIN" in data:
            return data or None
        try:
            return decode_text(base64.b64decode("".join(data.split()), validate=True), key, lossy=True)
        except (ValueError, ConfigError):
            raise self.error(f"{key}-data is not base64 of PEM text") from None

    def read(self, key: str, files: Files, *, lossy: bool = False) -> str:
        if "-----BEGIN" in self.text(key) or len(self.text(key)) > 400:
            raise self.error(f"{key} takes a file's path, not its content")
        try:
            return files.read(self.path(key), lossy=lossy)
        except ConfigError as error:
            raise self.error(f"{key}: {error}") from None

    def _list(self, key: str) -> list[Any]:
        items = self.values.get(key) or []
        if not isinstance(items, list | tuple):
            raise self.error(f"{key} must be a list")
        return list(items)

    def _as_entry(self, key: str, value: object) -> "Entry":
        if not isinstance(value, Mapping | None):
            raise self.error(f"{key} must be a map")
        return Entry(value or {}, self.where, self.file)

    def _as_text(self, key: str, value: object) -> str:
        match value:
            case None:
                return ""
            case bool():
                return str(value).lower()
            case str() | int() | float() | os.PathLike():
                return str(value)
            case bytes():
                return value.decode(errors="replace")
        raise self.error(f"{key} must be text")


@dataclass(frozen=True)
class Selection:
    """The cluster and user to use, with the flags applied."""

    cluster: Entry
    user: Entry
    namespace: str
    context: str | None = None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """Extra request headers. Each is dropped if the `user` entry produces a header of the same name."""
