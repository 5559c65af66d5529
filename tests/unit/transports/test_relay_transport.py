"""When the relay is taken, and how its targets are named, against the scripted apiserver."""

import json
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio
import trio.testing
import yaml

import forward
from forward import ConfigError, Cut, Forbidden, Refused, Target
from forward.cluster import lifetime_of
from forward.concurrency.nurseries import open_background
from forward.config.load import parse_config
from forward.daemon.serve import open_daemon
from forward.daemon.source import Source
from forward.daemon.status import describe
from forward.dial import fallback
from forward.model.errors import NotAllowed, Overloaded
from forward.model.plan import RELAY_LABEL, RELAY_PORT, is_verified
from forward.model.spec import ClusterSpec, Listen
from forward.net.budget import budget
from forward.net.listen import Listener
from forward.net.sockets import connect_tcp
from forward.relay.serve import open_server
from forward.relay.server import Limits
from tests.support.apiserver import Apiserver
from tests.support.exchange import echo, greet, web
from tests.support.process import FORWARD, Process
from tests.support.relay import LoopbackPolicy, alias
from tests.support.running import save


class Scene:
    """A relay pod in the namespace `door`, and a Service `web` of one pod."""

    def __init__(self, api, server, nursery):
        self.api, self.server, self.nursery = api, server, nursery
        self._port = Listener(Listen(0, ("127.0.0.1",)), nursery, server.accept).port
        self.on_loopback, self.unreachable = {}, set()
        self.pod_ip = api.add_pod("web-0", self.on_loopback, {"app": "web"})["status"]["podIP"]
        self.add_relay("relay-0")

    def add_relay(self, name):
        self.api.add_pod(
            name, {9099: partial(self._bridge, name)}, dict([RELAY_LABEL]), {RELAY_PORT: 9099}, "door"
        )

    async def listen_on_pod_ip(self, handler):
        async def serve(stream):
            with suppress(trio.BrokenResourceError):
                await handler(stream)

        listeners = await trio.open_tcp_listeners(0, host=self.pod_ip)
        self.nursery.start_soon(trio.serve_listeners, serve, listeners)
        self.port = listeners[0].socket.getsockname()[1]
        self.api.add_service("web", {"app": "web"}, {80: self.port})

    async def _bridge(self, name, stream):
        while name in self.unreachable:  # noqa: ASYNC110
            await trio.sleep(0.01)
        with suppress(Cut):
            await forward.pump(stream, await connect_tcp("127.0.0.1", self._port))


@asynccontextmanager
async def open_scene(handler):
    with trio.fail_after(60):
        async with (
            Apiserver().running() as api,
            open_server(LoopbackPolicy(), Limits()) as server,
            open_background() as nursery,
        ):
            scene = Scene(api, server, nursery)
            await scene.listen_on_pod_ip(handler)
            async with forward.connect(kubeconfig=api.kubeconfig(), relay="door") as scene.cluster:
                yield scene


WEB = Target.service("web", port=80)


async def greeting(cluster, target):
    async with await cluster.open_stream(target) as stream:
        return (await stream.receive_some()).decode().strip()


@pytest.fixture
def always_probing(monkeypatch):
    monkeypatch.setattr(fallback.Backoff, "next", lambda _: 0.001)


async def test_auto_moves_a_refused_stream_to_the_relay_with_what_it_had_sent():
    async def count(stream):
        await stream.send_all(b"%d" % len(b"".join([chunk async for chunk in stream])))

    async with open_scene(count) as scene, await scene.cluster.open_stream(WEB) as stream:
        await stream.send_all(bytes(200_000))
        await stream.send_eof()
        assert await stream.receive_some() == b"200000"


