"""Secrets by name, kept current in memory: one watch for each, shared by all who use it."""

import base64
import logging
from collections.abc import Mapping
from contextlib import closing

import trio

from forward.kube.client import ApiClient, Object
from forward.kube.status import is_transient
from forward.kube.watch import Query, Watch
from forward.model.errors import ForwardError, NotFound, copy_error
from forward.model.tls import SECRET_KEYS

log = logging.getLogger("forward")


class Secret:
    """Its last content stands while it is deleted or cannot be read, as a pod's mounted copy would."""

    def __init__(self, namespace: str, name: str) -> None:
        self.namespace, self.name = namespace, name
        self.data: Mapping[str, str] | None = None
        """A new object after each change."""
        self.users = 0
        self.scope = trio.CancelScope()
        self._problem: ForwardError | None = None
        self._settled = trio.Event()

    async def read(self) -> Mapping[str, str]:
        """The caller bounds the wait."""
        await self._settled.wait()
        if self.data is None:
            assert self._problem
            raise copy_error(self._problem)
        return self.data

    async def follow(self, api: ApiClient) -> None:
        query = Query(f"/api/v1/namespaces/{self.namespace}/secrets", self.name)
        with self.scope, closing(Watch(api, query, _trim)) as watch:
            while True:
                try:
                    await watch.changes()
                except ForwardError as error:
                    # An apiserver that has never answered is more likely misconfigured than restarting.
                    if not (is_transient(error) and api.has_answered):
                        self._fail(error)
                    continue
                if item := next(iter(watch.objects.values()), None):
                    self.data = self.data if self.data == item["data"] else item["data"]
                    self._problem = None
                    self._settled.set()
                else:
                    self._fail(NotFound(f"no Secret is named {self.name} in namespace {self.namespace}"))

    def _fail(self, error: ForwardError) -> None:
        if self.data is not None and str(error) != str(self._problem):
            log.warning("keeping the last content of the Secret %s: %s", self.name, error)
        self._problem = error
        self._settled.set()


class Secrets:
    def __init__(self, api: ApiClient, nursery: trio.Nursery) -> None:
        self.api, self.nursery = api, nursery
        self._secrets: dict[tuple[str, str], Secret] = {}

    def hold(self, namespace: str, name: str) -> Secret:
        if (secret := self._secrets.get((namespace, name))) is None:
            secret = self._secrets[namespace, name] = Secret(namespace, name)
            self.nursery.start_soon(secret.follow, self.api)
        secret.users += 1
        return secret

    def release(self, secret: Secret) -> None:
        secret.users -= 1
        if not secret.users:
            self._secrets.pop((secret.namespace, secret.name)).scope.cancel()


def _trim(item: Object) -> Object:
    """Keep only the keys that are used. An annotation may hold a copy of all the others."""
    data, metadata = item.get("data") or {}, item["metadata"]
    return {
        "metadata": {key: metadata.get(key) for key in ("name", "uid", "resourceVersion")},
        "data": {
            key: base64.b64decode(data[key]).decode(errors="replace") for key in SECRET_KEYS if data.get(key)
        },
    }
