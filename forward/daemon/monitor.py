"""Keeps a `Health` for each cluster in use. One that nothing uses may have no credentials at all."""

import trio

from forward.concurrency.nurseries import open_background
from forward.daemon.health import Health
from forward.daemon.state import State
from forward.kube.client import ApiClient
from forward.model.spec import clusters_needed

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
    needed = {name for spec in state.config.forwards for name in clusters_needed(spec)}
    if state.config.ingress:
        needed.add(None)
    # Which clusters a plug-in picks its own targets from shows only once it has.
    may_pick = any(not spec.targets and spec.protocol != "gateway" for spec in state.config.forwards)
    return {
        name: dialers.api
        for name, dialers in state.clusters.all().items()
        if name in needed or (may_pick and (len(dialers) or name in state.health))
    }
