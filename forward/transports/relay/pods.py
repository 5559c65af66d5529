"""Watches the relay's pods in one namespace, and checks whether a destination's pod still exists."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing

import trio

from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.kube.mirrors import Mirrors, MirrorView
from forward.kube.queries import Object, Query, slices_query
from forward.kube.watch import Watch, list_all
from forward.model.errors import Forbidden, ForwardError, NeedsRelay, NotFound, Unavailable, copy_error
from forward.model.plan import RELAY_LABEL, RELAY_PORT


class RelayPods(ABC):
    """The pods with which a client may begin a session."""

    is_temporary = False
    is_awaited = False
    """Set while a caller waits for the relay to start.

    That caller reports any `problem`, so it is not logged.
    """
    secret = ""
    """The secret that a client must present to these pods, if any."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.ready: list[Endpoint] = []
        self.running: set[str] = set()
        """The UIDs of the running pods.

        This includes pods that are draining, or that a restarted kubelet has marked unready.
        """
        self.problem: ForwardError | None = None
        """Why no pod is ready. None if a pod is ready, or if the first lookup has not finished."""
        self._on_change = on_change

    @abstractmethod
    def watch(self, nursery: trio.Nursery) -> None:
        """Keep the attributes up to date for as long as `nursery` lasts."""

    def on_session_end(self, pod: Endpoint) -> None:  # noqa: B027
        """Called when a session that had begun with that pod is over."""


class InstalledPods(RelayPods):
    """The pods of a relay that was installed with the chart."""

    def __init__(self, api: ApiClient, namespace: str | None, on_change: Callable[[], None]) -> None:
        super().__init__(on_change)
        if namespace is None:
            self.problem = NeedsRelay("the target is reached by the relay, and none is named")
        self._api, self._namespace = api, namespace or ""
        self._has_had_pods = False

    def watch(self, nursery: trio.Nursery) -> None:
        def refresh() -> None:
            try:
                self._take(view.objects(query))
            except ForwardError as error:
                self.problem = with_cure(error)
            self._on_change()

        if self._namespace:
            query = Query(f"/api/v1/namespaces/{self._namespace}/pods", labels="=".join(RELAY_LABEL))
            view = MirrorView(Mirrors(self._api, nursery), refresh)
            view.expect(query)

    def _take(self, pods: list[Object]) -> None:
        self._has_had_pods |= bool(pods)
        running = list(filter(_is_running, pods))
        self.running = {pod["metadata"]["uid"] for pod in running}
        self.ready = [
            Endpoint(
                "pod", pod["metadata"]["name"], port["containerPort"], self._namespace, pod["metadata"]["uid"]
            )
            for pod in running
            if pod["status"]["ready"] and not pod["metadata"].get("deletionTimestamp")
            for port in pod["spec"]["ports"]
            if port.get("name") == RELAY_PORT
        ]
        if self.ready:
            self.problem = None
        elif self._has_had_pods:
            self.problem = Unavailable(f"no relay pod in namespace {self._namespace} is ready")
        else:
            self.problem = NotFound(
                f"no relay runs in namespace {self._namespace}",
                cure="use --temporary-relay, or install the chart forward-relay there",
            )


async def still_exists(api: ApiClient, pod: Endpoint) -> bool:
    """Whether the pod with this UID still exists and has not finished, and so still owns its IP address.

    This asks the apiserver, since a watch may be behind.
    """
    try:
        with closing(Watch(api, Query(f"/api/v1/namespaces/{pod.namespace}/pods", pod.name))) as watch:
            found = [event.object for event in await watch.changes()]
    except Forbidden:
        if not pod.service:
            raise
        query = slices_query(pod.namespace, [pod.service.partition(".")[0]])
        entries = [entry for each in (await list_all(api, query))[0] for entry in each.get("endpoints") or ()]
        return any((entry.get("targetRef") or {}).get("uid") == pod.uid for entry in entries)
    return any(each["metadata"]["uid"] == pod.uid and _is_running(each) for each in found)


def with_cure(error: ForwardError) -> ForwardError:
    cure = "add that user to the `users` of the relay's chart" if isinstance(error, Forbidden) else None
    return copy_error(error, cure=cure)


def _is_running(pod: Object) -> bool:
    return (pod.get("status") or {}).get("phase") not in ("Succeeded", "Failed")
