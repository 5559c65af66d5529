"""Keeps one temporary relay running, by starting a new Job whenever the previous Job is gone."""

import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import trio

from forward.concurrency.backoff import Backoff
from forward.concurrency.nurseries import open_background, ungrouped
from forward.concurrency.threads import in_thread
from forward.kube.client import ApiClient
from forward.kube.endpoint import Endpoint
from forward.kube.review import is_allowed
from forward.kube.rights import Right
from forward.model.errors import Forbidden, ForwardError, Invalid, RelayFailed, as_forward_error, copy_error
from forward.transports.portforward import PortForward
from forward.transports.relay.carrier import OnOpen
from forward.transports.relay.pods import RelayPods
from forward.transports.relay.temporary.code import pack_code
from forward.transports.relay.temporary.job import Job
from forward.transports.relay.temporary.loader import SECRET_BYTES
from forward.transports.relay.temporary.manifest import DRAIN_SECONDS, WAIT_SECONDS, relay_job, relay_pod
from forward.transports.relay.temporary.progress import POD_CURE, PodRefused

log = logging.getLogger("forward")

RIGHTS = (
    Right("batch", "jobs", ("create", "patch", "delete")),
    Right("", "pods", ("list", "watch")),
    Right("", "pods/portforward", ("create",)),
    Right("", "events", ("list",)),
)
"""The RBAC permissions needed in the relay's namespace. The built-in role `edit` has them all."""

_NO_FIXED_USER = {"spec": {"securityContext": {"runAsUser": None}}}


@dataclass(frozen=True)
class Extras:
    """Extra settings for a temporary relay that does more than connect to destinations, as for `expose`."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """Further arguments of `forward.relay.temporary.main`, as JSON."""
    patch: Mapping[str, Any] = field(default_factory=dict)
    """A patch for the pod. The user's own patch is applied after it."""
    rights: Sequence[Right] = ()
    on_job: Callable[[Job], Awaitable[None]] | None = None
    """Creates the objects that a new Job owns, before its pod runs. An error fails that start."""
    exposed: Collection[int] = ()
    """The ports for which the relay may open connections to this client. `on_open` gets those connections."""
    on_open: OnOpen | None = None


class TemporaryPods(RelayPods):
    is_temporary = True

    def __init__(
        self, api: ApiClient, tunnels: PortForward, on_change: Callable[[], None], extras: Extras
    ) -> None:
        super().__init__(on_change)
        self.secret = secrets.token_hex(SECRET_BYTES // 2)
        self._api, self._tunnels, self._extras = api, tunnels, extras
        self._job: Job | None = None
        self._has_rights = False
        self._has_fixed_user = True

    def watch(self, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._keep_running, nursery)

    def on_session_end(self, pod: Endpoint) -> None:
        """Treat the pod as gone at once, since a temporary relay exits when its session ends.

        The pod watch could take minutes to report the same thing.
        """
        if self._job and pod in self.ready:
            self.ready = []
            self._job.wake()

    async def _keep_running(self, nursery: trio.Nursery) -> None:
        soon, later = Backoff(0.5, 5), Backoff(5, 60)
        while True:
            try:
                await nursery.start(self._run_job)
            except Exception as failure:
                error = as_forward_error(failure)
                if isinstance(error, PodRefused) and self._has_fixed_user and "runAsUser" in error.fact:
                    self._has_fixed_user = False  # OpenShift insists on choosing the user itself
                    continue
                self._note_failure(error)
                await trio.sleep((soon if error.is_transient else later).next())
            else:
                log.warning("the temporary relay is gone, so another is started")
                soon.reset()
                later.reset()

    async def _run_job(self, *, task_status: trio.TaskStatus[None]) -> None:
        """Run one Job until its pod has ended.

        `started` is called as soon as a replacement is needed, while an evicted relay may still be draining.
        """
        namespace = await self._api.default_namespace()
        job = self._job = Job(self._api, namespace, f"forward-relay-{secrets.token_hex(5)}")
        async with open_background() as nursery:
            try:
                pod = await self._start(job, nursery)
                self.ready, self.problem = [pod], None
                self.running.add(pod.uid)
                self._on_change()
                await job.wait_until(lambda: job.is_leaving or not self.ready)
                self.ready = []
                self._on_change()
            finally:
                await job.delete()
            task_status.started()
            with trio.move_on_after(DRAIN_SECONDS + WAIT_SECONDS):
                await job.wait_until(lambda: job.is_over)
            self.running.remove(pod.uid)
            self._on_change()

    async def _start(self, job: Job, nursery: trio.Nursery) -> Endpoint:
        spec, extras = self._api.credentials.spec, self._extras
        with ungrouped():
            async with trio.open_nursery() as checks:
                if not self._has_rights:
                    checks.start_soon(self._check_rights, job.namespace)
                code = await in_thread(pack_code)
        pod = relay_pod(spec.relay_image, code, self.secret, extras.settings)
        patches = [{} if self._has_fixed_user else _NO_FIXED_USER, extras.patch, spec.relay_pod or {}]
        try:
            await job.create(relay_job(job.name, pod, patches))
        except Invalid as error:
            raise copy_error(error, cure="check --relay-pod and --relay-image") from None
        except Forbidden as error:  # the RBAC permissions were checked, so a quota or a policy refused
            raise RelayFailed(f"its Job was refused: {error.fact}", cure=POD_CURE) from None
        log.info("starting a temporary relay, job/%s in namespace %s", job.name, job.namespace)
        nursery.start_soon(job.follow)
        if extras.on_job:
            await extras.on_job(job)
        return await job.start(self._tunnels, self.secret, code.archive)

    async def _check_rights(self, namespace: str) -> None:
        """Raise `Forbidden` if the user lacks any of the RBAC permissions that are needed.

        This is checked first, since a user who may create a Job but not delete it would leave the Job behind.
        """
        missing = []

        async def check(right: Right, verb: str) -> None:
            if await is_allowed(self._api, replace(right, namespace=namespace), verb) is False:
                missing.append(f"{verb} {right.resource}")

        async with trio.open_nursery() as nursery:
            for right in (*RIGHTS, *self._extras.rights):
                for verb in right.verbs:
                    if verb != "watch":  # `watch` is optional, since the pods can be polled instead
                        nursery.start_soon(check, right, verb)
        if missing:
            error = Forbidden(f"you may not {', '.join(sorted(missing))} in namespace {namespace}", 403)
            raise copy_error(
                error, cure="choose a namespace where you have the role edit with -n, or use --relay"
            )
        self._has_rights = True

    def _note_failure(self, error: ForwardError) -> None:
        problem = copy_error(error)
        problem.args = (f"cannot start a temporary relay: {error.fact}",)
        problem.may_have_arrived = False
        if not self.is_awaited and type(problem) is not type(self.problem):
            log.error("%s", problem)
        self.problem = problem
        self._on_change()
