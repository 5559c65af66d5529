"""Builds values from the parser's events, and records where each value is in the text.

We do not use a YAML library's own builder. Such a builder records no positions, and loses the spelling of a
date or an octal number. It also expands aliases without limit, and its errors quote values, which may be
secrets.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import yaml

from forward.text.mistakes import Unreadable, syntax_error


class Dialect(NamedTuple):
    """The rules for reading one kind of file, such as a config or a manifest.

    For the limits, an alias counts as a full copy of its anchor's value.
    """

    scalar: Callable[[str, str | None], Any]
    """Computes a scalar's value from its text and its tag. A quoted scalar with no tag gets the tag `!`."""
    max_depth: int
    max_characters: int
    tags: frozenset[str] | None = None
    """The YAML tags that are allowed. None allows all."""
    is_strict: bool = False
    """If true, a duplicate key is an error, and a map's own keys override the keys that `<<` merges in.

    If false, whichever key comes last wins, as in kubectl.
    """
    max_values: float = math.inf
    max_expansion: float = math.inf
    """The largest factor by which aliases may multiply the number of values in a document."""


@dataclass(eq=False, slots=True)
class Node:
    start: int
    end: int
    value: Any = None
    """The parsed value. An alias shares the object with its anchor."""
    spelling: str | None = None
    """A scalar's text as written, such as `1.10` for the number 1.1. Set only if the dialect is strict."""
    children: Sequence["Node"] = ()
    """A list's items, or a map's keys and values alternating: key, value, key, value."""
    entries: "dict[Any, Entry] | None" = None
    """The children by key or index, with merges resolved. Set only if the dialect is strict."""
    indent: int | None = None
    """The column of a block collection's keys or dashes."""
    alias_of: "Node | None" = None
    is_linked: bool = False
    """Whether this node, or any node below it, has an anchor or is an alias."""
    is_merge_key: bool = False
    draft: Any = None
    """A copy of the value that may be edited. `manifests.tree` sets it."""


class Entry(NamedTuple):
    line: int
    """The line of the key or the list item, counted from 1."""
    node: Node


class _Anchor(NamedTuple):
    node: Node
    values: int
    characters: int
    height: int


def merged_maps(value: Any) -> list[Any]:
    """Return the maps that a `<<` key merges in, ordered so that later ones override earlier ones."""
    return value[::-1] if isinstance(value, list) else [value]


