"""Which Secret holds the kubeconfig of a cluster that the config does not list."""

import re
from dataclasses import dataclass, replace

from forward.model.arguments import OBJECT_NAME
from forward.model.errors import ConfigError, NotFound, printable
from forward.model.words import DNS_LABEL

ANY_CLUSTER = "*"
CLUSTER_NAME = "[A-Za-z0-9][-A-Za-z0-9_.]{0,62}"
PLACEHOLDER = "{cluster}"


@dataclass(frozen=True)
class ClusterSecret:
    """A key of a Secret. In the config, `{cluster}` stands for a cluster's name, and `of` fills it in."""

    namespace: str | None = None
    """None for the default cluster's own namespace."""
    name: str = "{cluster}-kubeconfig"
    key: str = "value"

    def __str__(self) -> str:
        return f"the Secret {self.namespace}/{self.name}" if self.namespace else f"the Secret {self.name}"

    @property
    def has_fixed_namespace(self) -> bool:
        return PLACEHOLDER not in (self.namespace or "")

    def check_template(self) -> None:
        if self.has_fixed_namespace and PLACEHOLDER not in self.name:
            raise ConfigError(
                "every cluster would have the same Secret", cure=f"put {PLACEHOLDER} in name or namespace"
            )

    def of(self, cluster: str) -> "ClusterSecret":
        """Return the Secret for one cluster, or raise `NotFound` if no Secret can have such a name.

        The cluster's name is checked because it may come from a client, and it ends up in a URL.
        """
        name = self.name.replace(PLACEHOLDER, cluster)
        namespace = self.namespace and self.namespace.replace(PLACEHOLDER, cluster)
        if not (
            re.fullmatch(CLUSTER_NAME, cluster)
            and OBJECT_NAME.fullmatch(name)
            and (namespace is None or re.fullmatch(DNS_LABEL, namespace))
        ):
            raise NotFound(
                f"there is no cluster {printable(cluster, 100)!r}, and no Secret can be named after it"
            )
        return replace(self, namespace=namespace, name=name)
