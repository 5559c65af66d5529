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
    """Further clusters that clients may pick. `*` means any cluster but the default cluster.

    An outage of an optional cluster does not make the forward fail its readiness check.
    """
    targets: Sequence[Target] = ()
    """The targets that the forwarder connects to.

    The RBAC permissions and clusters they need are inferred.
    """
    namespaces: Sequence[str] = ()
    """The namespaces in which to grant access to any of `targets` that has no namespace of its own.

    `*` means all namespaces. The default is the namespace of the pod that runs the forward.
    """
    rights: Sequence[Right] = ()
    """Any further RBAC permissions that the forwarder needs in the default cluster."""
    files: Sequence[FilePath] = ()
    """The files that the forwarder reads. A relative path starts at the config file's folder."""
    takes_target: bool = True
    """False if clients choose every destination, as with the gateway.

    `target` and `routes` are then refused.
    """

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