async def test_a_port_opens_only_for_a_destination_that_the_rules_allow_and_asking_dials_nothing():
    arrived = []

    async def note(stream):
        arrived.append(await stream.receive_some())
        await stream.send_all(b"noted")

    async with open_scene(note) as scene:
        with pytest.raises(NotAllowed, match="no rule of the relay allows it"):
            async with scene.cluster.forward_tcp(Target.host("db.example.internal", port=5432)):
                pass
        allowed = Target.host(scene.pod_ip, port=scene.port)
        async with scene.cluster.forward_tcp(allowed), await scene.cluster.open_stream(allowed) as stream:
            await stream.send_all(b"first")
            assert await stream.receive_some() == b"noted"
        assert arrived == [b"first"]
        assert scene.server.totals.connections.keys() <= {"not_allowed", "ok"}


async def test_auto_returns_to_port_forward_once_that_works(always_probing, caplog):
    caplog.set_level("INFO")
    async with open_scene(greet("by relay")) as scene:
        assert await greeting(scene.cluster, WEB) == "by relay"
        scene.on_loopback[scene.port] = greet("by port-forward")
        await trio.sleep(0.002)
        assert await greeting(scene.cluster, WEB) == "by port-forward"
    assert "port-forward works again" in caplog.text


@pytest.fixture
def never_probing(monkeypatch):
    monkeypatch.setattr(
        fallback, "Backoff", lambda *_: SimpleNamespace(next=lambda: 1000, reset=lambda: None)
    )


@pytest.mark.parametrize("refusal", [Refused, NotAllowed, Overloaded])
async def test_auto_leaves_a_relay_that_now_refuses_and_loses_nothing(refusal, never_probing, monkeypatch):
    def refuse(*_):
        raise refusal("not any more")

    async with open_scene(greet("by relay")) as scene:
        assert await greeting(scene.cluster, WEB) == "by relay"
        monkeypatch.setattr(LoopbackPolicy, "allowed", refuse)
        with pytest.raises(Refused, match="connection refused"):
            await greeting(scene.cluster, WEB)
        scene.on_loopback[scene.port] = echo
        async with await scene.cluster.open_stream(WEB) as stream:
            await stream.send_all(b"first bytes")
            assert await stream.receive_some() == b"first bytes"
        refused = scene.server.totals.connections[refusal.reason]
        scene.on_loopback[scene.port] = greet("by port-forward")
        assert await greeting(scene.cluster, WEB) == "by port-forward"
        assert scene.server.totals.connections[refusal.reason] == refused


async def test_a_port_that_both_refuse_is_refused_and_nothing_is_remembered(caplog):
    async with open_scene(greet("unused")) as scene:
        with pytest.raises(Refused, match="connection refused"):
            await greeting(scene.cluster, Target.pod("web-0", port=1))
        assert scene.server.totals.connections["refused"]
    assert "using the relay" not in caplog.text


async def test_http_goes_on_to_proxy_when_there_is_no_relay_pod():
    async with open_scene(web(b"by relay")) as scene:
        scene.api.delete("pods", "relay-0", "door")
        with pytest.raises(Refused, match="nor does the relay work: no relay runs in namespace door"):
            await scene.cluster.request("GET", WEB)
        assert scene.api.seen("get", "services/proxy")


async def test_a_403_of_port_forward_never_leads_to_the_relay():
    async with open_scene(greet("by relay")) as scene:
        scene.api.fail(403, resource="pods/portforward", times=2)
        with pytest.raises(Forbidden):
            await greeting(scene.cluster, WEB)
        assert not scene.server.sessions


@pytest.mark.parametrize("http", [False, True])
async def test_a_right_that_is_taken_away_ends_the_use_of_the_relay(http, monkeypatch):
    async def ask():
        if http:
            return (await scene.cluster.request("GET", WEB)).content.decode()
        return await greeting(scene.cluster, WEB)

    pauses = iter([0, 1000])  # so port-forward is tried once more, and then no more
    monkeypatch.setattr(fallback, "Backoff", lambda *_: SimpleNamespace(next=pauses.__next__))
    async with open_scene(web(b"by relay") if http else greet("by relay")) as scene:
        assert await ask() == "by relay"
        scene.api.forbid(resource="pods/portforward")
        scene.api.forbid(resource="services/proxy")
        for pool in lifetime_of(scene.cluster)._dialers.tunnels._pools.values():
            pool.close_idle()  # an open tunnel outlives its right
        for _ in range(2):
            with pytest.raises(Forbidden):
                await ask()


