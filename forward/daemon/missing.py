"""Says in the log why a target has never had an endpoint. Once it has had one, its resolver speaks."""

import logging

import trio

from forward.daemon.state import State
from forward.engine import Forward
from forward.target import Target

log = logging.getLogger("forward")

LOOK_SECONDS = 1


async def report_missing_targets(state: State) -> None:
    said: dict[Forward, dict[Target, str | None]] = {}  # the last words on each target that is missing
    while True:
        said = {
            forward: said[forward] if forward in said else dict.fromkeys(forward.spec.targets)
            for forward in state.engine.forwards.values()
        }
        for forward, missing in said.items():
            if missing:
                _report(forward, missing)
        with trio.move_on_after(LOOK_SECONDS if any(said.values()) else float("inf")):
            await state.changed.wait()


def _report(forward: Forward, missing: dict[Target, str | None]) -> None:
    name = forward.spec.name
    for target, status in forward.targets().items():
        if target not in missing:
            continue
        if status.endpoints:
            if missing.pop(target):
                count = len(status.endpoints)
                log.info("%s: %s has %d ready endpoint(s)", name, target, count, extra={"forward": name})
        elif status.problem and str(status.problem) != missing[target]:
            missing[target] = str(status.problem)
            log.warning(
                "%s: %s", name, status.problem, extra={"forward": name, "reason": status.problem.reason}
            )
