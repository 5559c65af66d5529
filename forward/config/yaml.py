"""YAML 1.2 or JSON to plain values, within bounds, with errors that never quote the file.

ruamel.yaml parses. The values are built here, from its events, because its own constructor expands and
recurses without limit, and quotes values, which may be secrets, in its errors.
"""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import Reader, ReaderError

from forward.config.text import MAX_BYTES
from forward.errors import ConfigError

MAX_DEPTH = 64

_WORDS = {
    spelling: value
    for word, value in {"": None, "~": None, "null": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}|(0o[0-7]{1,40}|0x[0-9a-fA-F]{1,40})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]{1,40}|[0-9]{1,40}(\.[0-9]{0,40})?)([eE][-+]?[0-9]{1,2})?")
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|map|seq)")


def load_yaml(text: str, source: str, *, lenient: bool = False) -> Any:
    """Return a file's one document, or None. Maps and lists know their zero-based positions, as `.lc`.

    `lenient` reads as kubectl does: the last of duplicate keys wins and later documents are ignored. It also
    leaves as text a number that would not be written back the same, such as the name `007`.
    """
    documents = _Builder(text, source, lenient).documents()
    first = next(documents, None)
    if not lenient and next(documents, None) is not None:
        raise ConfigError(f"{source} holds more than one YAML document; remove the --- between them")
    return first


class _TabReader(Reader):
    """Lets a tab separate tokens, as the standard does. Values are not read by `peek`, so keep theirs."""

    def peek(self, index: int = 0) -> str:
        character = super().peek(index)
        return " " if character == "\t" else character


class _Builder:
    def __init__(self, text: str, source: str, lenient: bool) -> None:
        self._text = text
        self._source = source
        self._lenient = lenient
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # the value, its size and its height
        self._size = 0  # of all that was built, with aliases expanded
        self._deepest = 0
        yaml = YAML(typ="safe", pure=True)
        if "\t" in text:
            self._refuse_tab_indentation()
            yaml.Reader = _TabReader
        self._events = yaml.parse(text)

    def documents(self) -> Iterator[Any]:
        while not isinstance(event := self._next(), events.StreamEndEvent):
            if isinstance(event, events.NodeEvent) and (document := self._build(event, 0)) is not None:
                yield document

    def _next(self) -> Any:
        try:
            return next(self._events)
        except MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except ReaderError as error:
            line = self._text.count("\n", 0, error.position)
            raise self._error(line, "remove the control character from this line") from None
        except (ValueError, OverflowError, AssertionError):
            raise ConfigError(f"{self._source} is not valid YAML: check its escapes and % lines") from None

    def _build(self, event: Any, depth: int) -> Any:
        line = event.start_mark.line
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    line, "this alias has no anchor before it; quote a value that starts with *"
                )
            value, size, height = self._anchors[event.anchor]
            self._grow(size, depth + height, line)
            return value
        if event.tag is not None and not _STANDARD_TAG.fullmatch(str(event.tag)):
            raise self._error(line, "tags are not supported; quote a value that starts with !")
        size, deepest, self._deepest = self._size, self._deepest, 0
        self._grow(len(getattr(event, "value", "")) or 1, depth, line)
        if isinstance(event, events.ScalarEvent):
            value = self._scalar(event)
        else:
            is_map = isinstance(event, events.MappingStartEvent)
            value = self._mapping(depth + 1) if is_map else self._sequence(depth + 1)
            value.lc.line, value.lc.col = _position(event)
        if event.anchor is not None:
            self._anchors[event.anchor] = (value, self._size - size, self._deepest - depth)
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
        text: str = event.value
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

    def _sequence(self, depth: int) -> CommentedSeq:
        items = CommentedSeq()
        while not isinstance(event := self._next(), events.SequenceEndEvent):
            items.lc.add_idx_line_col(len(items), _position(event))
            list.append(items, self._build(event, depth))  # its own `append` walks over every comment
        return items

    def _mapping(self, depth: int) -> CommentedMap:
        mapping = CommentedMap()
        merged = []
        while not isinstance(key_event := self._next(), events.MappingEndEvent):
            line = key_event.start_mark.line
            key = self._build(key_event, depth)
            if isinstance(key, dict | list):
                raise self._error(line, "a key must be plain text; is a {{ template }} left unfilled?")
            value = self._build(value_event := self._next(), depth)
            if key == "<<" and not getattr(key_event, "style", None):
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, dict) for other in merged):
                    raise self._error(line, "<< takes a map or a list of maps")
            elif key in mapping and not self._lenient:
                first = mapping.lc.key(key)[0] + 1
                raise self._error(line, f"duplicate key {key!r}, first on line {first}; remove one")
            else:
                mapping[key] = value
                mapping.lc.add_kv_line_col(key, _position(key_event) + _position(value_event))
        for other in merged:
            for key, value in other.items():
                if key not in mapping:
                    mapping[key] = value
                    mapping.lc.add_kv_line_col(key, other.lc.data[key])
        return mapping

    def _refuse_tab_indentation(self) -> None:
        is_json = self._text.lstrip().startswith(("{", "["))
        if not is_json and (tab := re.search(r"^\t[ \t]*[^\s#]", self._text, re.MULTILINE)):
            raise self._error(self._text.count("\n", 0, tab.start()), "indent with spaces, not tabs")

    def _syntax_error(self, error: MarkedYAMLError) -> ConfigError:
        # The parser's words, less any of the file's own that it quotes.
        problem = re.sub(r"(?<=\s)(?!'(<[a-z ]+>|[]{}:,?-])')['\"].*", "something else", str(error.problem))
        problem = problem.replace(
            "found character something else", "a value starts with a reserved character"
        )
        problem = re.sub(r"(character|handle) something else", r"\1", problem)
        line = error.problem_mark.line if error.problem_mark else 0
        if error.context and error.context_mark and error.context_mark.line != line:
            problem += f" ({error.context} from line {error.context_mark.line + 1})"
        return self._error(line, f"not valid YAML: {problem}; check the indentation and quotes")

    def _error(self, line: int, problem: str) -> ConfigError:
        return ConfigError(f"{self._source}:{line + 1}: {problem}")


def _position(event: Any) -> list[int]:
    return [event.start_mark.line, event.start_mark.column]
