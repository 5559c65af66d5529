"""Builds the sidecar container and its volumes. The chart's `_container.tpl` must render the same result."""

import math
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from forward.model.config import Config

NAME = "forward"
CONFIG = Path("/etc/forward/forward.yaml")
CONFIG_VOLUME = "forward-config"
ADMIN_PORT = 9091
USER = 65532
"""The user and group ID that the image runs as.

The sidecar normally leaves `runAsUser` unset, since OpenShift admits only the user IDs that it assigns.
"""
FIRST_OPEN_PORT = 1024

REQUESTS = {"cpu": "50m", "memory": "64Mi"}

_TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"
# The lifetime to request for the service account's token. The kubelet stops renewing a token once its pod is
# terminating, so the token could expire during a long shutdown. The apiserver prevents that by extending the
# token's validity, but only if the requested lifetime is exactly that of an automounted token: 3607 s.
_TOKEN_SECONDS = 3607

# The script of the exec probes. The script runs every ten seconds and counts against the sidecar's CPU limit,
# so it avoids the slow imports of `forward` and `http.client`.
_PROBE = (
    "import socket, sys; sys.tracebacklimit = 0; _, port, path = sys.argv; "
    'admin = socket.socket(); admin.connect(("127.0.0.1", int(port))); '
    r'admin.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode()); '
    'sys.exit(admin.makefile("rb").read().split()[1] != b"200")'
)


def default_limits(config: Config) -> dict[str, str]:
    """Return the sidecar's default resource limits.

    The memory limit covers the process itself, the config's `memoryBudget`, and as many connections as the
    largest `maxConnections` allows. The ephemeral storage is for the container's logs.
    """
    connections = max((forward.max_connections for forward in config.forwards), default=0)
    memory = (48 << 20) + config.memory_budget + connections * (128 << 10)
    return {"cpu": "500m", "memory": f"{math.ceil(memory / 2**20)}Mi", "ephemeral-storage": "128Mi"}


def sidecar_container(
    image: str,
    admin_port: int,
    env: Iterable[Mapping[str, str]],
    mounts: Iterable[Mapping[str, Any]],
    resources: Mapping[str, Any],
) -> dict[str, Any]:
    """Build the sidecar as a native sidecar, which is an init container with `restartPolicy: Always`.

    Kubernetes then starts the app only after the sidecar has bound its ports, and stops the sidecar after the
    app.
    """

    def probe(action: Mapping[str, Any], period: int, failures: int) -> dict[str, Any]:
        return {**action, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}

    def from_inside(path: str) -> dict[str, Any]:
        """Build an exec probe that requests `path` from the admin server.

        An HTTP or TCP probe could block the pod's start. Istio redirects such probes to its agent, and the
        agent may not start until all init containers, including the sidecar, have started.
        """
        return {"exec": {"command": ["python3", "-ISc", _PROBE, str(admin_port), path]}}

    # Double each `$`, or the kubelet would expand `$(NAME)` in a value such as a proxy's password.
    variables = [{"name": each["name"], "value": each["value"].replace("$", "$$")} for each in env]
    return {
        "name": NAME,
        "image": image,
        "restartPolicy": "Always",
        "args": ["run", "-f", str(CONFIG)],
        **({"env": variables} if variables else {}),
        "ports": [{"name": "forward-admin", "containerPort": admin_port}],
        "startupProbe": probe(from_inside("/startup"), 1, 60),
        "livenessProbe": probe(from_inside("/livez"), 10, 3),
        "readinessProbe": probe({"httpGet": {"path": "/readyz", "port": admin_port}}, 2, 3),
        "resources": dict(resources),
        "securityContext": {
            "runAsNonRoot": True,
            "runAsGroup": USER,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": list(mounts),
    }


def sidecar_volumes(
    config_map: str,
    files: Mapping[str, str],
    secrets: Iterable[tuple[str, str]],
    kubeconfigs: Collection[Path],
    with_token: bool,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the volumes to add to the pod, and the sidecar's mounts for them.

    `files` maps the ConfigMap's keys to paths relative to the config's folder. Each item of `secrets` is a
    Secret's name and the folder to mount that Secret at.
    """
    source: dict[str, Any] = {"name": config_map}
    if any(key != path for key, path in files.items()):
        source["items"] = [{"key": key, "path": path} for key, path in files.items()]
    found: list[tuple[str, str, dict[str, Any]]] = [
        (CONFIG_VOLUME, str(CONFIG.parent), {"configMap": source})
    ]
    if with_token:
        found.append(("forward-token", _TOKEN_FOLDER, {"projected": {"sources": _token_sources()}}))
    for index, (secret, folder) in enumerate(secrets):
        mounted: dict[str, Any] = {"secretName": secret}
        # One cluster's missing Secret must not keep the pod from the others.
        if 0 < sum(path.is_relative_to(folder) for path in kubeconfigs) < len(kubeconfigs):
            mounted["optional"] = True
        found.append((f"forward-secret-{index}", folder, {"secret": mounted}))
    return (
        [{"name": name, **volume} for name, _, volume in found],
        [{"name": name, "mountPath": folder, "readOnly": True} for name, folder, _ in found],
    )


def _token_sources() -> list[dict[str, Any]]:
    """Return the sources of a volume with the same files as an automounted service account token.

    Only the sidecar mounts this volume. So a pod can turn automounting off to keep the token from its app,
    and the sidecar still works.
    """
    namespace = {"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}
    return [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": _TOKEN_SECONDS}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [namespace]}},
    ]
