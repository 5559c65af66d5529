"""A local port that leads to a target, and how this process serves one."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from forward.calls.lifetime import Lifetime
from forward.concurrency.threads import is_exiting
from forward.engine import Engine
from forward.model.cuts import Cut
from forward.model.errors import ForwardError
from forward.model.spec import ForwardSpec, Shutdown
from forward.model.target import join_host_port


@dataclass(frozen=True)
class LocalPort:
    """Where a forward listens."""

    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://{join_host_port(self.host, self.port)}"

    @property
    def last_error(self) -> ForwardError | None:
        """The error of the latest connection to this port, or None if that connection has not failed.

        This is the way to learn the cause, since a TCP client sees only a reset.
        """
        return None


class ServedPort(LocalPort):
    """A `LocalPort` that can report its `last_error`. A pickled copy holds only the host and port."""

    def __init__(self, host: str, port: int, get_error: Callable[[], ForwardError | None]) -> None:
        LocalPort.__init__(self, host, port)
        self._get_error = get_error

    @property
    def last_error(self) -> ForwardError | None:
        return self._get_error()

    def __repr__(self) -> str:
        return repr(LocalPort(self.host, self.port))

    def __reduce__(self) -> tuple[type[LocalPort], tuple[str, int]]:
        return LocalPort, (self.host, self.port)


@asynccontextmanager
async def serve_here(
    engine: Engine, lifetime: Lifetime, spec: ForwardSpec, is_exit: Callable[[], bool] = is_exiting
) -> AsyncIterator[LocalPort]:
    """Serve a forward in this process for the length of the block, which is entered once the port works.

    Leaving the block waits until finished uploads are delivered, and raises `Cut` if an upload was lost.
    Cancellation and Ctrl-C skip that wait.
    """
    assert spec.target
    with lifetime.scope():
        lifetime.dialer(spec.target)  # refuses a wrong target before a port is bound
        forward = await engine.add(spec)

    async def deliver() -> None:
        # At exit, also deliver what still-connected TCP clients have sent, since a program need not close its
        # socket first. HTTP needs no such care, because its clients wait for their answers.
        engine.remove(spec.name, Shutdown.drain).cut_connected(flush=is_exit() and spec.protocol == "tcp")
        await forward.ended.wait()

    try:
        with lifetime.scope():
            await lifetime.dialer(spec.target).wait_ready(spec.timeouts.connect, http=spec.protocol == "http")
        listener, stats = forward.listener, forward.stats
        try:
            yield ServedPort(listener.hosts[0], listener.port, lambda: stats.latest_connection_error)
        except (Exception, SystemExit):
            await deliver()
            raise
        await deliver()
        if forward.has_lost_upload:
            raise Cut(
                f"what a client had sent to {spec.target} did not all arrive: {stats.latest_connection_error}"
            )
    finally:
        if spec.name in engine.forwards:
            engine.remove(spec.name, 0)
        forward.stop(0)
