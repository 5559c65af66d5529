"""The set of running forwards, and changes to it."""

import logging
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

import trio

from forward.concurrency.nurseries import open_background
from forward.concurrency.threads import in_thread
from forward.engine.running import Forward
from forward.forwarders.context import DialersFor, Forwarder
from forward.forwarders.registry import make_forwarder
from forward.forwarders.stats import Stats
from forward.model.errors import ConfigError, ListenError
from forward.model.spec import ForwardSpec, Listen, Shutdown
from forward.net.listen import Listener, resolve_hosts
from forward.net.poller import Poller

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

    async def apply(self, specs: Sequence[ForwardSpec], *, drain: float = Shutdown.drain) -> None:
        """Make `specs` the running forwards, or raise and change nothing. One call at a time.

        An unchanged forward keeps its connections, even if it was draining. A changed one keeps its socket,
        if its address stays the same, while its old connections drain.
        """
        kept = {s.name for s in specs if s.name in self.forwards and self._runs(self.forwards[s.name], s)}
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

    def _runs(self, forward: Forward, spec: ForwardSpec) -> bool:
        """Whether it has this spec, and the names of its clusters still stand for the same ones."""
        clusters = forward.clusters.items()
        return forward.spec == spec and all(self._dialers_for(name) is each for name, each in clusters)

    def _swap(self, old: list[Forward], prepared: list[_Prepared], drain: float) -> None:
        """Takes no checkpoint, so no client can come between the old and the new."""
        namesakes = defaultdict(list)
        for forward in (*self.draining, *old):
            if not forward.ended.is_set():
                namesakes[forward.spec.name].append(forward)
        new = {self._make(spec, forwarder, namesakes[spec.name]): at for spec, forwarder, at in prepared}
        returning = new.keys() & self.draining
        fresh = [forward for forward in new if forward not in returning]
        by_socket = {_socket_of(forward.spec): forward for forward in new}
        heirs = {forward: heir for forward in old if (heir := by_socket.get(_socket_of(forward.spec)))}
        bound = set(heirs.values())
        try:
            for forward in fresh:
                forward.context.hold_targets()
            unbound = [(forward, listen) for forward, listen in new.items() if forward not in bound]
            self._bind(unbound, [forward for forward in old if forward not in heirs])
        except BaseException:
            for forward in fresh:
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
        for forward in returning:
            forward.resume()
        self.draining = [forward for forward in self.draining if forward not in returning] + old
        self.forwards |= {forward.spec.name: forward for forward in new}

    def _make(self, spec: ForwardSpec, forwarder: Forwarder, namesakes: list[Forward]) -> Forward:
        """A file that stands half written drops or changes forwards, so one that drains may be asked back."""
        for forward in namesakes:
            if self._runs(forward, spec):
                return forward
        stats = namesakes[-1].stats if namesakes else Stats()
        return Forward(spec, forwarder, self._dialers_for, stats, self._nursery, self._poller)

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


def _socket_of(spec: ForwardSpec) -> tuple[Listen, str | None]:
    """Equal for two forwards if one can take over the other's. A port that was picked goes with the name."""
    return spec.listen, None if spec.listen.port or spec.listen.path else spec.name
