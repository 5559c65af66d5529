"""Keeps a target's `BackendAccess` current: one load at a time, in a thread, for all who wait."""

import math
from collections.abc import Mapping
from functools import partial

import trio

from forward.concurrency.threads import in_thread
from forward.credentials.backend import BackendAccess, BackendLoader
from forward.credentials.cache import RECHECK
from forward.kube.secrets import Secret, Secrets
from forward.model.errors import ForwardError, Timeout, as_forward_error, copy_error
from forward.model.target import Target
from forward.model.tls import Tls


class BackendCredentials:
    """Loads nothing before its first use. Its owner must `close` it."""

    def __init__(self, target: Target, secrets: Secrets) -> None:
        self._target, self._secrets = target, secrets
        self._tls = tls = target.tls or Tls()
        self._has_files = any((tls.ca_file, tls.cert_file, tls.key_file, target.token_file))
        self._loader = BackendLoader(target)
        self._secret: Secret | None = None
        self._loaded_from: Mapping[str, str] | None = None
        self._result: BackendAccess | ForwardError | None = None
        self._good_until = self._overdue_at = -math.inf
        self._loading: trio.Event | None = None
        self._scope = trio.CancelScope()  # of the latest load
        self._is_closed = False

    @property
    def problem(self) -> ForwardError | None:
        """Why there are none yet."""
        return self._result if isinstance(self._result, ForwardError) else None

    def prepare(self) -> None:
        """Begin to load them unless there are some, so that a `problem` shows, and goes, with no request."""
        if not isinstance(self._result, BackendAccess):
            self._refresh()

    async def current(self, timeout: float) -> BackendAccess:
        """Not a checkpoint while the answer is at hand."""
        if (loading := self._refresh()) is not None:
            # A file system that hangs must not stop what the last credentials can still do.
            has_last = isinstance(self._result, BackendAccess)
            with trio.move_on_at(self._overdue_at) if has_last else trio.move_on_after(timeout):
                await loading.wait()
        if isinstance(self._result, BackendAccess):
            return self._result
        if self._result is None:
            raise Timeout(f"the credentials for {self._target} could not be read within {timeout:g} s")
        raise copy_error(self._result)

    def close(self) -> None:
        self._is_closed = True
        self._scope.cancel()
        if self._secret:
            self._secrets.release(self._secret)
            self._secret = None

    def _refresh(self) -> trio.Event | None:
        """The load to wait for, if one is due."""
        now, secret = trio.current_time(), self._secret
        is_due = now >= self._good_until or (secret and secret.data is not self._loaded_from)
        if is_due and self._loading is None and not self._is_closed:
            self._loading, self._scope, self._overdue_at = trio.Event(), trio.CancelScope(), now + RECHECK
            self._secrets.nursery.start_soon(self._load, self._loading)
        return self._loading

    async def _load(self, done: trio.Event) -> None:
        try:
            with self._scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                self._loaded_from = await self._read_secret()
                load = partial(self._loader.load, self._loaded_from)
                # Reading a file may block for good, as on a pipe that nobody writes to.
                self._result = await in_thread(load, abandon_on_cancel=self._has_files)
        except Exception as error:
            self._result = as_forward_error(error)
        is_final = isinstance(self._result, BackendAccess) and not self._has_files
        self._good_until = math.inf if is_final else trio.current_time() + RECHECK
        self._loading = None
        done.set()

    async def _read_secret(self) -> Mapping[str, str]:
        if not self._tls.secret:
            return {}
        if self._secret is None:
            namespace = self._target.namespace or await self._secrets.api.default_namespace()
            self._secret = self._secrets.hold(namespace, self._tls.secret)
        return await self._secret.read()
