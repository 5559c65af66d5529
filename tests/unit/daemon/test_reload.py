"""A reload takes effect whole or not at all, and leaves nothing behind."""

import gc
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from forward import ListenError
from forward.daemon.serve import open_daemon
from forward.daemon.source import Source
from forward.dial.dialer import Dialer
from forward.model.spec import ClusterSpec
from tests.support.apiserver import Apiserver
from tests.support.clients import free_port
from tests.support.exchange import greet
from tests.support.running import save
from tests.unit.daemon.test_run import echoes, until

CLUSTERS, PODS = ("own", "east", "west"), ("p", "q")
# The first two clash on one port although they differ, so a move between them cannot bind first.
HOSTS = ("localhost", "127.0.0.1")
PORTS = 4


class Rig:
    """A daemon that is told when to reload, beside three clusters whose pods greet with their own names."""

    def __init__(self, daemon, folder, apis):
        self.daemon, self.state, self.folder, self.apis = daemon, daemon.state, folder, apis

    async def reload(self, config):
        file = save(self.folder / "forward.yaml", config)
        await self.daemon.reloader.apply(Source(str(file)).load())

    async def greeted(self, name):
        stream = await trio.open_tcp_stream("127.0.0.1", self.state.engine.forwards[name].listener.port)
        return stream, (await stream.receive_some()).decode().strip()


@asynccontextmanager
async def open_rig(folder):
    async with AsyncExitStack() as stack:
        apis = [await stack.enter_async_context(Apiserver().running()) for _ in CLUSTERS]
        for cluster, api in zip(CLUSTERS, apis, strict=True):
            api.write_kubeconfig(folder / cluster)
            for pod in PODS:
                api.add_pod(pod, {7: greet(f"{cluster} {pod}")})
        async with open_daemon(Source("unread"), ClusterSpec(str(folder / "own"))) as daemon:
            with trio.fail_after(60):
                yield Rig(daemon, folder, apis)


def forward_to(pod, name="a", listen=0, cluster=None):
    target = {"kind": "pod", "name": pod, "port": 7, "cluster": cluster}
    return {"name": name, "listen": listen, "target": target}


def alive(kind):
    gc.collect()
    return sum(type(each) is kind for each in gc.get_objects())


def tasks_under(task):
    return 1 + sum(tasks_under(child) for nursery in task.child_nurseries for child in nursery.child_tasks)


async def test_the_default_cluster_serves_on_after_its_relay_is_deleted(tmp_path):
    async with open_rig(tmp_path) as rig:
        await rig.reload({"relay": "relays", "forwards": [forward_to("p")]})
        await rig.reload({"forwards": [forward_to("p")]})
        await trio.testing.wait_all_tasks_blocked()
        stream, greeting = await rig.greeted("a")
        assert greeting == "own p"
        await stream.aclose()


async def test_a_busy_admin_address_leaves_the_old_forwards_running(tmp_path):
    port = free_port()
    async with open_rig(tmp_path) as rig:
        await rig.reload({"forwards": [forward_to("p", "old", f"127.0.0.1:{port}")]})
        with socket.create_server(("127.0.0.2", port)), pytest.raises(ListenError):
            await rig.reload({"admin": {"listen": f"127.0.0.2:{port}"}, "forwards": [forward_to("q", "new")]})
        assert list(rig.state.engine.forwards) == ["old"]


async def test_reloads_that_name_ever_new_services_keep_only_the_last(tmp_path):
    async with open_rig(tmp_path) as rig:
        before = alive(Dialer)
        for number in range(20):
            await rig.reload({"forwards": [{"name": "a", "listen": 0, "target": {"name": f"s{number}"}}]})
        await until(lambda: not rig.state.engine.draining)
        assert alive(Dialer) <= before + 1


@st.composite
def configs(draw):
    """Ports are indexes here. None stands for any free one."""
    ports = draw(st.permutations([*range(PORTS), None, None]))
    addresses = ((draw(st.sampled_from(HOSTS)), port) for port in ports)
    far = draw(st.sampled_from([None, "east", "west"]))
    targets = st.tuples(st.sampled_from(PODS), st.sampled_from([None, "far"] if far else [None]))
    names = draw(st.lists(st.sampled_from("abc"), unique=True))
    return {
        "forwards": {name: (next(addresses), *draw(targets)) for name in names},
        "admin": next(addresses) if draw(st.booleans()) else None,
        "far": far,
        "relay": draw(st.sampled_from([None, "relays"])),
    }


