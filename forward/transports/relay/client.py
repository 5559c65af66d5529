"""The client's end of one relay session.

It opens a link to the relay, and a new link whenever the link is lost.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import replace

import trio

from forward.concurrency.backoff import Backoff
from forward.model.cuts import Cut
from forward.model.errors import (
    ForwardError,
    PodGone,
    Refused,
    Unavailable,
    Unsupported,
    as_forward_error,
    copy_error,
    printable,
)
from forward.net.stream import Stream
from forward.transports.relay.carrier import SILENT_TICKS, Carrier, OnOpen, read_greeting
from forward.transports.relay.stream import RelayStream
from forward.wire.relay import greeting
from forward.wire.relay.frames import ProtocolError
from forward.wire.relay.greeting import VersionError
from forward.wire.relay.windows import WindowBudget

log = logging.getLogger("forward")

GREETING_SECONDS = 8
GOODBYE_SECONDS = 1
# A lost link that lasted this long is replaced at once. After a shorter one we back off, to avoid a tight
# loop.
STEADY_SECONDS = 1

OnChange = Callable[[ForwardError | None], None]
Recheck = Callable[[list[RelayStream]], Awaitable[None]]

_REFUSALS = {
    greeting.DRAINING: "is stopping",
    greeting.FULL: "has as many clients as it takes",
    greeting.NOT_OWNER: "serves only the client that started it",
}


class SessionClient:
    """The client's end of a session. Its owner runs `run`, and calls `tick` every second."""

    def __init__(
        self,
        name: str,
        open_link: Callable[[], Awaitable[Stream]],
        budget: WindowBudget,
        on_change: OnChange,
        recheck: Recheck | None = None,
        secret: str = "",
        exposed: Collection[int] = (),
        on_open: OnOpen | None = None,
    ) -> None:
        """`name` names the relay in messages.

        `on_change` is called with the error when a link fails to open, and with None when a link opens or the
        relay starts to drain.

        Before the session resumes on a new link, `recheck` is given the streams that the relay has not heard
        of. `recheck` must fail each stream whose destination is out of date.

        `secret` proves to a temporary relay that we started it. `on_open` gets the connections that such a
        relay opens for the `exposed` ports.
        """
        self.carrier = Carrier(
            budget, name, exposed=exposed, on_open=on_open, on_draining=lambda: on_change(None)
        )
        self.resumptions = 0
        self._name, self._open_link, self._on_change = name, open_link, on_change
        self._recheck, self._secret = recheck, secret
        self._ticked_at = time.time()
        self._token = ""
        self._resume_seconds = 0.0
        self._is_leaving = False
        self._scope = trio.CancelScope(shield=True)

    @property
    def has_begun(self) -> bool:
        return bool(self._token)

    @property
    def takes_connections(self) -> bool:
        is_ending = self.carrier.session.peer_is_draining or self._is_leaving
        return self.carrier.is_linked and not (is_ending or self._has_slept)

    @property
    def _has_slept(self) -> bool:
        """Whether the process has been suspended, in which case the relay may have ended the session.

        This uses the wall clock, because the monotonic one stops while a machine sleeps.
        """
        return time.time() - self._ticked_at > SILENT_TICKS

    async def run(self) -> None:
        """Return when the session has ended. If cancelled, say goodbye first."""

        async def keep_linked() -> None:
            with self._scope:
                await self._keep_linked()
            nursery.cancel_scope.cancel()

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(keep_linked)
                try:
                    await trio.sleep_forever()
                finally:
                    self.leave()
        finally:
            self.carrier.end("this end has left the relay")

    def leave(self) -> None:
        """Tell the relay to close the session's connections now.

        Otherwise the relay would keep them open for us to resume, and a database would go on holding their
        locks.
        """
        if not self._is_leaving:
            self._is_leaving = True
            self.carrier.say_goodbye()
            self._scope.relative_deadline = GOODBYE_SECONDS if self.carrier.is_linked else 0

    def end(self, why: str) -> None:
        """Reset the session's connections."""
        if self.carrier.streams and not self.carrier.has_ended:
            log.warning("%d connection(s) are reset: %s", len(self.carrier.streams), why)
        self.carrier.end(why)
        self._scope.cancel()

    def tick(self) -> None:
        if self._has_slept:
            self.carrier.drop_link("this process has been asleep")
        self._ticked_at = time.time()
        self.carrier.tick()
        if self.has_begun and self.carrier.has_waited(self._resume_seconds):
            self.end(f"no link to {self._name} returned within {self._resume_seconds:g} s")

    async def _keep_linked(self) -> None:
        backoff = Backoff(0.05, 1)
        while not (self.carrier.has_ended or self._is_leaving):
            try:
                if await self._use_link() > STEADY_SECONDS:
                    backoff.reset()
                    continue
            except Exception as failure:
                error = self._explain(failure)
                # A refused connection means that the relay process, and so the session, is gone. `PodGone` is
                # not trusted, because a restarted kubelet reports live pods as gone. The pod watch decides
                # that case.
                is_gone = isinstance(failure, Refused) and not isinstance(failure, PodGone)
                if isinstance(failure, ProtocolError) and self.has_begun:
                    # Logged here, since no caller sees this error if the next session works.
                    log.error("%s", error)
                if is_gone or not (self.has_begun and isinstance(failure, ForwardError)):
                    self.end(str(error))
                self._on_change(error)
            await trio.sleep(backoff.next())

    async def _use_link(self) -> float:
        """Open a link and use it until it is lost. Returns how many seconds it lasted."""
        link = await self._open_link()
        try:
            if not await self._greet(link):
                return 0
            linked_at = trio.current_time()
            why = await self.carrier.carry(link, on_linked=lambda: self._on_change(None))
            if self._is_leaving:
                with suppress(Cut):
                    await link.deliver()
            elif self.carrier.session.peer_said_goodbye:
                self.end(f"{self._name} has stopped")
            else:
                log.warning(
                    "the link to %s is lost, and its connections wait for another: %s", self._name, why
                )
            return trio.current_time() - linked_at
        finally:
            link.abort()

    async def _greet(self, link: Stream) -> bool:
        """Exchange greetings and resume the session. Returns False if the relay no longer has the session."""
        session = self.carrier.session
        link.write(replace(self.carrier.greeting(), token=self._token, secret=self._secret).encode())
        with trio.move_on_after(GREETING_SECONDS) as wait:
            answer = await read_greeting(link)
        if wait.cancelled_caught:
            raise Unavailable(f"{self._name} did not answer within {GREETING_SECONDS} s")
        if answer.refusal == greeting.UNKNOWN_SESSION and self.has_begun:
            self.end(f"{self._name} has restarted, or has given up waiting")
            return False
        if answer.refusal or not answer.token:
            why = _REFUSALS.get(answer.refusal) or f"turned the link down: {printable(answer.refusal, 100)}"
            raise Unavailable(f"{self._name} {why}")
        streams = self.carrier.streams.values()
        unseen = [each for each in streams if each.connection.opened_until > answer.received]
        if unseen and self._recheck:
            await self._recheck(unseen)
        session.resume(answer)
        if self.has_begun:
            self.resumptions += 1
            log.info("the link to %s is back, with %d connection(s)", self._name, len(self.carrier.streams))
        self._token, self._resume_seconds = answer.token, answer.resume_ms / 1000
        return True

    def _explain(self, failure: Exception) -> ForwardError:
        """Convert a link's failure to an error that cannot be mistaken for the destination's refusal."""
        if isinstance(failure, ProtocolError):
            cure = "; upgrade the older of the two" if isinstance(failure, VersionError) else ""
            return Unsupported(f"cannot use {self._name}: {failure}{cure}")
        error = as_forward_error(failure)
        # Once the session has begun, every failure counts as temporary. Even a 403 may be, since an apiserver
        # that has just restarted can answer 403 until it has read the Roles.
        if self.has_begun or isinstance(error, Refused | Cut):
            return Unavailable(f"cannot reach {self._name}: {error}")
        return copy_error(error)
