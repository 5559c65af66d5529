"""Reads a config or a kubeconfig, in YAML 1.2 or JSON."""

import re
from collections.abc import Iterator
from typing import Any

from forward.model.errors import ConfigError
from forward.text.events import yaml_1_2_events
from forward.text.files import MAX_BYTES, MAX_KUBECONFIG_BYTES
from forward.text.mistakes import Unreadable
from forward.text.tree import Builder, Dialect, Node

_WORDS = {
    spelling: value
    for word, value in {"": None, "~": None, "null": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}|(0o[0-7]{1,40}|0x[0-9a-fA-F]{1,40})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]{1,40}|[0-9]{1,40}(\.[0-9]{0,40})?)([eE][-+]?[0-9]{1,2})?")
_STANDARD_TYPES = ("str", "int", "float", "bool", "null", "map", "seq")


def _scalar(text: str, tag: str | None) -> Any:
    if tag and tag.endswith(("!", ":str")):
        return text
    if text in _WORDS:
        return _WORDS[text]
    if integer := _INTEGER.fullmatch(text):
        return int(text, 0 if integer[1] else 10)
    return float(text) if _FLOAT.fullmatch(text) else text


def _scalar_as_written(text: str, tag: str | None) -> Any:
    """Parse a scalar, but keep it as text if a number would lose its spelling, as the name `007` would."""
    value = _scalar(text, tag)
    return text if type(value) in (int, float) and str(value) != text else value


_CONFIG = Dialect(
    scalar=_scalar,
    tags=frozenset(["!", *(f"tag:yaml.org,2002:{name}" for name in _STANDARD_TYPES)]),
    is_strict=True,
    max_depth=64,
    max_characters=MAX_BYTES,
)
_KUBECONFIG = _CONFIG._replace(
    scalar=_scalar_as_written,
    is_strict=False,
    max_characters=MAX_KUBECONFIG_BYTES,
    max_values=3_000_000,  # a context with its own cluster and user has about 30 values
)


def load_config_tree(text: str, source: str) -> Node:
    """Return the root node of a config file, with `entries` set on every map and list.

    For an empty file the node's value is None. Raises `ConfigError` for bad YAML, or for a second document.
    """
    documents = _documents(text, source, _CONFIG)
    first = next(documents, Node(0, 0))
    if next(documents, None):
        raise ConfigError(f"{source} holds more than one YAML document", cure="remove the --- between them")
    return first


def load_like_kubectl(text: str, source: str) -> Any:
    """Return the value of the first document that is not empty, or None if there is no such document.

    As in kubectl, the last of duplicate keys wins. Raises `ConfigError` for bad YAML.
    """
    return next(_documents(text, source, _KUBECONFIG), Node(0, 0)).value


def _documents(text: str, source: str, dialect: Dialect) -> Iterator[Node]:
    """Yield the documents that are not empty."""
    try:
        if "\n\t" in f"\n{text}" and not text.lstrip().startswith(("{", "[")):
            _refuse_tab_indent(text)
        builder = Builder(text, yaml_1_2_events(text), dialect, keep_children=False)
        while document := builder.document():
            if document.value is not None:
                yield document
    except Unreadable as error:
        raise error.in_file(source) from None


def _refuse_tab_indent(text: str) -> None:
    """Raise `Unreadable` if a line is indented with a tab.

    A tab has no agreed width, so we could only guess how deeply the line is nested.
    """
    if tab := re.search(r"^\t[ \t]*+[^\s#]", text, re.MULTILINE):
        raise Unreadable(text.count("\n", 0, tab.start()), "indent with spaces, not tabs")
