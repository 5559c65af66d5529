"""Lookups that are made once, and not kept current."""

from typing import cast

from forward.concurrency.nurseries import open_background
from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.model.errors import copy_error
from forward.model.target import Target
from forward.resolve.mirrors import Mirrors
from forward.resolve.resolver import Resolver
from forward.resolve.rules import Rule, declared_endpoints


async def declared_port(api: ApiClient, target: Target) -> int:
    """The number behind a port's name, which kubectl uses as the local port where none is given."""
    return cast(int, (await look_up(api, target, declared_endpoints))[0].port)


async def look_up(api: ApiClient, target: Target, rule: Rule) -> tuple[Endpoint, ...]:
    """At least one endpoint, or why there is none. The caller bounds the wait."""
    resolver = Resolver(target)
    async with open_background() as nursery:
        nursery.start_soon(resolver.run, Mirrors(api, nursery), rule)
        await resolver.changed.wait()
    if resolver.problem:
        raise copy_error(resolver.problem)
    return resolver.endpoints
