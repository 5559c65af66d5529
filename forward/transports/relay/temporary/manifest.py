"""The Job of a temporary relay. No I/O."""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from forward.kube.queries import Object
from forward.model.patch import merge_patch
from forward.transports.relay.temporary.code import Code

MANAGED_BY = {"app.kubernetes.io/managed-by": "forward-temporary"}
# This label's value is the Job's name. The chart's relay is found by a different label, so no other client
# picks this pod.
INSTANCE_LABEL = "app.kubernetes.io/instance"
CONTAINER = "relay"
LOADER_PORT, RELAY_PORT = 9098, 9099

# How long a start may take, a pull of the image included. Until the relay runs, this is also the Job's
# deadline, which removes a Job whose pod never starts and whose client was killed.
START_SECONDS = 300
# How long the pod waits for its code. The running relay waits just as long for its client to reconnect.
WAIT_SECONDS = 120
DRAIN_SECONDS = 25
# A finished Job stays this long, so that a client which polls can still read why its pod failed.
KEEP_SECONDS = 10

_NO_MESH_LABELS = {
    "sidecar.istio.io/inject": "false",
    "istio.io/dataplane-mode": "none",
    "kuma.io/sidecar-injection": "disabled",
}
_NO_MESH_ANNOTATIONS = {"linkerd.io/inject": "disabled", "consul.hashicorp.com/connect-inject": "false"}


def relay_pod(image: str, code: Code, secret: str, settings: Mapping[str, Any]) -> Object:
    """Build the relay's pod, which meets the `restricted` Pod Security Standard.

    `settings` are passed to the relay's `main`.
    """
    secret_digest = sha256(secret.encode()).hexdigest()
    arguments = {
        "loader": {
            "port": LOADER_PORT,
            "size": len(code.archive),
            "digest": sha256(code.archive).hexdigest(),
            "secret_digest": secret_digest,
            "seconds": WAIT_SECONDS,
        },
        "relay": {
            "port": RELAY_PORT,
            "secret_digest": secret_digest,
            "resume_seconds": WAIT_SECONDS,
            "drain_seconds": DRAIN_SECONDS,
            **settings,
        },
    }
    container = {
        "name": CONTAINER,
        "image": image,
        # -I and -S make Python ignore the image's own site packages and PYTHON* variables.
        "command": ["python3", "-I", "-S", "-B", "-c", code.loader, json.dumps(arguments)],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "resources": {
            "requests": {"cpu": "50m", "memory": "64Mi"},
            "limits": {"cpu": "1", "memory": "256Mi"},
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "metadata": {"labels": _NO_MESH_LABELS, "annotations": _NO_MESH_ANNOTATIONS},
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": DRAIN_SECONDS + 5,
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": 65532,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [container],
        },
    }


def relay_job(name: str, pod: Object, patches: Sequence[Mapping[str, Any]]) -> Object:
    labels = {"app.kubernetes.io/name": "forward-temporary-relay", INSTANCE_LABEL: name, **MANAGED_BY}
    for patch in (*patches, {"metadata": {"labels": labels}}):
        pod = merge_patch(pod, patch)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": START_SECONDS,
            "ttlSecondsAfterFinished": KEEP_SECONDS,
            "template": {"metadata": pod["metadata"], "spec": pod.get("spec")},
        },
    }
