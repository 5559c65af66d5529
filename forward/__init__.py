"""Reach a Kubernetes service when all that you can reach is the apiserver.

The names in this module are for trio programs. `forward.sync` offers the same API to blocking programs, and
`forward.aio` to asyncio programs. Each name is imported on first use, which keeps `import forward` quick.
"""

import importlib
import logging
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from forward import aio as aio
    from forward import httpx as httpx
    from forward import sync as sync
    from forward.calls.exchange import StreamResponse as StreamResponse
    from forward.calls.response import Headers as Headers
    from forward.calls.response import Response as Response
    from forward.calls.response import ResponseError as ResponseError
    from forward.cluster import Cluster as Cluster
    from forward.cluster import connect as connect
    from forward.forwarders.context import Context as Context
    from forward.forwarders.context import Forwarder as Forwarder
    from forward.forwarders.needs import Needs as Needs
    from forward.kube.rights import Right as Right
    from forward.kube.watch import Event as Event
    from forward.library.exposed import ExposedService as ExposedService
    from forward.library.local_port import LocalPort as LocalPort
    from forward.library.resource import Resource as Resource
    from forward.manifests.publish import reconcile_ingress as reconcile_ingress
    from forward.model.cuts import Cut as Cut
    from forward.model.errors import ApiError as ApiError
    from forward.model.errors import ConfigError as ConfigError
    from forward.model.errors import Conflict as Conflict
    from forward.model.errors import CredentialsError as CredentialsError
    from forward.model.errors import Forbidden as Forbidden
    from forward.model.errors import ForwardError as ForwardError
    from forward.model.errors import Invalid as Invalid
    from forward.model.errors import ListenError as ListenError
    from forward.model.errors import NoEndpoint as NoEndpoint
    from forward.model.errors import NotAllowed as NotAllowed
    from forward.model.errors import NotFound as NotFound
    from forward.model.errors import Overloaded as Overloaded
    from forward.model.errors import Refused as Refused
    from forward.model.errors import Timeout as Timeout
    from forward.model.errors import TlsError as TlsError
    from forward.model.errors import Unauthorized as Unauthorized
    from forward.model.errors import Unavailable as Unavailable
    from forward.model.errors import Unsupported as Unsupported
    from forward.model.filter import PodPort as PodPort
    from forward.model.spec import ForwardSpec as ForwardSpec
    from forward.model.target import Target as Target
    from forward.model.tls import Tls as Tls
    from forward.net.proxy_env import read_proxy_vars_from_env as read_proxy_vars_from_env
    from forward.net.pump import pump as pump
else:
    _EXPORTS = {
        "cluster": "Cluster connect",
        "model.cuts": "Cut",
        "model.errors": (
            "ApiError ConfigError Conflict CredentialsError Forbidden ForwardError Invalid ListenError"
            " NoEndpoint NotAllowed NotFound Overloaded Refused Timeout TlsError Unauthorized Unavailable"
            " Unsupported"
        ),
        "forwarders.context": "Context Forwarder",
        "forwarders.needs": "Needs",
        "kube.rights": "Right",
        "kube.watch": "Event",
        "calls.exchange": "StreamResponse",
        "library.exposed": "ExposedService",
        "library.local_port": "LocalPort",
        "library.resource": "Resource",
        "calls.response": "Headers Response ResponseError",
        "manifests.publish": "reconcile_ingress",
        "net.proxy_env": "read_proxy_vars_from_env",
        "net.pump": "pump",
        "model.filter": "PodPort",
        "model.spec": "ForwardSpec",
        "model.target": "Target",
        "model.tls": "Tls",
    }
    _HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name in ("aio", "httpx", "sync"):
            return importlib.import_module(f"forward.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'forward' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"forward.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "aio", "sync"})


# Without a handler, Python would print our warnings in a program that has set up no logging.
logging.getLogger("forward").addHandler(logging.NullHandler())
