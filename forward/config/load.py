"""A config file to a `Config`. Every error names the file, the line and the key."""

import re
import ssl
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml.comments import CommentedMap

from forward.config import model
from forward.config.build import Builder
from forward.config.place import Place
from forward.config.text import read_text
from forward.config.yaml import load_yaml
from forward.errors import ConfigError
from forward.spec import Config, ForwardSpec

Check = Callable[[ForwardSpec], object]

_PROBLEMS = {
    "missing": "this key is required",
    "list_type": "this takes a list; start each item with -",
    "dict_type": "this takes a map",
}


def read_ca(path: Path) -> str:
    """The certificates in a PEM file, without the comments around them."""
    blocks = re.findall(r"-----BEGIN CERTIFICATE-----[^-]*-----END CERTIFICATE-----", read_text(path))
    pem = "".join(f"{block}\n" for block in blocks)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError, TypeError):
        raise ConfigError(f"{path} holds no valid certificate; it takes PEM text") from None
    return pem


def parse_config(
    text: str,
    source: str,
    folder: Path,
    check: Check | None = None,
    *,
    read_ca: Callable[[Path], str] = read_ca,
) -> Config:
    """Read a config, which errors call `source`, and the CA files that it names from `folder`. Blocks.

    `check` is called for each forward, and a `ConfigError` from it is placed at that forward.
    """
    document = load_yaml(text, source)
    top = Place(source, document)
    if isinstance(document, dict):
        values = _plain(document, text.split("\n"))
        document = {key: value for key, value in values.items() if not key.startswith("x-")}
    try:
        file = model.File.model_validate(document)
    except ValidationError as error:
        raise _first_problem(error, top) from None
    config = Builder(file, folder, read_ca).config(top)
    for index, forward in enumerate(config.forwards):
        try:
            if check:
                check(forward)
        except ConfigError as error:
            raise _key_named_in(str(error), forward, top / "forwards" / index).error(str(error)) from None
    return config


def _plain(node: Any, lines: list[str] | None) -> Any:
    """Plain dicts and lists. Given the file's lines, numbers such as the label 1.10 stay as written."""
    if isinstance(node, list):
        return [_plain(item, lines) for item in node]
    if not isinstance(node, CommentedMap):
        return node
    values = {}
    for key, value in node.items():
        if lines and type(value) in (int, float):
            line, column = node.lc.value(key)
            written = re.match(r"(?:&\S+ +)?([-+.\w]+)", "".join(lines[line : line + 1])[column:])
            value = written[1] if written else value
        values[str(key)] = _plain(value, None if key == "options" else lines)
    return values


def _first_problem(error: ValidationError, top: Place) -> ConfigError:
    def place_and_text(problem: Any) -> tuple[Place, str]:
        steps = [step for step in problem["loc"] if step != "[key]"]
        if problem["type"] == "unknown_key":
            steps.append(problem["ctx"]["key"])
        text = problem["msg"].removeprefix("Value error, ").replace("Input should be", "write")
        return reduce(Place.__truediv__, steps, top), _PROBLEMS.get(problem["type"], text)

    place, text = min(map(place_and_text, error.errors()), key=lambda each: each[0].line)
    return place.error(text)


def _key_named_in(message: str, forward: ForwardSpec, at: Place) -> Place:
    """The place of the option or protocol that a message speaks of first, or else the forward's."""
    words: list[str] = re.findall(r"[\w-]+", message)
    for word in words:
        if word in forward.options:
            return at / "options" / word
    return at / "protocol" if repr(forward.protocol) in message else at
