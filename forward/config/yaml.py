"""YAML 1.2 or JSON to plain values, within bounds, with errors that never quote the file.

ruamel.yaml parses. The values are built here, from its events, because its own constructor expands and
recurses without limit, and quotes values, which may be secrets, in its errors.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events, tokens
from ruamel.yaml.error import YAMLError

from forward.model.errors import ConfigError
from forward.text.files import MAX_BYTES

MAX_DEPTH = 64

_WORDS = {
    spelling: value
    for word, value in {"": None, "~": None, "null": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}|(0o[0-7]{1,40}|0x[0-9a-fA-F]{1,40})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]{1,40}|[0-9]{1,40}(\.[0-9]{0,40})?)([eE][-+]?[0-9]{1,2})?")
_BRACKETS = {
    tokens.FlowSequenceStartToken: 1,
    tokens.FlowMappingStartToken: 1,
    tokens.FlowSequenceEndToken: -1,
    tokens.FlowMappingEndToken: -1,
}
# What pasted text brings along, and what to say if it stands near a syntax error.
_SLIPS = {
    "^```": "remove the ``` lines",
    ":\u00a0": "replace the no-break space after the colon with a plain one",
    r"^\s*//": "start a comment with #, not //",
}
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|map|seq)")


class Entry(NamedTuple):
    line: int
    """Of a key or a list's item, counted from 1."""
    text: str | None
    """The value's spelling, if it is a scalar."""


class Map(dict[Any, Any]):
    start: int
    """Its offset in the text."""
    entries: dict[Any, Entry]


class List(list[Any]):
    entries: dict[int, Entry]


def load_yaml(text: str, source: str, *, lenient: bool = False) -> Any:
    """Return a file's one document, or None. Its maps and lists are `Map` and `List`.

    `lenient` reads as kubectl does: the last of duplicate keys wins and later documents are ignored. It also
    leaves as text a number that would not be written back the same, such as the name `007`.
    """
    documents = _Builder(text, source, lenient).documents()
    first = next(documents, None)
    if not lenient and next(documents, None) is not None:
        raise ConfigError(f"{source} holds more than one YAML document; remove the --- between them")
    return first


