"""Tracks the waits and streams of one `connect()` block, so that they all end with it."""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import Protocol
from weakref import WeakSet

import trio

from forward.concurrency.nurseries import open_background
from forward.concurrency.threads import is_exiting
from forward.dial.dialer import Dialer
from forward.dial.dialers import Dialers
from forward.kube.discovery import Discovery
from forward.model.errors import ConfigError, ForwardError, Timeout
from forward.model.target import Target
from forward.net.stream import Stream

DEFAULT_TIMEOUT = 30.0


class Abortable(Protocol):
    def abort(self) -> None: ...


class Lifetime:
    def __init__(self, dialers: Dialers, nursery: trio.Nursery, is_only_cluster: bool) -> None:
        self.api = dialers.api
        self.discovery = Discovery(dialers.api)
        self.nursery = nursery
        """The nursery in which request bodies are uploaded."""
        self._dialers, self._is_only_cluster = dialers, is_only_cluster
        self._waits: set[trio.CancelScope] = set()
        self._owned: WeakSet[Abortable] = WeakSet()
        self._closed = False

    def dialer(self, target: Target) -> Dialer:
        if self._is_only_cluster and target.cluster is not None:
            raise ConfigError(
                f"{target} names the cluster {target.cluster!r}, but only a config file has named clusters",
                cure="leave `cluster` out, and choose the cluster with connect(context=...)",
            )
        return self._dialers.get(target)

    def own(self, thing: Abortable) -> None:
        """Abort `thing` when the `connect()` block ends. Only a weak reference to it is kept."""
        self._owned.add(thing)

    @contextmanager
    def scope(self) -> Iterator[trio.CancelScope]:
        """Open a cancel scope that is cancelled when the `connect()` block ends.

        Every operation that a caller awaits must run in such a scope, or a task that outlives the block could
        wait forever. Raises `ConfigError` if the block has ended, or ends during the wait.
        """
        if self._closed:
            raise ended()
        with trio.CancelScope() as scope:
            self._waits.add(scope)
            try:
                yield scope
            finally:
                self._waits.remove(scope)
        if scope.cancelled_caught and self._closed:
            raise ended()

    @contextmanager
    def within(self, timeout: float | None, what: str) -> Iterator[None]:
        """Like `scope`, but raises `Timeout` after `timeout` seconds. `what` begins the error's message."""
        with self.scope() as scope:
            scope.deadline = trio.current_time() + seconds(timeout)
            yield
        if scope.cancelled_caught:
            raise Timeout(f"{what} within {timeout:g} s")

    async def deliver(self) -> None:
        """Wait until the bytes sent on the open streams have reached their pods.

        The kernel goes on sending a socket's data after its process exits. Our streams' buffers would be lost
        at exit, so we must wait for them.
        """

        async def deliver(stream: Stream) -> None:
            # Another thread of the program may still be using the stream.
            with suppress(ForwardError, trio.BusyResourceError, trio.ClosedResourceError):
                await stream.deliver()

        async with trio.open_nursery() as nursery:
            for thing in self._owned:
                if isinstance(thing, Stream) and not thing.closed:
                    nursery.start_soon(deliver, thing)

    def close(self) -> None:
        self._closed = True
        for scope in self._waits:
            scope.cancel()
        for thing in list(self._owned):
            thing.abort()


@asynccontextmanager
async def open_lifetime(dialers: Dialers, *, is_only_cluster: bool = False) -> AsyncIterator[Lifetime]:
    """Open a `Lifetime`, and close it when the block ends.

    With `is_only_cluster`, a target that names a cluster is refused. The library sets this, because it
    connects to a single cluster.
    """
    async with open_background() as nursery:
        with closing(Lifetime(dialers, nursery, is_only_cluster)) as lifetime:
            yield lifetime
            if is_exiting():
                await lifetime.deliver()


def ended() -> ConfigError:
    return ConfigError("the cluster was used after its `connect()` block ended")


def check_target(target: object) -> None:
    if not isinstance(target, Target):
        raise ConfigError(
            f"the target is a {type(target).__name__}", cure="make one with forward.Target.parse"
        )


def seconds(timeout: float | None, name: str = "timeout") -> float:
    if timeout is None:
        return math.inf
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise ConfigError(f"a {name} is a number of seconds above 0, or None for no limit, not {timeout!r}")
    return timeout
