"""A Service that leads to a local port, as the library shows it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from forward.calls.lifetime import Lifetime
from forward.model.errors import ConfigError, ForwardError


class ExposedService:
    """A Service whose connections arrive at a local port."""

    def __init__(self, name: str, namespace: str, port: int, get_error: Callable[[], ForwardError | None]):
        self.name, self.namespace, self.port = name, namespace, port
        self._get_error = get_error

    @property
    def host(self) -> str:
        """The Service's name in the cluster's DNS. A webhook's certificate must be valid for this name."""
        return f"{self.name}.{self.namespace}.svc"

    @property
    def last_error(self) -> ForwardError | None:
        """The error of the latest connection to the Service, or None if that connection has not failed.

        This is the way to learn the cause, since the client in the cluster sees only a reset.
        """
        return self._get_error()

    def __repr__(self) -> str:
        return f"ExposedService(host={self.host!r}, port={self.port})"


@asynccontextmanager
async def expose(
    lifetime: Lifetime, name: str, port: int | None, to: int | tuple[str, int] | None
) -> AsyncIterator[ExposedService]:
    """Expose a local port for the length of the block, which is entered once the Service answers.

    Leaving the block waits until the responses that the local app has finished sending are delivered.
    Cancellation and Ctrl-C skip that wait.
    """
    # Most programs never expose a port, and so need not load the relay's code.
    from forward.expose.exposure import Exposure
    from forward.expose.local import LOCALHOST, local_address, port_number

    if port is None and to is None:
        raise ConfigError("expose needs a port: give port=, to= or both")
    host, local = (
        to if isinstance(to, tuple | list) and len(to) == 2 else (LOCALHOST, port if to is None else to)
    )
    address = local_address(host, local)
    port = address.port if port is None else port_number(port)
    exposure = Exposure(lifetime.api, name, {port: address})
    scope, ended = trio.CancelScope(), trio.Event()

    async def run(task_status: trio.TaskStatus[Exposure]) -> None:
        try:
            with scope:
                await exposure.run(task_status=task_status)
        finally:
            ended.set()

    with lifetime.scope():
        # The exposure runs in the cluster's nursery, so that closing the cluster ends it even if the caller
        # is still inside this block.
        await lifetime.nursery.start(run)
    try:
        try:
            yield ExposedService(name, exposure.namespace, port, lambda: exposure.ports.last_error)
        except (Exception, SystemExit):
            await exposure.ports.stop(0)
            raise
        await exposure.ports.stop(0)
    finally:
        scope.cancel()
        with trio.CancelScope(shield=True):
            await ended.wait()
