"""Checks a forward against the needs that its forwarder declares: clusters, files and a target."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from forward.config.place import Place
from forward.model.arguments import FilePath
from forward.model.config import Config
from forward.model.errors import ConfigError, NotFound
from forward.model.secrets import ANY_CLUSTER, ClusterSecret
from forward.model.spec import ForwardSpec
from forward.model.target import Target
from forward.model.words import suggestion


class Declaration(Protocol):
    """The part of a forwarder's `Needs` that a config must meet."""

    @property
    def files(self) -> Sequence[FilePath]: ...

    @property
    def takes_target(self) -> bool: ...

    @property
    def optional_clusters(self) -> Sequence[str]: ...

    def clusters_with(self, own_targets: Sequence[Target]) -> set[str | None]: ...


def meet_needs(
    forward: ForwardSpec, needs: Declaration, config: Config, at: Place, check_file: Callable[[Path], None]
) -> ForwardSpec:
    """Check that the config has what the forward's forwarder needs, and return the adjusted forward.

    The result has no target if the forwarder takes none, and has the DNS domains of the clusters that the
    forwarder uses. An unmet need raises a `ConfigError` that points at the setting concerned.
    """
    if not needs.takes_target:
        if forward.routes:
            raise (at / "routes").error("routes need `protocol: http`")
        if (at / "target").node is not None:
            raise (at / "target").error(
                f"a {forward.protocol} forward takes its target from each request; drop the target"
            )
        forward = replace(forward, target=None)  # drop the target that its host names implied
    for file in map(Path, needs.files):
        options = _scalars(at / "options")
        named = (each for each in options if forward.folder / os.path.expanduser(str(each.node)) == file)
        with next(named, at).blamed():
            check_file(file)
    names = {*filter(None, needs.clusters_with(())), *needs.optional_clusters}
    for name in sorted(names, key=str):
        with next((each for each in _scalars(at / "options") if str(each.node) == name), at).blamed():
            if name != ANY_CLUSTER or name not in needs.optional_clusters:
                check_cluster(str(name), config.clusters, config.cluster_secrets)
            elif not (config.clusters or config.cluster_secrets):
                raise ConfigError(
                    "there is no cluster for * to stand for", cure="add clusters or clusterSecrets"
                )
    own_domains: dict[str | None, str] = {
        name: cluster.cluster_domain
        for name, cluster in config.clusters.items()
        if not names.isdisjoint((name, ANY_CLUSTER)) and cluster.cluster_domain != forward.domains[None]
    }
    return replace(forward, domains={**forward.domains, **own_domains})


def check_cluster(name: str, listed: Collection[str], secrets: ClusterSecret | None) -> None:
    """Raise `ConfigError` unless `name` is in `listed`, or could be loaded through `clusterSecrets`.

    For `clusterSecrets`, only the form of the name is checked. The cluster's Secret need not exist yet.
    """
    if name in listed:
        return
    if secrets is None:
        raise ConfigError(
            f"there is no cluster {name!r}", cure=suggestion(name, listed, "add it under clusters")
        )
    try:
        secrets.of(name)
    except NotFound as error:
        raise ConfigError(error.fact, cure="use lower-case letters, digits and -") from None


def _scalars(at: Place) -> Iterator[Place]:
    if isinstance(at.node, dict | list):
        for step in at.node if isinstance(at.node, dict) else range(len(at.node)):
            yield from _scalars(at / step)
    else:
        yield at
