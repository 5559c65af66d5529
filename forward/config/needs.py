"""Holds a forward to what its forwarder declares: its clusters, its files, and whether it takes a target."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from forward.config.place import Place
from forward.model.arguments import FilePath
from forward.model.spec import Config, ForwardSpec
from forward.model.target import Target
from forward.model.words import suggestion


class Declaration(Protocol):
    """The part of a forwarder's `Needs` that a config must meet."""

    @property
    def files(self) -> Sequence[FilePath]: ...

    @property
    def takes_target(self) -> bool: ...

    def clusters_with(self, own_targets: Sequence[Target]) -> set[str | None]: ...


def meet_needs(
    forward: ForwardSpec, needs: Declaration, config: Config, at: Place, check_file: Callable[[Path], None]
) -> ForwardSpec:
    """Return the forward as its forwarder is to get it, or raise an error at the setting that is to blame."""
    if not needs.takes_target:
        if forward.routes:
            raise (at / "routes").error("routes need `protocol: http`")
        if (at / "target").node is not None:
            raise (at / "target").error(
                f"a {forward.protocol} forward takes its target from each request; drop the target"
            )
        forward = replace(forward, target=None)  # the one that its host names implied
    for file in map(Path, needs.files):
        options = _scalars(at / "options")
        named = (each for each in options if forward.folder / os.path.expanduser(str(each.node)) == file)
        with next(named, at).blamed():
            check_file(file)
    domains = dict(forward.domains)
    for name in sorted(filter(None, needs.clusters_with(())), key=str):
        if name not in config.clusters:
            place = next((each for each in _scalars(at / "options") if str(each.node) == name), at)
            cure = suggestion(str(name), config.clusters, "add it under clusters")
            raise place.error(f"there is no cluster {name!r}; {cure}")
        if (domain := config.clusters[name].cluster_domain) and domain != domains[None]:
            domains[name] = domain
    return replace(forward, domains=domains)


def _scalars(at: Place) -> Iterator[Place]:
    if isinstance(at.node, dict | list):
        for step in at.node if isinstance(at.node, dict) else range(len(at.node)):
            yield from _scalars(at / step)
    else:
        yield at
