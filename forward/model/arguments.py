"""Checks the arguments that programs pass to the library, and converts the official client's models."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields
from datetime import date
from types import UnionType
from typing import Any, Protocol

from forward.model.errors import ConfigError

FilePath = str | os.PathLike[str]

OBJECT_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


class Model(Protocol):
    """One of the official client's models, such as `V1ConfigMap`, from any of its releases."""

    @property
    def attribute_map(self) -> Mapping[str, str]: ...


def as_dict(value: object) -> Any:
    """Convert a model to a dict with its JSON names, one level deep. Any other value is returned as it is."""
    names = getattr(type(value), "attribute_map", None)
    if not isinstance(names, dict):
        return value
    return {
        key: field.isoformat() if isinstance(field, date) else field
        for attribute, key in names.items()
        if (field := getattr(value, attribute)) is not None
    }


def short_repr(value: Any) -> str:
    """A dataclass's `repr` with only the fields that were set. A field that may be secret shows as `...`."""
    shown = (
        f"{each.name}={getattr(value, each.name)!r}" if each.repr else f"{each.name}=..."
        for each in fields(value)
        if getattr(value, each.name) != each.default
    )
    return f"{type(value).__name__}({', '.join(shown)})"


def check_type(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    """Raise `ConfigError` unless `value` is a `kind`. The message omits the value, which may be secret."""
    if not isinstance(value, kind):
        raise ConfigError(f"{name} takes {wanted}, not {type(value).__name__}")


def check_text(**arguments: object) -> None:
    """Raise `ConfigError` unless each argument is None or valid Unicode text, with no lone surrogate."""
    for name, value in arguments.items():
        check_type(name, value, str | None, "text")
        try:
            str(value).encode()
        except UnicodeError:
            raise ConfigError(f"{name} is not valid Unicode") from None


def check_path(name: str, value: FilePath | None) -> str | None:
    """Check a path, and return it as an absolute one, since the working directory may change later.

    Errors never quote the value, because a user may have passed the file's secret content by mistake.
    """
    check_type(name, value, str | os.PathLike | None, "a path")
    if value is None:
        return None
    if not (text := os.fsdecode(value)) or "\0" in text:
        raise ConfigError(f"{name} takes a file's path")
    if "\n" in text or text.startswith(("-----BEGIN", "LS0tLS1CRUdJT", "eyJ")):  # PEM, base64 PEM, a JWT
        raise ConfigError(f"{name} takes a file's path, not its content")
    return os.path.abspath(os.path.expanduser(text))
