"""Keeps the cluster's Ingress matching the config, despite reloads, outside edits and apiserver errors."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress

import trio

from forward.concurrency.backoff import Backoff
from forward.concurrency.nurseries import open_background
from forward.daemon.state import State
from forward.kube.client import ApiClient
from forward.kube.queries import Query
from forward.kube.watch import Watch
from forward.manifests.ingress import collection_of, reconcile_ingress
from forward.model.config import IngressSpec
from forward.model.errors import ForwardError
from forward.model.spec import ForwardSpec

log = logging.getLogger("forward")

RETRY_SECONDS = 5

_WRITES = ("created", "updated", "deleted")


class IngressKeeper:
    def __init__(self, state: State) -> None:
        self._state = state
        self._api: ApiClient  # the client for the default cluster, which `run` keeps open
        self._retired: list[IngressSpec] = []  # Ingresses of earlier configs, still to be deleted

    async def run(self) -> None:
        """Keep the Ingress as the config describes it, until cancelled.

        The Ingress is not deleted on exit, since other replicas or the next process still need it.
        """
        state, cluster = self._state, None
        while True:
            config, changed = state.config, state.changed
            # Acquire the new reference before releasing the old one, so that an unchanged cluster stays open.
            previous = cluster
            cluster = await state.engine.clusters.acquire(None) if config.ingress or self._retired else None
            if previous:
                previous.release()
            async with open_background() as nursery:
                if cluster:
                    self._api = cluster.dialers.api
                    nursery.start_soon(self._keep, config.ingress, config.forwards)
                await changed.wait()
            if _identity(config.ingress) != _identity(state.config.ingress):
                state.ingress_result = None
            self._retired = [
                spec
                for spec in (*self._retired, config.ingress)
                if spec and _identity(spec) != _identity(state.config.ingress)
            ]

    async def _keep(self, spec: IngressSpec | None, forwards: Sequence[ForwardSpec]) -> None:
        await self._settle(spec, forwards)
        while spec:
            with suppress(ForwardError):  # if the error lasts, `_settle` below meets it too and logs it
                query = Query(await collection_of(self._api, spec), spec.name)
                with closing(Watch(self._api, query)) as watch:
                    await watch.changes()
                    await self._settle(spec, forwards)
                    while True:
                        if await watch.changes():
                            await self._settle(spec, forwards)
            await trio.sleep(RETRY_SECONDS)
            await self._settle(spec, forwards)

    async def _settle(self, spec: IngressSpec | None, forwards: Sequence[ForwardSpec]) -> None:
        # Pause after a successful write too. During a rollout, replicas with different configs undo each
        # other's writes, and without a pause they would flood the apiserver.
        pause = Backoff(0.25, 10)
        while True:
            if await self._is_settled(spec, forwards):
                return
            await trio.sleep(pause.next())

    async def _is_settled(self, spec: IngressSpec | None, forwards: Sequence[ForwardSpec]) -> bool:
        """Update the Ingress and delete those of earlier configs, once.

        Returns True only if nothing had to be written and nothing failed. Errors are logged, and not raised.
        """
        state, errors, wrote = self._state, [], False
        for each, published in [*((old, ()) for old in self._retired), *([(spec, forwards)] if spec else [])]:
            try:
                result = await reconcile_ingress(self._api, each, published)
            except Exception as error:  # even a malformed answer must not stop the forwards
                errors.append(str(error) if isinstance(error, ForwardError) else repr(error))
                continue
            if result in _WRITES:
                wrote = True
                log.info("%s the Ingress %s", result, each.name)
            if each is not spec:
                self._retired.remove(each)
            elif result in _WRITES or state.ingress_result is None:
                state.ingress_result = result
        problem = "; ".join(dict.fromkeys(errors)) or None
        if problem and problem != state.ingress_error:
            log.error("the Ingress is not as configured: %s", problem)
        state.ingress_error = problem
        return not (problem or wrote)


def _identity(spec: IngressSpec | None) -> tuple[str | None, ...]:
    return (spec.namespace, spec.name, spec.service) if spec else ()
