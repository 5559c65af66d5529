"""The set of running forwards, and changes to it."""

import logging
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Container, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

import trio

from forward.concurrency.nurseries import open_background
from forward.concurrency.threads import in_thread
from forward.engine.running import Forward
from forward.errors import ConfigError, ListenError
from forward.forwarders.context import DialersFor, Forwarder
from forward.forwarders.registry import make_forwarder
from forward.forwarders.stats import Stats
from forward.net.listen import Listener, resolve_hosts
from forward.net.poller import Poller
from forward.spec import ForwardSpec, Listen, Shutdown

log = logging.getLogger("forward")

_Prepared = tuple[ForwardSpec, Forwarder, Listen]


class Engine:
    def __init__(self, dialers_for: DialersFor, nursery: trio.Nursery) -> None:
        self.forwards: dict[str, Forward] = {}
        self.draining: list[Forward] = []
        """Those that were removed or replaced, and may still have connections."""
        self._dialers_for, self._nursery = dialers_for, nursery
        self._poller = Poller() if sys.platform == "linux" else None
        if self._poller:
            nursery.start_soon(self._poller.run)

    async def add(self, spec: ForwardSpec) -> Forward:
        """Return once it is listening."""
        prepared = await _prepare([spec])
        if spec.name in self.forwards:
            raise ConfigError(f"there is a forward named {spec.name} already")
        self._swap([], prepared, 0)
        return self.forwards[spec.name]

    def remove(self, name: str, drain: float) -> Forward:
        """Stop listening at once, and give its connections `drain` seconds."""
        forward = self.forwards[name]
        self._swap([forward], [], drain)
        return forward

    async def apply(
        self, specs: Sequence[ForwardSpec], *, drain: float = Shutdown.drain, renew: Container[str] = ()
    ) -> None:
        """Make `specs` the running forwards, or raise and change nothing. One call at a time.

        An unchanged forward keeps its connections, unless `renew` names it. A changed one keeps its socket,
        if its address stays the same, while its old connections drain.
        """
        running = self.forwards
        kept = {
            s.name for s in specs if s.name in running and running[s.name].spec == s and s.name not in renew
        }
        prepared = await _prepare([spec for spec in specs if spec.name not in kept])
        self._swap([forward for name, forward in self.forwards.items() if name not in kept], prepared, drain)
        self.forwards = {spec.name: self.forwards[spec.name] for spec in specs}

    def stop(self, drain: float, *, patient: bool) -> None:
        """Remove every forward. Unless `patient`, only what departed clients left is still delivered."""
        self._swap(list(self.forwards.values()), [], drain)
        for forward in self.draining:
            forward.stop(drain)
        if not patient:
            for forward in self.draining:
                forward.cut_connected()
        elif active := sum(stats.active for stats in {forward.stats for forward in self.draining}):
            log.info("draining %d connection(s) for up to %g s; a second signal ends them", active, drain)

    async def wait_drained(self) -> None:
        for forward in list(self.draining):
            await forward.ended.wait()

    def _swap(self, old: list[Forward], prepared: list[_Prepared], drain: float) -> None:
        """Takes no checkpoint, so no client can come between the old and the new."""
        stats = defaultdict(Stats, {forward.spec.name: forward.stats for forward in old})
        new = [
            Forward(spec, forwarder, self._dialers_for, stats[spec.name], self._nursery, self._poller)
            for spec, forwarder, _ in prepared
        ]
        heirs = {forward: heir for forward in old for heir in new if _inherits(heir.spec, forward.spec)}
        unbound = [
            (f, listen) for f, (_, _, listen) in zip(new, prepared, strict=True) if f not in heirs.values()
        ]
        try:
            for forward in new:
                forward.context.hold_targets()
            self._bind(unbound, [forward for forward in old if forward not in heirs])
        except BaseException:
            for forward in new:
                forward.stop(0)
            raise
        for forward in old:
            if heir := heirs.get(forward):
                heir.listener = forward.listener
                heir.listener.on_accept = heir.accept
            else:
                forward.listener.close()
            forward.stop(drain)
            del self.forwards[forward.spec.name]
        self.draining += old
        self.forwards |= {forward.spec.name: forward for forward in new}

    def _bind(self, wanted: list[tuple[Forward, Listen]], leaving: list[Forward]) -> None:
        # 0.0.0.0:80 cannot be bound while 127.0.0.1:80 is, so leaving forwards give up such ports first.
        ports = {listen.port for _, listen in wanted if listen.port}
        in_the_way = [forward for forward in leaving if forward.listener.port in ports]
        for forward in in_the_way:
            forward.listener.close()
        bound = []
        try:
            for forward, listen in wanted:
                forward.listener = Listener(listen, self._nursery, forward.accept)
                bound.append(forward.listener)
        except ListenError:
            for listener in bound:
                listener.close()
            for forward in in_the_way:
                as_before = replace(
                    forward.spec.listen, port=forward.listener.port, hosts=forward.listener.hosts
                )
                forward.listener = Listener(as_before, self._nursery, forward.accept)
            raise

    async def _keep_house(self) -> None:
        while True:
            await trio.sleep(1)
            self.draining = [forward for forward in self.draining if not forward.ended.is_set()]
            for forward in (*self.forwards.values(), *self.draining):
                forward.tick()


@asynccontextmanager
async def open_engine(dialers_for: DialersFor) -> AsyncIterator[Engine]:
    """Leaving the block closes every listener and resets every connection."""
    async with open_background() as nursery:
        engine = Engine(dialers_for, nursery)
        nursery.start_soon(engine._keep_house)
        yield engine


async def _prepare(specs: Sequence[ForwardSpec]) -> list[_Prepared]:
    forwarders = await in_thread(lambda: [make_forwarder(spec) for spec in specs])
    listens = [await resolve_hosts(spec.listen) for spec in specs]
    return list(zip(specs, forwarders, listens, strict=True))


def _inherits(new: ForwardSpec, old: ForwardSpec) -> bool:
    is_fixed = bool(new.listen.port or new.listen.path)
    return new.listen == old.listen and (is_fixed or new.name == old.name)
