"""Lookups that are made once, and not kept current."""

from typing import cast

import trio

from forward.concurrency.nurseries import open_background
from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.kube.mirrors import Mirrors
from forward.model.errors import NoEndpoint, copy_error
from forward.model.target import Target
from forward.resolve.resolver import Resolver
from forward.resolve.rules import Rule, declared_endpoints


async def declared_port(api: ApiClient, target: Target, pod_timeout: float) -> int:
    """Look up the number of a port that was named or left out, to use as the default local port."""
    return cast(int, (await look_up(api, target, declared_endpoints, pod_timeout))[0].port)


async def look_up(api: ApiClient, target: Target, rule: Rule, pod_timeout: float = 0) -> tuple[Endpoint, ...]:
    """Return at least one endpoint, or raise. The caller limits the wait for the apiserver."""
    resolver = Resolver(target)
    async with open_background() as nursery:
        nursery.start_soon(resolver.run, Mirrors(api, nursery), rule)
        await resolver.changed.wait()
        with trio.move_on_after(pod_timeout):
            while isinstance(resolver.problem, NoEndpoint):
                await resolver.changed.wait()
    if resolver.problem:
        raise copy_error(resolver.problem)
    return resolver.endpoints
