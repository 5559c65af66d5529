"""One cheap probe for each cluster, which lets that cluster's watches stay open for minutes.

HTTP/1.1 has no ping, so a quiet watch looks the same as a watch on a dead link or with a revoked token. The
probe has a connection of its own. That connection opens with the watches, so a network fault that breaks them
breaks it too. When a probe fails, or its connection is gone, every watch is reopened.
"""

import math
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING

import trio

from forward.kube.status import MAX_STATUS

if TYPE_CHECKING:
    from forward.kube.client import ApiClient

# The time between probes. Added to ANSWER_SECONDS, it must stay under 15 s, since the docs promise to find a
# dead link within that time.
PROBE_SECONDS = 10
# A probe fails if it has no answer within this time.
ANSWER_SECONDS = 3


class Heartbeat:
    """Probes the apiserver while there are subscribers, and calls each of them when a probe fails."""

    def __init__(self, api: "ApiClient", nursery: trio.Nursery) -> None:
        self._api, self._nursery = api, nursery
        self._subscribers: set[Callable[[], None]] = set()
        self._running = trio.CancelScope()

    def subscribe(self, on_failure: Callable[[], None]) -> None:
        if not self._subscribers:
            self._running = trio.CancelScope()
            self._nursery.start_soon(self._run, self._running)
        self._subscribers.add(on_failure)

    def unsubscribe(self, on_failure: Callable[[], None]) -> None:
        self._subscribers.discard(on_failure)
        if not self._subscribers:
            self._running.cancel()
            self._api.release_reserved()

    async def _run(self, running: trio.CancelScope) -> None:
        with running:
            while True:
                # On whole seconds, the probes of many clusters share one wake-up of the process.
                due = math.floor(trio.current_time()) + PROBE_SECONDS
                # Errors are ignored here, because the watches meet the same errors and report them.
                with suppress(Exception):
                    await self._api.reserve_connection()
                await trio.sleep_until(due)
                if not await self._probe():
                    self._api.drop_idle()
                    for on_failure in self._subscribers:
                        on_failure()

    async def _probe(self) -> bool:
        """Whether the reserved connection still leads to an apiserver that takes our credentials."""
        api, connection = self._api, self._api.reserved
        with suppress(Exception):
            # Outside the timeout, so a slow login does not fail the probe.
            access = api.credentials.recent() or await api.settled_access()
            with trio.move_on_after(ANSWER_SECONDS):
                with closing(await api.send_probe(access)) as response:
                    await response.receive_all(MAX_STATUS)
                is_same_link = connection is not None and api.reserved is connection
                return is_same_link and response.status != 401 and response.status < 500
        return False
