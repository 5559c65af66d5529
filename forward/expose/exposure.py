"""One exposed Service, from the start of its relay to its end."""

from collections.abc import Mapping
from contextlib import closing, suppress

import trio

from forward.concurrency.nurseries import open_background
from forward.expose.local import LocalAddress, LocalPorts
from forward.expose.service import POD_PATCH, RIGHTS, Service
from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.model.errors import Forbidden, ForwardError, RelayFailed
from forward.model.spec import Timeouts
from forward.net.poller import Poller
from forward.system.sockets import HAS_EPOLL
from forward.transports.relay.temporary.job import Job
from forward.transports.relay.temporary.pods import Extras
from forward.transports.relay.transport import Relay

# How long the kubelet may take to report that a pod with a link is ready.
READY_SECONDS = 60
# How long the nodes get after that to route the Service, and the pause between two tries of it.
ROUTING_SECONDS = 3
ROUTING_PAUSE = 0.05


class Exposure:
    """Its owner starts `run` in a nursery. It calls `ports.stop` to end in good order, and then cancels."""

    namespace: str
    ports: LocalPorts
    _job: Job

    def __init__(self, api: ApiClient, name: str, addresses: Mapping[int, LocalAddress]) -> None:
        """`addresses` says where each port of the Service leads."""
        self._api, self._addresses = api, addresses
        self._service = Service(api, name, addresses)

    async def run(self, *, task_status: trio.TaskStatus["Exposure"]) -> None:
        """Counts as started once the Service answers. From then on, a relay that is lost is replaced."""
        self.namespace, service = await self._api.default_namespace(), self._service
        with suppress(Forbidden):  # the relay's start names all the missing rights at once
            await service.free_name(self.namespace)  # so that no pod is started in vain
        relay = None
        try:
            async with open_background() as nursery:
                poller = Poller() if HAS_EPOLL else None
                if poller:
                    nursery.start_soon(poller.run)
                self.ports = LocalPorts(f"service/{service.name}", self._addresses, nursery, poller)
                extras = Extras(
                    service.relay_settings,
                    POD_PATCH,
                    RIGHTS,
                    self._on_job,
                    self._addresses,
                    self.ports.on_open,
                )
                relay = Relay(self._api, nursery, extras)
                nursery.start_soon(self._tick_forever, relay)
                await relay.start()
                await self._wait_until_ready()
                await self._wait_until_routed(relay)
                self.ports.is_open = True
                task_status.started(self)
                await trio.sleep_forever()
        finally:
            if relay:
                relay.close()

    async def _on_job(self, job: Job) -> None:
        self._job = job
        await self._service.create(job)

    async def _tick_forever(self, relay: Relay) -> None:
        while True:
            await trio.sleep(1)
            relay.tick()
            self.ports.tick()

    async def _wait_until_ready(self) -> None:
        job = self._job
        with trio.move_on_after(READY_SECONDS):
            await job.wait_until(lambda: job.is_leaving or _is_ready(job))
        if job.is_leaving or not _is_ready(job):
            raise RelayFailed(f"the pod of the temporary relay, job/{job.name}, has not become ready")

    async def _wait_until_routed(self, relay: Relay) -> None:
        """Have the relay connect to the Service until that works. `ports` refuses these test connections.

        Some networks let no pod reach itself through a Service, so running out of time is no failure.
        """
        address = self._service.address
        service = Endpoint("host", address, next(iter(self._addresses)), address=address)
        with trio.move_on_after(ROUTING_SECONDS):
            while True:
                with suppress(ForwardError), closing(await relay.open(service, Timeouts(0.5))) as stream:
                    with suppress(ForwardError):
                        await stream.receive()
                    if stream.connection.is_open:
                        return
                await trio.sleep(ROUTING_PAUSE)


def _is_ready(job: Job) -> bool:
    conditions = ((job.pod or {}).get("status") or {}).get("conditions") or ()
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
