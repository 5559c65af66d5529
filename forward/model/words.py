"""Words that users type: the form of a name, and what to suggest for one that is not known."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

DNS_LABEL = "[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
"""A pattern with no groups, in the syntax that Python and JSON Schema share."""

_MAX_LISTED = 20


def suggestion(word: object, known: Iterable[str], otherwise: str | None = None, *, most: int = 1) -> str:
    """Return a hint for a mistyped word, such as "did you mean pod?".

    If no known word is close, return `otherwise`, or a list of the known words if `otherwise` is None.
    """
    spellings = {each.lower(): each for each in known}
    typed = str(word).lower()
    near = get_close_matches(typed, spellings, most) or [each for each in spellings if each.startswith(typed)]
    if typed and near:
        return f"did you mean {' or '.join(spellings[each] for each in near[:most])}?"
    return otherwise or (f"there are: {some_of(spellings.values())}" if spellings else "there are none")


def some_of(words: Collection[str]) -> str:
    """Join the first `_MAX_LISTED` words with commas, and say how many more there are."""
    more = f" and {len(words) - _MAX_LISTED} more" if len(words) > _MAX_LISTED else ""
    return ", ".join(list(words)[:_MAX_LISTED]) + more
