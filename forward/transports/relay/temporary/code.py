"""The source files that a temporary relay runs: `forward`, and the pure Python packages that it imports."""

import json
import zlib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import NamedTuple

from forward.model.errors import Unsupported

PACKAGES = ("forward", "h11", "trio", "attr", "attrs", "idna", "outcome", "sniffio", "sortedcontainers")
_LEFT_OUT = ("__pycache__", "_tests", "_tools", "tests")


class Code(NamedTuple):
    loader: str
    archive: bytes
    """A JSON object from paths to their text, compressed with zlib."""


@cache
def pack_code() -> Code:
    """Pack the source files. This blocks, so call it in a thread.

    The files are found as `import` finds them, so any kind of installation works. Raises `Unsupported` if a
    package has no .py files.
    """
    sources: dict[str, str] = {}
    for package in PACKAGES:
        sources.update(_sources(files(package), package))
        if f"{package}/__init__.py" not in sources:
            raise Unsupported(f"a temporary relay is sent the .py files of {package}, and none is installed")
    loader = sources[f"{__name__.rpartition('.')[0].replace('.', '/')}/loader.py"]
    return Code(loader, zlib.compress(json.dumps(sources, sort_keys=True).encode()))


def _sources(folder: Traversable, path: str) -> Iterator[tuple[str, str]]:
    for entry in folder.iterdir():
        if entry.is_dir() and entry.name not in _LEFT_OUT:
            yield from _sources(entry, f"{path}/{entry.name}")
        elif entry.name.endswith(".py") and entry.is_file() and not entry.name.startswith("."):
            yield f"{path}/{entry.name}", entry.read_text("utf-8")
