"""What to run: frozen values that the command line, the config file and the library all reduce to."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

from forward.model.dns import CLUSTER_DOMAIN, parse_domain
from forward.model.errors import ConfigError
from forward.model.patch import check_pod_patch
from forward.model.plan import Plan, plan
from forward.model.secrets import ClusterSecret
from forward.model.target import Target, join_host_port
from forward.model.tls import ListenerTls

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

RELAY_IMAGE = "python:3.13-slim"

MEMORY_BUDGET = 16 * 1024 * 1024
"""The default limit on the bytes that are buffered for slow readers, across the whole process."""
SIZE = r"([0-9]{1,12}) ?(?:([kKMG])(i?))?B?"

_QUANTITY = r"(\+?(?:[0-9]+\.?[0-9]*|\.[0-9]+))([eE][-+]?[0-9]{1,2}|[numkMGTPE]|[KMGTPE]i)?"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 0.001, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9}"


@dataclass(frozen=True)
class ClusterSpec:
    """Where a cluster's address and credentials come from. Most fields are kubectl's flags."""

    kubeconfig: str | Mapping[str, Any] | None = field(default=None, repr=False)
    """A path or a parsed file. Default: `$KUBECONFIG`, `~/.kube/config`, then the pod's service account."""
    context: str | None = None
    configuration: object | None = field(default=None, repr=False)
    """The official client's `Configuration` or `ApiClient`, in place of a kubeconfig."""
    trusted: bool = True
    """Whether the kubeconfig may run commands and name local files."""
    namespace: str | None = None
    cluster: str | None = None
    user: str | None = None
    server: str | None = None
    token: str | None = field(default=None, repr=False)
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    certificate_authority: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    as_user: str | None = None
    as_uid: str | None = None
    as_groups: tuple[str, ...] = ()
    as_user_extra: tuple[str, ...] = ()
    """Each as `KEY=VALUE`."""
    relay: str | None = None
    """The namespace in which the cluster's relay runs."""
    temporary_relay: bool = False
    """Whether to start a relay in the default namespace, for as long as the cluster is in use."""
    relay_image: str = RELAY_IMAGE
    relay_pod: Mapping[str, Any] | None = None
    """A strategic merge patch for a temporary relay's pod."""
    cluster_domain: str = CLUSTER_DOMAIN
    """What follows `.svc` in the cluster's DNS names."""
    secret: ClusterSecret | None = None
    """For a cluster from `clusterSecrets`: the Secret, in the default cluster, that holds its kubeconfig."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "cluster_domain", parse_domain(self.cluster_domain))
        if self.relay is not None:
            Target.pod("any", namespace=self.relay)  # checks the name, which goes into a URL
            if self.temporary_relay:
                raise ConfigError("give temporary_relay or relay, not both")
        if self.relay_pod is not None:
            object.__setattr__(self, "relay_pod", check_pod_patch(self.relay_pod))

    def plan(self, target: Target, *, http: bool) -> Plan:
        """The transports that serve a target in this cluster."""
        return plan(target, http=http, relay=bool(self.relay), relay_first=self.temporary_relay)

    def beside(self, default: "ClusterSpec") -> "ClusterSpec":
        """Return this named cluster with the settings that it inherits from the default cluster.

        It inherits the kubeconfig if it has none, and the use of a temporary relay if it names no relay.
        """
        return replace(
            self,
            kubeconfig=self.kubeconfig or default.kubeconfig,
            temporary_relay=default.temporary_relay and not self.relay,
            relay_image=default.relay_image,
            relay_pod=default.relay_pod,
        )


@dataclass(frozen=True)
class Listen:
    """A local address: a TCP port on some hosts, or a Unix socket's path."""

    port: int = 0
    """0 picks a free one."""
    hosts: tuple[str, ...] = ("localhost",)
    """`localhost` binds 127.0.0.1, and ::1 where the machine has it."""
    path: str | None = None

    def __str__(self) -> str:
        if self.path is not None:
            return f"unix:{self.path}"
        return ",".join(join_host_port(host, self.port) for host in self.hosts)

    @classmethod
    def parse(cls, value: int | str) -> "Listen":
        """Read `PORT`, `HOST:PORT` or `unix:PATH`."""
        text = str(value).strip()
        if text.startswith("unix:") and text != "unix:" and "\0" not in text:
            return cls(path=text.removeprefix("unix:"))
        match = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?([0-9]{1,5})", text, re.ASCII)
        if not match or int(match[3]) > 65535:
            raise ConfigError(f"cannot listen on {value!r}: write PORT, HOST:PORT, [IPV6]:PORT or unix:PATH")
        return cls(int(match[3]), (match[1] or match[2] or "localhost",))

    @property
    def is_local(self) -> bool:
        """Whether only this machine can connect."""
        return self.path is not None or all(map(is_loopback, self.hosts))


