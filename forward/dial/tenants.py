"""Clusters whose kubeconfig is in a Secret: which of them exist, and the credentials of each."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import trio

from forward.credentials.access import Access
from forward.credentials.cache import Credentials
from forward.credentials.rotation import Gone
from forward.credentials.tenant import TenantLoader
from forward.dial.credentials import FollowedCredentials
from forward.kube.client import CALL_SECONDS
from forward.kube.secrets import Secrets
from forward.model.errors import Forbidden, ForwardError, NotFound, Unauthorized, as_forward_error, copy_error
from forward.model.secrets import ClusterSecret
from forward.model.spec import ClusterSpec

# A failed lookup holds its slot for MISS_SECONDS, and its error is reused for that name meanwhile. So unknown
# names cost the apiserver at most 16 lookups a second, however many clients ask.
MAX_LOOKUPS = 32
MISS_SECONDS = 2
# Names that were found before need no lookup, so a flood of unknown ones does not delay them.
MAX_REMEMBERED = 10_000


@dataclass
class _Lookup:
    done: trio.Event = field(default_factory=trio.Event)
    error: ForwardError | None = None


class Directory:
    """Finds out whether a name that a client gave has a Secret, before anything is opened for it."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._found: dict[ClusterSecret, None] = {}  # the oldest first
        self._lookups: dict[ClusterSecret, _Lookup] = {}
        self._places = trio.Semaphore(MAX_LOOKUPS)

    async def confirm(self, secret: ClusterSecret, read: Callable[[], Awaitable[object]]) -> None:
        """Return if the Secret exists, or else raise what `read` raised. The caller bounds the wait."""
        if secret not in self._found and secret not in self._lookups:
            await self._places.acquire()
            if secret in self._found or secret in self._lookups:
                self._places.release()
            else:
                self._lookups[secret] = _Lookup()
                self._nursery.start_soon(self._look_up, secret, read)
        if lookup := self._lookups.get(secret):
            await lookup.done.wait()
            if lookup.error:
                raise copy_error(lookup.error)

    def forget(self, secret: ClusterSecret) -> None:
        self._found.pop(secret, None)

    async def _look_up(self, secret: ClusterSecret, read: Callable[[], Awaitable[object]]) -> None:
        """This runs in a task of its own, so that a client cannot free the slot early by disconnecting."""
        lookup = self._lookups[secret]
        try:
            await read()
        except Exception as error:
            lookup.error = copy_error(as_forward_error(error))
        else:
            self._found[secret] = None
            if len(self._found) > MAX_REMEMBERED:
                self.forget(next(iter(self._found)))
        lookup.done.set()
        if lookup.error:
            await trio.sleep(MISS_SECONDS)
        del self._lookups[secret]
        self._places.release()


class TenantCredentials(Credentials):
    """Follows the Secret, for as long as it leads to one server. Its owner calls `tick` and `close`."""

    def __init__(self, spec: ClusterSpec, secret: ClusterSecret, secrets: Secrets, not_before: float) -> None:
        """Nothing is sent to the tenant until `not_before`, by trio's clock."""
        super().__init__(spec)
        self._tenant = TenantLoader(secret)
        self._followed = FollowedCredentials(
            secret,
            self._tenant.load,
            secrets,
            secret=secret.name,
            namespace=secret.namespace,
            keys=(secret.key,),
            has_files=False,
        )
        self._not_before = not_before
        self._first: Access | None = None

    @property
    def rotations(self) -> int:
        return self._tenant.rotations

    @property
    def is_gone(self) -> bool:
        """Whether there is no Secret to be read, and any grace has run out."""
        return isinstance(self._followed.problem, Gone | NotFound | Forbidden | Unauthorized)

    @property
    def is_outdated(self) -> bool:
        """Whether the cluster must be closed, since its credentials are revoked or name a new server."""
        latest = self._followed.latest
        return self._first is not None and (latest is None or latest.access.server != self._first.server)

    async def current(self) -> Access:
        if trio.current_time() < self._not_before:
            await trio.sleep_until(self._not_before)
        access = (await self._followed.current(CALL_SECONDS)).access
        self._first = self._first or access
        return access

    def tick(self) -> None:
        self._followed.prepare()

    def close(self) -> None:
        self._followed.close()