async def test_a_request_that_the_relay_delivered_is_not_sent_again_by_proxy():
    async def hang_up(stream):
        arrived.append(await stream.receive_some())
        await stream.aclose()

    arrived = []
    async with open_scene(hang_up) as scene:
        with pytest.raises(Cut):
            await scene.cluster.request("POST", WEB, content=b"pay")
        assert len(arrived) == 1 and not scene.api.seen(resource="services/proxy")


async def test_a_session_outlives_an_unready_pod_a_404_and_a_403_but_not_the_pods_end():
    async with open_scene(greet("hello")) as scene:
        target = Target.host(scene.pod_ip, port=scene.port)
        stream = await scene.cluster.open_stream(target)
        await stream.receive_some()
        scene.api.set_ready("relay-0", False, "door")
        scene.api.fail(404, resource="pods/portforward", times=2)  # as a restarted kubelet answers
        scene.api.fail(403, resource="pods/portforward", times=2)  # as a restarted apiserver may
        scene.api.cut_connections()
        await stream.send_all(b"x")
        while scene.server.sessions and all(each.is_linked for each in scene.server.sessions.values()):
            await trio.testing.wait_all_tasks_blocked()
        assert await greeting(scene.cluster, target) == "hello"
        assert await stream.receive_some() == b"x"
        scene.api.delete("pods", "relay-0", "door")
        with pytest.raises(Cut, match="the relay door/relay-0 is gone"):
            await stream.receive_some()
        scene.add_relay("relay-1")
        assert await greeting(scene.cluster, target) == "hello"


async def test_a_session_is_not_left_for_another_pods_until_it_has_delivered_all():
    arrived = bytearray()
    ended = trio.Event()

    async def collect(stream):
        await stream.send_all(b"hello\n")
        async for data in stream:
            arrived.extend(data)
        if arrived:
            ended.set()

    async with open_scene(collect) as scene:
        target = Target.host(scene.pod_ip, port=scene.port)
        stream = await scene.cluster.open_stream(target)
        await stream.receive_some()
        relay = lifetime_of(scene.cluster)._dialers.relay
        scene.unreachable.add("relay-0")
        scene.add_relay("relay-1")
        scene.api.cut_connections()
        while relay.status().pod:
            await trio.testing.wait_all_tasks_blocked()
        assert await greeting(scene.cluster, target) == "hello"
        await stream.send_all(b"last")
        stream.close()  # as an HTTP pool does
        relay.tick()
        scene.unreachable.clear()
        with trio.fail_after(10):
            await ended.wait()
    assert arrived == b"last"


def test_all_event_loops_of_a_process_share_one_budget_that_follows_the_memory_budget(monkeypatch):
    async def budget_in_use():
        async with open_scene(greet("hello")) as scene:
            stream = await scene.cluster.open_stream(Target.host(scene.pod_ip, port=scene.port))
            return stream.inner.connection._session.budget

    first = trio.run(budget_in_use)
    monkeypatch.setattr(budget, "limit", 1 << 20)
    assert trio.run(budget_in_use) is first
    assert (first.size, first.used) == (2 << 20, 0)


async def test_an_alias_is_followed_and_a_loop_is_an_error():
    async with open_scene(greet("by relay")) as scene:
        scene.on_loopback[scene.port] = greet("by port-forward")
        ports = [{"name": "www", "port": 80}]
        for each in (alias("a", "b.default.svc.cluster.local.", ports=ports), alias("b", "web.default.svc")):
            scene.api.put(each)
        scene.api.put(alias("outer", scene.pod_ip))
        scene.api.put(alias("loop", "loop.default.svc"))
        assert await greeting(scene.cluster, Target.service("a", port="www")) == "by port-forward"
        assert not scene.server.sessions
        assert await greeting(scene.cluster, Target.service("outer", port=scene.port)) == "by relay"
        with pytest.raises(ConfigError, match="in a loop"):
            await greeting(scene.cluster, Target.service("loop", port=80))


