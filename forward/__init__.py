"""Reach a Kubernetes service when all that you can reach is the apiserver.

These names are for trio; `forward.sync` and `forward.aio` have the same for blocking and asyncio programs.
Each is imported on first use, so that a program pays only for what it needs.
"""

import importlib
import logging
from typing import TYPE_CHECKING

__all__ = [
    "ApiError",
    "Cluster",
    "ConfigError",
    "Conflict",
    "Context",
    "CredentialsError",
    "Cut",
    "Event",
    "Forbidden",
    "ForwardError",
    "ForwardSpec",
    "Forwarder",
    "Headers",
    "Invalid",
    "ListenError",
    "LocalPort",
    "NoEndpoint",
    "NotFound",
    "Overloaded",
    "Refused",
    "Resource",
    "Response",
    "ResponseError",
    "StreamResponse",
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

if TYPE_CHECKING:
    from forward import aio as aio
    from forward import httpx as httpx
    from forward import sync as sync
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
    from forward.kube.watch import Event
    from forward.library.exchange import StreamResponse
    from forward.library.resource import Resource
    from forward.library.response import Headers, Response, ResponseError
    from forward.manifests.publish import reconcile_ingress
    from forward.net.proxy_env import read_proxy_vars_from_env
    from forward.net.pump import pump
    from forward.spec import ForwardSpec
    from forward.target import Target, Tls
else:
    # The home of each name that is not in `errors`.
    _HOMES = {
        "Cluster": "cluster",
        "Context": "forwarders.context",
        "Event": "kube.watch",
        "ForwardSpec": "spec",
        "Forwarder": "forwarders.context",
        "Headers": "library.response",
        "LocalPort": "cluster",
        "Resource": "library.resource",
        "Response": "library.response",
        "ResponseError": "library.response",
        "StreamResponse": "library.exchange",
        "Target": "target",
        "Tls": "target",
        "connect": "cluster",
        "pump": "net.pump",
        "read_proxy_vars_from_env": "net.proxy_env",
        "reconcile_ingress": "manifests.publish",
    }

    def __getattr__(name: str) -> object:
        if name in ("aio", "httpx", "sync"):
            return importlib.import_module(f"forward.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'forward' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"forward.{_HOMES.get(name, 'errors')}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "aio", "sync"})


# Without a handler, Python would print our warnings in a program that has set up no logging.
logging.getLogger("forward").addHandler(logging.NullHandler())
