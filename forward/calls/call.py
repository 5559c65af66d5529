"""Builds an HTTP request from a caller's arguments. Bad input is refused here, before any I/O."""

import re
from collections.abc import AsyncIterable, Mapping, Sequence
from dataclasses import dataclass
from json import dumps
from types import EllipsisType
from typing import Any, NamedTuple, TypedDict
from urllib.parse import quote, urlencode

from forward.calls.lifetime import DEFAULT_TIMEOUT, check_target, seconds
from forward.http.messages import Headers, header, without
from forward.kube.queries import USER_AGENT
from forward.model.arguments import as_dict
from forward.model.errors import ConfigError
from forward.model.target import Target

Content = bytes | str | AsyncIterable[bytes] | None
_Value = str | int | float | bool | None

_TOKEN = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")


class Options(TypedDict, total=False):
    """The keyword arguments of `request` and `stream`, in the trio, blocking and asyncio APIs alike."""

    params: Mapping[str, _Value | Sequence[_Value]] | Sequence[tuple[str, _Value]] | None
    headers: Mapping[str, str] | Sequence[tuple[str, str]] | None
    json: Any
    timeout: float | None
    body_timeout: float | None


class Limits(NamedTuple):
    """A call's timeouts, in seconds.

    `connect` limits the wait for a connection, and `write` each write of the request. `read` limits the wait
    for the response's headers, and `body` each read of the response's body.
    """

    connect: float
    write: float
    read: float
    body: float


@dataclass(frozen=True, repr=False)
class Call:
    method: bytes
    target: Target
    path: bytes
    headers: Headers
    content: bytes | None
    """The whole body, or None if it is streamed."""
    limits: Limits


def prepare(
    method: str,
    target: Target,
    path: str,
    content: object,
    *,
    params: Any = None,
    headers: Any = None,
    json: Any = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    body_timeout: float | EllipsisType | None = ...,
) -> Call:
    """Check the arguments and build the call. A `content` that is not bytes or text is streamed."""
    if not (isinstance(method, str) and _TOKEN.fullmatch(method)):
        raise ConfigError(f"{method!r} is not an HTTP method")
    check_target(target)
    method, limit = method.upper(), seconds(timeout)
    limits = Limits(
        limit, limit, limit, limit if body_timeout is ... else seconds(body_timeout, "body_timeout")
    )
    fields = [_encode_header(name, value) for name, value in _pairs(headers)]
    defaults = dict([USER_AGENT])
    if json is not None:
        if content is not None:
            raise ConfigError("give either json or content, not both")
        content, defaults[b"Content-Type"] = encode_json(json), b"application/json"
    body = _whole_body(content)
    if body is None:
        fields = without(fields, b"transfer-encoding")
        if header(fields, b"content-length") is None:
            fields.append((b"Transfer-Encoding", b"chunked"))
    else:
        fields = without(fields, b"content-length", b"transfer-encoding")
        if body or method in ("POST", "PUT", "PATCH"):
            fields.append((b"Content-Length", b"%d" % len(body)))
    fields += [(name, value) for name, value in defaults.items() if header(fields, name.lower()) is None]
    return Call(method.encode(), target, _encode_path(path, params), fields, body, limits)


def encode_json(value: object) -> bytes:
    try:
        return dumps(value, separators=(",", ":"), allow_nan=False, default=_encode_model).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"the body cannot be written as JSON: {error}") from None


def _encode_model(value: object) -> object:
    if (fields := as_dict(value)) is value:
        raise TypeError(f"it holds a {type(value).__name__}")
    return fields


def _whole_body(content: object) -> bytes | None:
    if content is None:
        return b""
    if isinstance(content, Mapping):
        raise ConfigError("content takes bytes, text or an iterator of bytes", cure="give a dict as json")
    if isinstance(content, str):
        return _encode(content, "content")
    return bytes(content) if isinstance(content, bytes | bytearray | memoryview) else None


def _pairs(items: Any) -> list[tuple[Any, Any]]:
    try:
        return [
            (name, value) for name, value in (items.items() if isinstance(items, Mapping) else items or ())
        ]
    except (TypeError, ValueError):
        raise ConfigError("headers and params each take a dict, or a list of pairs") from None


def _encode_header(name: object, value: object) -> tuple[bytes, bytes]:
    # The errors never quote the value, nor an invalid name: either may hold a credential.
    if not (isinstance(name, str) and _TOKEN.fullmatch(name)):
        raise ConfigError("a header's name must be one word, such as Content-Type")
    if not isinstance(value, str) or _CONTROL.search(value := value.strip()):
        raise ConfigError(f"the value of the header {name} must be one line of text")
    return name.encode(), _encode(value, f"the header {name}")


def _encode_path(path: str, params: Any) -> bytes:
    """Percent-encode the path and add the query. Existing escapes are kept.

    In `params`, a list repeats its name for each value, and a value of None is left out.
    """
    if not isinstance(path, str) or re.match(r"https?://", path):
        raise ConfigError("the path is text such as /healthz", cure="a whole URL goes in forward.Target.url")
    escaped = _encode(_LONE_PERCENT.sub("%25", "/" + path.removeprefix("/")), "the path")
    path = quote(escaped, safe="/%?:@!$&'()*+,;=[]")
    pairs = [
        (
            _encode(str(name), "params"),
            _encode(str(value).lower() if isinstance(value, bool) else str(value), "params"),
        )
        for name, values in _pairs(params)
        for value in (values if isinstance(values, list | tuple) else [values])
        if value is not None
    ]
    if pairs:
        path += ("&" if "?" in path else "?") + urlencode(pairs, quote_via=quote)
    return path.encode()


def _encode(text: str, what: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")  # a command line may hold any bytes
    except UnicodeError:
        raise ConfigError(f"{what} is not valid Unicode") from None
