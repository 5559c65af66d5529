"""A file of manifests, split into documents as kubectl splits it, and put together again."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

from forward.manifests.notation import BlockStyle, flow
from forward.manifests.splice import splice
from forward.manifests.tree import MAX_BYTES, Reader
from forward.model.errors import ConfigError
from forward.text.files import decode_text
from forward.text.mistakes import Unreadable

# The most documents in one file. `MAX_VALUES` does not count empty documents, which cost time and memory too.
MAX_DOCUMENTS = 100_000

_MARKER = re.compile(r"^---[ \t]*(?:#.*)?\n\ufeff?", re.MULTILINE)
_SPACE = re.compile(r"[ \t\n]*")


class Document:
    """One document of a manifest file.

    Edit `value` in place, and then call `text` to get the result. Call `text` only once, because it frees the
    parsed tree.
    """

    def __init__(self, marker: str, body: str, reader: Reader) -> None:
        self.marker, self.is_json = marker, reader.is_json
        self._body, self._reader = body, reader
        self._root = reader.tree(body)
        self.value: Any = self._root and self._root.draft

    def text(self) -> str:
        if self._root is None or self.value == self._root.value:
            return self._body
        text = splice(self._body, self._root)
        del self._root  # free memory for the check below
        if self._reader.reads_as(text, self.value):
            return text
        # Some rare notations, such as `? key`, cannot be edited safely. Write the whole document afresh,
        # which keeps its values but loses its formatting.
        return _written_anew(self.value, self.is_json)


def read_manifests(file: BinaryIO, source: str) -> tuple[str, str]:
    """Return the file's text with `\\n` line endings, and the line ending to use for the output.

    Raises `ConfigError` if the file is too large, or is not text.
    """
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{source} is larger than the limit of {MAX_BYTES >> 20} MiB",
            cure="inject its workloads on their own",
        )
    newline = "\r\n" if data.count(b"\r\n") == data.count(b"\n") > 0 else "\n"
    return decode_text(data, source, MAX_BYTES), newline


def split_documents(text: str, source: str) -> list[Document]:
    # End the text with a newline, as kubectl does. Otherwise a block scalar on the last line would have a
    # different value for us than for kubectl.
    text = text.removesuffix("\n") + "\n"
    objects = _json_objects(text)
    pieces = [("", each) for each in objects] or list(islice(_yaml_documents(text), MAX_DOCUMENTS + 1))
    if len(pieces) > MAX_DOCUMENTS:
        raise ConfigError(f"{source} has more documents than the limit of {MAX_DOCUMENTS:,}", cure="split it")
    reader = Reader(is_json=bool(objects))
    documents, line = [], 1
    for marker, body in pieces:
        line += marker.count("\n")
        try:
            documents.append(Document(marker, body, reader))
        except Unreadable as error:
            raise error.in_file(source, line) from None
        line += body.count("\n")
    return documents


def join_documents(parts: list[Document | dict[str, Any]], *, as_list: bool) -> str:
    """Join documents and new objects into one text, in the documents' notation: YAML or JSON.

    With `as_list`, JSON objects are wrapped in a single List.
    """
    is_json = any(isinstance(part, Document) and part.is_json for part in parts)
    texts = [part.text() if isinstance(part, Document) else _written_anew(part, is_json) for part in parts]
    if is_json and as_list:
        items = ",\n".join(text.strip() for text in texts)
        return f'{{"apiVersion": "v1", "kind": "List", "items": [\n{items}\n]}}\n'
    if is_json:
        return "".join(texts)
    markers = [part.marker if isinstance(part, Document) else "---\n" for part in parts]
    markers[1:] = [marker or "---\n" for marker in markers[1:]]
    return "".join(marker + text for marker, text in zip(markers, texts, strict=True))


def _written_anew(value: Any, is_json: bool) -> str:
    return "\n".join([flow(value, "\n")] if is_json else BlockStyle().lines(value)) + "\n"


def _json_objects(text: str) -> list[str]:
    """Split `text` into JSON objects, each with the whitespace after it.

    Returns an empty list if `text` contains anything other than JSON objects.
    """
    objects, start = [], 0
    while start < len(text):
        first = _skip_space(text, start)
        try:
            end = _skip_space(text, json.JSONDecoder().raw_decode(text, first)[1])
        except (ValueError, RecursionError):
            return []
        if text[first] != "{":
            return []
        objects.append(text[start:end])
        start = end
    return objects


def _skip_space(text: str, index: int) -> int:
    space = _SPACE.match(text, index)
    return space.end() if space else index


def _yaml_documents(text: str) -> Iterator[tuple[str, str]]:
    """Yield each document's `---` line and its body. The first document may have no such line."""
    marker, start = "", 0
    for found in _MARKER.finditer(text):
        if found.start():
            yield marker, text[start : found.start()]
        marker, start = found[0], found.end()
    yield marker, text[start:]