class Model:
    """What should be running, and a check of the daemon against that."""

    EMPTY = {"forwards": {}, "admin": None, "far": None, "relay": None}  # noqa: RUF012

    def __init__(self, rig):
        self.rig, self.config, self.history = rig, self.EMPTY, [self.EMPTY]
        reserved = [socket.create_server(("127.0.0.1", 0)) for _ in range(PORTS)]
        self.ports = [each.getsockname()[1] for each in reserved]
        for each in reserved:
            each.close()
        self.squatters = {}
        self.streams = []

    async def reload(self, config):
        engine = self.rig.state.engine
        forwards, loaded = dict(engine.forwards), self.rig.state.config
        if self.ports_of(config) & self.squatters.keys():
            with pytest.raises(ListenError):
                await self.rig.reload(self.written(config))
            assert (engine.forwards, self.rig.state.config) == (forwards, loaded)
            return
        await self.rig.reload(self.written(config))
        for name in forwards:
            if self.meaning(config, name) == self.meaning(self.config, name):
                assert engine.forwards[name] is forwards[name]
        self.config = config
        self.history.append(config)

    async def go_back(self, steps):
        await self.reload(self.history[-1 - steps % len(self.history)])

    async def change(self, part):
        """Reload with one part of another config, so that the rest stays as it is."""
        key, other = part
        if key == "relay" or (key == "far" and other["far"]):
            await self.reload(self.config | {key: other[key]})

    async def toggle_squatter(self, port):
        if port in self.squatters:
            self.squatters.pop(port).close()
        elif port not in self.ports_of(self.config):
            self.squatters[port] = socket.create_server(("127.0.0.1", self.ports[port]))

    async def check(self):
        engine = self.rig.state.engine
        assert list(engine.forwards) == list(self.config["forwards"])
        for name, ((_, port), pod, cluster) in self.config["forwards"].items():
            assert port is None or engine.forwards[name].listener.port == self.ports[port]
            stream, greeting = await self.rig.greeted(name)
            self.streams.append(stream)
            assert greeting == f"{self.config['far'] if cluster else 'own'} {pod}"
        for stream in self.streams:  # the drain is long, so those of old forwards work too
            assert await echoes(stream)
        if self.config["admin"] and (port := self.config["admin"][1]) is not None:
            async with await trio.open_tcp_stream("127.0.0.1", self.ports[port]) as stream:
                await stream.send_all(b"GET /livez HTTP/1.0\r\n\r\n")
                assert b"200 OK" in await stream.receive_some()
        for port in {*range(PORTS)} - self.ports_of(self.config) - self.squatters.keys():
            socket.create_server(("127.0.0.1", self.ports[port])).close()

    async def hang_up(self, _=None):
        while self.streams:
            await self.streams.pop().aclose()

    def ports_of(self, config):
        addresses = [config["admin"], *(address for address, _, _ in config["forwards"].values())]
        return {address[1] for address in addresses if address} - {None}

    def meaning(self, config, name):
        forward = config["forwards"].get(name)
        return forward and (forward, config["far"] if forward[2] else config["relay"])

    def written(self, config):
        def listen(host, port):
            return f"{host}:{0 if port is None else self.ports[port]}"

        return {
            "forwards": [
                forward_to(pod, name, listen(*address), cluster)
                for name, (address, pod, cluster) in config["forwards"].items()
            ],
            "admin": config["admin"] and {"listen": listen(*config["admin"])},
            "clusters": {"far": {"kubeconfig": config["far"]}} if config["far"] else {},
            "relay": config["relay"],
            "shutdown": {"drain": 600},
        }


STEPS = st.one_of(
    st.tuples(st.just(Model.reload), configs()),
    st.tuples(st.just(Model.go_back), st.integers(0, 2)),
    st.tuples(st.just(Model.change), st.tuples(st.sampled_from(["relay", "far"]), configs())),
    st.tuples(st.just(Model.toggle_squatter), st.integers(0, PORTS - 1)),
    st.tuples(st.just(Model.hang_up), st.none()),
)


@settings(max_examples=settings().max_examples // 5)
@given(first=configs(), steps=st.lists(STEPS, min_size=6, max_size=14))
async def test_any_reloads_serve_what_is_listed_and_leave_nothing_behind(tmp_path_factory, first, steps):
    async with open_rig(tmp_path_factory.mktemp("reload")) as rig:
        model, root = Model(rig), trio.lowlevel.current_root_task()
        await trio.testing.wait_all_tasks_blocked()
        tasks = tasks_under(root)
        try:
            for step, argument in [(Model.reload, first), *steps]:
                await step(model, argument)
                await model.check()
        finally:
            for squatter in model.squatters.values():
                squatter.close()
            await model.hang_up()
        await model.reload(Model.EMPTY)
        # The apiservers run in this loop, so a watch or a tunnel that stays open shows as a task too.
        await until(lambda: tasks_under(root) <= tasks)
