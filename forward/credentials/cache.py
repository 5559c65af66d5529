"""Keeps a cluster's `Access` current: one renewal at a time, in a thread, for all who wait."""

import logging
import math

import trio

from forward.concurrency.threads import SharedJob
from forward.credentials.access import Access
from forward.credentials.command import Commands
from forward.credentials.kubeconfig import Kubeconfig
from forward.credentials.loader import Loader
from forward.model.errors import CredentialsError, ForwardError, copy_error
from forward.model.spec import ClusterSpec

log = logging.getLogger(__name__)

RECHECK = 1.0
"""Seconds between looks at the files, while in use. Also the least time between two renewals for a 401."""
RETRY = 2.0
"""Seconds for which a failure is the answer, so that a broken plugin is not run for every connection."""
RETRY_REFUSED = 10.0
"""Seconds for which the last good credentials stand in for refused ones, before those are tried again."""


class Credentials:
    renews_elsewhere = False
    """Whether another process may yet replace them after a 401, so that it is worth trying again."""

    def __init__(self, spec: ClusterSpec) -> None:
        self.spec = spec
        self._loader = Loader(spec)
        self._result: Access | BaseException | None = None
        self._good_until = -math.inf
        self._rejected = False
        self._next_forced = -math.inf
        self._renewal = SharedJob("forward credentials")
        self._renewals = 0  # those that ran to their end
        self._last_good: Access | None = None  # the last that the apiserver took, until it refuses them
        self._refused: Access | None = None
        self._refused_until = -math.inf

    @property
    def rotations(self) -> int:
        """How often the kubeconfig, or a file that it names, has changed. Not a plugin's new token."""
        return self._loader.rotations

    @property
    def node(self) -> str | None:
        """The node of this cluster that the process runs on, if any. Known once `current` has returned."""
        return self._loader.node

    async def current(self) -> Access:
        """Raises `ConfigError` or `CredentialsError`. Not a checkpoint while the answer is at hand."""
        while self._result is None or trio.current_time() >= self._good_until:
            if not self._renewal.is_running:
                self._start_renewal()
            before = self._renewals
            await self._renewal.wait()
            if self._renewals > before:
                break
        if isinstance(self._result, Access):
            is_refused = self._result == self._refused and trio.current_time() < self._refused_until
            return self._last_good if is_refused and self._last_good else self._result
        if isinstance(self._result, ForwardError):
            raise copy_error(self._result)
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
        await self._renewal.wait()

    def _start_renewal(self) -> None:
        """Its plugin is stopped only when every task that waits for it has been cancelled."""
        commands = Commands()
        forced = self._rejected and trio.current_time() >= self._next_forced
        self._renewal.start(
            lambda: self._loader.load(commands, forced),
            lambda result: self._finish(result, commands, forced),
            on_abandoned=commands.stop,
        )

    def _finish(self, result: Access | BaseException, commands: Commands, forced: bool) -> None:
        if commands.stopped and not isinstance(result, Access):
            return  # it failed because we stopped its plugin
        self._renewals += 1
        now = trio.current_time()
        if forced:
            self._next_forced = now + RECHECK
        if forced or result != self._result:
            self._result, self._rejected = result, False
        self._good_until = now + (RECHECK if isinstance(result, Access) else RETRY)
        if self._rejected:
            self._good_until = min(self._good_until, self._next_forced)


def context_names(spec: ClusterSpec) -> list[str]:
    """The names of the kubeconfig's contexts, sorted. Blocks, and runs no plugin."""
    return [] if spec.configuration is not None else Kubeconfig(spec).context_names()
