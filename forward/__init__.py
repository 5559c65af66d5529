"""Reach a Kubernetes service when all that you can reach is the apiserver."""

import logging

from forward.cluster import Cluster, LocalPort, connect
from forward.errors import (
    ApiError,
    ConfigError,
    Conflict,
    CredentialsError,
    Cut,
    Forbidden,
    ForwardError,
    Invalid,
    ListenError,
    NoEndpoint,
    NotFound,
    Overloaded,
    Refused,
    Timeout,
    TlsError,
    Unauthorized,
    Unavailable,
    Unsupported,
)
from forward.forwarders.context import Context, Forwarder
from forward.manifests.publish import reconcile_ingress
from forward.net.proxy_env import read_proxy_vars_from_env
from forward.net.pump import pump
from forward.spec import ForwardSpec
from forward.target import Target, Tls

__all__ = [
    "ApiError",
    "Cluster",
    "ConfigError",
    "Conflict",
    "Context",
    "CredentialsError",
    "Cut",
    "Forbidden",
    "ForwardError",
    "ForwardSpec",
    "Forwarder",
    "Invalid",
    "ListenError",
    "LocalPort",
    "NoEndpoint",
    "NotFound",
    "Overloaded",
    "Refused",
    "Target",
    "Timeout",
    "Tls",
    "TlsError",
    "Unauthorized",
    "Unavailable",
    "Unsupported",
    "connect",
    "pump",
    "read_proxy_vars_from_env",
    "reconcile_ingress",
]

# Without a handler, Python would print our warnings in a program that has set up no logging.
logging.getLogger("forward").addHandler(logging.NullHandler())
