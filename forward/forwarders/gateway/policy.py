"""Which targets a gateway's clients may reach."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from forward.forwarders.gateway.ports import PortRules, usual_port
from forward.forwarders.http.failures import Rejection
from forward.forwarders.needs import Needs
from forward.kube.rights import EVERYWHERE, Right
from forward.model.errors import ConfigError, printable
from forward.model.filter import Filter, with_filter
from forward.model.plan import TRANSPORTS, transports_reaching
from forward.model.secrets import ANY_CLUSTER, CLUSTER_NAME
from forward.model.target import Target, Transport
from forward.transports.apiproxy import ApiProxy, confine

# The paths that a sidecar's admin server answers only for clients in its own pod.
_ADMIN_PATHS = (b"/quit", b"/status")


def gateway_transports() -> list[str]:
    """The transports that a gateway may use.

    `direct` is left out, since it bypasses RBAC and the audit log.
    """
    return ["auto", *(name for name, spec in TRANSPORTS.items() if "pod" in spec.automatic)]


@dataclass(frozen=True)
class Policy:
    namespaces: tuple[str, ...] = ()
    """The namespaces that clients may reach. Empty means all."""
    clusters: tuple[str, ...] = ()
    """The clusters that `X-Cluster-ID` may name. `*` means any."""
    default_cluster: bool = True
    """Whether a request without `X-Cluster-ID` goes to the default cluster."""
    nodes: bool = False
    transport: Transport = "auto"

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Policy":
        namespaces = _names(options, "allowNamespaces")
        if options["allowNamespaces"] is not None and not namespaces:
            raise ConfigError(
                "the option allowNamespaces is empty",
                cure="name some, or leave it out to allow all",
                key="options.allowNamespaces",
            )
        for namespace in namespaces:
            Target("service", "any", namespace=namespace)  # checks the name
        if (transport := str(options["transport"] or "auto").lower()) not in (known := gateway_transports()):
            raise ConfigError(
                f"a gateway's transport is one of {', '.join(known)}, not {options['transport']!r}",
                key="options.transport",
            )
        if options["allowClusters"] is None and not options["allowDefaultCluster"]:
            raise ConfigError(
                "with allowDefaultCluster off it would reach no cluster",
                cure="set allowClusters",
                key="options.allowDefaultCluster",
            )
        clusters = _names(options, "allowClusters")
        if ANY_CLUSTER in clusters and not namespaces:
            raise ConfigError(
                'with "*" in allowClusters, a client would reach every namespace of every cluster;'
                " set allowNamespaces",
                key="options.allowClusters",
            )
        return cls(
            namespaces,
            clusters,
            options["allowDefaultCluster"],
            options["allowNodes"],
            cast(Transport, transport),
        )

    def needs(self) -> Needs:
        """The clusters and RBAC permissions that are needed to reach every target that the policy allows."""
        if not self.default_cluster:
            return Needs(optional_clusters=self.clusters)
        namespaces = self.namespaces or (EVERYWHERE,)
        rights = [Right("", "services", ("list", "watch"), None, each) for each in namespaces]
        if self.nodes:
            # Through a Service's /proxy, the apiserver picks the pod, and may pick one on its node's network.
            # So we ask for that permission only if clients may reach nodes anyway.
            if self.transport in ("auto", "proxy"):
                [right] = ApiProxy.rights(Target.service(selector="any"), None)
                rights += [replace(right, namespace=each) for each in namespaces]
            rights += ApiProxy.rights(Target.node(selector="any"), None)
        any_pod = Target("pod", selector="any", transport=self.transport)
        return Needs(optional_clusters=self.clusters, targets=[any_pod], namespaces=namespaces, rights=rights)

    def admit(self, target: Target, cluster: str | None = None, *, path: bytes | None = None) -> Target:
        """Check `target` against the policy, and return it with the cluster, transport and port rules set.

        Raises `Rejection` if it is not allowed. `path` is the HTTP request's path, or None for a raw stream.
        """
        if cluster is None and not self.default_cluster:
            raise Rejection(
                "name a cluster in the header X-Cluster-ID;"
                " without allowDefaultCluster, the gateway serves no request that names none"
            )
        if cluster is not None:
            self._check_cluster(cluster)
        if target.kind == "node":
            if not self.nodes:
                raise _refusal("nodes", "--allow-nodes or allowNodes")
            if self.transport not in ("auto", *transports_reaching("node")):
                title = TRANSPORTS[self.transport].title
                raise Rejection(
                    f"{title} cannot reach a node", 403, cure="give the gateway the transport auto"
                )
            return replace(target, cluster=cluster, transport=self.transport)
        if self.namespaces and target.namespace not in self.namespaces:
            raise _refusal(f"the namespace {target.namespace}", "--allow-namespace or allowNamespaces")
        # The apiserver's /proxy decodes and normalizes a path, so we compare the normalized form. Otherwise a
        # client could reach /quit by asking for /x/../quit.
        is_harmless = path is not None and confine(path).partition(b"?")[0] not in _ADMIN_PATHS
        # If nodes are allowed, /proxy may be used without reading the pod first. A hostNetwork pod is then
        # allowed anyway, and /proxy connects to the pod's IP address, so it cannot reach ports on loopback.
        rules = Filter(PortRules(self.nodes, is_harmless), usual_port, needs_pods=not self.nodes)
        return with_filter(target, rules, cluster=cluster, transport=self.transport)

    def _check_cluster(self, name: str) -> None:
        if name in self.clusters and name != ANY_CLUSTER:
            return
        if ANY_CLUSTER not in self.clusters:
            raise _refusal(f"the cluster {printable(name, 100)!r}", "--allow-context or allowClusters")
        if not re.fullmatch(CLUSTER_NAME, name):
            raise Rejection(f"X-Cluster-ID takes a cluster's name, not {printable(name, 100)!r}")


def _names(options: Mapping[str, Any], key: str) -> tuple[str, ...]:
    names = [] if options[key] is None else options[key]
    if not isinstance(names, list | tuple) or not all(isinstance(name, str | int) for name in names):
        raise ConfigError(
            f"the option {key} is a list of names, like [a, b], not {names!r}", key=f"options.{key}"
        )
    return tuple(map(str, names))


def _refusal(what: str, setting: str) -> Rejection:
    return Rejection(f"the gateway may not reach {what}", 403, cure=f"{setting} allows that")
