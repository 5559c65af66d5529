"""The Service that leads to a temporary relay's pod, and what that pod needs for it."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

import trio

from forward.kube.client import ApiClient
from forward.kube.queries import Object
from forward.kube.rights import Right
from forward.model.errors import ConfigError, Conflict, Invalid, NotFound, copy_error
from forward.model.words import DNS_LABEL
from forward.transports.relay.temporary.job import Job
from forward.transports.relay.temporary.manifest import CONTAINER, INSTANCE_LABEL, MANAGED_BY

RIGHTS = (Right("", "services", ("create", "get", "delete")), Right("batch", "jobs", ("get",)))
"""The rights needed in addition to those for a temporary relay."""

# The pod may not bind a port below 1024, so its ports count up from this one. Firewalls let the apiserver
# reach this port even where they close the others, as GKE's does, because kubelets use it too.
FIRST_POD_PORT = 10250
READY_PORT = 9097
# The apiserver releases a Service's cluster IP a moment after it has deleted the Service. So a replacement
# keeps asking for the old address for this long.
RELEASE_SECONDS = 3
RELEASE_POLL_SECONDS = 0.2

_READINESS_PROBE = {
    "httpGet": {"port": READY_PORT},
    "periodSeconds": 1,
    "timeoutSeconds": 3,
    "failureThreshold": 1,
}
POD_PATCH = {"spec": {"containers": [{"name": CONTAINER, "readinessProbe": _READINESS_PROBE}]}}


class Service:
    """Each Job gets a Service of its own, and owns it, so the cluster deletes the two together."""

    def __init__(self, api: ApiClient, name: str, ports: Iterable[int]) -> None:
        if not (isinstance(name, str) and re.fullmatch(DNS_LABEL, name)):
            raise ConfigError(
                f"{name!r} cannot be the name of a new Service",
                cure="use up to 63 lower-case letters, digits and hyphens, such as my-hook",
            )
        self.name = name
        self.pod_ports = {port: FIRST_POD_PORT + index for index, port in enumerate(ports)}
        """Maps each port of the Service to its port on the pod."""
        self.address = ""
        """Its cluster IP, once it has been created."""
        self._api, self._uid = api, ""

    @property
    def relay_settings(self) -> Object:
        return {"exposed": list(self.pod_ports.items()), "ready_port": READY_PORT}

    async def free_name(self, namespace: str) -> None:
        """Delete a Service of ours whose Job has finished. Raises `Conflict` if any other has the name."""
        path = f"/api/v1/namespaces/{namespace}/services/{self.name}"
        with suppress(NotFound):
            metadata = (await self._api.call("GET", path))["metadata"]
            taken = f"service/{self.name} exists already in namespace {namespace}"
            job = next((each for each in metadata.get("ownerReferences", ()) if each["kind"] == "Job"), None)
            if not (job and MANAGED_BY.items() <= metadata.get("labels", {}).items()):
                raise copy_error(
                    Conflict(f"{taken}, and forward did not create it", 409), cure="choose another name"
                )
            if metadata["uid"] != self._uid and await self._is_running(namespace, job["name"]):
                raise copy_error(
                    Conflict(f"{taken}, and another forward exposes it", 409),
                    cure=f"stop that, or if it was killed: kubectl delete -n {namespace} job/{job['name']}",
                )
            options = {"preconditions": {"uid": metadata["uid"]}}
            await self._api.call("DELETE", path, body=json.dumps(options).encode())

    async def create(self, job: Job) -> None:
        path = f"/api/v1/namespaces/{job.namespace}/services"
        await self.free_name(job.namespace)
        give_up_address_at = trio.current_time() + RELEASE_SECONDS
        while True:
            try:
                created = await self._api.call("POST", path, body=self._manifest(job))
                break
            except Invalid:
                if not self.address:
                    raise
            if trio.current_time() < give_up_address_at:
                await trio.sleep(RELEASE_POLL_SECONDS)
            else:
                self.address = ""  # another Service has taken our old cluster IP
        self.address, self._uid = created["spec"]["clusterIP"], created["metadata"]["uid"]

    def _manifest(self, job: Job) -> bytes:
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": job.uid}
        ports = [
            {"name": f"port-{port}", "port": port, "targetPort": pod_port}
            for port, pod_port in self.pod_ports.items()
        ]
        service = {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": self.name, "labels": MANAGED_BY, "ownerReferences": [owner]},
            # A replacement asks for the same address, since clients may have looked the name up already.
            "spec": {"selector": {INSTANCE_LABEL: job.name}, "ports": ports, "clusterIP": self.address},
        }
        return json.dumps(service).encode()

    async def _is_running(self, namespace: str, name: str) -> bool:
        try:
            job = await self._api.call("GET", f"/apis/batch/v1/namespaces/{namespace}/jobs/{name}")
        except NotFound:
            return False
        conditions = {
            each["type"] for each in job["status"].get("conditions", ()) if each["status"] == "True"
        }
        return not (conditions & {"Complete", "Failed"} or "deletionTimestamp" in job["metadata"])
