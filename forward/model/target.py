"""What to reach: a frozen, checked description with no I/O behind it."""

from __future__ import annotations

import base64
import binascii
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, TypedDict, Unpack, cast, get_args
from urllib.parse import quote, urlsplit

from forward.model.arguments import (
    OBJECT_NAME,
    FilePath,
    Model,
    as_dict,
    check_path,
    check_text,
    check_type,
    short_repr,
)
from forward.model.dns import parse_service_name
from forward.model.errors import ConfigError
from forward.model.plan import TRANSPORTS, has_credentials, plan, transports_reaching, why_unfit
from forward.model.tls import Tls, check_tls
from forward.model.words import DNS_LABEL, suggestion

Scheme = Literal["http", "https"]
Transport = Literal["auto", "portforward", "relay", "proxy", "direct"]
Balance = Literal["auto", "spread", "one"]
Selector = str | Mapping[str, str]

# Each kind's API group and short name. `parse_kind` derives kubectl's spellings from these.
KINDS = {
    "service": ("", "svc"),
    "pod": ("", "po"),
    "node": ("", "no"),
    "replicationcontroller": ("", "rc"),
    "deployment": ("apps", "deploy"),
    "statefulset": ("apps", "sts"),
    "daemonset": ("apps", "ds"),
    "replicaset": ("apps", "rs"),
    "job": ("batch", "job"),
}

_LABEL = re.compile(DNS_LABEL)
_HOST = re.compile(r"[\w.:-]{1,253}", re.ASCII)
_WORD = r"[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:{OBJECT_NAME.pattern}/)?{_WORD}"
_VALUE = rf"(?:{_WORD} *)?"
_SET = rf"(?<= )(?:not)?in *\( *{_VALUE}(?:, *{_VALUE})*\) *"
_TERM = rf" *(?:! *{_KEY} *|{_KEY} *(?:(?:==?|!=|<|>) *{_VALUE}|{_SET})?)"
_SELECTOR = rf"{_TERM}(?:,{_TERM})*"  # compiled on first use, since that is slow


class _Options(TypedDict, total=False):
    namespace: str | None
    all_namespaces: bool
    port: int | str | None
    scheme: Scheme
    transport: Transport
    tls: Tls | None
    token_file: FilePath | None
    balance: Balance
    include_unready: bool


