"""Writes a document's edited values (its draft) back into its text, changing only what differs.

The text and the draft are walked together, once. In YAML, editing an anchored value also changes every alias
of that anchor. So an alias is kept only if the anchor's new value equals the value that the draft has in the
alias's place. Otherwise the draft's value is written out in full.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from forward.manifests.notation import BlockStyle, flow, flow_entries, indented
from forward.text.tree import Node, merged_maps

_GONE = object()


def splice(text: str, root: Node) -> str:
    """Return `text`, changed to match `root.draft`. `root` must have been parsed from `text`."""
    return _Splicer(text, root).result()


@dataclass
class _Entry:
    """A key and its value, or a list's item."""

    key: Node | None
    node: Node
    wanted: Any
    followed_by: Any
    """The new entries to insert after this one, as a map or a list."""

    @property
    def start(self) -> int:
        return (self.key or self.node).start


class _Splicer:
    def __init__(self, text: str, root: Node) -> None:
        self._text, self._root = text, root
        self._style = _style_of(root)
        self._pieces: list[str] = []
        self._cursor = 0
        self._anchored: dict[Node, Any] = {}  # the new value of each anchor passed so far

    def result(self) -> str:
        self._update(self._root, self._root.draft)
        return "".join([*self._pieces, self._text[self._cursor :]])

    def _update(self, node: Node, wanted: Any) -> bool:
        """Edit the text of `node`, so that the text parses to `wanted`.

        Returns False, and writes nothing, if the caller has to replace the whole node instead.
        """
        if node.alias_of:
            return bool(self._anchored.get(node.alias_of, _GONE) == wanted)
        if node.children and (node.is_linked or node.value != wanted):
            if type(wanted) is not type(node.value) or not self._update_entries(node, wanted):
                return False
        elif node.value != wanted:
            return False
        if node.is_linked:
            self._anchored[node] = wanted
        return True

    def _update_entries(self, node: Node, wanted: Any) -> bool:
        leading, entries = (_match_keys if isinstance(wanted, dict) else _match_items)(node, wanted)
        if all(entry.wanted is _GONE for entry in entries):
            return False
        if node.indent is None:
            self._update_flow(leading, entries)
        elif (leading or entries[0].wanted is _GONE) and self._follows_a_dash(entries[0], node.indent):
            return False
        else:
            self._update_block(node.indent, leading, entries)
        return True

    def _update_flow(self, leading: Any, entries: list[_Entry]) -> None:
        first = entries[0].start
        spaces = self._text[self._skip_spaces_before(first) - 1 : first]
        margin = spaces if spaces.startswith("\n") else ""  # keep a layout of one entry per line
        comma = f",{margin or ' '}"
        end = None  # where the last entry ends; None until an entry has been kept
        for entry in entries:
            if entry.wanted is _GONE:
                if end is not None:
                    self._put(end, end := entry.node.end, "")
                continue
            if end is None:
                self._put(first, entry.start, flow_entries(leading, margin) + comma if leading else "")
            self._update_key(entry.key)
            if not self._update(entry.node, entry.wanted):
                start, colon = (entry.key.end, ": ") if entry.key else (entry.start, "")
                self._put(start, entry.node.end, colon + flow(entry.wanted, margin))
            end = entry.node.end
            if entry.followed_by:
                self._put(end, end, comma + flow_entries(entry.followed_by, margin))

    def _update_block(self, indent: int, leading: Any, entries: list[_Entry]) -> None:
        if leading:
            self._insert(self._above_comments(self._first_line(entries[0], indent)), leading, indent)
        for entry in entries:
            below = self._text.index("\n", entry.node.end) + 1
            if entry.wanted is _GONE:
                self._put(self._first_line(entry, indent), below, "")
                continue
            self._update_key(entry.key)
            if not self._update(entry.node, entry.wanted):
                self._replace_in_block(entry, indent, below)
            if entry.followed_by:
                self._insert(below, entry.followed_by, indent)

    def _replace_in_block(self, entry: _Entry, indent: int, below: int) -> None:
        """Replace an entry's whole value, keeping any comment at the end of its line."""
        if entry.key:
            first, *rest = self._style.after_key(entry.wanted)
            self._put(entry.key.end, entry.node.end, f":{first}")
        else:
            first, *rest = self._style.lines([entry.wanted])
            self._put(self._first_line(entry, indent) + indent, entry.node.end, first)
        self._put(below, below, _paragraph(rest, indent))

    def _update_key(self, key: Node | None) -> None:
        if key and not self._update(key, key.value):
            self._put(key.start, key.end, flow(key.value))

    def _first_line(self, entry: _Entry, indent: int) -> int:
        """Return where the entry's first line starts. A list item's dash may be on a line above its value."""
        start = self._line_start(entry.start)
        while not entry.key and start and not re.match(r"[- ]*-\s", self._text[start : start + indent + 2]):
            start = self._line_start(start - 1)
        return start

    def _follows_a_dash(self, entry: _Entry, indent: int) -> bool:
        """Whether the entry shares its line with the dash of an enclosing list item, as in `- name: a`."""
        start = self._first_line(entry, indent)
        return "-" in self._text[start : start + indent]

    def _above_comments(self, start: int) -> int:
        """Move `start` up past any comment lines, so that an insertion does not separate a comment from its
        item.
        """
        while start and self._text[(above := self._line_start(start - 1)) : start].lstrip()[:1] in "#":
            start = above
        return start

    def _line_start(self, index: int) -> int:
        return self._text.rfind("\n", 0, index) + 1

    def _skip_spaces_before(self, index: int) -> int:
        while self._text[index - 1] in " \t":
            index -= 1
        return index

    def _insert(self, index: int, entries: Any, indent: int) -> None:
        self._put(index, index, _paragraph(self._style.lines(entries), indent))

    def _put(self, start: int, end: int, text: str) -> None:
        self._pieces += [self._text[self._cursor : start], text]
        self._cursor = end


