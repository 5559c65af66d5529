"""Tracks whether one cluster answers and accepts our credentials.

Any answer other than a 401 or a 5xx, even a 403, shows that the cluster is up. So a busy cluster needs no
extra requests, and is probed only when such answers stop. Only a probe that fails or stays unanswered marks
the cluster as down, since other requests can fail because of a single node or pod.
"""

import logging
import math
import time
from typing import NamedTuple

import trio

from forward.kube import heartbeat
from forward.kube.client import PROBE_PATH, ApiClient
from forward.model.errors import ForwardError, Timeout, as_forward_error

log = logging.getLogger("forward")

# A cluster counts as down when it has not answered for this long. The check runs only once a second, so
# noticing can take up to 1.5 s more.
SILENT_SECONDS = 13
# How long a cluster may go without answering any request before we send it a probe.
QUIET_SECONDS = 5
# Replaces `QUIET_SECONDS` while a watch is open. `kube/heartbeat.py` then sends regular requests of its own,
# so we wait a little longer than its interval, and send no second probe while its requests are answered.
WATCHED_QUIET_SECONDS = heartbeat.PROBE_SECONDS + 0.5
# The timeout of a probe's request.
PROBE_SECONDS = 10
# How long a cluster must be down before `/readyz` fails. Open port-forwards survive a restart of the control
# plane, so a short outage should not take this pod out of its Service.
GRACE_SECONDS = 15


class Outage(NamedTuple):
    problem: ForwardError
    since: float
    """When the outage began, by the wall clock."""
    grace_ends: float
    """When the outage will have lasted `GRACE_SECONDS`, by trio's clock."""


class Health:
    """The health of one cluster. Call `tick` every second, and `close` when the cluster is no longer used."""

    def __init__(self, name: str | None, api: ApiClient, nursery: trio.Nursery) -> None:
        self.api = api
        self.title = "the default cluster" if name is None else f"the cluster {name}"
        self.outage: Outage | None = None
        self._name, self._nursery = name, nursery
        self._probe: trio.CancelScope | None = None
        self._probed_at = -math.inf
        self._overdue_at = math.inf
        self._logged_reasons: set[str] = set()
        self._rotations = api.credentials.rotations

    @property
    def is_up(self) -> bool:
        return self.outage is None and self.api.last_success is not None

    @property
    def lasting_problem(self) -> ForwardError | None:
        """The error that keeps the cluster down, or None unless it has been down for `GRACE_SECONDS`.

        This error makes `/readyz` fail for the `required` forwards that need the cluster.
        """
        return self.outage.problem if self.outage and trio.current_time() >= self.outage.grace_ends else None

    def tick(self) -> None:
        now = trio.current_time()
        self._note_good_news()
        if now >= self._overdue_at and not (self.outage or self._has_answered):
            self._fail(Timeout("the apiserver is silent, or a login to it has not finished"))
        quiet = WATCHED_QUIET_SECONDS if self.api.watches and not self.outage else QUIET_SECONDS
        if self._probe is None and now >= max(self.api.succeeded_at, self._probed_at) + quiet:
            self._probe, self._probed_at = trio.CancelScope(), now
            self._overdue_at = now + SILENT_SECONDS - quiet
            self._nursery.start_soon(self._run_probe, self._probe)

    def close(self) -> None:
        if self._probe:
            self._probe.cancel()

    @property
    def _has_answered(self) -> bool:
        """Whether any request has been answered since the last probe began."""
        return self.api.succeeded_at >= self._probed_at

    async def _run_probe(self, scope: trio.CancelScope) -> None:
        """Send one probe.

        The probe is not cancelled when `tick` marks the cluster as down, because the probe may be waiting for
        the user to finish logging in.
        """
        with scope:
            try:
                await self.api.call("GET", PROBE_PATH, timeout=PROBE_SECONDS)
            except Exception as error:
                if not self._has_answered:
                    self._fail(as_forward_error(error))
            self._note_good_news()
        self._probe = None

    def _fail(self, problem: ForwardError) -> None:
        outage = self.outage or Outage(problem, time.time(), trio.current_time() + GRACE_SECONDS)
        self.outage = outage._replace(problem=problem)
        if problem.reason not in self._logged_reasons:
            self._logged_reasons.add(problem.reason)
            self._log(logging.ERROR, f"is down: {problem}", reason=problem.reason)

    def _note_good_news(self) -> None:
        if self._rotations != self.api.credentials.rotations:
            self._rotations = self.api.credentials.rotations
            self._log(logging.INFO, "has a rotated kubeconfig or token, which is now in use")
        if self.outage and self._has_answered:
            self._log(logging.INFO, f"is up again, after {time.time() - self.outage.since:.0f} s")
            self.outage = None
            self._logged_reasons.clear()

    def _log(self, level: int, news: str, **fields: str) -> None:
        log.log(level, "%s %s", self.title, news, extra={"cluster": self._name or "", **fields})