@dataclass(frozen=True)
class Target:
    """A Service, pod, workload, node, host or URL, and a port on it."""

    kind: str
    name: str | None = None
    _: KW_ONLY
    selector: str | None = None
    namespace: str | None = None
    """Default: the kubeconfig context's."""
    port: int | str | None = None
    """A port's number or name. It may be left out if the target has only one port."""
    scheme: Scheme = "http"
    transport: Transport = "auto"
    tls: Tls | None = None
    token_file: FilePath | None = None
    """A file with a bearer token, which is added to HTTP requests that have no `Authorization` header.

    The file is read again when it changes.
    """
    path: str = ""
    """Goes before the path of every HTTP request."""
    cluster: str | None = None
    """A name from a config file's `clusters`."""
    hostname: str | None = None
    """Narrows a Service to the pod of this hostname, as in `db-0.db.data.svc`."""
    balance: Balance | Literal["sticky"] = "auto"
    """How connections are shared among the target's pods.

    `spread` uses all the pods. `one` uses a single pod for as long as that pod is available. `auto` means
    `spread`, unless the Service has a session affinity.
    """
    include_unready: bool = False
    """Whether running pods that are not ready may be used too. Ready pods are still preferred."""
    all_namespaces: bool = False
    """Whether `selector` is looked for in every namespace."""

    __repr__ = short_repr

    def __post_init__(self) -> None:
        check_type("kind", self.kind, str, "text")
        check_text(name=self.name, path=self.path, cluster=self.cluster)
        check_type("include_unready", self.include_unready, bool, "True or False")
        check_type("all_namespaces", self.all_namespaces, bool, "True or False")
        check_tls(self.tls)
        object.__setattr__(self, "token_file", check_path("token_file", self.token_file))
        if self.kind == "url":
            if not _HOST.fullmatch(self.name or ""):
                raise ConfigError(f"{self.name!r} is not a host name")
        elif parse_kind(self.kind) == "host":
            object.__setattr__(self, "kind", "host")
            self._check_host()
        else:
            object.__setattr__(self, "kind", parse_kind(self.kind))
            self._check_identity()
        if self.all_namespaces:
            self._check_all_namespaces()
        if self.port is not None:
            object.__setattr__(self, "port", parse_port(self.port))
        _check_choice("scheme", self.scheme, get_args(Scheme))
        _check_choice("transport", self.transport, ("auto", *TRANSPORTS))
        if self.balance != "sticky":  # "sticky" is internal: only `like_kubectl` sets it
            _check_choice("balance", self.balance, get_args(Balance))
        if self.tls and self.scheme != "https":
            raise ConfigError(
                f"{self} has TLS settings but its scheme is http", cure="set the scheme to https"
            )
        if self.path and not re.fullmatch(r"/[!-~]*", self.path):
            raise ConfigError(f"the path {self.path!r} must start with / and be percent-encoded")
        if self.transport not in ("auto", *(reaching := transports_reaching(self.kind))):
            cure = "use the transport " + " or ".join(reaching)
            raise ConfigError(f"{TRANSPORTS[self.transport].title} cannot reach a {self.kind}", cure=cure)
        if self.kind in ("node", "host") and isinstance(self.port, str):
            raise ConfigError(f"a {self.kind}'s port is a number, not {self.port!r}")
        if has_credentials(self) and (reason := why_unfit(plan(self, http=True).transports[0], self)):
            cure = "; use the transport direct" * (self.kind == "node" and self.transport == "auto")
            raise ConfigError(f"cannot send credentials to {self} this way: {reason}{cure}")
        if self.transport != "auto" and (reason := why_unfit(TRANSPORTS[self.transport], self)):
            cure = "use another transport, or accept any with Tls(verify=False) or --backend-insecure"
            raise ConfigError(f"cannot reach {self} this way: {reason}", cure=cure)

    def _check_host(self) -> None:
        if self.selector is not None or not isinstance(self.name, str):
            raise ConfigError("a host target takes a name or an address, and no label selector")
        if not _HOST.fullmatch(name := self.name.removeprefix("[").removesuffix("]")) or name.count(":") == 1:
            raise ConfigError(
                f"{self.name!r} is not a host name or an address", cure="give the port apart from it"
            )
        object.__setattr__(self, "name", name.lower())

    def _check_all_namespaces(self) -> None:
        if self.kind in ("node", "host", "url"):
            raise ConfigError(f"a {self.kind} is in no namespace, so it cannot be looked for in all of them")
        if self.selector is None:
            raise ConfigError(f"only a label can be looked for in all namespaces, and {self} is a name")
        if self.namespace is not None:
            raise ConfigError("give either a namespace or all namespaces, not both")
        if has_credentials(self):
            raise ConfigError(
                f"cannot send a token or a client certificate to {self} in all namespaces, "
                "since anyone who may label an object in any of them would receive it",
                cure="name the namespace",
            )

    def _check_identity(self) -> None:
        if (self.name is None) == (self.selector is None):
            raise ConfigError(f"a {self.kind} target takes either a name or a label selector")
        if self.selector is not None:
            object.__setattr__(self, "selector", parse_selector(self.selector))
        for what, value, pattern in (
            (f"{self.kind} name", self.name, OBJECT_NAME),
            ("namespace", self.namespace, _LABEL),
            ("hostname", self.hostname, OBJECT_NAME),
        ):
            if value is not None and not (isinstance(value, str) and pattern.fullmatch(value)):
                raise ConfigError(f"{value!r} is not a valid {what}: use lower-case letters, digits and -")

    def __str__(self) -> str:
        if self.kind == "url":
            return f"{self.scheme}://{join_host_port(str(self.name), self.port)}{self.path}"
        whole = f"{self.kind}/{self.name}" if self.name else f"{self.kind} -l {self.selector}"
        return f"member {self.hostname} of {whole}" if self.hostname else whole

    @classmethod
    def service(
        cls, name: str | None = None, *, selector: Selector | None = None, **options: Unpack[_Options]
    ) -> Target:
        """A Service by name, or every Service whose own labels match `selector`."""
        return cls("service", name, selector=_optional_selector(selector), **options)

    @classmethod
    def pod(
        cls, name: str | None = None, *, selector: Selector | None = None, **options: Unpack[_Options]
    ) -> Target:
        """A pod by name, or every ready pod that matches `selector`."""
        return cls("pod", name, selector=_optional_selector(selector), **options)

    @classmethod
    def node(
        cls, name: str | None = None, *, selector: Selector | None = None, **options: Unpack[_Options]
    ) -> Target:
        """A node, by name or by `selector`. Without a port, the target is the node's kubelet."""
        return cls("node", name, selector=_optional_selector(selector), **options)

    @classmethod
    def host(cls, name: str, **options: Unpack[_Options]) -> Target:
        """A name or an address as the cluster sees it, such as a managed database's. It needs the relay."""
        return cls("host", name, **options)

    @classmethod
    def url(cls, url: str, *, tls: Tls | None = None, token_file: FilePath | None = None) -> Target:
        """A server that is reached directly, not through the apiserver."""
        check_type("url", url, str, "text")
        check_text(url=url)
        try:
            parts = urlsplit(url)
            port = parts.port
        except ValueError:
            raise ConfigError("the URL has a malformed host or port") from None
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ConfigError("a target's URL cannot hold a user, a query or a fragment")
        if parts.scheme not in get_args(Scheme) or not parts.hostname:
            raise ConfigError(f"{url!r} is not a URL that starts with http:// or https://")
        if port is None:
            port = 443 if parts.scheme == "https" else 80
        scheme = cast(Scheme, parts.scheme)
        path = encode_path(parts.path)
        return cls("url", parts.hostname, port=port, scheme=scheme, tls=tls, token_file=token_file, path=path)

    @classmethod
    def parse(cls, text: str, *, selector: Selector | None = None, **options: Unpack[_Options]) -> Target:
        """Parse `kind/name`, a cluster DNS name or a pod's name. With `selector`, `text` is just a kind."""
        check_type("text", text, str, "text such as svc/web")
        kind, slash, name = text.partition("/")
        if selector is None and (dns := parse_service_name(text, None)):
            options["namespace"] = dns.namespace
            return cls("service", dns.service, hostname=dns.member, **options)
        if selector is None:
            return cls(kind, name, **options) if slash else cls("pod", text, **options)
        if slash:
            raise ConfigError(f"give a name ({text}) or a label selector ({kind} -l ...), not both")
        return cls(kind, selector=parse_selector(selector), **options)

    @classmethod
    def from_client_config(
        cls, client_config: Mapping[str, Any] | Model, *, transport: Transport = "auto"
    ) -> Target:
        """Read the `clientConfig` of an admission webhook, CRD conversion or Cluster API extension."""
        config = as_dict(client_config)
        check_type("client_config", config, Mapping, "a dict or the official client's model")
        url, service = config.get("url"), as_dict(config.get("service"))
        if bool(url) == bool(service):
            raise ConfigError("a clientConfig takes exactly one of url and service")
        bundle = config.get("caBundle")
        tls = Tls(ca=_decode_bundle(bundle)) if bundle else None
        if not service:
            return cls.url(str(url), tls=tls)
        if not isinstance(service, Mapping) or not service.get("name") or not service.get("namespace"):
            raise ConfigError("a clientConfig's service needs a name and a namespace")
        path = service.get("path") or ""
        check_text(path=path)
        return cls(
            "service",
            service["name"],
            namespace=service["namespace"],
            port=service.get("port") or 443,
            scheme="https",
            transport=transport,
            tls=tls,
            path=encode_path("/" + path.lstrip("/")) if path else "",
        )


