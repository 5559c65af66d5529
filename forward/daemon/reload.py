"""Puts a config in force, and each later one that the file holds."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from forward.concurrency.threads import in_thread
from forward.daemon.admin import Admin
from forward.daemon.source import Source
from forward.daemon.state import State
from forward.model.errors import ForwardError, ListenError
from forward.model.spec import Config, Listen
from forward.net.budget import budget
from forward.net.listen import resolve_hosts

log = logging.getLogger("forward")

POLL_SECONDS = 1
# A file that is being written may be valid halfway, so it must stay the same for this long.
SETTLE_SECONDS = 0.1


class Reloader:
    def __init__(self, source: Source, state: State, admin: Admin) -> None:
        self._source, self._state, self._admin = source, state, admin
        self._asked = trio.Event()
        self._blocked: Config | None = None  # valid, but one of its ports was busy: tried at each poll

    def ask(self) -> None:
        """Reload now, whether or not the file has changed."""
        self._asked.set()

    async def follow(self) -> None:
        while True:
            with trio.move_on_after(POLL_SECONDS):
                await self._asked.wait()
            if self._asked.is_set() or await self._has_changed():
                self._asked = trio.Event()
                await self._reload(None)
            elif self._blocked:
                await self._reload(self._blocked)

    async def apply(self, config: Config) -> None:
        """Put `config` in force, or raise and leave the running one."""
        state, engine = self._state, self._state.engine
        before, config = dict(engine.forwards), config.with_relay(state.clusters.default_spec.relay)
        async with self._moving_admin(config.admin), state.clusters.switching(config, engine):
            await engine.apply(config.forwards, drain=config.shutdown.drain)
        for name in before.keys() - engine.forwards.keys():
            log.info("%s: removed", name, extra={"forward": name})
        for name, forward in engine.forwards.items():
            if forward is not before.get(name):
                addresses = ", ".join(forward.listener.addresses)
                log.info("%s: listening on %s", name, addresses, extra={"forward": name})
        budget.limit = config.memory_budget
        state.config, state.loaded_at = config, time.time()
        state.changed.set()
        state.changed = trio.Event()

    async def _has_changed(self) -> bool:
        seen = await in_thread(self._source.look, abandon_on_cancel=True)
        if seen == self._source.loaded:
            return False
        await trio.sleep(SETTLE_SECONDS)
        return seen == await in_thread(self._source.look, abandon_on_cancel=True)

    async def _reload(self, blocked: Config | None) -> None:
        state, config, self._blocked = self._state, blocked, None
        try:
            config = config or await in_thread(self._source.load, abandon_on_cancel=True)
            await self.apply(config)
        except Exception as error:  # not even a fault of ours in reading a file may end the forwards
            message = str(error) if isinstance(error, ForwardError) else repr(error)
            self._blocked = config if isinstance(error, ListenError) else None
            if not blocked or message != state.reload_error:
                state.reloads["failure"] += 1
                log.error("not reloaded, so the running config stays: %s", message)
                log.debug("it failed here", exc_info=error)
            state.reload_error = message
        else:
            state.reloads["success"] += 1
            state.reload_error = None
            log.info("reloaded %s: %d forward(s)", state.file, len(config.forwards))

    @asynccontextmanager
    async def _moving_admin(self, wanted: Listen | None) -> AsyncIterator[None]:
        """Move the admin server around a change of the forwards.

        A new forward may want its old port, so it leaves that first. An old forward may hold its new port,
        and then it binds last.
        """
        admin, forwards = self._admin, self._state.engine.forwards.values()
        if wanted == self._state.config.admin and bool(wanted) == bool(admin.listener):
            yield
            return
        new = wanted and await resolve_hosts(wanted)
        old = admin.address
        must_wait = new and any(
            (f.listener.port, f.spec.listen.path) == (new.port, new.path) for f in forwards
        )
        try:
            admin.listen(None if must_wait else new)
            yield
            if must_wait:
                admin.listen(new)
        except BaseException:
            with suppress(ListenError):  # the next reload binds it
                admin.listen(old)
            raise
        if admin.listener:
            log.info("the admin server is listening on %s", ", ".join(admin.listener.addresses))