class _Builder:
    def __init__(self, text: str, source: str, lenient: bool) -> None:
        self._text = text
        self._source = source
        self._lenient = lenient
        self._anchors: dict[str, tuple[Any, str | None, int, int]] = {}  # value, text, size and height
        self._size = 0  # of all that was built, with aliases expanded
        self._deepest = 0
        self._tabbed: dict[int, str] = {}  # the bare scalars that hold a tab, by where they end
        self._events = YAML(typ="safe", pure=True).parse(self._untabbed() if "\t" in text else text)

    def documents(self) -> Iterator[Any]:
        while not isinstance(event := self._next(), events.StreamEndEvent):
            if isinstance(event, events.NodeEvent) and (document := self._build(event, 0)) is not None:
                yield document

    def _next(self) -> Any:
        try:
            return next(self._events)
        except YAMLError as error:
            raise self._syntax_error(error) from None
        except (ValueError, OverflowError, AssertionError):
            raise ConfigError(f"{self._source} is not valid YAML: check its escapes and % lines") from None

    def _build(self, event: Any, depth: int) -> Any:
        line = event.start_mark.line
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    line, "this alias has no anchor before it; quote a value that starts with *"
                )
            value, _, size, height = self._anchors[event.anchor]
            self._grow(size, depth + height, line)
            return value
        if event.tag is not None and not _STANDARD_TAG.fullmatch(str(event.tag)):
            raise self._error(line, "tags are not supported; quote a value that starts with !")
        size, deepest, self._deepest = self._size, self._deepest, 0
        self._grow(len(getattr(event, "value", "")) or 1, depth, line)
        if isinstance(event, events.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, events.MappingStartEvent):
            value = self._mapping(depth + 1)
            value.start = event.start_mark.index
        else:
            value = self._sequence(depth + 1)
        if event.anchor is not None:
            spelling = self._spelling(event)
            self._anchors[event.anchor] = value, spelling, self._size - size, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return value

    def _grow(self, size: int, depth: int, line: int) -> None:
        self._size += size
        self._deepest = max(self._deepest, depth)
        if self._size > MAX_BYTES:
            raise self._error(line, "with its aliases expanded, the file is larger than the limit of 1 MiB")
        if depth > MAX_DEPTH:
            raise self._error(line, f"values are nested deeper than the limit of {MAX_DEPTH} levels")

    def _scalar(self, event: Any) -> Any:
        text: str = self._tabbed.get(event.end_mark.index, event.value)
        if not text.isascii():
            try:  # JSON writes a character beyond the first 65,536 as two escapes
                text = text.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeError:
                raise self._error(event.start_mark.line, "a \\u escape is half of a pair") from None
        if event.style if event.tag is None else str(event.tag).endswith(("!", ":str")):
            return text
        if text in _WORDS:
            return _WORDS[text]
        number: float
        if integer := _INTEGER.fullmatch(text):
            number = int(text, 0 if integer[1] else 10)
        elif _FLOAT.fullmatch(text):
            number = float(text)
        else:
            return text
        return text if self._lenient and str(number) != text else number

    def _spelling(self, event: Any) -> str | None:
        is_alias = isinstance(event, events.AliasEvent)
        return self._anchors[event.anchor][1] if is_alias else getattr(event, "value", None)

    def _sequence(self, depth: int) -> List:
        items = List()
        items.entries = {}
        while not isinstance(event := self._next(), events.SequenceEndEvent):
            items.append(self._build(event, depth))
            items.entries[len(items) - 1] = Entry(event.start_mark.line + 1, self._spelling(event))
        return items

    def _mapping(self, depth: int) -> Map:
        mapping = Map()
        mapping.entries = {}
        merged = []
        while not isinstance(key_event := self._next(), events.MappingEndEvent):
            line = key_event.start_mark.line
            key = self._build(key_event, depth)
            if isinstance(key, dict | list):
                raise self._error(line, "a key must be plain text; is a {{ template }} left unfilled?")
            value = self._build(value_event := self._next(), depth)
            if key == "<<" and not getattr(key_event, "style", None):
                for other in value if isinstance(value, list) else [value]:
                    if not isinstance(other, Map):
                        raise self._error(line, "<< takes a map or a list of maps")
                    merged.append(other)
            elif key in mapping and not self._lenient:
                first = mapping.entries[key].line
                raise self._error(line, f"duplicate key {key!r}, first on line {first}; remove one")
            else:
                mapping[key], mapping.entries[key] = value, Entry(line + 1, self._spelling(value_event))
        for other in merged:
            for key in other:
                if key not in mapping:
                    mapping[key], mapping.entries[key] = other[key], other.entries[key]
        return mapping

    def _untabbed(self) -> str:
        """The standard lets a tab separate tokens, but ruamel takes one only in a quoted or block scalar."""
        text, spaced = self._text, self._text.replace("\t", " ")
        is_json = text.lstrip().startswith(("{", "["))
        if not is_json and (tab := re.search(r"^\t[ \t]*[^\s#]", text, re.MULTILINE)):
            raise self._error(text.count("\n", 0, tab.start()), "indent with spaces, not tabs")
        characters, depth = list(spaced), 0
        with suppress(YAMLError, ValueError, OverflowError):  # the parse will meet it again
            for token in YAML(typ="safe", pure=True).scan(spaced):
                depth += _BRACKETS.get(type(token), 0)
                if depth > MAX_DEPTH + 1:  # each open bracket slows the scan, and the parse ends here anyway
                    break
                start, end = token.start_mark.index, token.end_mark.index
                if not isinstance(token, tokens.ScalarToken) or "\t" not in text[start:end]:
                    continue
                if token.style:
                    start = text.index("\n", start) if token.style in "|>" else start
                    characters[start:end] = text[start:end]
                else:
                    lines = "\n".join(line.strip(" \t") for line in text[start:end].split("\n"))
                    self._tabbed[end] = re.sub(r"\n(\n*)", lambda breaks: breaks[1] or " ", lines)
        return "".join(characters)

    def _syntax_error(self, error: Any) -> ConfigError:
        """Only the error's position is used, since its words quote the file."""
        if not (mark := getattr(error, "problem_mark", None)):
            line = self._text.count("\n", 0, error.position)
            return self._error(line, "remove the control character from this line")
        first = (error.context_mark or mark).line
        nearby = "\n".join(self._text.split("\n")[max(0, min(first, mark.line - 1)) : mark.line + 1])
        since = f" from line {first + 1} on" if first != mark.line else ""
        cure = f"check the indentation, quotes and brackets{since}"
        if self._text.startswith(("@", "`", "%"), mark.index):
            cure = "quote a value that starts with a reserved character"
        cure = next((each for slip, each in _SLIPS.items() if re.search(slip, nearby, re.MULTILINE)), cure)
        return self._error(mark.line, f"not valid YAML at column {mark.column + 1}; {cure}")

    def _error(self, line: int, problem: str) -> ConfigError:
        return ConfigError(f"{self._source}:{line + 1}: {problem}")
