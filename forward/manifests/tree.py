"""Parses a manifest as kubectl does, and gives each node a draft: a copy of its value to edit."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from forward.text.events import json_events, yaml_events
from forward.text.mistakes import Unreadable
from forward.text.tree import Builder, Dialect, Node

# The largest manifest file. With this limit, `MAX_VALUES` and `MAX_WORKLOADS`, `inject` needs less than 2 GB
# of memory.
MAX_BYTES = 32 * 1024 * 1024
# The most keys and values in a manifest file, with its aliases expanded.
MAX_VALUES = 2_000_000

_WORDS = {"": None, "~": None, "null": None, "Null": None, "NULL": None, "true": True, "false": False}
_INTEGER = re.compile(r"0|[1-9][0-9]{0,17}")
_NUMBER_OR_WORD = re.compile(r"[-+.]*\w([-+.:\w]*[-+.\w])?")


class Bare(str):
    """A scalar to be written back with no quotes, since it may be a number, a date or a boolean."""

    __slots__ = ()


def _scalar(text: str, tag: str | None) -> Any:
    if tag in ("!", "tag:yaml.org,2002:str"):
        return text
    if tag:
        return Bare(f"!<{tag}> {json.dumps(text)}")
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    return Bare(text) if _NUMBER_OR_WORD.fullmatch(text) else text


# The rules for the user's manifests. `max_expansion` matches kubectl's own limit on aliases.
_INPUT = Dialect(
    scalar=_scalar, max_depth=150, max_characters=2 * MAX_BYTES, max_values=MAX_VALUES, max_expansion=100
)
_OUTPUT = Dialect(scalar=_scalar, max_depth=2 * _INPUT.max_depth, max_characters=sys.maxsize)


class Reader:
    """Reads the documents of one file. `MAX_VALUES` applies to all of the documents together."""

    def __init__(self, *, is_json: bool = False) -> None:
        self.is_json = is_json
        self._values = 0

    def tree(self, text: str) -> Node | None:
        """Parse the single document in `text`, or return None if there is none. Raises `Unreadable`."""
        builder = Builder(text, self._events(text), _INPUT, keep_children=True, values=self._values)
        if root := _only_document(text, builder):
            _add_drafts(root)
        self._values = builder.values
        return root

    def reads_as(self, text: str, value: Any) -> bool:
        """Whether `text` parses to `value`.

        This checks our own output, so the input's size limits do not apply.
        """
        try:
            root = _only_document(text, Builder(text, self._events(text), _OUTPUT, keep_children=False))
        except Unreadable:
            return False
        return root is not None and bool(root.value == value)

    def _events(self, text: str) -> Iterator[Any]:
        return json_events(text) if self.is_json else yaml_events(text)


def _only_document(text: str, builder: Builder) -> Node | None:
    root = builder.document()
    if root and (second := builder.document()):
        raise Unreadable(text.count("\n", 0, second.start), "put the --- before this on a line of its own")
    return root


def _add_drafts(node: Node) -> Any:
    """Set `draft` on `node` and its children to a copy of their values, and return `node.draft`.

    No map or list is shared between two places in the copy, so editing an anchor's draft leaves its aliases
    alone.
    """
    if not node.children:
        node.draft = _copy(node.value)
    elif isinstance(node.value, list):
        node.draft = [_add_drafts(child) for child in node.children]
    else:
        pairs = zip(node.children[::2], node.children[1::2], strict=True)
        own = {key.value: child for key, child in pairs if not key.is_merge_key}
        node.draft = {
            key: _add_drafts(own[key]) if key in own and own[key].value is value else _copy(value)
            for key, value in node.value.items()
        }
    return node.draft


def _copy(value: Any) -> Any:
    """Copy deeply. Unlike with `deepcopy`, an object that appears twice becomes two separate copies."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value
