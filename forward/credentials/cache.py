"""Keeps a cluster's `Access` current. A renewal runs in a thread, and all tasks wait for the same one."""

import logging
import math
from collections.abc import Callable
from functools import partial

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
"""The seconds for which loaded credentials are used before their files are checked again.

Renewals that are caused by a 401 are also kept at least this far apart.
"""
IDLE_RECHECK = 60.0
"""Replaces `RECHECK` for the routine requests of an idle cluster, which cost less than reading the files."""
RETRY = 2.0
"""Seconds for which a failure is cached, so that a broken plugin is not run for every connection."""
RETRY_REFUSED = 10.0
"""After the apiserver refuses new credentials, the last good ones are used for this many seconds."""


class Credentials:
    renews_elsewhere = False
    """Whether a parent process may still renew these credentials. If so, a 401 counts as transient."""

    def __init__(self, spec: ClusterSpec) -> None:
        self.spec = spec
        self._loader = Loader(spec)
        self._result: Access | BaseException | None = None
        self._good_until = -math.inf
        self._rejected = False
        self._next_forced = -math.inf
        self._renewal = SharedJob("forward credentials")
        self._renewals = 0  # counts the renewals that were not abandoned
        self._last_good: Access | None = None  # the latest credentials that the apiserver accepted
        self._refused: Access | None = None
        self._refused_until = -math.inf

    @property
    def rotations(self) -> int:
        """How often the kubeconfig or a file that it names has changed.

        A plugin's new token does not count.
        """
        return self._loader.rotations

    @property
    def node(self) -> str | None:
        """The name of the node that this process runs on, or None if that is no known node of this cluster.

        The value is valid only after `current` has returned.
        """
        return self._loader.node

    async def current(self) -> Access:
        """Return the credentials, renewing them first if that is due.

        If no renewal is due, this is not a trio checkpoint. Raises `ConfigError` or `CredentialsError`.
        """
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

    def recent(self) -> Access | None:
        """Return credentials that the apiserver has accepted, if they will do for a routine request."""
        is_recent = trio.current_time() < self._good_until + IDLE_RECHECK and not self._loader.is_login_due
        return self._last_good if is_recent and self._last_good is self._result else None

    def take_over(self, loader: Loader, commands: Commands, result: Callable[[], Access]) -> None:
        """Use a first load that has begun in another thread. `result` blocks until that load has ended.

        Call this only before the first `current`.
        """
        self._loader = loader
        self._renewal.start(result, partial(self._finish, commands, False), on_abandoned=commands.stop)

    def is_on_trial(self, access: Access) -> bool:
        """Whether the apiserver has yet to accept `access`, and earlier credentials exist to fall back on.

        The fallback is needed because a half-written file can end inside its token and still parse. Only the
        apiserver can tell that such a token is bad.
        """
        good = self._last_good
        return good is not None and good is not access and good != access and good.server == access.server

    def accepted(self, access: Access) -> None:
        if access is self._result:  # ignore a late answer to a request with older credentials
            self._last_good, self._refused = access, None

    def rejected(self, access: Access) -> None:
        """Record that the apiserver answered `access` with a 401.

        This causes a renewal, unless `access` has already been replaced.
        """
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
        """Wait until no renewal thread is running.

        The wait is short for a renewal whose callers were all cancelled, because its plugin has been killed.
        """
        await self._renewal.wait()

    def _start_renewal(self) -> None:
        """Start a renewal. Its plugin is killed only if every task that waits for it is cancelled."""
        commands = Commands()
        forced = self._rejected and trio.current_time() >= self._next_forced
        self._renewal.start(
            lambda: self._loader.load(commands, forced),
            partial(self._finish, commands, forced),
            on_abandoned=commands.stop,
        )

    def _finish(self, commands: Commands, forced: bool, result: Access | BaseException) -> None:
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