class Builder:
    """Builds a tree of nodes for each document in a text.

    Without `keep_children`, a document's root holds only its value, which takes far less memory. `values` is
    the number of values in earlier parts of the file, which count toward the dialect's `max_values`.
    """

    def __init__(
        self, text: str, events: Iterator[Any], dialect: Dialect, *, keep_children: bool, values: int = 0
    ) -> None:
        self.values = values
        self._text, self._events, self._dialect = text, events, dialect
        self._keep_children = keep_children
        self._scalar = lru_cache(1024)(dialect.scalar)  # the cache saves memory: equal keys share one string
        self._anchors: dict[str, _Anchor] = {}
        self._earlier_values = values
        self._characters = self._aliased_values = self._deepest = 0

    def document(self) -> Node | None:
        """Return the next document, or None after the last.

        Raises `Unreadable` for bad YAML or a passed limit.
        """
        try:
            first = next((event for event in self._events if isinstance(event, yaml.NodeEvent)), None)
            return first and self._node(first, 0)
        except yaml.YAMLError as error:
            raise syntax_error(error, self._text) from None
        except UnicodeDecodeError:  # PyYAML raises this for a tag whose %-escapes are not UTF-8
            raise Unreadable(0, "not valid YAML; quote a value that starts with !") from None

    def _node(self, event: Any, depth: int) -> Node:
        node = Node(event.start_mark.index, event.end_mark.index)
        if type(event) is yaml.AliasEvent:
            self._fill_alias(node, event.anchor, depth)
        elif event.anchor is None:
            self._fill(node, event, depth)
        else:
            values, characters, deepest = self.values, self._characters, self._deepest
            self._deepest = depth
            self._fill(node, event, depth)
            self._anchors[event.anchor] = _Anchor(
                node, self.values - values, self._characters - characters, self._deepest - depth
            )
            self._deepest = max(self._deepest, deepest)
            node.is_linked = True
        return node

    def _fill(self, node: Node, event: Any, depth: int) -> None:
        dialect, tag = self._dialect, event.tag
        if tag is not None and dialect.tags is not None and tag not in dialect.tags:
            raise self._error(node, "tags are not supported; quote a value that starts with !")
        if type(event) is not yaml.ScalarEvent:
            self._count(node, 1, 1, depth)
            self._fill_collection(node, event, depth)
            return
        text = event.value
        self._count(node, 1, len(text) or 1, depth)
        node.value = self._scalar(text, tag or ("!" if event.style else None))
        if dialect.is_strict:
            node.spelling = text
        if not event.style:
            node.is_merge_key = text == "<<"
        elif self._text[node.end - 1] == "\n":  # a block scalar's span includes its final newline
            node.end -= 1

    def _fill_alias(self, node: Node, name: str, depth: int) -> None:
        if (anchor := self._anchors.get(name)) is None:
            raise self._error(node, "this alias has no anchor before it; quote a value that starts with *")
        self._count(node, anchor.values, anchor.characters, depth + anchor.height)
        self._aliased_values += anchor.values - 1
        written, limit = (
            self.values - self._earlier_values - self._aliased_values,
            self._dialect.max_expansion,
        )
        if self._aliased_values > limit * written:
            raise self._error(node, f"aliases make this document over {limit} times as large")
        node.value, node.spelling, node.entries = anchor.node.value, anchor.node.spelling, anchor.node.entries
        node.alias_of, node.is_linked = anchor.node, True

    def _fill_collection(self, node: Node, opening: Any, depth: int) -> None:
        if not opening.flow_style:
            # If a list's dashes are not indented below their key, libyaml's start event includes the first
            # dash. The event then ends one column to the right of the list's indentation.
            is_past_dash = self._text[node.end - 1] == "-" and node.end > node.start
            node.indent = opening.end_mark.column - is_past_dash
        children, lines = [], []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(child := self._node(event, depth + 1))
            node.is_linked |= child.is_linked
            if self._dialect.is_strict:
                lines.append(event.start_mark.line + 1)
        node.end = event.end_mark.index if opening.flow_style else children[-1].end
        if self._keep_children:
            node.children = tuple(children)
        if type(opening) is yaml.SequenceStartEvent:
            node.value = [child.value for child in children]
            if self._dialect.is_strict:
                node.entries = dict(enumerate(map(Entry, lines, children)))
        elif self._dialect.is_strict:
            node.entries = self._unique_entries(children, lines)
            node.value = {key: entry.node.value for key, entry in node.entries.items()}
        else:
            node.value = {}
            for key, child in self._pairs(children):
                if key.is_merge_key:
                    for other in merged_maps(child.value):
                        node.value |= other
                else:
                    node.value[key.value] = child.value

    def _unique_entries(self, children: list[Node], lines: list[int]) -> dict[Any, Entry]:
        entries: dict[Any, Entry] = {}
        merged: list[Node] = []
        for line, (key, child) in zip(lines[::2], self._pairs(children), strict=True):
            if key.is_merge_key:
                is_list = isinstance(child.value, list)
                merged += [item.node for item in (child.entries or {}).values()] if is_list else [child]
            elif first := entries.get(key.value):
                raise self._error(key, f"duplicate key {key.value!r}, first on line {first.line}; remove one")
            else:
                entries[key.value] = Entry(line, child)
        for other in merged:
            for name, entry in (other.entries or {}).items():
                entries.setdefault(name, entry)
        return entries

    def _pairs(self, children: list[Node]) -> Iterator[tuple[Node, Node]]:
        for key, child in zip(children[::2], children[1::2], strict=True):
            if isinstance(key.value, (dict, list)):
                raise self._error(key, "a key must be plain text; is a {{ template }} left unfilled?")
            if key.is_merge_key and not all(isinstance(other, dict) for other in merged_maps(child.value)):
                raise self._error(key, "<< takes a map or a list of maps")
            yield key, child

    def _count(self, node: Node, values: int, characters: int, depth: int) -> None:
        dialect = self._dialect
        self.values += values
        self._characters += characters
        if depth > self._deepest:
            self._deepest = depth
            if depth > dialect.max_depth:
                raise self._error(
                    node, f"values are nested deeper than the limit of {dialect.max_depth} levels"
                )
        if self._characters > dialect.max_characters:
            limit = f"{dialect.max_characters >> 20} MiB"
            raise self._error(
                node, f"with its aliases expanded, the file is larger than the limit of {limit}"
            )
        if self.values > dialect.max_values:
            raise self._error(
                node, f"the file passes the limit of {dialect.max_values:,} keys and values here"
            )

    def _error(self, node: Node, problem: str) -> Unreadable:
        return Unreadable(self._text.count("\n", 0, node.start), problem)
