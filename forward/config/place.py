"""Where in a file a value stands, so that an error can point at it."""

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from forward.model.errors import ConfigError
from forward.text.tree import Node


class PlacedError(ConfigError):
    """A config error whose message already names the file, the line and the key."""

    line = 0


class Place(NamedTuple):
    source: str
    node: Any
    """The value; None if the file leaves it out."""
    written: Node | None = None
    """The value's node in the parsed file. None for a key that is left out, even if it has a default."""
    key: str = ""
    line: int = 1

    def __truediv__(self, step: Hashable) -> "Place":
        """Return the place of a key or an index inside this value, as in `at / "forwards" / 0`.

        If the file lacks that key or index, the result has the value None and this place's line.
        """
        if isinstance(step, int) and not isinstance(self.node, dict):
            key = f"{self.key}[{step}]"
        else:
            shown = str(step) if re.fullmatch(r"[-\w./]+", str(step)) else repr(step)
            key = f"{self.key}.{shown}" if self.key else shown
        if self.written and self.written.entries and (entry := self.written.entries.get(step)):
            return Place(self.source, entry.node.value, entry.node, key, entry.line)
        return Place(self.source, None, None, key, self.line)

    def value(self, *, spelled: bool) -> Any:
        """Return the value as plain dicts and lists.

        With `spelled`, numbers are returned as their text in the file, so that the label 1.10 does not become
        1.1.
        """
        return (
            _plain(self.written, spelled) if self.written and self.written.value is self.node else self.node
        )

    def error(self, problem: str) -> PlacedError:
        error = PlacedError(f"{self.source}:{self.line}: {self.key}{self.key and ': '}{problem}")
        error.line = self.line
        return error

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Add this place to a `ConfigError` from the block, unless the error already names a place."""
        try:
            yield
        except PlacedError:
            raise
        except ConfigError as error:
            raise self.error(str(error)) from None


def _plain(node: Node, spelled: bool) -> Any:
    if node.entries is not None:
        items = {str(key): _plain(entry.node, spelled) for key, entry in node.entries.items()}
        return items if isinstance(node.value, dict) else list(items.values())
    return node.spelling if spelled and type(node.value) in (int, float) else node.value
