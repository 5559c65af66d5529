"""Asks the chart's relay whether its rules allow each target, so that a refused one never shows as ready."""

import trio

from forward.concurrency.nurseries import open_background
from forward.daemon.state import State
from forward.engine import Forward
from forward.model.errors import NotAllowed
from forward.model.target import Target

# The pause while a target is being looked up, while it has no endpoint, and while the relay has not said yes.
LOOKUP_PAUSE = 0.05
MISSING_PAUSE = 1
REFUSED_PAUSE = 10


async def check_relay_rules(state: State) -> None:
    while True:
        changed = state.changed
        targets = {target: each for each in state.engine.forwards.values() for target in each.spec.targets}
        state.checked.intersection_update(targets)
        async with open_background() as nursery:
            for target, forward in targets.items():
                nursery.start_soon(_ask_until_allowed, state, forward, target)
            await changed.wait()


async def _ask_until_allowed(state: State, forward: Forward, target: Target) -> None:
    while not forward.ended.is_set():
        dialer = forward.context.dialer(target)
        status = dialer.status(http=forward.spec.protocol == "http")
        if dialer.has_rules and not (status.endpoints or isinstance(status.problem, NotAllowed)):
            await trio.sleep(MISSING_PAUSE if status.problem else LOOKUP_PAUSE)
            continue
        is_allowed = not (dialer.has_rules and status.transport == "relay") or await dialer.check_rules()
        state.checked.add(target)
        if is_allowed:
            return
        await trio.sleep(REFUSED_PAUSE)
