"""What a forwarder declares that it needs, beyond the targets in its forward's spec."""

from collections.abc import Sequence
from dataclasses import dataclass

from forward.kube.rights import EVERYWHERE, Right
from forward.model.arguments import FilePath, check_type
from forward.model.target import Target


@dataclass(frozen=True, kw_only=True)
class Needs:
    clusters: Sequence[str | None] = ()
    """The clusters that the forwarder uses, by their names in the config. None is the default cluster."""
    optional_clusters: Sequence[str] = ()
    """Further clusters that clients may pick. `*` means any but the default one.

    The forward stays ready while one of these is down.
    """
    targets: Sequence[Target] = ()
    """The targets that the forwarder connects to. Their rights and clusters are derived from them."""
    namespaces: Sequence[str] = ()
    """The namespaces for those `targets` that name none. `*` means all. The default is the pod's own."""
    rights: Sequence[Right] = ()
    """Any further rights in the default cluster."""
    files: Sequence[FilePath] = ()
    """The files that it reads. A relative path starts at the config's folder."""
    takes_target: bool = True
    """False if only its clients choose where to go, so that its forward can have no target or routes."""

    def __post_init__(self) -> None:
        for name in ("clusters", "optional_clusters", "targets", "namespaces", "rights", "files"):
            check_type(name, getattr(self, name), list | tuple, "a list")
        for target in self.targets:
            check_type("each of targets", target, Target, "a forward.Target")
        for right in self.rights:
            check_type("each of rights", right, Right, "a forward.Right")
        for namespace in self.namespaces:
            if namespace != EVERYWHERE:
                Target.pod("any", namespace=namespace)  # checks the name

    def clusters_with(self, own_targets: Sequence[Target]) -> set[str | None]:
        """The clusters that a forward requires, given the targets in its spec. A URL needs no cluster."""
        targets = (*own_targets, *self.targets)
        return {*self.clusters, *(target.cluster for target in targets if target.kind != "url")}
