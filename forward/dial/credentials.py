"""Keeps the credentials of a backend, a listener or a tenant current, with one load at a time."""

import math
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import trio

from forward.concurrency.threads import SharedJob
from forward.credentials.backend import BackendAccess, BackendLoader
from forward.credentials.cache import RECHECK
from forward.credentials.rotation import GRACE_SECONDS
from forward.kube.secrets import Content, Secret, Secrets
from forward.model.errors import ForwardError, Timeout, as_forward_error, copy_error
from forward.model.target import Target
from forward.model.tls import SECRET_KEYS, Tls

# How long a closing cluster waits for a thread that is loading credentials. The wait is limited because a
# read can block forever, for example on a named pipe.
THREAD_SECONDS = 1

_NO_SECRET: Content = {}


class _Loaded(Protocol):
    @property
    def loss(self) -> ForwardError | None: ...


T = TypeVar("T", bound=_Loaded)


class FollowedCredentials(Generic[T]):
    """Credentials that are loaded on first use, and again when their files or their Secret change.

    The owner calls `tick` every second, and `close` at the end.
    """

    def __init__(
        self,
        owner: object,
        load: Callable[[Content], T],
        secrets: Secrets,
        *,
        secret: str | None,
        namespace: str | None = None,
        keys: tuple[str, ...] = SECRET_KEYS,
        has_files: bool,
    ) -> None:
        """`load` runs in a thread, and is given the content of the Secret that `secret` names."""
        self._owner, self._load, self._secrets = owner, load, secrets
        self._secret_name, self._namespace, self._has_files = secret, namespace, has_files
        self._keys = keys
        self._loading = SharedJob("forward certificates")
        self._secret: Secret | None = None
        self._loaded_from: Content | None = None
        self._result: T | ForwardError | None = None
        self._good_until = self._overdue_at = -math.inf
        self._revoked_at = math.inf
        self._is_closed = False

    @property
    def problem(self) -> ForwardError | None:
        """Why there are no credentials: they failed to load, or their source has been gone for too long.

        None if the credentials are usable, or if the first load has not finished.
        """
        if self._result is None or isinstance(self._result, ForwardError):
            return self._result
        loss = self._result.loss
        return loss if loss and trio.current_time() >= self._revoked_at else None

    @property
    def is_usable(self) -> bool:
        return self._result is not None and self.problem is None

    @property
    def latest(self) -> T | None:
        """The credentials in use now, if there are any."""
        return None if isinstance(self._result, ForwardError) or self.problem else self._result

    async def current(self, timeout: float) -> T:
        """Return the credentials, and wait for a load if necessary.

        Raises `problem` if there is one, or `Timeout` if no credentials are loaded within `timeout` seconds.
        If there is no load to wait for, this is not a trio checkpoint.
        """
        self.prepare()
        if self._result is None or isinstance(self._result, ForwardError):
            with trio.move_on_after(timeout or math.inf):
                if self._secret and self._secret.content is None:
                    await self._secret.settled.wait()
                    self.prepare()
                await self._loading.wait()
        elif self._loading.is_running:
            # The wait is short, so that a hung file system leaves the previous credentials in use.
            with trio.move_on_at(self._overdue_at):
                await self._loading.wait()
        if problem := self.problem:
            raise copy_error(problem)
        if self._result is None or isinstance(self._result, ForwardError):
            raise Timeout(f"the credentials for {self._owner} could not be read within {timeout:g} s")
        return self._result

    def prepare(self) -> None:
        """Begin a load if one is due."""
        if self._is_closed or self._loading.is_running:
            return
        if self._secret_name and self._secret is None:
            self._secret = self._secrets.hold(self._namespace, self._secret_name, self._keys)
        now, content = trio.current_time(), self._secret.content if self._secret else _NO_SECRET
        if content is not None and (now >= self._good_until or content is not self._loaded_from):
            self._loaded_from, self._overdue_at = content, now + RECHECK
            self._loading.start(lambda: self._load(content), self._take)
            self._secrets.nursery.start_soon(self._outlast_thread)

    def tick(self) -> None:
        """Check the files and the Secret, even while no request needs the credentials.

        Credentials are revoked a grace period after their source is seen to be gone, so a late check would
        keep them in use for too long.
        """
        if self._result is not None or self._secret:
            self.prepare()

    def close(self) -> None:
        self._is_closed = True
        if self._secret:
            self._secrets.release(self._secret)
            self._secret = None

    def _take(self, result: T | BaseException) -> None:
        now = trio.current_time()
        self._good_until = now + RECHECK
        if isinstance(result, BaseException):
            self._result = as_forward_error(result)
            return
        self._result = result
        self._revoked_at = min(self._revoked_at, now + GRACE_SECONDS) if result.loss else math.inf
        if not self._has_files:
            self._good_until = math.inf

    async def _outlast_thread(self) -> None:
        with trio.move_on_after(THREAD_SECONDS, shield=True):
            await self._loading.wait()


class BackendCredentials(FollowedCredentials[BackendAccess]):
    def __init__(self, target: Target, secrets: Secrets) -> None:
        tls = target.tls or Tls()
        has_files = any((tls.ca_file, tls.cert_file, tls.key_file, target.token_file))
        load = BackendLoader(target).load
        super().__init__(
            target, load, secrets, secret=tls.secret, namespace=target.namespace, has_files=has_files
        )
