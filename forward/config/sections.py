"""Reads and validates a config file's values, following the type annotations in `config/model.py`.

pydantic could do this, but it is too large, and too slow to import.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, get_args, get_origin

from forward.config.place import Place, PlacedError
from forward.model.words import suggestion


class Syntax:
    """An annotation for a type, with the function that parses a value and the type's JSON Schema."""

    def __init__(self, parse: Callable[[Any], object], **schema: object) -> None:
        self.parse, self.schema = parse, schema


class Key(NamedTuple):
    description: str
    default: Any = None
    """The default, as it would be written in a file. `...` means that the key is required."""


class Section:
    """A map in the config file that has a fixed set of keys.

    A subclass declares each key as an annotated attribute whose value is a `Key`. The attribute `token_file`
    is written `tokenFile` in the file.
    """

    keys: ClassVar[dict[str, tuple[str, Any, Key]]]
    """For each key as the file spells it: the attribute's name, its type, and its `Key`."""

    def __init_subclass__(cls) -> None:
        cls.keys = {
            re.sub("_(.)", lambda match: match[1].upper(), name): (name, kind, getattr(cls, name))
            for name, kind in cls.__annotations__.items()
        }

    def __init__(self, at: Place) -> None:
        if not isinstance(at.node, dict | None):
            raise at.error(f"this takes a map, with keys from: {', '.join(self.keys)}")
        for key in at.node or ():
            if key not in self.keys:
                cure = suggestion(key, self.keys, f"use one of {', '.join(self.keys)}")
                raise (at / key).error(f"unknown key; {cure}")
        errors = []
        for key, (name, kind, declared) in self.keys.items():
            try:
                setattr(self, name, _read_key(kind, declared, at / key))
            except PlacedError as error:
                errors.append(error)
        if errors:
            raise min(errors, key=lambda error: error.line)


def _read_key(kind: Any, declared: Key, at: Place) -> Any:
    if at.node is None:  # a key with no value counts as left out
        if declared.default is ...:
            raise at.error("this key is required")
        at = at._replace(node=declared.default)
    return None if at.node is None else _read(kind, at)


def _read(kind: Any, at: Place) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Annotated:
        with at.blamed():
            return inner[1].parse(at.value(spelled=True))
    if origin is list:
        if not isinstance(at.node, list):
            raise at.error("this takes a list; start each item with -")
        return [_read(inner[0], at / index) for index in range(len(at.node))]
    if origin is dict:
        if not isinstance(at.node, dict):
            raise at.error("this takes a map")
        return dict(_read_entry(inner, str(key), at / key) for key in at.node)
    if inner:  # the type is `X | None`, so read the value as an X
        return _read(inner[0], at)
    return at.value(spelled=False) if kind is Any else kind(at)


def _read_entry(kinds: tuple[Any, ...], key: str, at: Place) -> tuple[str, Any]:
    return key if kinds[0] is str else _read(kinds[0], at._replace(node=key)), _read(kinds[1], at)
