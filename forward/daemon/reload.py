"""Applies the config file at the start, and again whenever it changes."""

import logging
import time
from dataclasses import replace

import trio

from forward.concurrency.threads import in_thread
from forward.daemon.admin import Admin
from forward.daemon.source import Source
from forward.daemon.state import State
from forward.engine import Binding
from forward.model.config import Config
from forward.model.errors import ForwardError, ListenError
from forward.model.secrets import ANY_CLUSTER
from forward.model.spec import ClusterSpec, Listen
from forward.net.budget import budget
from forward.net.listen import resolve_hosts

log = logging.getLogger("forward")

POLL_SECONDS = 1
# A changed file must stay the same for this long before it is loaded. A half-written file can be a valid
# config, and loading it would remove the forwards in the missing half.
SETTLE_SECONDS = 0.1


class Reloader:
    def __init__(self, source: Source, state: State, default: ClusterSpec) -> None:
        """`default` is the default cluster as the flags describe it."""
        self._source, self._state, self._default = source, state, default
        self._admin = Admin(state, state.engine.nursery)
        self._asked = trio.Event()
        # A valid config that was not applied because one of its ports was busy. It is retried at each poll.
        self._blocked: Config | None = None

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
        """Make `config` the running config. If that raises, the previous config keeps running."""
        state, engine = self._state, self._state.engine
        config = config.with_relay(self._default.relay, temporary=self._default.temporary_relay)
        before, admin = dict(engine.forwards), await self._admin_binding(config.admin)
        default = replace(self._default, relay=config.relay, cluster_domain=config.cluster_domain)
        clusters: dict[str | None, ClusterSpec] = {None: default}
        clusters |= {name: spec.beside(self._default) for name, spec in config.clusters.items()}
        if secret := config.cluster_secrets:
            clusters[ANY_CLUSTER] = ClusterSpec(
                secret=secret, trusted=False, cluster_domain=config.cluster_domain
            )
        await engine.apply(config.forwards, clusters=clusters, admin=admin, drain=config.shutdown.drain)
        if admin and config.admin != state.config.admin:
            log.info("the admin server is listening on %s", ", ".join(admin.listener.addresses))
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
        except Exception as error:  # even a bug in loading the file must not stop the forwards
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

    async def _admin_binding(self, listen: Listen | None) -> Binding | None:
        if listen == self._state.config.admin:
            return self._state.engine.admin
        if listen is None:
            return None
        return Binding("the admin server", listen, await resolve_hosts(listen), self._admin.accept)
