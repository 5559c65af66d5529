"""Finds *tenants*, which are clusters whose kubeconfig is in a Secret, and follows their credentials."""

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

# How many Secrets may be looked up at once. Each lookup takes one of these slots.
MAX_LOOKUPS = 32
# A failed lookup keeps its slot for this long, and its error is reused for that name meanwhile. So unknown
# names cost the apiserver at most 16 lookups a second, however many clients ask.
MISS_SECONDS = 2
# How many names of existing Secrets are remembered. A remembered name needs no lookup, so a flood of unknown
# names does not delay its clients.
MAX_REMEMBERED = 10_000


@dataclass
class _Lookup:
    done: trio.Event = field(default_factory=trio.Event)
    error: ForwardError | None = None


class Directory:
    """Checks that the cluster which a client names has a Secret, before that cluster is opened."""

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
        """Call `read`, and record the result.

        This runs in a task of its own, so that a client cannot free the lookup's slot early by disconnecting.
        """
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
    """A tenant's credentials, which follow its Secret as long as the Secret names the same apiserver.

    The owner calls `tick` every second, and `close` at the end.
    """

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
        """Whether the Secret is missing or forbidden to us, and any grace period for its return is over."""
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