def with_transport(target: Target, name: str) -> Target:
    """Return the target with a transport whose name is known only at run time. `Target` checks the name."""
    return replace(target, transport=cast(Transport, name))


def like_kubectl(target: Target) -> Target:
    """Make a target pick its pod as `kubectl port-forward` does, for `forward tcp` and `forward_tcp`.

    For a target given by name, the balance `auto` becomes `sticky`. Connections then go to the pod that
    kubectl would pick, until that pod is gone or refuses them. A Service's session affinity takes precedence.
    """
    if target.balance == "auto" and target.name and target.kind in KINDS:
        return replace(target, balance="sticky")
    return target


def parse_kind(text: str) -> str:
    """Return the kind that `text` spells: `svc`, `Services`, `deployments.v1.apps`..."""
    word, _, qualifier = text.lower().partition(".")
    typed_group = re.sub(r"^v1(?:beta[0-9])?\.", "", qualifier)  # kubectl accepts a group's prefix
    if text.lower() == "host":
        return "host"
    for kind, (group, short) in KINDS.items():
        if word in (kind, f"{kind}s", short) and group.startswith(typed_group):
            return kind
    hint = suggestion(word, KINDS, f"use one of {', '.join(KINDS)}, host")
    raise ConfigError(f"cannot forward to the kind {text!r}", cure=hint)


