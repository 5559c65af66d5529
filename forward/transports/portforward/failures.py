"""Converts the container runtime's error text to a `ForwardError`.

A connection may be retried only if the text proves that no byte reached the pod.
"""

import re

from forward.kube.endpoint import Endpoint
from forward.model.cuts import Cut
from forward.model.errors import ForwardError, PodGone, Refused, printable

_PREAMBLE = re.compile(
    r"^error forwarding port \d+ to pod [^:]*: "
    r"|(failed to execute portforward in|port forward into) network namespace \S+ "
)
_POD_GONE = re.compile(
    r"(failed to|could not) find sandbox|namespace for sandbox .* is closed"  # containerd and CRI-O
    r"|is not running|PodSandbox with ID .* not found|namespace path of sandbox .* is empty"  # CRI-O
    r"|container not running|No such container"  # cri-dockerd
)
_NOT_DIALLED = re.compile(r"failed to (connect to|dial) |socat\[\d+\] E connect\(")


def classify(words: bytes, endpoint: Endpoint, *, has_answered: bool) -> ForwardError:
    # containerd 1.7 passes a pod's reset on as a reset of the streams, with no text.
    text = _PREAMBLE.sub("", printable(words)) or "connection reset by peer"
    if not has_answered and _POD_GONE.search(text):
        return PodGone(f"{endpoint} is gone")
    if not has_answered and _NOT_DIALLED.search(text):
        cause = "connection refused" if "refused" in text else text
        return Refused(f"{endpoint}: {cause}; nothing listens on that port of the pod's localhost")
    # After any other error the bytes may have arrived, so the connection must not move to another pod.
    return Cut(f"{endpoint}: {text}")
