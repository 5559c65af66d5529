"""Secrets by name, kept current in memory: one watch for each, shared by all who use it."""

import base64
from collections.abc import Mapping
from contextlib import closing
from functools import partial

import trio

from forward.kube.client import ApiClient
from forward.kube.queries import Object, Query
from forward.kube.watch import Watch
from forward.model.errors import Forbidden, ForwardError, NotFound, Unauthorized, as_forward_error

NAMESPACE_RETRY_SECONDS = 2

Content = Mapping[str, str] | ForwardError


class Secret:
    """One watched Secret.

    Its content is kept while the apiserver is down. The content is dropped once the Secret is deleted, or we
    may no longer read it.
    """

    def __init__(self, namespace: str | None, name: str, keys: tuple[str, ...]) -> None:
        """A `namespace` of None means the namespace of the kubeconfig's context."""
        self.namespace, self.name, self.keys = namespace, name, keys
        self.content: Content | None = None
        """The Secret's data, or the error that explains why there is none. None until `settled` is set.

        Each change assigns a new object, so a reader can detect changes with `is`.
        """
        self.settled = trio.Event()
        self.users = 0
        self.scope = trio.CancelScope()

    async def follow(self, api: ApiClient) -> None:
        with self.scope:
            namespace = self.namespace or await self._default_namespace(api)
            with closing(_watch(api, namespace, self.name, self.keys)) as watch:
                while True:
                    try:
                        await watch.changes()
                    except (Forbidden, Unauthorized) as error:
                        self._publish(error)
                    except ForwardError as error:
                        # A transient error is waited out, unless the apiserver has never answered. Then a
                        # wrong configuration is more likely than a restart, so we report the error.
                        if not (error.is_transient and api.has_answered):
                            self._note_trouble(error)
                    else:
                        self._publish(_content(watch, namespace, self.name))

    async def _default_namespace(self, api: ApiClient) -> str:
        while True:
            try:
                return await api.default_namespace()
            except Exception as error:
                self._note_trouble(as_forward_error(error))
                await trio.sleep(NAMESPACE_RETRY_SECONDS)

    def _note_trouble(self, error: ForwardError) -> None:
        """Publish an error that is not about the Secret itself, unless we already have the Secret's data."""
        if not isinstance(self.content, Mapping):
            self._publish(error)

    def _publish(self, content: Content) -> None:
        if content != self.content:
            self.content = content
        self.settled.set()


class Secrets:
    def __init__(self, api: ApiClient, nursery: trio.Nursery) -> None:
        self.api, self.nursery = api, nursery
        self._secrets: dict[tuple[str | None, str, tuple[str, ...]], Secret] = {}

    async def read(self, namespace: str | None, name: str, *keys: str) -> Content:
        """Read a Secret once, using the same RBAC permissions that watching it would need.

        If the Secret does not exist, `NotFound` is returned, not raised.
        """
        namespace = namespace or await self.api.default_namespace()
        with closing(_watch(self.api, namespace, name, keys)) as watch:
            await watch.changes()
            return _content(watch, namespace, name)

    def hold(self, namespace: str | None, name: str, keys: tuple[str, ...]) -> Secret:
        if (secret := self._secrets.get((namespace, name, keys))) is None:
            secret = self._secrets[namespace, name, keys] = Secret(namespace, name, keys)
            self.nursery.start_soon(secret.follow, self.api)
        secret.users += 1
        return secret

    def release(self, secret: Secret) -> None:
        secret.users -= 1
        if not secret.users:
            self._secrets.pop((secret.namespace, secret.name, secret.keys)).scope.cancel()


def _watch(api: ApiClient, namespace: str, name: str, keys: tuple[str, ...]) -> Watch:
    """Return a watch of one Secret that is reopened every few seconds.

    The apiserver checks RBAC permissions only when a watch opens. So with a long watch, we would go on using
    the Secret for minutes after losing the permission to read it.
    """
    query = Query(f"/api/v1/namespaces/{namespace}/secrets", name)
    return Watch(api, query, partial(_trim, keys), is_short=True)


def _content(watch: Watch, namespace: str, name: str) -> Content:
    item = next(iter(watch.objects.values()), None)
    return item["data"] if item else NotFound(f"no Secret is named {name} in namespace {namespace}")


def _trim(keys: tuple[str, ...], item: Object) -> Object:
    """Keep only the data keys that we use.

    Annotations are dropped too, since `kubectl apply` stores a copy of the whole Secret in one.
    """
    data, metadata = item.get("data") or {}, item["metadata"]
    return {
        "metadata": {key: metadata.get(key) for key in ("name", "uid", "resourceVersion")},
        "data": {key: base64.b64decode(data[key]).decode(errors="replace") for key in keys if data.get(key)},
    }
