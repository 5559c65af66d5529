"""Keeps a `Health` for each cluster in use. Unused clusters are not probed, as they may lack credentials."""

import trio

from forward.concurrency.nurseries import open_background
from forward.daemon.health import Health
from forward.daemon.state import State
from forward.kube.client import ApiClient

TICK_SECONDS = 1


async def monitor_clusters(state: State) -> None:
    async with open_background() as nursery:
        while True:
            in_use = _in_use(state)
            for name, health in list(state.health.items()):
                if in_use.get(name) is not health.api:
                    state.health.pop(name).close()
            for name, api in in_use.items():
                if name not in state.health:
                    state.health[name] = Health(name, api, nursery)
                state.health[name].tick()
            with trio.move_on_after(TICK_SECONDS):
                await state.changed.wait()


def _in_use(state: State) -> dict[str | None, ApiClient]:
    names: set[str | None] = {None} if state.config.ingress else set()
    for forward in state.engine.forwards.values():
        names |= forward.context.needed_clusters | forward.context.picked_clusters
    clusters = state.engine.clusters.current()
    # Tenants are the clusters that are loaded from `clusterSecrets`. A tenant is closed when unused, so every
    # open tenant is in use. The default cluster is in use too, since it holds their Secrets.
    if state.config.cluster_secrets:
        names |= {None, *clusters.keys() - state.config.clusters.keys()}
    return {name: dialers.api for name, dialers in clusters.items() if name in names}
