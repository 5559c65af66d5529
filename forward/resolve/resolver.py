"""One target's endpoints, kept current."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import trio

from forward.kube.endpoint import Endpoint, Readiness
from forward.kube.mirrors import Mirrors, MirrorView, Pending
from forward.model.errors import ForwardError, NoEndpoint, as_forward_error
from forward.model.filter import filter_of
from forward.model.target import Target
from forward.resolve.everywhere import endpoints_everywhere
from forward.resolve.filtering import apply_filter
from forward.resolve.hints import with_hint
from forward.resolve.lookups import Absent, scope_of
from forward.resolve.rules import Rule

log = logging.getLogger("forward")

CREDENTIALS_RETRY_SECONDS = 2


class Resolver:
    def __init__(
        self, target: Target, on_change: Callable[[tuple[Endpoint, ...]], None] | None = None
    ) -> None:
        """`on_change` is called after each change, with the previous endpoints."""
        self.target = target
        self.endpoints: tuple[Endpoint, ...] = ()
        self.problem: ForwardError | None = None
        """Why there are no endpoints. None if there are some, or if the first lookup has not finished."""
        self.has_worked = False
        self.changed = trio.Event()
        self._on_change = on_change
        self._stale = trio.Event()
        self._view: MirrorView | None = None

    def recheck(self) -> None:
        """Have the target's watches renewed.

        Call this after a failure to connect, which may be the first sign that a watch has hung and the
        endpoints are out of date.
        """
        if self._view:
            self._view.recheck()

    def rerun(self) -> None:
        """Have the rule run again. Call this if its result may differ although no object has changed."""
        self._stale.set()

    async def run(self, mirrors: Mirrors, rule: Rule) -> None:
        target = await self._in_namespace(mirrors)
        with closing(MirrorView(mirrors, self.rerun, all_namespaces=target.all_namespaces)) as view:
            self._view = view
            while True:
                self._stale = trio.Event()
                await self._resolve(mirrors, rule, target, view)
                await self._stale.wait()

    async def _in_namespace(self, mirrors: Mirrors) -> Target:
        while not (self.target.namespace or self.target.all_namespaces or self.target.kind == "url"):
            try:
                return replace(self.target, namespace=await mirrors.api.default_namespace())
            except Exception as error:
                self._publish((), as_forward_error(error))
                await trio.sleep(CREDENTIALS_RETRY_SECONDS)
        return self.target

    async def _resolve(self, mirrors: Mirrors, rule: Rule, target: Target, view: MirrorView) -> None:
        try:
            find = partial(_filtered, rule)
            found = endpoints_everywhere(find, target, view) if target.all_namespaces else find(target, view)
            endpoints = tuple(dict.fromkeys(found))
        except Pending:
            return  # keep the previous endpoints until the new list has arrived
        except Absent as error:
            self._publish((), error if self.has_worked else await with_hint(mirrors.api, target, error))
        except Exception as error:
            self._publish((), as_forward_error(error))
        else:
            none_ready = NoEndpoint(f"{target} has no ready pod in {scope_of(target)}")
            self._publish(endpoints, None if endpoints else none_ready)
        view.drop_unseen()

    def _publish(self, endpoints: tuple[Endpoint, ...], problem: ForwardError | None) -> None:
        if endpoints == self.endpoints and repr(problem) == repr(self.problem):
            return
        if self.has_worked:
            ready = sum(endpoint.readiness is Readiness.READY for endpoint in endpoints)
            others = f" and {len(endpoints) - ready} other(s)" * (ready < len(endpoints))
            log.info("%s", problem or f"{self.target} has {ready} ready endpoint(s){others}")
        before, self.endpoints, self.problem = self.endpoints, endpoints, problem
        self.has_worked |= bool(endpoints)
        if self._on_change:
            self._on_change(before)
        self.changed.set()
        self.changed = trio.Event()


def _filtered(rule: Rule, target: Target, view: MirrorView) -> list[Endpoint]:
    found = rule(target, view)
    if filter := filter_of(target):
        return apply_filter(filter, target, found, view)
    return found
