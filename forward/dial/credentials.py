"""Keeps a target's `BackendAccess` current: one load at a time, in a thread, for all who wait."""

import math

import trio

from forward.concurrency.threads import SharedJob
from forward.credentials.backend import GRACE_SECONDS, BackendAccess, BackendLoader
from forward.credentials.cache import RECHECK
from forward.kube.secrets import Content, Secret, Secrets
from forward.model.errors import ForwardError, Timeout, as_forward_error, copy_error
from forward.model.target import Target
from forward.model.tls import Tls

# How long closing a cluster waits for a load's thread. A read may block for good, as on a pipe.
THREAD_SECONDS = 1

_NO_SECRET: Content = {}


class BackendCredentials:
    """Loads nothing before its first use. Its owner calls `tick` every second, and `close`."""

    def __init__(self, target: Target, secrets: Secrets) -> None:
        self._target, self._secrets = target, secrets
        self._tls = tls = target.tls or Tls()
        self._has_files = any((tls.ca_file, tls.cert_file, tls.key_file, target.token_file))
        self._loader = BackendLoader(target)
        self._loading = SharedJob("forward backend credentials")
        self._secret: Secret | None = None
        self._loaded_from: Content | None = None
        self._result: BackendAccess | ForwardError | None = None
        self._good_until = self._overdue_at = -math.inf
        self._revoked_at = math.inf
        self._is_closed = False

    @property
    def problem(self) -> ForwardError | None:
        """Why there are none: they have never loaded, or their source has been gone for too long."""
        if not isinstance(self._result, BackendAccess):
            return self._result
        loss = self._result.loss
        return loss if loss and trio.current_time() >= self._revoked_at else None

    @property
    def is_usable(self) -> bool:
        return self._result is not None and self.problem is None

    async def current(self, timeout: float) -> BackendAccess:
        """Not a checkpoint while the answer is at hand."""
        self.prepare()
        if not isinstance(self._result, BackendAccess):
            with trio.move_on_after(timeout or math.inf):
                if self._secret and self._secret.content is None:
                    await self._secret.settled.wait()
                    self.prepare()
                await self._loading.wait()
        elif self._loading.is_running:
            # A file system that hangs must not stop what the last credentials can still do.
            with trio.move_on_at(self._overdue_at):
                await self._loading.wait()
        if problem := self.problem:
            raise copy_error(problem)
        if not isinstance(self._result, BackendAccess):
            raise Timeout(f"the credentials for {self._target} could not be read within {timeout:g} s")
        return self._result

    def prepare(self) -> None:
        """Begin a load if one is due."""
        if self._is_closed or self._loading.is_running:
            return
        if self._tls.secret and self._secret is None:
            self._secret = self._secrets.hold(self._target.namespace, self._tls.secret)
        now, content = trio.current_time(), self._secret.content if self._secret else _NO_SECRET
        if content is not None and (now >= self._good_until or content is not self._loaded_from):
            self._loaded_from, self._overdue_at = content, now + RECHECK
            self._loading.start(lambda: self._loader.load(content), self._take)
            self._secrets.nursery.start_soon(self._outlast_thread)

    def tick(self) -> None:
        """Looks at the sources even without requests, since the grace runs from when a loss is seen."""
        if self._result is not None or self._secret:
            self.prepare()

    def close(self) -> None:
        self._is_closed = True
        if self._secret:
            self._secrets.release(self._secret)
            self._secret = None

    def _take(self, result: BackendAccess | BaseException) -> None:
        now = trio.current_time()
        self._good_until = now + RECHECK
        if not isinstance(result, BackendAccess):
            self._result = as_forward_error(result)
            return
        self._result = result
        self._revoked_at = min(self._revoked_at, now + GRACE_SECONDS) if result.loss else math.inf
        if not self._has_files:
            self._good_until = math.inf

    async def _outlast_thread(self) -> None:
        with trio.move_on_after(THREAD_SECONDS, shield=True):
            await self._loading.wait()