def _match_keys(node: Node, wanted: dict[Any, Any]) -> tuple[Any, list[_Entry]]:
    """Pair a map's entries with their wanted values.

    If a key appears twice, only the last occurrence is edited, since that is the occurrence that kubectl
    uses. A value that comes from a `<<` merge is overridden by adding its key after the merge. As with
    `_match_items`, the result starts with the new entries that go first, but a map never has any.
    """
    entries: list[_Entry] = []
    given: dict[Any, Any] = {}  # the values that the existing entries will have
    for key, child in reversed(list(zip(node.children[::2], node.children[1::2], strict=True))):
        value = child.value
        if key.is_merge_key:
            inherited = {name: item for other in merged_maps(value) for name, item in other.items()}
            if inherited.keys() <= wanted.keys():
                given = inherited | given
            else:
                value = _GONE
        elif key.value not in wanted:
            value = _GONE
        elif key.value not in given:
            value = given[key.value] = wanted[key.value]
        entries.append(_Entry(key, child, value, {}))
    if last := next((entry for entry in entries if entry.wanted is not _GONE), None):
        said = {key for key, item in given.items() if item is wanted[key] or item == wanted[key]}
        last.followed_by = {key: item for key, item in wanted.items() if key not in said}
    return {}, entries[::-1]


def _match_items(node: Node, wanted: list[Any]) -> tuple[Any, list[_Entry]]:
    """Pair a list's items with their wanted values, by the identity of each item's draft.

    Returns the new items that go before all existing ones, and an entry for each existing item.
    """
    if wanted == node.value:
        return [], [_Entry(None, child, child.value, []) for child in node.children]
    places = {id(item): index for index, item in enumerate(wanted)}
    leading: list[Any] = []
    entries, new, done = [], leading, 0
    for child in node.children:
        index = places.get(id(child.draft), -1)
        entries.append(entry := _Entry(None, child, wanted[index] if index >= done else _GONE, []))
        if index >= done:
            new += wanted[done:index]
            new, done = entry.followed_by, index + 1
    new += wanted[done:]
    return leading, entries


def _style_of(root: Node) -> BlockStyle:
    """Return the document's style of indentation, taken from its first nested map and list."""
    steps: dict[type, int] = {}
    for kind, step in _steps(root):
        steps.setdefault(kind, step)
        if len(steps) == 2:
            break
    return BlockStyle(steps.get(dict, BlockStyle.maps), steps.get(list, BlockStyle.lists))


def _steps(node: Node) -> Iterator[tuple[type, int]]:
    for child in node.children:
        if node.indent is not None and child.indent is not None:
            if isinstance(node.value, dict):
                yield type(child.value), child.indent - node.indent
            yield from _steps(child)


def _paragraph(lines: list[str], indent: int) -> str:
    return "".join(f"{line}\n" for line in indented(lines, indent))
