"""One Job of a temporary relay, from its creation to its deletion."""

import json
import logging
from collections.abc import Callable
from contextlib import closing, suppress

import trio

from forward.concurrency.nurseries import open_background
from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.kube.queries import Object, Query
from forward.kube.watch import Watch, list_all
from forward.model.errors import ApiError, ForwardError, NotFound, Refused, RelayFailed, Unavailable
from forward.model.spec import Timeouts
from forward.net.stream import Stream
from forward.transports.portforward import PortForward
from forward.transports.relay.temporary import progress
from forward.transports.relay.temporary.manifest import INSTANCE_LABEL, LOADER_PORT, RELAY_PORT, START_SECONDS

log = logging.getLogger("forward")

# The longest that the creation or the deletion of the Job can hold up an exit.
SHIELDED_SECONDS = 10
EVENTS_SECONDS = 0.5
# The pause between tries to reach the loader, which listens only a moment after its container starts.
LOADER_PAUSE = 0.05
# The pause before the second try to reach the loader. It outlasts the first pause of a circuit breaker.
RETRY_SECONDS = 1


class Job:
    """A Kubernetes Job.

    The owner runs `follow`, and must call `delete` after `create`, even if `create` failed.
    """

    def __init__(self, api: ApiClient, namespace: str, name: str) -> None:
        self.namespace, self.name = namespace, name
        self.uid = ""
        self.pod: Object | None = None
        """The Job's pod. None before the pod has been created, and after it has gone."""
        self._api = api
        self._jobs = f"/apis/batch/v1/namespaces/{namespace}/jobs"
        self._may_exist = False
        self._events: list[Object] = []
        self._changed = trio.Event()

    @property
    def is_over(self) -> bool:
        return self.pod is None or progress.has_finished(self.pod)

    @property
    def is_leaving(self) -> bool:
        return self.pod is None or self.is_over or "deletionTimestamp" in self.pod["metadata"]

    async def follow(self) -> None:
        """Keep `pod` current."""
        query = Query(f"/api/v1/namespaces/{self.namespace}/pods", labels=f"{INSTANCE_LABEL}={self.name}")
        with closing(Watch(self._api, query)) as watch:
            while True:
                with suppress(ForwardError):  # while the apiserver is unreachable, `pod` keeps its last value
                    if await watch.changes():
                        self.pod = next(iter(watch.objects.values()), None)
                        self.wake()

    def wake(self) -> None:
        """Have `wait_until` look at its condition again."""
        self._changed.set()
        self._changed = trio.Event()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def create(self, manifest: Object) -> None:
        await trio.lowlevel.checkpoint()
        self._may_exist = True
        # The request is shielded. If it were cancelled, the apiserver could still create the Job after
        # `delete` had run, and the Job would be left behind.
        with trio.CancelScope(shield=True):
            try:
                created = await self._api.call(
                    "POST",
                    self._jobs,
                    {"fieldValidation": "Strict"},
                    body=json.dumps(manifest).encode(),
                    timeout=SHIELDED_SECONDS,
                )
            except ForwardError as error:
                is_refusal = isinstance(error, ApiError) and not error.is_transient
                self._may_exist = not (is_refusal or isinstance(error, Unavailable))
                raise
            self.uid = created["metadata"]["uid"]

    async def start(self, tunnels: PortForward, secret: str, code: bytes) -> Endpoint:
        """Wait for the pod to run, and send it the code.

        Returns the relay's endpoint once the relay listens.
        """
        async with open_background() as nursery:
            nursery.start_soon(self._report_progress)
            nursery.start_soon(self._read_events)
            await self.wait_until(lambda: bool(self.pod and progress.is_running(self.pod)))
            assert self.pod
            metadata = self.pod["metadata"]
            loader = Endpoint("pod", metadata["name"], LOADER_PORT, self.namespace, metadata["uid"])
            while not await self._upload(tunnels, loader, secret, code):  # noqa: ASYNC110
                await trio.sleep(LOADER_PAUSE)
        # From here on the relay ends by itself when its client has gone, so the Job needs no deadline.
        await self._api.call(
            "PATCH",
            f"{self._jobs}/{self.name}",
            body=b'{"spec": {"activeDeadlineSeconds": null}}',
            content_type="application/merge-patch+json",
        )
        return loader._replace(port=RELAY_PORT)

    async def delete(self) -> None:
        """Delete the Job, its pod and any other objects that the Job owns.

        This works in a cancelled scope too. A failure is logged rather than raised.
        """
        if not self._may_exist:
            return
        self._may_exist = False
        failure = "the apiserver did not answer"
        with trio.move_on_after(SHIELDED_SECONDS, shield=True):
            try:
                with suppress(NotFound):
                    await self._api.call(
                        "DELETE", f"{self._jobs}/{self.name}", {"propagationPolicy": "Background"}
                    )
                return
            except ForwardError as error:
                failure = error.fact
        log.warning("job/%s was not deleted, and will remove itself in a few minutes: %s", self.name, failure)

    async def _upload(self, tunnels: PortForward, loader: Endpoint, secret: str, code: bytes) -> bool:
        """Send the secret and the code to the loader. Returns False if the loader is not listening yet."""
        try:
            with closing(await _open_or_retry(tunnels, loader)) as stream:
                # Send the secret in a frame of its own. The container runtime forwards only whole frames, and
                # the loader waits only briefly for the secret.
                await stream.send_all(secret.encode())
                await stream.send_all(code)
                if await stream.receive():
                    return True
            failure: ForwardError = Unavailable("its pod did not take the code")
        except Refused:
            return False
        except ForwardError as error:
            failure = error
        if failure.is_transient:
            # If the pod has failed, this gives `_report_progress` time to raise a clearer error.
            await trio.sleep(3)
        raise failure

    async def _report_progress(self) -> None:
        """Log what the start is waiting for, and raise once it is clear that the pod will not start."""
        started, reported = trio.current_time(), ""
        while True:
            seconds = trio.current_time() - started
            awaited = progress.awaited(self.pod, self._events, seconds)
            if seconds > START_SECONDS:
                raise RelayFailed(f"it has waited {START_SECONDS} s for {awaited}")
            if awaited != reported and seconds > EVENTS_SECONDS:
                log.info("the temporary relay is waiting for %s", reported := awaited)
            with trio.move_on_after(EVENTS_SECONDS):
                await self._changed.wait()

    async def _read_events(self) -> None:
        """Poll the Kubernetes events.

        Only they show that a quota refused the pod, or that the image is being pulled.
        """
        while True:
            await trio.sleep(EVENTS_SECONDS)
            uid = self.pod["metadata"]["uid"] if self.pod else self.uid
            query = Query(f"/api/v1/namespaces/{self.namespace}/events", fields=f"involvedObject.uid={uid}")
            with suppress(ForwardError):
                self._events = (await list_all(self._api, query))[0]
                self.wake()


async def _open_or_retry(tunnels: PortForward, loader: Endpoint) -> Stream:
    """Open a stream, with a second try, so that one lost connection does not waste a pod that has started."""
    try:
        return await tunnels.open(loader, Timeouts())
    except Unavailable:
        await trio.sleep(RETRY_SECONDS)
    return await tunnels.open(loader, Timeouts())
