"""A YAML or JSON document as kubectl reads it, with each value's place in the text.

libyaml parses, of which kubectl's parser is a port. The values are built here, because a YAML library's
own keep no places, and do not write a date or an octal number back as it was.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

MAX_DEPTH = 150
MAX_EXPANSION = 100
"""As in kubectl: how many times larger its aliases may make a document."""

_WORDS = {"": None, "~": None, "null": None, "Null": None, "NULL": None, "true": True, "false": False}
_INTEGER = re.compile(r"0|[1-9][0-9]{0,17}")
_NUMBER_OR_WORD = re.compile(r"[-+.]*\w([-+.:\w]*[-+.\w])?")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}]|[^][{}\s,:"]+')


class Bare(str):
    """A scalar to be written back with no quotes, since it may be a number, a date or a boolean."""


class Unreadable(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclass(eq=False, slots=True)
class Node:
    start: int
    end: int
    value: Any = None
    """As it was read. An alias shares its anchor's."""
    draft: Any = None
    """A copy to edit, which shares no map or list with another place."""
    children: list["Node"] = field(default_factory=list)
    """A list's items, or a map's keys and values in turn."""
    indent: int | None = None
    """The column of a block collection's keys or dashes."""
    alias_of: "Node | None" = None
    is_linked: bool = False
    """Whether it is, or holds, an anchor or an alias."""
    is_merge_key: bool = False
    size: int = 1
    height: int = 0


def read_yaml(text: str) -> Node | None:
    """The one document in `text`, or None if it is empty."""
    try:
        builder = _Builder(text, yaml.parse(text, yaml.CBaseLoader))
        root = builder.document()
        if root and (second := builder.document()):
            raise Unreadable(
                text.count("\n", 0, second.start), "put the --- before this on a line of its own"
            )
    except yaml.MarkedYAMLError as error:  # libyaml's words never quote the text, which may hold secrets
        mark = error.problem_mark
        problem = "indent with spaces, not tabs" if text.startswith("\t", mark.index) else error.problem
        raise Unreadable(mark.line, f"not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position)
        raise Unreadable(line, "remove the control character from this line") from None
    return root


def read_json(text: str) -> Node | None:
    """`text` is valid JSON. libyaml would refuse some, such as a character that is written as two escapes."""
    return _Builder(text, _json_events(text)).document()


def merged_maps(value: Any) -> list[Any]:
    """What a `<<` key brings, the one that wins last."""
    return value[::-1] if isinstance(value, list) else [value]


def _json_events(text: str) -> Iterator[Any]:
    for token in _JSON_TOKEN.finditer(text):
        word = token[0]
        marks = [yaml.Mark("", index, 0, 0, None, None) for index in token.span()]
        if word in "{[":
            kind = yaml.MappingStartEvent if word == "{" else yaml.SequenceStartEvent
            yield kind(None, None, True, *marks, flow_style=True)
        elif word in "]}":
            yield yaml.CollectionEndEvent(*marks)
        elif word[0] == '"':
            yield yaml.ScalarEvent(None, None, None, json.loads(word), *marks, style='"')
        else:
            yield yaml.ScalarEvent(None, None, None, word, *marks)


class _Builder:
    def __init__(self, text: str, events: Iterator[Any]) -> None:
        self._text = text
        self._events = events
        self._anchors: dict[str, Node] = {}
        self._written = self._aliased = 0  # counts of nodes

    def document(self) -> Node | None:
        first = next((event for event in self._events if isinstance(event, yaml.NodeEvent)), None)
        return first and self._node(first, 0)

    def _node(self, event: Any, depth: int) -> Node:
        node = Node(event.start_mark.index, event.end_mark.index)
        self._written += 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(node, event.anchor, depth)
        if isinstance(event, yaml.ScalarEvent):
            node.value = node.draft = _scalar(event)
            node.is_merge_key = event.value == "<<" and not event.style
            if self._text[node.end - 1] == "\n":  # a block scalar takes its line's end
                node.end -= 1
        else:
            self._collection(node, event, depth)
        if event.anchor is not None:
            self._anchors[event.anchor] = node
            node.is_linked = True
        return node

    def _alias(self, node: Node, name: str, depth: int) -> Node:
        if (anchor := self._anchors.get(name)) is None:
            raise self._error(node, "this alias has no anchor before it; quote a value that starts with *")
        self._aliased += anchor.size
        if self._aliased > MAX_EXPANSION * self._written:
            raise self._error(node, f"aliases make this document over {MAX_EXPANSION} times as large")
        self._check_depth(node, depth + anchor.height)
        node.value, node.draft, node.size, node.height = (
            anchor.value,
            _copy(anchor.value),
            anchor.size,
            anchor.height,
        )
        node.alias_of, node.is_linked = anchor, True
        return node

    def _collection(self, node: Node, opening: Any, depth: int) -> None:
        self._check_depth(node, depth)
        if not opening.flow_style:
            # Where dashes stand right below their key, the opening ends after the first dash, not before it.
            node.indent = opening.end_mark.column - (
                self._text[node.end - 1] == "-" and node.end > node.start
            )
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            node.children.append(child := self._node(event, depth + 1))
            node.size += child.size
            node.height = max(node.height, child.height + 1)
            node.is_linked |= child.is_linked
        node.end = event.end_mark.index if opening.flow_style else node.children[-1].end
        if isinstance(opening, yaml.MappingStartEvent):
            self._fill_map(node)
        else:
            node.value = [child.value for child in node.children]
            node.draft = [child.draft for child in node.children]

    def _fill_map(self, node: Node) -> None:
        """As in kubectl, whatever comes last wins: a duplicate key, or a merge."""
        node.value, node.draft = {}, {}
        for key, child in zip(node.children[::2], node.children[1::2], strict=True):
            if isinstance(key.value, dict | list):
                raise self._error(key, "a key must be plain text; is a {{ template }} left unfilled?")
            if not key.is_merge_key:
                node.value[key.value], node.draft[key.value] = child.value, child.draft
                continue
            for other in merged_maps(child.value):
                if not isinstance(other, dict):
                    raise self._error(key, "<< takes a map or a list of maps")
                node.value |= other
                node.draft |= _copy(other)

    def _check_depth(self, node: Node, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(node, f"values are nested deeper than the limit of {MAX_DEPTH} levels")

    def _error(self, node: Node, problem: str) -> Unreadable:
        return Unreadable(self._text.count("\n", 0, node.start), problem)


def _scalar(event: Any) -> Any:
    text: str = event.value
    if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
        return Bare(f"!<{event.tag}> {json.dumps(text)}")
    if event.style or event.tag:
        return text
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    return Bare(text) if _NUMBER_OR_WORD.fullmatch(text) else text


def _copy(value: Any) -> Any:
    """Unlike `deepcopy`, it makes two of what is there twice."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value