def parse_port(port: int | str) -> int | str:
    """Return a port as its number, or as its name if it is not one."""
    if isinstance(port, str) and re.fullmatch(r"[0-9]{1,9}", port):
        port = int(port)
    if isinstance(port, str) and _LABEL.fullmatch(port) and not port.isdigit():
        return port
    if type(port) is int and 0 < port < 65536:
        return port
    raise ConfigError(f"{port!r} is not a port: give a number from 1 to 65535, or a port's name")


def parse_selector(selector: Selector) -> str:
    """Return a label selector, given as text or as a map, in kubectl's syntax."""
    check_type("a label selector", selector, str | Mapping, "text or a dict")
    if isinstance(selector, str):
        text = selector.strip()
    else:
        for key, value in selector.items():
            if not re.fullmatch(rf"{_KEY}=(?:{_WORD})?", f"{key}={value}", re.ASCII):
                raise ConfigError(f"{key!r}: {value!r} is not a label")
        text = ",".join(f"{key}={value}" for key, value in selector.items())
    if not re.fullmatch(_SELECTOR, text, re.ASCII):
        raise ConfigError(f"{text!r} is not a label selector", cure="write it like app=web,tier!=cache")
    return text


def join_host_port(host: str, port: int | str | None) -> str:
    host = f"[{host}]" if ":" in host else host
    return host if port is None else f"{host}:{port}"


def _optional_selector(selector: Selector | None) -> str | None:
    return None if selector is None else parse_selector(selector)


def _check_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"the {what} is one of {', '.join(choices)}, not {value!r}")


def encode_path(path: str) -> str:
    """Escape what a URL's path cannot hold, and leave what is escaped already."""
    return quote(path, safe="/%:@!$&'()*+,;=")


def _decode_bundle(bundle: str | bytes) -> str:
    check_type("caBundle", bundle, str | bytes, "PEM, or base64 of PEM")
    try:
        raw = bundle.encode() if isinstance(bundle, str) else bundle
        return (raw if b"-----BEGIN" in raw else base64.b64decode(raw)).decode()
    except (binascii.Error, UnicodeError):
        raise ConfigError("caBundle is neither PEM nor base64 of PEM") from None
