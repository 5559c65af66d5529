"""Where in a file a value stands, so that an error can point at it."""

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from forward.model.errors import ConfigError


class PlacedError(ConfigError):
    """It names its file, line and key already."""

    line = 0


class Place(NamedTuple):
    source: str
    node: Any
    """What `load_yaml` made of the value; None if the file leaves it out."""
    key: str = ""
    line: int = 1
    text: str | None = None
    """A scalar's spelling."""

    def __truediv__(self, step: Hashable) -> "Place":
        """The place of a key or an index below this one. One that is left out keeps this line."""
        if isinstance(step, int) and not isinstance(self.node, dict):
            key = f"{self.key}[{step}]"
        else:
            shown = str(step) if re.fullmatch(r"[-\w./]+", str(step)) else repr(step)
            key = f"{self.key}.{shown}" if self.key else shown
        if entry := getattr(self.node, "entries", {}).get(step):
            return Place(self.source, self.node[step], key, entry.line, entry.text)
        return Place(self.source, None, key, self.line)

    def value(self, *, spelled: bool) -> Any:
        """As plain dicts and lists. If `spelled`, a number is its text, so the label 1.10 is not 1.1."""
        return _plain(self.node, self.text, spelled)

    def error(self, problem: str) -> PlacedError:
        error = PlacedError(f"{self.source}:{self.line}: {self.key}{self.key and ': '}{problem}")
        error.line = self.line
        return error

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this place on any config error that has none."""
        try:
            yield
        except PlacedError:
            raise
        except ConfigError as error:
            raise self.error(str(error)) from None


def _plain(node: Any, text: str | None, spelled: bool) -> Any:
    if isinstance(node, dict | list):
        entries = getattr(node, "entries", None)  # a key's default has none
        keys = node if isinstance(node, dict) else range(len(node))
        items = {str(k): _plain(node[k], entries[k].text if entries else None, spelled) for k in keys}
        return items if isinstance(node, dict) else list(items.values())
    return text if spelled and text and type(node) in (int, float) else node
