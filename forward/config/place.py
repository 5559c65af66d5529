"""Where in a file a value stands, so that an error can point at it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from forward.errors import ConfigError


class PlacedError(ConfigError):
    """It names its file, line and key already."""


@dataclass(frozen=True)
class Place:
    source: str
    node: Any
    """What `load_yaml` made of the value; None if the file leaves it out."""
    key: str = ""
    line: int = 1

    def __truediv__(self, step: str | int) -> "Place":
        """The place of a key or an index below this one. One that is left out keeps this line."""
        if isinstance(step, int):
            key = f"{self.key}[{step}]"
        else:
            shown = step if re.fullmatch(r"[-\w./]+", step) else repr(step)
            key = f"{self.key}.{shown}" if self.key else shown
        node = self.node
        names = range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ()
        for name in names:
            if str(name) == str(step):
                return replace(self, node=node[name], key=key, line=node.lc.data[name][0] + 1)
        return replace(self, node=None, key=key)

    def error(self, problem: str) -> PlacedError:
        return PlacedError(f"{self.source}:{self.line}: {self.key}{self.key and ': '}{problem}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put this place on any config error that has none."""
        try:
            yield
        except PlacedError:
            raise
        except ConfigError as error:
            raise self.error(str(error)) from None
