"""Turns YAML or JSON text into parser events. We use libyaml, because kubectl's parser is a port of it."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}]|[^][{}\s,:"]+')
_ESCAPE = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\.")
# Stands in for a tab at the start of a block scalar, because libyaml refuses such a tab. Unicode reserves
# U+FDD0 for a program's internal use, so ordinary text does not contain it.
_FIRST_TAB = "\ufdd0"
# Matches the name of an anchor or alias. libyaml allows only letters, digits, `-` and `_`, so it refuses
# `&db.x`.
_ANCHOR_NAME = r"""([&*])(?<![^\s\[{,].)([^][{},\s"'\\]+)"""
# Each pattern matches something that YAML 1.2 allows and libyaml refuses. Its value is a stand-in that
# libyaml accepts. A stand-in has the same length as the match, so that positions in the text stay correct.
_STAND_INS: dict[str, Any] = {
    r"([:-][ \t]++[|>][-+]?\n+ +)\t": rf"\1{_FIRST_TAB}",
    r"\t": " ",  # a tab between tokens, as after `-`
    _ANCHOR_NAME: lambda found: found[1] + re.sub(r"[^-\w:]|:(?!$)", "_", found[2], flags=re.ASCII),
    r"([\[,]\s*+):(?=\S)": r"\1_",  # an item that starts with a colon, as in `[::1]`
    r":(?<![\"'\s]:)(?=[],}])": "_",  # an item that ends in a colon, as in `[fe80::]`
    r"(?m)^%(?!YAML|TAG)(?=.*\n(?:[%#].*\n|\n){0,9}---)": "#",  # an unknown directive
    r"\\u[dD]": r"\\u0",  # half of a surrogate pair, which JSON uses for a character such as an emoji
    r"[\x85\u2028\u2029](?<=\w.)(?=\w)": "_",  # characters that end a line in YAML 1.1, but not in 1.2
}
_BRACKETS = {
    yaml.FlowSequenceStartToken: 1,
    yaml.FlowMappingStartToken: 1,
    yaml.FlowSequenceEndToken: -1,
    yaml.FlowMappingEndToken: -1,
}
# `_tokens` stops at this depth of nested brackets, because each open bracket slows libyaml down. Nothing is
# lost, since a config or kubeconfig that is nested so deeply is refused anyway.
_MAX_BRACKETS = 200


def yaml_events(text: str) -> Iterator[Any]:
    """Return libyaml's events for `text`. This accepts the same YAML syntax as kubectl."""
    parser = yaml.CBaseLoader(text)
    return iter(parser.get_event, None)


def json_events(text: str) -> Iterator[Any]:
    """Yield YAML events for `text`, which must be valid JSON.

    libyaml refuses some valid JSON, such as a character that is written as two escapes.
    """
    for token in _JSON_TOKEN.finditer(text):
        word = token[0]
        marks = [yaml.Mark("", index, 0, 0, None, None) for index in token.span()]
        if word in "{[":
            kind = yaml.MappingStartEvent if word == "{" else yaml.SequenceStartEvent
            yield kind(None, None, True, *marks, flow_style=True)
        elif word in "]}":
            yield (yaml.MappingEndEvent if word == "}" else yaml.SequenceEndEvent)(*marks)
        elif word[0] == '"':
            yield yaml.ScalarEvent(None, None, None, json.loads(word), *marks, style='"')
        else:
            yield yaml.ScalarEvent(None, None, None, word, *marks)


def yaml_1_2_events(text: str) -> Iterator[Any]:
    """Return the events for `text`, accepting YAML 1.2 although libyaml reads only YAML 1.1.

    Everything that libyaml might refuse is first replaced by a stand-in from `_STAND_INS`. A scan then shows
    which replacements fell inside scalars or anchor names, and those replacements are undone. The events'
    positions refer to `text`.
    """
    masked = text
    for pattern, stand_in in _STAND_INS.items():
        masked = re.sub(pattern, stand_in, masked)
    return yaml_events(text) if masked == text else _unmasked_events(text, masked)


def _unmasked_events(text: str, masked: str) -> Iterator[Any]:
    pieces, done = [], 0
    names: deque[str] = deque()  # the original names of anchors and aliases, in order
    plain: dict[int, str] = {}  # the values of unquoted scalars, by where they end
    for token in _tokens(masked):
        start, end = token.start_mark.index, token.end_mark.index
        if isinstance(token, yaml.AnchorToken | yaml.AliasToken):
            names.append(text[start + 1 : end])
        elif isinstance(token, yaml.ScalarToken) and text[start:end] != masked[start:end]:
            if token.plain:
                plain[end] = _folded(text[start:end])
            else:
                pieces += [masked[done:start], _restored(text[start:end], masked[start:end])]
                done = end
    for event in yaml_events("".join([*pieces, masked[done:]])):
        if getattr(event, "anchor", None) and names:
            event.anchor = names.popleft()
        if isinstance(event, yaml.ScalarEvent) and event.value:
            if event.style == ">" and _FIRST_TAB in event.value:
                event.value = _first_line_unfolded(event, text)
            event.value = plain.get(event.end_mark.index, event.value).replace(_FIRST_TAB, "\t")
        yield event


def _tokens(text: str) -> Iterator[Any]:
    """Yield the text's tokens. Stop silently at a syntax error, since the parser will report it later."""
    depth = 0
    with suppress(yaml.YAMLError):
        for token in yaml.scan(text, yaml.CBaseLoader):
            depth += _BRACKETS.get(type(token), 0)
            if depth > _MAX_BRACKETS:
                return
            yield token


def _folded(scalar: str) -> str:
    lines = "\n".join(line.strip(" \t") for line in scalar.split("\n"))
    return re.sub(r"\n(\n*)", lambda breaks: breaks[1] or " ", lines)


def _first_line_unfolded(event: Any, text: str) -> str:
    """Return a folded (`>`) scalar's value, with the line break after its first line put back.

    YAML keeps the line break after a line that starts with a tab. libyaml saw `_FIRST_TAB` in place of the
    tab, and so it folded that line break away.
    """
    value: str = event.value
    line = text[event.start_mark.index : event.end_mark.index].partition("\n")[2].lstrip("\n ")
    end = value.index(_FIRST_TAB) + len(line.partition("\n")[0])
    return value[:end] + re.sub(r"\A(?: |(\n+)(?=\S))", r"\1\n", value[end:])


def _restored(scalar: str, masked: str) -> str:
    """Return a quoted or block scalar's original text, in a form that libyaml accepts.

    A block scalar keeps the stand-in for its first tab. In double quotes, each pair of surrogate escapes
    becomes one character, and spaces after the closing quote keep the length the same.
    """
    if not scalar.startswith('"'):
        before, first_tab, _ = masked.partition(_FIRST_TAB)
        return scalar[: len(before)] + first_tab + scalar[len(before) + 1 :]
    joined = _ESCAPE.sub(lambda found: json.loads(f'"{found[0]}"') if found[0][2:] else found[0], scalar)
    return joined.ljust(len(scalar))
