"""Which transports there are, and which of them serve a target.

The dialer, the RBAC rules, `explain`, the flags and the config's checks all use this module, so that they
agree. To add a transport, write a class that fits `transports.interface`, and add a row to `TRANSPORTS`.
"""

from typing import Any, NamedTuple, Protocol

PODS = frozenset({"pod"})

# The label by which a client finds the relay's pods in their namespace.
RELAY_LABEL = ("app.kubernetes.io/name", "forward-relay")
# The name of the container port on which the relay listens.
RELAY_PORT = "relay"


class TransportSpec(NamedTuple):
    """What is known of a transport without loading it. A Service or a workload counts as `pod` here."""

    name: str
    title: str
    """The transport's name in messages for the user."""
    home: str
    """The transport's class, as `module:name`."""
    reaches: frozenset[str]
    automatic: frozenset[str] = frozenset()
    """The kinds of target, among `reaches`, for which `auto` may choose this transport."""
    carries_bytes: bool = True
    """Whether it carries raw bytes. If not, it carries only HTTP/1.1, and we never see the backend's TLS."""
    dials_addresses: bool = False
    """Whether an endpoint may be an address with no pod behind it."""
    is_private: bool = False
    """Whether the traffic is encrypted on every network that it crosses.

    If so, a token may be sent even to a backend that has no TLS.
    """
    needs_relay: bool = False
    """Whether the transport needs a relay. `auto` falls back to it only if the cluster has one configured."""


_PACKAGE = "forward.transports"

# In the order in which `auto` tries them. `auto` uses `direct` only for URLs, since a direct connection into
# the cluster bypasses RBAC and the audit log.
# fmt: off
TRANSPORTS = {spec.name: spec for spec in (
    TransportSpec("portforward", "port-forward", f"{_PACKAGE}.portforward:PortForward", PODS, PODS,
                  is_private=True),
    TransportSpec("relay", "the relay", f"{_PACKAGE}.relay.transport:Relay", PODS | {"host"}, PODS | {"host"},
                  dials_addresses=True, needs_relay=True),
    TransportSpec("proxy", "/proxy", f"{_PACKAGE}.apiproxy:ApiProxy", PODS | {"node"}, PODS | {"node"},
                  carries_bytes=False),
    TransportSpec("direct", "direct", f"{_PACKAGE}.direct:Direct", PODS | {"node", "url"}, frozenset({"url"}),
                  dials_addresses=True),
)}
# fmt: on


class _Target(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def transport(self) -> str: ...
    @property
    def token_file(self) -> object: ...
    @property
    def scheme(self) -> str: ...
    @property
    def tls(self) -> Any: ...


class Plan(NamedTuple):
    transports: tuple[TransportSpec, ...]
    """The first is preferred, and the others are fallbacks."""
    why: str
    """Why the first transport is preferred, or why there is none."""
    passed_over: str | None = None
    """Why a transport was left out because of the target's TLS settings or credentials, or None if none was.
    """


def plan(target: _Target, *, http: bool, relay: bool = False, relay_first: bool = False) -> Plan:
    """Choose the transports for a target's HTTP requests, or for its raw streams if `http` is false.

    `relay` says that an installed relay is configured. `relay_first` says that the client has a temporary
    relay, which `auto` prefers.
    """
    if target.transport == "auto":
        found = [spec for spec in TRANSPORTS.values() if _family(target.kind) in spec.automatic]
        found[1:] = [spec for spec in found[1:] if relay or relay_first or not spec.needs_relay]
        why = _WHY_FIRST[_family(target.kind)]
        if relay_first and _family(target.kind) == "pod" and not why_unfit(TRANSPORTS["relay"], target):
            found.sort(key=lambda spec: not spec.needs_relay)
            why = "a temporary relay was asked for"
    else:
        found, why = [TRANSPORTS[target.transport]], "it was asked for"
    streaming = tuple(spec for spec in found if spec.carries_bytes)
    if not (http or streaming):
        return Plan((), f"{target} is reached by the apiserver's {found[0].title}, which carries only HTTP")
    able = tuple(found) if http else streaming
    fit = tuple(spec for spec in able if not why_unfit(spec, target))
    if 0 < len(fit) < len(able):
        return Plan(fit, why, next(why_unfit(spec, target) for spec in able if spec not in fit))
    return Plan(able, why)


def why_unfit(spec: TransportSpec, target: _Target) -> str | None:
    """Return why a transport cannot honour the target's TLS settings or credentials, or None if it can."""
    if spec.carries_bytes:
        exposes_token = target.token_file and not (spec.is_private or is_verified(target))
        return "a token is sent only over port-forward or verified TLS" if exposes_token else None
    if has_credentials(target):
        return "the apiserver's /proxy would use no client certificate, Secret or token"
    return (
        "the apiserver's /proxy would not verify the backend's certificate" if is_verified(target) else None
    )


def has_credentials(target: _Target) -> bool:
    """Whether the backend is shown a token or a client certificate, which a Secret may hold."""
    tls = target.tls
    return bool(target.token_file or (tls and (tls.cert or tls.cert_file or tls.secret)))


def is_verified(target: _Target) -> bool:
    """Whether the backend's certificate is verified.

    The certificate of a URL or a host is verified by default. A pod's certificate is seldom signed by a
    public CA, so it is verified only if the target has `tls` settings.
    """
    return target.scheme == "https" and bool(
        target.tls.verify if target.tls else target.kind in ("url", "host")
    )


def transports_reaching(kind: str) -> list[str]:
    return [name for name, spec in TRANSPORTS.items() if _family(kind) in spec.reaches]


_WHY_FIRST = {
    "pod": "it is the fastest, and leaves messages intact",
    "node": "port-forward cannot reach a node",
    "url": "the target is a URL",
    "host": "only the relay reaches a host",
}


def _family(kind: str) -> str:
    return kind if kind in _WHY_FIRST else "pod"
