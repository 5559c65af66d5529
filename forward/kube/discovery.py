"""From a resource's name, in any of kubectl's spellings, to where the apiserver serves it."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

import trio

from forward.concurrency.nurseries import open_background
from forward.kube.client import CALL_SECONDS, ApiClient
from forward.kube.queries import Object
from forward.model.errors import ConfigError, ForwardError, NotFound

# The timeout for reading one API group. An aggregated API whose server is down may hang, and must not hide
# the others.
GROUP_SECONDS = 5
AT_ONCE = 8

_API_VERSION = re.compile(r"(?:[a-z0-9][-a-z0-9.]*/)?[a-z0-9][-a-z0-9]*")


class ResourceType(NamedTuple):
    api_version: str
    plural: str
    kind: str
    namespaced: bool

    def path(self, namespace: str | None) -> str:
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace and self.namespaced else ""
        return f"{_base(self.api_version)}{scope}/{quote(self.plural, safe='')}"


class Discovery:
    """Finds resource types. It caches the apiserver's answers, and fetches them again for an unknown name."""

    def __init__(self, api: ApiClient) -> None:
        self._api = api
        self._versions: list[str] | None = None
        self._served: dict[str, list[Object]] = {}

    async def find(self, name: str, api_versions: Sequence[str] = ()) -> ResourceType:
        """Find the resource `name` in the first of `api_versions` that has it, or raise `NotFound`.

        With no `api_versions`, every group is searched, in kubectl's order.
        """
        if self._served or self._versions:
            try:
                return await self._find(name, api_versions)
            except NotFound:
                self.forget()
        return await self._find(name, api_versions)

    def forget(self) -> None:
        self._versions, self._served = None, {}

    async def _find(self, name: str, api_versions: Sequence[str]) -> ResourceType:
        word, _, group = name.lower().partition(".")
        # In this loop, a version is skipped only if it does not exist or lacks the resource. If a version
        # cannot be read, we raise the error, so that an outage never makes us pick an older version.
        for version in api_versions or ([] if group else ["v1"]):
            if _is_in(version, group) and (found := _match(word, version, await self._resources(version))):
                return found
        if api_versions:
            raise NotFound(f"the cluster has no resource {name!r} in {' or '.join(api_versions)}")
        versions = [version for version in ["v1", *await self._group_versions()] if _is_in(version, group)]
        found, failures = await self._search(word, versions)
        if found:
            return found
        if group and failures:
            raise next(iter(failures.values()))
        doubt = f" ({', '.join(sorted(failures))} could not be asked)" if failures else ""
        raise NotFound(f"the cluster has no resource {name!r}{doubt}", cure="see kubectl api-resources")

    async def _search(
        self, word: str, versions: list[str]
    ) -> tuple[ResourceType | None, dict[str, ForwardError]]:
        """Find `word` in the first of `versions` that has it. Several versions are fetched at once."""
        failures: dict[str, ForwardError] = {}
        answers = {version: self._served[version] for version in versions if version in self._served}
        asked = {version: trio.Event() for version in versions if version not in answers}
        queue, found = iter(asked), None

        async def ask() -> None:
            for version in queue:
                try:
                    answers[version] = await self._resources(version)
                except ForwardError as error:
                    failures[version] = error
                asked[version].set()

        async with open_background() as nursery:
            for version in versions:
                if version in asked:
                    for _ in range(0 if nursery.child_tasks else min(AT_ONCE, len(asked))):
                        nursery.start_soon(ask)
                    await asked[version].wait()
                if found := _match(word, version, answers.get(version, [])):
                    break
        return found, failures

    async def _group_versions(self) -> list[str]:
        """List every version of every group, with each group's preferred version first.

        The other versions are needed because some resources are missing from the preferred version.
        """
        if self._versions is None:
            groups = (await self._api.call("GET", "/apis")).get("groups") or ()
            listed = [
                entry.get("groupVersion", "")
                for group in groups
                for entry in (group.get("preferredVersion") or {}, *(group.get("versions") or ()))
            ]
            self._versions = list(filter(_API_VERSION.fullmatch, dict.fromkeys(listed)))
        return self._versions

    async def _resources(self, version: str) -> list[Object]:
        if (served := self._served.get(version)) is None:
            try:
                timeout = GROUP_SECONDS if "/" in version else CALL_SECONDS
                answer = await self._api.call("GET", _base(version), timeout=timeout)
            except NotFound:
                answer = {}
            served = self._served[version] = answer.get("resources") or []
        return served


def parse_api_version(text: str) -> str:
    """Read `apps/v1`, or its base path `/apis/apps/v1`."""
    version = re.sub(r"^/?apis?/", "", str(text)).removesuffix("/")
    if not _API_VERSION.fullmatch(version):
        raise ConfigError(f"{text!r} is not an API version", cure="write it like v1 or apps/v1")
    return version


def _base(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def _is_in(api_version: str, qualifier: str) -> bool:
    """Whether what follows a resource's name, such as `apps` or `v1.apps`, allows this version."""
    group, _, version = api_version.rpartition("/")
    return qualifier in ("", group, f"{version}.{group}")


def _match(word: str, api_version: str, resources: list[Object]) -> ResourceType | None:
    for item in resources:
        plural, kind = item.get("name", ""), item.get("kind", "")
        names = (plural, item.get("singularName"), kind.lower(), *(item.get("shortNames") or ()))
        if word in names and "/" not in plural:
            return ResourceType(api_version, plural, kind, bool(item.get("namespaced")))
    return None
