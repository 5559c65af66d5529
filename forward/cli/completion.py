"""Shell completion for targets and namespaces.

The names come from the cluster. If the cluster fails or is slow to answer, no names are offered.
"""

import re
from contextlib import suppress
from dataclasses import fields

import click
import trio

from forward.dial.dialers import open_dialers
from forward.kube.queries import collection
from forward.model.errors import ForwardError
from forward.model.spec import ClusterSpec
from forward.model.target import KINDS, Target, parse_kind
from forward.resolve.hints import list_metadata

TIMEOUT_SECONDS = 2


def targets(ctx: click.Context, typed: str) -> list[str]:
    kind, slash, _ = typed.partition("/")
    if not slash:
        kinds = [short for _, short in KINDS.values() if short.startswith(typed)]
        kinds = [{"po": "pod", "no": "node"}.get(short, short) for short in kinds]
        kinds = kinds or [long for long in KINDS if long.startswith(typed)]
        if ctx.params.get("selector"):
            return kinds
        if not kinds:
            return _starting_with(typed, _names(ctx, "pod"))
        if len(kinds) > 1:
            return [f"{each}/" for each in kinds]
        # If `svc/` were the only candidate, the shell would add a space after it. So offer whole targets,
        # such as `svc/web`, instead.
        kind = kinds[0]
    names = _starting_with(typed, [f"{kind}/{name}" for name in _names(ctx, kind)])
    return names if names or slash else [f"{kind}/"]


def namespaces(ctx: click.Context, typed: str) -> list[str]:
    return _starting_with(typed, _names(ctx, None))


def _starting_with(typed: str, names: list[str]) -> list[str]:
    return [name for name in names if name.startswith(typed)]


def _names(ctx: click.Context, kind: str | None) -> list[str]:
    flags = {field.name: value for field in fields(ClusterSpec) if (value := ctx.params.get(field.name))}
    with suppress(ForwardError):
        # The shell inserts these names into a command line, so leave out any name with special characters.
        return [
            name for name in trio.run(_list, ClusterSpec(**flags), kind) if re.fullmatch(r"[\w.-]+", name)
        ]
    return []


async def _list(cluster: ClusterSpec, kind: str | None) -> list[str]:
    if kind and parse_kind(kind) == "host":
        return []
    with trio.move_on_after(TIMEOUT_SECONDS):
        async with open_dialers(cluster) as dialers:
            path = "/api/v1/namespaces"
            if kind is not None:
                target = Target(kind, "any", namespace=await dialers.api.default_namespace())
                path = collection(target.kind, target.namespace)
            return [item["name"] for item in await list_metadata(dialers.api, path)]
    return []
