"""The number behind a port's name, which kubectl uses as the local port where none is given."""

from typing import cast

import trio

from forward.errors import again, ungrouped
from forward.kube.client import ApiClient
from forward.resolve.mirrors import Mirrors
from forward.resolve.resolver import Resolver
from forward.resolve.rules import declared_endpoints
from forward.target import Target


async def declared_port(api: ApiClient, target: Target) -> int:
    resolver = Resolver(target)
    with ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(resolver.run, Mirrors(api, nursery), declared_endpoints)
            await resolver.changed.wait()
            nursery.cancel_scope.cancel()
    if resolver.problem:
        raise again(resolver.problem)
    return cast(int, resolver.endpoints[0].port)
