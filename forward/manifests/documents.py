"""A file of manifests, edited so that what is not changed keeps its text."""

import io
import json
import re
from itertools import takewhile
from typing import Any, BinaryIO

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from forward.config.text import MAX_BYTES, decode_text
from forward.config.yaml import load_yaml
from forward.errors import ConfigError

MAX_FILE_BYTES = 64 * MAX_BYTES
"""Room for CRDs, which pass through unread. A document that is read may have 1 MiB."""

_MARKER = re.compile(r"^---[ \t]*(?:#.*)?(?:\n|\Z)", re.MULTILINE)
# kubectl reads YAML 1.1, where more bare words are booleans and numbers than in ruamel's 1.2.
_SAFE_WORD = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z/][-\w./]*", re.ASCII)


class Document:
    """One document's text, with the `---` before it."""

    def __init__(self, text: str, source: str, line: int) -> None:
        self.text = text
        self._source = source
        self._line = line
        marker = _MARKER.match(text)
        self._marker = marker[0] if marker else ""
        lines = text.removeprefix(self._marker).split("\n")
        # ruamel ties closing comments to the last value, and they would go if that one did.
        closing = [*takewhile(lambda each: each[:1] in ("", "#"), reversed(lines))]
        self._closing = "\n".join(reversed(closing)).lstrip("\n")
        self._body = text.removeprefix(self._marker).removesuffix(self._closing)
        self._yaml = _yaml_like(self._body)

    @property
    def is_json(self) -> bool:
        return not self._marker and bool(re.match(r'\s*\{\s*"', self._body))

    def load(self) -> Any:
        """The value, with its comments and styles attached."""
        # The bounded reader goes first: it refuses what would exhaust ruamel's, and quotes no secret.
        value = load_yaml("\n" * self._line + self.text, self._source)
        try:
            return value if self.is_json else self._yaml.load(self._body)
        except (YAMLError, ValueError):
            raise ConfigError(
                f"{self._source}:{self._line + 1}: cannot edit this document; check it for tabs and bad dates"
            ) from None

    def dump(self, value: Any) -> str:
        if self.is_json:
            return json.dumps(value, indent=2) + "\n"
        return self._marker + _dump(self._yaml, value) + self._closing


def read_manifests(file: BinaryIO, source: str) -> tuple[str, str]:
    """The text, with every line ending in `\\n`, and the line ending to write it back with."""
    data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{source} is larger than the limit of 64 MiB; inject its workloads on their own")
    newline = "\r\n" if data.count(b"\r\n") == data.count(b"\n") > 0 else "\n"
    return decode_text(data, source, MAX_FILE_BYTES), newline


def split_documents(text: str, source: str) -> list[Document]:
    documents, line = [], 0
    starts = sorted({0, *(marker.start() for marker in _MARKER.finditer(text))})
    for start, end in zip(starts, [*starts[1:], len(text)], strict=True):
        documents.append(Document(text[start:end], source, line))
        line += text.count("\n", start, end)
    return documents


def join_documents(texts: list[str]) -> str:
    return "".join(each if not i or _MARKER.match(each) else f"---\n{each}" for i, each in enumerate(texts))


def new_document(value: Any) -> str:
    return "---\n" + _dump(_yaml_like(""), styled(value))


def styled(value: Any) -> Any:
    """A copy whose strings will be written so that every YAML reader takes them for the same text."""
    if isinstance(value, dict):
        return {styled(key): styled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [styled(item) for item in value]
    if not isinstance(value, str) or _SAFE_WORD.fullmatch(value):
        return value
    is_block = re.fullmatch(r"\S(.|\n)*\S\n", value) and value.replace("\n", "").isprintable()
    return LiteralScalarString(value) if is_block else DoubleQuotedScalarString(value)


def _yaml_like(text: str) -> YAML:
    """A reader and writer that indents as `text` does."""
    opener = r"^( *)\w+: *(?:#.*)?\n(?: *(?:#.*)?\n)*\1"
    nested, dashed = (re.search(opener + rest, text, re.MULTILINE) for rest in (r"( +)\w", r"( *)- "))
    offset = len(dashed[2]) if dashed else 0
    yaml = YAML()
    yaml.indent(mapping=len(nested[2]) if nested else 2, sequence=offset + 2, offset=offset)
    yaml.preserve_quotes = True
    yaml.width = 1 << 30
    return yaml


def _dump(yaml: YAML, value: Any) -> str:
    output = io.StringIO()
    yaml.dump(value, output)
    return output.getvalue()
