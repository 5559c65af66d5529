"""What a config file holds besides its forwards."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from forward.model.dns import CLUSTER_DOMAIN
from forward.model.errors import NeedsRelay
from forward.model.plan import plan
from forward.model.secrets import ClusterSecret
from forward.model.spec import MEMORY_BUDGET, ClusterSpec, ForwardSpec, Listen, Shutdown


@dataclass(frozen=True, kw_only=True)
class IngressSpec:
    """The Ingress that publishes the routes that have an external URL."""

    name: str
    service: str
    namespace: str | None = None
    class_name: str | None = None
    secret_name: str | None = None
    annotations: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A whole config file."""

    forwards: tuple[ForwardSpec, ...] = ()
    clusters: Mapping[str, ClusterSpec] = field(default_factory=dict)
    cluster_secrets: ClusterSecret | None = None
    """Where to find the clusters that `clusters` does not list. Those are called tenants."""
    admin: Listen | None = None
    shutdown: Shutdown = field(default_factory=Shutdown)
    ingress: IngressSpec | None = None
    memory_budget: int = MEMORY_BUDGET
    relay: str | None = None
    """The namespace in which the default cluster's relay runs."""
    cluster_domain: str = CLUSTER_DOMAIN
    """The DNS domain of the default cluster, and of every other cluster that does not set its own."""

    def with_relay(self, flag: str | None, *, temporary: bool = False) -> "Config":
        """Return the config with `relay` overridden by `flag`, the value of `--relay`.

        Raises `NeedsRelay` if a target needs a relay and its cluster has none. With `temporary`, every
        cluster in the config that names no relay counts as having a temporary relay.
        """
        relays = {None: flag or self.relay} | {name: each.relay for name, each in self.clusters.items()}
        for forward in self.forwards:
            for target in forward.targets:
                has_relay = relays.get(target.cluster) or (temporary and target.cluster in relays)
                if plan(target, http=True).transports[0].needs_relay and not has_relay:
                    where = f" for the cluster {target.cluster}" if target.cluster else ""
                    raise NeedsRelay(f"the forward {forward.name} needs a relay, and none is named{where}")
        return replace(self, relay=None if temporary else relays[None])