async def test_a_reload_names_the_relay_and_status_shows_its_link(tmp_path):
    async def reload(config):
        changed = daemon.state.changed
        save(file, config)
        daemon.reloader.ask()
        await changed.wait()

    async with open_scene(greet("by relay")) as scene:
        forwards = [{"name": "a", "listen": 0, "target": {"name": "web", "port": 80}}]
        file = save(tmp_path / "forward.yaml", {"forwards": forwards})
        spec = ClusterSpec(scene.api.kubeconfig())
        async with open_daemon(Source(str(file)), spec) as daemon, open_background() as nursery:
            loaded = daemon.state.changed
            nursery.start_soon(daemon.run)
            await loaded.wait()
            await reload({"forwards": forwards, "relay": "door"})
            async with await trio.open_tcp_stream(
                "127.0.0.1", daemon.state.engine.forwards["a"].listener.port
            ) as near:
                assert await near.receive_some() == b"by relay\n"
                status = describe(daemon.state)
    assert status["clusters"][0]["relay"] == {
        "pod": "relay-0",
        "problem": None,
        "connections": 1,
        "resumptions": 0,
    }
    assert status["forwards"][0]["transport"] == "relay"


def test_a_host_is_read_as_people_write_it_and_its_certificate_is_verified():
    assert Target.parse("HOST/Db.Example.internal", port="5432") == Target.host(
        "db.example.internal", port=5432
    )
    assert str(Target.parse("host/[fd00::1]")) == "host/fd00::1"
    assert is_verified(Target.host("db", scheme="https"))


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("host/db:5432", {}, "give the port apart"),
        ("host/a b", {}, "not a host name"),
        ("host/", {}, "not a host name"),
        ("host", {"selector": "a=b"}, "no label selector"),
        ("host/db", {"port": "www"}, "a host's port is a number"),
        ("host/db", {"transport": "portforward"}, "use the transport relay"),
        ("node/a", {"transport": "relay"}, "the relay cannot reach a node"),
    ],
)
def test_a_wrong_host_is_refused_with_its_cure(text, options, words):
    with pytest.raises(ConfigError, match=words):
        Target.parse(text, **options)


def test_a_config_that_needs_a_relay_must_name_one_and_the_flag_wins():
    written = yaml.safe_load((Path(__file__).parents[1] / "data/config-v1-relay.yaml").read_text())

    def load(**changes):
        return parse_config(json.dumps(written | changes), "forward.yaml", Path())

    assert (load().with_relay(None).relay, load().with_relay("flag").relay) == ("relay", "flag")
    with pytest.raises(ConfigError, match="the forward managed needs a relay, and none is named; add --temp"):
        load(relay=None).with_relay(None)
    with pytest.raises(ConfigError, match="none is named for the cluster prod"):
        load(clusters={"prod": {}}).with_relay("flag")
    assert load(clusters={"prod": {}}).with_relay(None, temporary=True).relay is None
    with pytest.raises(ConfigError, match="not a valid namespace"):
        ClusterSpec(relay="../secrets")


def test_inject_grants_the_relays_rights_in_its_namespace(tmp_path):
    target = {"kind": "host", "name": "db.test", "port": 5432}
    file = save(
        tmp_path / "forward.yaml",
        {"relay": "door", "forwards": [{"name": "a", "listen": 5432, "target": target}]},
    )
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "app", "namespace": "home"}}
    pod["spec"] = {"containers": [{"name": "app", "image": "app"}]}
    with Process(FORWARD, "inject", "-", "-f", file, "--image=image", input=yaml.safe_dump(pod)) as process:
        assert process.wait() == 0, process
        [role] = [each for each in yaml.safe_load_all(process.stdout) if each["kind"] == "Role"]
    assert role["metadata"]["namespace"] == "door"
    assert [(rule["resources"], rule["verbs"]) for rule in role["rules"]] == [
        (["pods"], ["list", "watch"]),
        (["pods/portforward"], ["create"]),
    ]
