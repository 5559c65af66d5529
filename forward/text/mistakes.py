"""Error messages for YAML that does not parse. No message quotes the file, which may hold secrets."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from forward.model.errors import ConfigError

_NO_BREAK_SPACE = r"^[ -]*+(?:[\w./-]++:)?\xa0"
_USE_PLAIN_SPACE = "replace the no-break space with a plain one"
# Patterns that are common in pasted text, each with the advice to give if it is near a syntax error.
_PASTED = {
    r"^ *```": "remove the ``` lines",
    rf"{_NO_BREAK_SPACE}|:\xa0": _USE_PLAIN_SPACE,
    r"^[ \t]*//": "start a comment with #, not //",
}


class Unreadable(Exception):
    """A problem in YAML text. `in_file` turns it into an error that names the file.

    `line` is where the parser met the problem. `since` is an earlier line that may be the cause, such as a
    line with an unclosed quote. Both count from 0.
    """

    def __init__(self, line: int, problem: str, since: int | None = None) -> None:
        super().__init__(problem)
        self._line, self._since = line, since

    def in_file(self, source: str, first_line: int = 1) -> ConfigError:
        """Return a `ConfigError` for the file `source`, where the parsed text starts at `first_line`."""
        since = "" if self._since is None else f" from line {first_line + self._since} on"
        return ConfigError(f"{source}:{first_line + self._line}: {self}{since}")


def syntax_error(error: Any, text: str) -> Unreadable:
    """Explain one of libyaml's errors."""
    if not (mark := getattr(error, "problem_mark", None)):
        line = text.encode().count(b"\n", 0, error.position)
        return Unreadable(line, "remove the control character from this line")
    lines = text.removesuffix("\n").split("\n", mark.line + 1)
    last = min(mark.line, len(lines) - 1)  # an unclosed quote or bracket is reported past the end
    first = min((error.context_mark or mark).line, last)
    if text.startswith("\t", mark.index):
        return Unreadable(last, "indent with spaces, not tabs")
    nearby = "\n".join(lines[max(0, min(first, last - 2)) : last + 1])
    cures = [cure for pattern, cure in _PASTED.items() if re.search(pattern, nearby, re.MULTILINE)]
    if text.startswith(("@", "`", "%"), mark.index):
        cures.append("quote a value that starts with a reserved character")
    if "escape" in error.problem:
        cures.append(r"in double quotes, write a backslash as \\")
    problem = f"not valid YAML at column {mark.column + 1}"
    if cures:
        return Unreadable(last, f"{problem}; {cures[0]}")
    since = first if first < last else None
    return Unreadable(last, f"{problem}; check the indentation, quotes and brackets", since)


@contextmanager
def no_break_space_hint(texts: Mapping[str, str]) -> Iterator[None]:
    """Add a hint to a `ConfigError`, if a file has a no-break space in its indentation or after a key.

    YAML reads a no-break space as part of a word. So such a file often parses, but its keys are not the keys
    that the user sees. `texts` maps each file's name to its text.
    """
    try:
        yield
    except ConfigError as error:
        for source, text in texts.items():
            if found := re.search(_NO_BREAK_SPACE, text, re.MULTILINE):
                line = text.count("\n", 0, found.start()) + 1
                raise ConfigError(f"{error}; on line {line} of {source}, {_USE_PLAIN_SPACE}") from None
        raise
