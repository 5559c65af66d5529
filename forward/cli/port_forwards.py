"""Starts the forwards of `forward tcp` and `forward http`, and waits until each has a pod."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import trio

from forward.dial.head_start import HeadStart
from forward.engine import Engine
from forward.model.errors import Timeout
from forward.model.spec import ForwardSpec
from forward.model.target import Target
from forward.resolve.declared import declared_port

log = logging.getLogger("forward")

SHORTEST_WAIT = 1


async def start_forwards(
    head_start: HeadStart,
    template: ForwardSpec,
    pairs: Sequence[tuple[int | None, Target]],
    timeout: float,
    engine: Engine,
) -> list[str]:
    """Start a forward for each pair of a local port and a target, and wait until each target has an endpoint.

    Returns the `Forwarding from ...` lines to print, in kubectl's format.
    """
    dialers = (await engine.clusters.acquire(None)).dialers  # held until the engine closes
    dialers.take_over(head_start)
    await dialers.start()
    specs: list[ForwardSpec] = []
    for local, target in pairs:
        port = await declared_port(dialers.api, target, timeout) if local is None else local
        name = f"{target}:{target.port or port}"
        name += f" #{len(specs) + 1}" * any(spec.name == name for spec in specs)
        specs.append(replace(template, name=name, target=target, listen=replace(template.listen, port=port)))
    await engine.apply(specs)
    # As in kubectl, the timeout limits the wait for a pod to become ready. A tiny timeout such as 1ms must
    # not fail when a pod is ready already, so always allow enough time to look that pod up.
    timeout = timeout and max(timeout, SHORTEST_WAIT)
    lines = []
    for forward, (_, target) in zip(engine.forwards.values(), pairs, strict=True):
        wait_ready = partial(dialers.get(target).wait_ready, timeout, http=template.protocol == "http")
        with trio.move_on_after(2), suppress(Timeout):
            await wait_ready()
        if problem := forward.targets()[target].problem:
            log.info("waiting up to %g s: %s", timeout, problem)
        endpoint = await wait_ready()
        lines += [f"Forwarding from {address} -> {endpoint.port}" for address in forward.listener.addresses]
    _say_if_spreading(engine)
    return lines


def _say_if_spreading(engine: Engine) -> None:
    """Log a note if connections are spread over several pods, since users of kubectl expect a single pod."""
    for forward in engine.forwards.values():
        [(target, status)] = forward.targets().items()
        best = [each for each in status.endpoints if each.readiness == status.endpoints[0].readiness]
        pods = {each.name for each in best if each.kind == "pod" and not each.affinity}
        if target.balance == "auto" and len(pods) > 1:
            log.info("spreading over the %d pods of %s; --balance one keeps to one", len(pods), target)
            return
