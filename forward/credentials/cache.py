"""Keeps a cluster's `Access` current: one renewal at a time, in a thread, for all who wait."""

import logging
import math

import trio

from forward.concurrency.threads import start_thread
from forward.credentials.access import Access
from forward.credentials.command import Commands
from forward.credentials.kubeconfig import Kubeconfig
from forward.credentials.loader import Loader
from forward.model.errors import CredentialsError, ForwardError
from forward.model.spec import ClusterSpec

log = logging.getLogger(__name__)

RECHECK = 1.0
"""Seconds between looks at the files, while in use. Also the least time between two renewals for a 401."""
RETRY = 2.0
"""Seconds for which a failure is the answer, so that a broken plugin is not run for every connection."""
RETRY_REFUSED = 10.0
"""Seconds for which the last good credentials stand in for refused ones, before those are tried again."""


class Credentials:
    def __init__(self, spec: ClusterSpec) -> None:
        self.spec = spec
        self._loader = Loader(spec)
        self._result: Access | BaseException | None = None
        self._good_until = -math.inf
        self._rejected = False
        self._next_forced = -math.inf
        self._renewal: _Renewal | None = None
        self._last_good: Access | None = None  # the last that the apiserver took, until it refuses them
        self._refused: Access | None = None
        self._refused_until = -math.inf

    @property
    def rotations(self) -> int:
        """How often the kubeconfig, or a file that it names, has changed. Not a plugin's new token."""
        return self._loader.rotations

    async def current(self) -> Access:
        """Raises `ConfigError` or `CredentialsError`. Not a checkpoint while the answer is at hand."""
        while self._result is None or trio.current_time() >= self._good_until:
            renewal = self._renewal = self._renewal or self._start_renewal()
            await renewal.wait()
            if renewal.counts and self._result is not None:
                break
        if isinstance(self._result, Access):
            is_refused = self._result == self._refused and trio.current_time() < self._refused_until
            return self._last_good if is_refused and self._last_good else self._result
        if isinstance(self._result, ForwardError):
            # A copy each, or the callers' tracebacks would pile up in one.
            raise type(self._result)(str(self._result))
        raise CredentialsError(f"cannot load credentials: {type(self._result).__name__}") from self._result

    def is_on_trial(self, access: Access) -> bool:
        """Whether the apiserver has yet to take `access`, and has taken others that can stand in for it.

        A file that is cut off before or inside its token is still valid, so only the apiserver can tell.
        """
        good = self._last_good
        return good is not None and good is not access and good != access and good.server == access.server

    def accepted(self, access: Access) -> None:
        if access is self._result:  # not a late answer for older ones
            self._last_good, self._refused = access, None

    def rejected(self, access: Access) -> None:
        """After a 401: renew, unless that has happened since `access` was handed out."""
        if access is self._result and self.is_on_trial(access):
            if access != self._refused:
                log.warning("keeping the last good credentials: the apiserver refuses the new ones")
            self._refused, self._refused_until = access, trio.current_time() + RETRY_REFUSED
        elif access == self._last_good:
            self._last_good = None
        if access is self._result:
            self._rejected = True
            self._good_until = min(self._good_until, self._next_forced)

    async def wait_idle(self) -> None:
        """Wait until no renewal's thread runs. One that all have given up on is ending already."""
        if self._renewal:
            await self._renewal.done.wait()

    def _start_renewal(self) -> "_Renewal":
        renewal = _Renewal()
        forced = self._rejected and trio.current_time() >= self._next_forced
        start_thread(
            lambda: self._loader.load(renewal.commands, forced),
            lambda result: self._finish(renewal, result, forced),
            "forward credentials",
        )
        return renewal

    def _finish(self, renewal: "_Renewal", result: Access | BaseException, forced: bool) -> None:
        self._renewal = None
        renewal.counts = isinstance(result, Access) or not renewal.commands.stopped
        renewal.done.set()
        if not renewal.counts:
            return
        now = trio.current_time()
        if forced:
            self._next_forced = now + RECHECK
        if forced or result != self._result:
            self._result, self._rejected = result, False
        self._good_until = now + (RECHECK if isinstance(result, Access) else RETRY)
        if self._rejected:
            self._good_until = min(self._good_until, self._next_forced)


class _Renewal:
    """Outlives any one caller's patience, but not that of them all."""

    def __init__(self) -> None:
        self.commands = Commands()
        self.done = trio.Event()
        self.counts = False
        """Whether it ended by itself, rather than for want of callers."""
        self._waiting = 0

    async def wait(self) -> None:
        self._waiting += 1
        try:
            await self.done.wait()
        finally:
            self._waiting -= 1
            if not self._waiting and not self.done.is_set():
                self.commands.stop()


def context_names(spec: ClusterSpec) -> list[str]:
    """The names of the kubeconfig's contexts, sorted. Blocks, and runs no plugin."""
    return [] if spec.configuration is not None else Kubeconfig(spec).context_names()
