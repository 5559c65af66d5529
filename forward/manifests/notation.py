"""Writes values as YAML in a form that all YAML parsers read the same way."""

import json
import re
from dataclasses import dataclass
from typing import Any

from forward.manifests.tree import Bare

# Matches a string that needs no quotes. Words such as `yes` and `off` are excluded, because kubectl reads
# YAML 1.1, where they are booleans or null.
_SAFE_WORD = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z/][-\w./]*", re.ASCII)
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")


@dataclass(frozen=True)
class BlockStyle:
    """Writes YAML in block style. The fields say how far maps and lists are indented below their key."""

    maps: int = 2
    lists: int = 0

    def lines(self, value: Any) -> list[str]:
        if not (value and isinstance(value, dict | list)):
            return [_word(value)]
        lines = []
        if isinstance(value, dict):
            for key, item in value.items():
                first, *rest = self.after_key(item)
                lines += [f"{_word(key)}:{first}", *rest]
        else:
            for item in value:
                first, *rest = self.lines(item)
                lines += [f"- {first}", *indented(rest, 2)]
        return lines

    def after_key(self, value: Any) -> list[str]:
        """Return the text after a key's colon: first the rest of the key's line, then the lines below it."""
        if value and isinstance(value, dict | list):
            return ["", *indented(self.lines(value), self.maps if isinstance(value, dict) else self.lists)]
        if _suits_a_block(value):
            return [" |", *indented(value.splitlines(), self.maps)]
        return [f" {_word(value)}"]


def flow(value: Any, margin: str = "") -> str:
    """Write `value` in flow style, which is also JSON.

    If `margin` is given, as a newline followed by an indent, each entry gets its own line.
    """
    if not (value and isinstance(value, dict | list)):
        return value if isinstance(value, Bare) else _json(value)
    inner = margin and f"{margin}  "
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}{inner}{flow_entries(value, inner)}{margin}{closing}"


def flow_entries(value: dict[Any, Any] | list[Any], margin: str) -> str:
    """Write a map's or a list's entries in flow style, without the brackets around them."""
    if isinstance(value, dict):
        entries = [f"{flow(key)}: {flow(item, margin)}" for key, item in value.items()]
    else:
        entries = [flow(item, margin) for item in value]
    return f",{margin or ' '}".join(entries)


def indented(lines: list[str], columns: int) -> list[str]:
    return [line and " " * columns + line for line in lines]


def _word(value: Any) -> str:
    return value if isinstance(value, str) and _SAFE_WORD.fullmatch(value) else flow(value)


def _json(value: Any) -> str:
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def _suits_a_block(value: Any) -> bool:
    if not (isinstance(value, str) and re.fullmatch(r"\S.*\S\n", value, re.DOTALL)):
        return False
    return value.replace("\n", "").isprintable()
