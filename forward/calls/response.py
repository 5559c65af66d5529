"""What a caller gets back from a request."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from forward.http.messages import Header
from forward.model.errors import ForwardError, printable


class ResponseError(ForwardError):
    """A target answered with an error status, a body over `max_size`, or invalid JSON."""

    reason = "response"

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Headers(Mapping[str, str]):
    """A response's headers. Lookups ignore case, and repeated values are joined with commas."""

    def __init__(self, raw: Iterable[Header]) -> None:
        self.raw = list(raw)
        """The names and values as bytes, in their original order and spelling."""

    def get_all(self, name: str) -> list[str]:
        wanted = name.lower().encode()
        return [value.decode("latin-1") for key, value in self.raw if key.lower() == wanted]

    def __getitem__(self, name: str) -> str:
        if values := self.get_all(name):
            return ", ".join(values)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name.lower().decode() for name, _ in self.raw))

    def __len__(self) -> int:
        return len({name.lower() for name, _ in self.raw})

    def __repr__(self) -> str:
        return f"<Headers {', '.join(self)}>"  # a value may be a credential


class ResponseHead:
    """The status and headers, which whole and streamed responses share."""

    def __init__(self, status: int, reason: str, headers: Headers) -> None:
        self.status = status
        self.reason = reason
        self.headers = headers

    def raise_for_status(self) -> None:
        """Raise `ResponseError` if the status is 400 or more."""
        if self.status >= 400:
            answer = printable(f"{self.status} {self.reason}")
            raise ResponseError(f"the target answered {answer}", self.status)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.status}>"


class Response(ResponseHead):
    """A response with all of its body."""

    def __init__(self, status: int, reason: str, headers: Headers, content: bytes) -> None:
        super().__init__(status, reason, headers)
        self.content = content

    @property
    def text(self) -> str:
        """The body in its declared charset, else as UTF-8."""
        charset = re.search(r'charset="?([\w-]+)', self.headers.get("content-type", ""), re.IGNORECASE)
        try:
            return self.content.decode(charset[1] if charset else "utf-8", "replace")
        except (LookupError, UnicodeError):
            return self.content.decode(errors="replace")

    def json(self) -> Any:
        try:
            return json.loads(self.content)
        except (ValueError, RecursionError):
            kind = printable(self.headers.get("content-type", "no Content-Type"), 100)
            raise ResponseError(f"the answer ({self.status}, {kind}) is not JSON", self.status) from None