@dataclass(frozen=True)
class Timeouts:
    """A forward's timeouts, in seconds. 0 means no timeout."""

    connect: float = 30
    """How long connecting may take, including the wait for a ready pod."""
    idle: float = 0
    """How long a connection may go without a byte in either direction."""
    half_close: float = 15
    """How long the pod may be silent once its client has half-closed. The client is then reset."""
    answer: float = 0
    """How long a temporary relay tries to connect to the target's pod, before port-forward is used instead.

    A NetworkPolicy may silently drop the relay's packets. Users do not set this. 0 means no such limit.
    """


@dataclass(frozen=True, kw_only=True)
class Route:
    """Sends the HTTP requests for a host and path to a target of their own."""

    target: Target
    host: str | None = None
    """In lower case, without a port. `*.example.com` matches `a.example.com`, but not `a.b.example.com`."""
    path: str = "/"
    strip_prefix: bool = False
    external_url: str | None = None
    """The public URL at which an Ingress publishes the route. `host` and `path` match this URL."""


@dataclass(frozen=True)
class ForwardSpec:
    """One listener and what to do with its connections."""

    name: str
    _: KW_ONLY
    listen: Listen = Listen()
    tls: ListenerTls | None = None
    protocol: str = "tcp"
    target: Target | None = None
    routes: tuple[Route, ...] = ()
    required: bool = False
    max_connections: int = 1024
    timeouts: Timeouts = Timeouts()
    options: Mapping[str, Any] = field(default_factory=dict)
    """The protocol's own settings."""
    folder: Path = Path()
    """Where relative paths in `options` start."""
    hostnames: tuple[str, ...] = ()
    """Host names that should resolve to the `listen` address, through /etc/hosts or a pod's `hostAliases`."""
    domains: Mapping[str | None, str] = field(default_factory=lambda: {None: CLUSTER_DOMAIN})
    """The DNS domain of each cluster that the forward uses, by cluster name.

    The key None holds the default.
    """

    def domain_of(self, cluster: str | None) -> str:
        return self.domains.get(cluster, self.domains[None])

    @property
    def targets(self) -> tuple[Target, ...]:
        """The forward's own target and those of its routes, once each."""
        targets = [self.target, *(route.target for route in self.routes)]
        return tuple(dict.fromkeys(target for target in targets if target))


@dataclass(frozen=True)
class Shutdown:
    """What happens after SIGTERM.

    New connections are still accepted for `delay` seconds. Open connections then get `drain` seconds to
    finish.
    """

    delay: float = 0
    drain: float = 25


def parse_duration(value: str | float) -> float:
    """Read `30s`, `1m30s`, `250ms` or a bare number of seconds."""
    text = str(value).replace(" ", "").lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    part = rf"({_NUMBER})({'|'.join(_SECONDS)})"
    if not re.fullmatch(rf"(?:{part})+", text):
        raise ConfigError(f"{value!r} is not a duration", cure="write it like 30s, 1m30s or 250ms")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))


def parse_quantity(amount: object) -> float:
    """Read an amount of a resource as Kubernetes does: `50m`, `1.5Gi`, `1e3`."""
    if not (match := re.fullmatch(_QUANTITY, str(amount).strip())):
        raise ConfigError(f"{amount!r} is not an amount of a resource", cure="write it like 50m, 1 or 64Mi")
    number, unit = match[1], match[2] or "e0"
    if unit.endswith("i"):
        return float(number) * (1024 << 10 * "KMGTPE".index(unit[0]))
    # Parse it as one number. Multiplying would round twice, and then 700m would not equal 0.7.
    return float(number + (unit if unit[1:] else f"e{3 * 'num kMGTPE'.index(unit) - 9}"))


def parse_size(value: str | int) -> int:
    """Read a number of bytes, such as `16Mi`, `64MB` or `4096`.

    Unlike `parse_quantity`, this refuses `16m`, which Kubernetes would read as 0.016.
    """
    if not (match := re.fullmatch(SIZE, str(value).strip())):
        raise ConfigError(f"{value!r} is not a size", cure="write it like 16Mi or 1Gi")
    unit = f"{match[2].upper()}i" if match[3] else (match[2] or "").replace("K", "k")
    return int(parse_quantity(match[1] + unit))


def is_loopback(host: str) -> bool:
    return host.lower() in ("localhost", "::1") or bool(re.fullmatch(r"127(\.[0-9]{1,3}){3}", host))
