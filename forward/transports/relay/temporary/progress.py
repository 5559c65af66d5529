"""Works out from a relay's pod and events what its start is waiting for, or why it has failed. No I/O."""

from collections.abc import Sequence

from forward.kube.queries import Object
from forward.model.errors import RelayFailed, printable
from forward.transports.relay.temporary.manifest import CONTAINER

# How long a pod may be unschedulable before the start fails. An autoscaler may need this long to notice the
# pod and announce a new node.
UNSCHEDULABLE_SECONDS = 15

_IMAGE_CURE = "name an image that the cluster can pull with --relay-image, or a pull secret with --relay-pod"
_PYTHON_CURE = "name an image that has python3 3.11 or later with --relay-image"
POD_CURE = "change its pod with --relay-pod, or choose another namespace with -n"

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAILURES = ("CreateContainerError", "CreateContainerConfigError", "RunContainerError")
# The events that tell why a pod which has a node has not started.
_NEWS = ("Pulling", "FailedCreatePodSandBox", "FailedMount", "NetworkNotReady")
# The events by which the cluster autoscaler and Karpenter say that they are adding a node.
_NODE_IS_COMING = ("TriggeredScaleUp", "Nominated")


class PodRefused(RelayFailed):
    """A quota or an admission policy does not let the Job create its pod."""


def is_running(pod: Object) -> bool:
    return "running" in _container_state(pod)


def has_finished(pod: Object) -> bool:
    is_over = (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed")
    return is_over or "terminated" in _container_state(pod)


def awaited(pod: Object | None, events: Sequence[Object], seconds: float) -> str:
    """What the start is waiting for, `seconds` after it began. Raises if waiting will not help."""
    if pod is None:
        if refusal := next((each for each in events if each.get("reason") == "FailedCreate"), None):
            raise PodRefused(f"its pod was refused: {_words(refusal)}", cure=POD_CURE)
        return "its pod to be created"
    status, state = pod.get("status") or {}, _container_state(pod)
    waiting = state.get("waiting") or {}
    if waiting.get("reason") in _PULL_FAILURES:
        raise RelayFailed(f"its image cannot be pulled: {_words(waiting)}", cure=_IMAGE_CURE)
    if has_finished(pod) or waiting.get("reason") in _START_FAILURES:
        words = _words(state.get("terminated") or (status if has_finished(pod) else waiting))
        raise RelayFailed(
            f"its pod failed: {words}", cure=_PYTHON_CURE if "python" in words.lower() else POD_CURE
        )
    if pod["metadata"].get("deletionTimestamp"):
        raise RelayFailed("its pod was deleted")
    if is_running(pod):
        return "its pod to take the code"
    for condition in status.get("conditions") or ():
        if condition.get("reason") == "Unschedulable":
            if seconds > UNSCHEDULABLE_SECONDS and not any(
                e.get("reason") in _NODE_IS_COMING for e in events
            ):
                raise RelayFailed(f"its pod fits no node: {_words(condition)}", cure=POD_CURE)
            return f"a node: {_words(condition)}"
    news = [each for each in events if each.get("reason") in _NEWS]
    return "its pod to start" + (f": {_words(news[-1])}" if news else "")


def _container_state(pod: Object) -> Object:
    statuses = (pod.get("status") or {}).get("containerStatuses") or ()
    return next((each.get("state") or {} for each in statuses if each.get("name") == CONTAINER), {})


def _words(report: Object) -> str:
    """Return the message of a status or an event. For a traceback, return its last line."""
    text = str(report.get("message") or report.get("reason") or "no reason is given").strip()
    return printable(text.splitlines()[-1] if "Traceback" in text else text, 500)
