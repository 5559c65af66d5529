"""The types of value in a config file, each with its parser and its JSON Schema."""

import re
from collections.abc import Callable
from typing import Annotated, Any, get_args

from forward.config.sections import Syntax
from forward.model import dns, spec, target
from forward.model.arguments import OBJECT_NAME
from forward.model.errors import ConfigError
from forward.model.plan import TRANSPORTS
from forward.model.secrets import CLUSTER_NAME, PLACEHOLDER
from forward.model.words import DNS_LABEL

_SCALAR = {"type": ["string", "number", "boolean"]}


def _text(value: object) -> str:
    """Return a scalar as text, even if YAML read it as a number or a boolean."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise ConfigError("this takes a single value")
    if "\0" in str(value):
        raise ConfigError("remove the null character")
    return str(value)


def _matching(pattern: str, cure: str) -> Syntax:
    def parse(value: object) -> str:
        if not re.fullmatch(pattern, text := _text(value), re.ASCII):
            raise ConfigError(f"{text!r} is not valid here", cure=cure)
        return text

    return Syntax(parse, type="string", pattern=f"^({pattern})$")


def _template(pattern: str) -> Syntax:
    """The syntax of text that must match `pattern` after `{cluster}` is replaced by a cluster's name."""

    def parse(value: object) -> str:
        if isinstance(value, dict):
            raise ConfigError(f'YAML reads this as a map; put it in quotes, as in "{PLACEHOLDER}"')
        if not re.fullmatch(pattern, (text := _text(value)).replace(PLACEHOLDER, "a"), re.ASCII):
            raise ConfigError(
                f"{text!r} is not valid here", cure=f"use lower-case letters, digits, - and {PLACEHOLDER}"
            )
        return text

    return Syntax(parse, type="string", pattern=r"^([-a-z0-9.]|\{cluster\})+$")


def _one_of(*words: str) -> Syntax:
    """The syntax of a choice. The loader ignores case, but the JSON Schema has only lower case."""

    def parse(value: object) -> str:
        if (word := _text(value).lower()) not in words:
            raise ConfigError(f"write {', '.join(map(repr, words[:-1]))} or {words[-1]!r}")
        return word

    return Syntax(parse, type="string", enum=words)


def _flag(value: object) -> bool:
    if (flag := spec.BOOLEANS.get(_text(value).lower())) is None:
        raise ConfigError("write true or false")
    return flag


def _count(value: object) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text := _text(value).strip()):
        raise ConfigError("write a whole number from 1 to 999999999")
    return int(text)


def _version(value: object) -> int:
    if _text(value) not in ("1", "1.0", "v1"):
        raise ConfigError("this release reads version 1 only")
    return 1


def _selector(value: object) -> str:
    if isinstance(value, dict):
        return target.parse_selector({key: _text(label) for key, label in value.items()})
    return target.parse_selector(_text(value))


def _protocol(value: object) -> str:
    name = _text(value)
    return name.lower() if name.lower() in ("tcp", "http") else name


def _number_or(pattern: str, parse: Callable[[Any], object], **bounds: int) -> Syntax:
    return Syntax(parse, type=["integer", "string"], pattern=f"^({pattern})$", **bounds)


_LOWER_CASE_ONLY = "use lower-case letters, digits and -"
_ADDRESS = "unix:.+|(.*:)?[0-9]{1,5}"
_DOMAIN = r"^\.?([A-Za-z0-9]([-A-Za-z0-9]*[A-Za-z0-9])?(\.|$))+$"
_DURATION = "^[0-9.]+$|^([0-9.]+(ms|s|m|h))+$"

Text = Annotated[str, Syntax(_text, type="string")]
Scalar = Annotated[str, Syntax(_text, **_SCALAR)]
Name = Annotated[
    str, _matching(CLUSTER_NAME, "use up to 63 letters, digits, -, _ and ., starting with a letter or digit")
]
ObjectName = Annotated[str, _matching(OBJECT_NAME.pattern, _LOWER_CASE_ONLY)]
TargetName = Annotated[
    str, _matching(rf"{OBJECT_NAME.pattern}|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", _LOWER_CASE_ONLY)
]
Namespace = Annotated[str, _matching(DNS_LABEL, _LOWER_CASE_ONLY)]
NameTemplate = Annotated[str, _template(OBJECT_NAME.pattern)]
NamespaceTemplate = Annotated[str, _template(DNS_LABEL)]
SecretKey = Annotated[str, _matching("[-._A-Za-z0-9]{1,253}", "use letters, digits, -, _ and .")]
Hostname = Annotated[str, Syntax(lambda v: dns.parse_hostname(_text(v)), type="string")]
Domain = Annotated[str, Syntax(lambda v: dns.parse_domain(_text(v)), type="string", pattern=_DOMAIN)]
Flag = Annotated[bool, Syntax(_flag, type="boolean")]
Count = Annotated[int, _number_or("[0-9]+", _count, minimum=1)]
Version = Annotated[int, Syntax(_version, enum=[1, "1"])]
Protocol = Annotated[str, Syntax(_protocol, type="string")]
Kind = Annotated[str, Syntax(lambda v: target.parse_kind(_text(v)), type="string")]
Balance = Annotated[target.Balance, _one_of(*get_args(target.Balance))]
Scheme = Annotated[target.Scheme, _one_of(*get_args(target.Scheme))]
Transport = Annotated[str, _one_of("auto", *TRANSPORTS)]
Port = Annotated[
    int | str, _number_or(DNS_LABEL, lambda v: target.parse_port(_text(v).strip()), minimum=1, maximum=65535)
]
Listen = Annotated[
    spec.Listen, _number_or(_ADDRESS, lambda v: spec.Listen.parse(_text(v)), minimum=0, maximum=65535)
]
Size = Annotated[
    int,
    Syntax(
        lambda v: spec.parse_size(_text(v)), type=["integer", "string"], minimum=0, pattern=f"^{spec.SIZE}$"
    ),
]
Duration = Annotated[
    float,
    Syntax(lambda v: spec.parse_duration(_text(v)), type=["number", "string"], minimum=0, pattern=_DURATION),
]
Selector = Annotated[str, Syntax(_selector, type=["string", "object"], additionalProperties=_SCALAR)]
