"""The kinds of value in a config file: how people may write each, and how the JSON Schema says so."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

from forward import spec, target
from forward.errors import ConfigError

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DNS_LABEL = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_SCALAR = {"type": ["string", "number", "boolean"]}


def _parsed_by(parse: Callable[[Any], object]) -> PlainValidator:
    def validate(value: object) -> object:
        try:
            return parse(value)
        except ConfigError as error:
            raise ValueError(str(error)) from None

    return PlainValidator(validate)


def _text(value: object) -> str:
    """YAML reads `1.5` and `true` as other things, but where text is wanted they are text."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise ValueError("this takes a single value")
    if "\0" in str(value):
        raise ValueError("remove the null character")
    return str(value)


def _matching(pattern: str, cure: str) -> PlainValidator:
    def validate(value: object) -> str:
        if not re.fullmatch(pattern, text := _text(value), re.ASCII):
            raise ValueError(f"{text!r} is not valid here; {cure}")
        return text

    return PlainValidator(validate)


def _flag(value: object) -> bool:
    if (flag := _FLAGS.get(_text(value).lower())) is None:
        raise ValueError("write true or false")
    return flag


def _count(value: object) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text := _text(value).strip()):
        raise ValueError("write a whole number from 1 to 999999999")
    return int(text)


def _version(value: object) -> int:
    if _text(value) not in ("1", "1.0", "v1"):
        raise ValueError("this release reads version 1 only")
    return 1


def _selector(value: object) -> str:
    if isinstance(value, dict):
        return target.parse_selector({key: _text(label) for key, label in value.items()})
    return target.parse_selector(_text(value))


def _protocol(value: object) -> str:
    name = _text(value)
    return name.lower() if name.lower() in ("tcp", "http", "gateway") else name


def _string(pattern: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "pattern": f"^({pattern})$"})


def _number_or(pattern: str, **bounds: object) -> WithJsonSchema:
    return WithJsonSchema({"type": ["integer", "string"], "pattern": f"^({pattern})$", **bounds})


_NAME = "[A-Za-z0-9][-A-Za-z0-9_.]{0,62}"
_OBJECT_NAME = "[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
_LOWER_CASE_ONLY = "use lower-case letters, digits and -"

Text = Annotated[str, PlainValidator(_text), WithJsonSchema({"type": "string"})]
Scalar = Annotated[str, PlainValidator(_text), WithJsonSchema(_SCALAR)]
Name = Annotated[
    str,
    _matching(_NAME, "use up to 63 letters, digits, -, _ and ., starting with a letter or digit"),
    _string(_NAME),
]
ObjectName = Annotated[str, _matching(_OBJECT_NAME, _LOWER_CASE_ONLY), _string(_OBJECT_NAME)]
Namespace = Annotated[str, _matching(_DNS_LABEL, _LOWER_CASE_ONLY), _string(_DNS_LABEL)]
Flag = Annotated[bool, PlainValidator(_flag), WithJsonSchema({"type": "boolean"})]
Count = Annotated[int, PlainValidator(_count), _number_or("[0-9]+", minimum=1)]
Version = Annotated[int, PlainValidator(_version), WithJsonSchema({"enum": [1, "1"]})]
Protocol = Annotated[str, PlainValidator(_protocol), WithJsonSchema({"type": "string"})]
Kind = Annotated[str, _parsed_by(lambda v: target.parse_kind(_text(v))), WithJsonSchema({"type": "string"})]
Scheme = Annotated[target.Scheme, BeforeValidator(lambda v: _text(v).lower())]
Transport = Annotated[target.Transport, BeforeValidator(lambda v: _text(v).lower())]
Port = Annotated[
    int | str,
    _parsed_by(lambda v: target.parse_port(_text(v).strip())),
    _number_or(_DNS_LABEL, minimum=1, maximum=65535),
]
Listen = Annotated[
    spec.Listen,
    _parsed_by(lambda v: spec.Listen.parse(_text(v))),
    _number_or("unix:.+|(.*:)?[0-9]{1,5}", minimum=0, maximum=65535),
]
Duration = Annotated[
    float,
    _parsed_by(lambda v: spec.parse_duration(_text(v))),
    WithJsonSchema(
        {"type": ["number", "string"], "minimum": 0, "pattern": "^[0-9.]+$|^([0-9.]+(ms|s|m|h))+$"}
    ),
]
Selector = Annotated[
    str,
    _parsed_by(_selector),
    WithJsonSchema({"type": ["string", "object"], "additionalProperties": _SCALAR}),
]
