"""Logs what a forward still lacks: an endpoint, or its host names in /etc/hosts."""

import logging
from pathlib import Path

import trio

from forward.concurrency.threads import in_thread
from forward.daemon.state import State
from forward.engine import Forward
from forward.model.names import host_aliases
from forward.model.target import Target
from forward.system.files import HOSTS

log = logging.getLogger("forward")

LOOK_SECONDS = 1


async def report_missing_hostnames(state: State) -> None:
    while True:
        changed = state.changed
        if aliases := host_aliases(state.config.forwards):
            listed = await in_thread(lambda: read_hosts(HOSTS))
            if missing := [
                name for at, names in aliases.items() for name in names if (at, name) not in listed
            ]:
                more = f" and {len(missing) - 1} more name(s)" if missing[1:] else ""
                log.warning(
                    "%s does not lead here for %s%s; run forward hosts --write or, for a sidecar,"
                    " make a new pod",
                    HOSTS,
                    missing[0],
                    more,
                )
        await changed.wait()


def read_hosts(path: Path) -> set[tuple[str, str]]:
    """Return every (address, name) pair in a hosts file, or an empty set if the file cannot be read."""
    try:
        text = path.read_text(errors="replace").lower()
    except OSError:
        return set()
    lines = (line.partition("#")[0].split() for line in text.splitlines())
    return {(words[0], name) for words in lines for name in words[1:]}


async def report_missing_targets(state: State) -> None:
    """Log why a target has not had an endpoint yet.

    Once a target has had an endpoint, the target's resolver logs any later problem.
    """
    said: dict[Forward, dict[Target, str | None]] = {}  # the last message logged for each missing target
    while True:
        said = {
            forward: said[forward] if forward in said else dict.fromkeys(forward.spec.targets)
            for forward in state.engine.forwards.values()
        }
        for forward, missing in said.items():
            if missing:
                _report(state, forward, missing)
        with trio.move_on_after(LOOK_SECONDS if any(said.values()) else float("inf")):
            await state.changed.wait()


def _report(state: State, forward: Forward, missing: dict[Target, str | None]) -> None:
    name = forward.spec.name
    for target, status in forward.targets().items():
        if target not in missing:
            continue
        if status.endpoints:
            if target in state.checked and missing.pop(target):
                count = len(status.endpoints)
                log.info("%s: %s has %d ready endpoint(s)", name, target, count, extra={"forward": name})
        elif status.problem and str(status.problem) != missing[target]:
            missing[target] = str(status.problem)
            log.warning(
                "%s: %s", name, status.problem, extra={"forward": name, "reason": status.problem.reason}
            )
