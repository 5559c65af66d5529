"""Clusters from `clusterSecrets`, on scripted apiservers and a clock that skips every wait."""

import base64
import json
import math
import re
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from forward.concurrency.nurseries import open_background
from forward.config.load import parse_config
from forward.daemon import metrics
from forward.daemon.serve import open_daemon
from forward.daemon.source import Source
from forward.daemon.status import describe, unready_reasons
from forward.dial.tenants import MAX_LOOKUPS, MISS_SECONDS
from forward.forwarders.registry import make_forwarder, needs_of
from forward.kube import mirrors
from forward.model.errors import ConfigError, NotFound
from forward.model.secrets import ClusterSecret
from forward.model.spec import ClusterSpec
from tests.support import rest
from tests.support.apiserver import Apiserver
from tests.support.exchange import echo, web
from tests.support.running import save
from tests.support.scripted import FOR_EVER, skip_waits

OPTIONS = {"allowClusters": ["*"], "allowNamespaces": ["default"]}
GATEWAY = {"name": "gateway", "listen": 0, "protocol": "gateway", "required": True, "options": OPTIONS}
ECHO = {"name": "echo", "listen": 0, "target": {"name": "web", "port": 7, "cluster": "north"}}


class Fleet:
    """A daemon, its management cluster `home`, and two apiservers that can be tenants."""

    def __init__(self, home, north, south, file):
        self.home, self.north, self.south, self.file = home, north, south, file

    def enroll(self, name, kubeconfig, key="value"):
        text = kubeconfig if isinstance(kubeconfig, str) else json.dumps(kubeconfig)
        metadata = {"name": f"{name}-kubeconfig", "namespace": "tenants"}
        self.home.put(
            {"kind": "Secret", "metadata": metadata, "data": {key: base64.b64encode(text.encode()).decode()}}
        )

    def expel(self, name):
        self.home.delete("secrets", f"{name}-kubeconfig", "tenants")

    async def connect(self, forward="gateway"):
        address = self.state.engine.forwards[forward].listener.addresses[0]
        return await trio.open_tcp_stream("127.0.0.1", int(address.rpartition(":")[2]))

    async def get(self, cluster):
        head = f"GET http://web.default.svc/ HTTP/1.1\r\nHost: web\r\nX-Cluster-ID: {cluster}"
        async with await self.connect() as stream:
            await stream.send_all(f"{head}\r\nConnection: close\r\n\r\n".encode())
            answer = b"".join([data async for data in stream]).decode()
        return int(answer.split()[1]), answer.partition("\r\n\r\n")[2]

    async def tunnel(self, cluster):
        stream = await self.connect()
        await stream.send_all(
            f"CONNECT web.default.svc:7 HTTP/1.1\r\nHost: web\r\nX-Cluster-ID: {cluster}\r\n\r\n".encode()
        )
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 200")
        return stream

    async def labels(self):
        await trio.sleep(1.1)  # health is brought up to date once a second
        return set(re.findall(r'cluster="([^"]+)"', await metrics.render(self.state)))


@asynccontextmanager
async def open_fleet(folder, *forwards, **keys):
    async with (
        Apiserver().running() as home,
        Apiserver(tls=True).running() as north,
        Apiserver(tls=True).running() as south,
    ):
        for name, api in {"home": home, "north": north, "south": south}.items():
            api.add_pod("web-0", {8080: web(name.encode()), 7: echo}, labels={"app": "web"})
            api.add_service("web", {"app": "web"}, {("http", 80): 8080, ("echo", 7): 7})
        south.write_kubeconfig(folder / "south")
        config = {"clusterSecrets": {"namespace": "tenants"}, "forwards": forwards or [GATEWAY]} | keys
        save(file := folder / "forward.yaml", config)
        fleet = Fleet(home, north, south, file)
        fleet.enroll("north", north.kubeconfig())
        skip_waits()
        with trio.fail_after(FOR_EVER):
            async with (
                open_daemon(Source(str(file)), ClusterSpec(home.kubeconfig())) as daemon,
                open_background() as nursery,
            ):
                fleet.state, loaded = daemon.state, daemon.state.changed
                nursery.start_soon(daemon.run)
                await loaded.wait()
                yield fleet


async def echoes(stream):
    with suppress(trio.BrokenResourceError):
        await stream.send_all(b"ping")
        assert await stream.receive_some() == b"ping"  # a cut must show as a reset, not as an end
        return True
    return False


async def test_a_tenant_is_read_on_first_use_and_closed_once_unused(mock_clock, tmp_path):
    async with open_fleet(tmp_path) as fleet:
        fleet.enroll("south", fleet.south.kubeconfig())
        assert await fleet.labels() == set()
        assert not fleet.home.seen(resource="secrets")
        assert await fleet.get("north") == (200, "north")
        assert await fleet.labels() == {"north"}
        assert all(
            "metadata.name%3Dnorth-kubeconfig" in each.target for each in fleet.home.seen(resource="secrets")
        )
        await trio.sleep(65)
        assert await fleet.labels() == set()
        before = len(fleet.north.requests), len(fleet.home.seen(resource="secrets"))
        await trio.sleep(30)
        assert (len(fleet.north.requests), len(fleet.home.seen(resource="secrets"))) == before
        assert await fleet.get("north") == (200, "north")


async def test_a_quiet_connection_keeps_its_tenant_open(mock_clock, tmp_path):
    async with open_fleet(tmp_path) as fleet, await fleet.tunnel("north") as stream:
        await trio.sleep(100)
        assert await echoes(stream)


async def test_a_tenant_works_once_its_secret_appears(mock_clock, tmp_path):
    async with open_fleet(tmp_path) as fleet:
        status, text = await fleet.get("south")
        assert (status, text) == (503, "forward: no Secret is named south-kubeconfig in namespace tenants\n")
        assert await fleet.labels() == set()
        fleet.enroll("south", fleet.south.kubeconfig())
        await trio.sleep(MISS_SECONDS)
        assert await fleet.get("south") == (200, "south")


@pytest.mark.parametrize("transport", ["auto", "portforward"])
async def test_a_tenant_is_cut_off_30_s_after_its_secret_is_deleted(mock_clock, tmp_path, transport):
    async with open_fleet(tmp_path, GATEWAY | {"options": OPTIONS | {"transport": transport}}) as fleet:
        fleet.enroll("south", fleet.south.kubeconfig())
        async with await fleet.tunnel("north") as doomed, await fleet.tunnel("south") as other:
            fleet.expel("north")
            await trio.sleep(29)
            assert await echoes(doomed)
            assert await fleet.get("north") == (200, "north")
            await trio.sleep(4)
            assert not await echoes(doomed)
            assert await echoes(other)
        assert (await fleet.get("north"))[0] == 503
        assert await fleet.labels() == {"south"}


async def test_a_response_by_the_apiservers_proxy_is_cut_off_too(mock_clock, tmp_path):
    async def endless(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        while True:
            await stream.send_all(b"1\r\nx\r\n")
            await trio.sleep(1)

    async with open_fleet(tmp_path, GATEWAY | {"options": OPTIONS | {"transport": "proxy"}}) as fleet:
        [handlers] = fleet.north.handlers.values()
        handlers[8080] = endless
        async with open_background() as nursery:
            nursery.start_soon(later, 2, fleet.expel, "north")
            with trio.fail_after(36), pytest.raises(trio.BrokenResourceError):
                await fleet.get("north")


async def later(seconds, function, *arguments):
    await trio.sleep(seconds)
    function(*arguments)


async def test_a_secret_that_is_replaced_or_rotated_drops_nothing(mock_clock, tmp_path):
    async with open_fleet(tmp_path) as fleet, await fleet.tunnel("north") as stream:
        fleet.expel("north")
        await trio.sleep(20)
        fleet.north.token = "rotated"
        fleet.enroll("north", fleet.north.kubeconfig())
        await trio.sleep(20)
        fleet.enroll("north", "half a kubeconfig")
        await trio.sleep(40)
        assert await echoes(stream)
        assert await fleet.get("north") == (200, "north")


async def test_tenants_go_on_while_the_management_cluster_is_away(mock_clock, tmp_path):
    async with open_fleet(tmp_path) as fleet, await fleet.tunnel("north") as stream:
        fleet.home.fail(503, times=math.inf)
        fleet.home.cut_connections()
        await trio.sleep(50)
        assert await echoes(stream)
        assert await fleet.get("north") == (200, "north")
        assert unready_reasons(fleet.state) == []


async def test_a_name_that_moves_to_another_server_leaves_the_old_one(mock_clock, tmp_path):
    async with open_fleet(tmp_path) as fleet, await fleet.tunnel("north") as stream:
        assert await fleet.get("north") == (200, "north")
        fleet.enroll("north", fleet.south.kubeconfig())
        await trio.sleep(3)
        assert await fleet.get("north") == (200, "south")
        assert not await echoes(stream)


async def test_a_forward_follows_its_tenant_as_it_goes_and_comes(mock_clock, tmp_path):
    async with open_fleet(tmp_path, ECHO) as fleet:
        async with await fleet.connect("echo") as stream:
            assert await echoes(stream)
            fleet.expel("north")
            await trio.sleep(33)
            assert not await echoes(stream)
        async with await fleet.connect("echo") as stream:
            assert not await echoes(stream)
        [target] = describe(fleet.state)["forwards"][0]["targets"]
        assert (target["endpoints"], target["problem"]) == (
            [],
            "no Secret is named north-kubeconfig in namespace tenants",
        )
        fleet.enroll("north", fleet.south.kubeconfig())
        await trio.sleep(4)
        async with await fleet.connect("echo") as stream:
            assert await echoes(stream)
        assert fleet.south.tunnels


async def test_a_reload_keeps_a_tenant_open_unless_its_secret_is_another(mock_clock, tmp_path):
    async with open_fleet(tmp_path) as fleet, await fleet.tunnel("north") as stream:
        save(fleet.file, {"clusterSecrets": {"namespace": "tenants"}, "forwards": [GATEWAY, ECHO]})
        await fleet.state.changed.wait()
        assert await echoes(stream)
        save(fleet.file, {"clusterSecrets": {"namespace": "others"}, "forwards": [GATEWAY]})
        await fleet.state.changed.wait()
        assert "in namespace others" in (await fleet.get("north"))[1]
        assert await fleet.labels() == set()


async def test_unknown_names_cost_few_requests_and_do_not_delay_a_known_one(mock_clock, tmp_path):
    async with open_fleet(tmp_path) as fleet:
        assert await fleet.get("north") == (200, "north")
        await trio.sleep(65)
        started, before = trio.current_time(), len(fleet.home.seen("list", "secrets"))
        async with open_background() as nursery:
            for number in range(200):
                nursery.start_soon(fleet.get, f"typo-{number}" if number % 2 else "typo")
            await trio.sleep(MISS_SECONDS / 2)
            assert len(fleet.home.seen("list", "secrets")) - before == MAX_LOOKUPS
            assert await fleet.get("north") == (200, "north")
            assert trio.current_time() - started < MISS_SECONDS
        assert await fleet.labels() == {"north"}


@pytest.mark.parametrize(
    ("name", "status"),
    [("*", 400), ("", 400), ("../x", 400), ("a,b=c", 400), ("n" * 64, 400), ("North", 503)],
)
async def test_what_is_no_name_never_reaches_the_apiserver(mock_clock, tmp_path, name, status):
    async with open_fleet(tmp_path) as fleet:
        assert (await fleet.get(name))[0] == status
        assert not fleet.home.seen(resource="secrets")


@given(st.text("abZ0./{}%,=-_\n é", max_size=8))
def test_a_name_stays_within_one_segment_of_the_url(name):
    with suppress(NotFound):
        secret = ClusterSecret("team-{cluster}", "{cluster}").of(name)
        assert (secret.namespace, secret.name) == (f"team-{name}", name)
        assert re.fullmatch("[a-z0-9][-a-z0-9]*", name)


async def test_a_star_means_listed_clusters_too_but_no_context_or_default(mock_clock, tmp_path):
    async with open_fleet(tmp_path, clusters={"listed": {"kubeconfig": "south"}}) as fleet:
        assert await fleet.get("listed") == (200, "south")
        assert (await fleet.get("scripted"))[0] == 503  # the default cluster's context
        assert not fleet.home.seen(resource="services")


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("user", {"token": None, "exec": {"command": "true"}}, "may not run a command"),
        ("user", {"tokenFile": "token"}, "may not read a file"),
        ("user", {"auth-provider": {"name": "oidc"}}, "may not use an auth-provider"),
        ("cluster", {"certificate-authority": "ca.crt"}, "may not read a file"),
        ("cluster", {"server": "HOME"}, "not an https:// URL"),
        ("cluster", {"proxy-url": "HOME"}, "may not name a proxy"),
    ],
)
async def test_a_tenants_kubeconfig_is_never_trusted(mock_clock, tmp_path, part, change, words):
    async with open_fleet(tmp_path) as fleet:
        kubeconfig = fleet.south.kubeconfig()
        kubeconfig[f"{part}s"][0][part] |= change
        fleet.enroll("south", json.dumps(kubeconfig).replace("HOME", fleet.home.url))
        status, text = await fleet.get("south")
        assert status == 502
        assert re.search(f"the Secret tenants/south-kubeconfig: .*{words}", text)
        assert "set trusted" not in text
        assert not fleet.south.requests
        assert not fleet.home.seen(resource="services")


@pytest.mark.parametrize(
    ("key", "text", "words"),
    [
        ("config", "{}", "has no key value"),
        ("value", "{}", "holds no kubeconfig"),
        ("value", "kind: Config", "defines no context"),
    ],
)
async def test_a_secret_with_no_kubeconfig_never_stands_for_our_own(mock_clock, tmp_path, key, text, words):
    async with open_fleet(tmp_path) as fleet:
        fleet.enroll("south", text, key)
        status, answer = await fleet.get("south")
        assert status == 502
        assert words in answer


@pytest.mark.parametrize("is_listed", [False, True])
async def test_a_silent_tenant_delays_no_other_and_leaves_the_gateway_ready(mock_clock, tmp_path, is_listed):
    gateway = GATEWAY | {"options": {"allowClusters": ["north", "south"]}}
    async with open_fleet(
        tmp_path, gateway, clusters={"south": {"kubeconfig": "south"}} if is_listed else {}
    ) as fleet:
        fleet.enroll("south", fleet.south.kubeconfig())
        fleet.south.hang(times=math.inf)
        async with open_background() as nursery:
            for _ in range(20):
                nursery.start_soon(fleet.get, "south")
            await trio.sleep(1)
            with trio.fail_after(1):
                assert await fleet.get("north") == (200, "north")
            await trio.sleep(40)
        assert {each["name"]: each["up"] for each in describe(fleet.state)["clusters"]}["south"] is False
        assert unready_reasons(fleet.state) == []


async def test_a_silent_tenants_clients_leave_places_for_the_others(mock_clock, tmp_path):
    async with open_fleet(tmp_path, GATEWAY | {"maxConnections": 8}) as fleet, open_background() as nursery:
        fleet.enroll("south", fleet.south.kubeconfig())
        fleet.south.hang(times=math.inf)
        for _ in range(12):
            nursery.start_soon(fleet.get, "south")
            await trio.sleep(0.1)
        assert await fleet.get("north") == (200, "north")
        assert "6 clients are waiting for the cluster south" in (await fleet.get("south"))[1]


async def test_a_tenants_malformed_answer_ends_no_other_tenant(mock_clock, tmp_path, caplog):
    async with open_fleet(tmp_path) as fleet, await fleet.tunnel("north") as stream:
        fleet.enroll("south", fleet.south.kubeconfig())
        assert await fleet.get("south") == (200, "south")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                mirrors._Mirror, "_apply", lambda *_: 1 / 0
            )  # as an object of the wrong shape would
            fleet.south.set_ready("web-0", True)
            await trio.sleep(1)
        assert "the cluster south is closed after a fault" in caplog.text
        assert await echoes(stream)
        assert await fleet.get("south") == (200, "south")


def bulky(number):
    """A pod of `web` that is 60 KB as text, and over a megabyte once it is parsed."""
    metadata = {"name": f"bulky-{number}", "namespace": "default", "labels": {"app": "web"}}
    ports = [{"containerPort": 1, "padding": [{}] * 15_000}]
    spec = {"containers": [{"name": "main", "ports": ports}]}
    return {"kind": "Pod", "metadata": metadata, "spec": spec, "status": {"podIP": "127.3.0.1"}}


@pytest.fixture
def small_quota(monkeypatch):
    monkeypatch.setattr("forward.kube.quota.TENANT_BYTES", 8 << 20)
    monkeypatch.setattr("forward.kube.quota.TENANT_PAGES", 20)


@pytest.mark.parametrize("way", ["one answer", "many pages", "a watch"])
async def test_a_tenant_that_sends_too_much_fails_alone_and_recovers(mock_clock, tmp_path, small_quota, way):
    async with open_fleet(tmp_path) as fleet, await fleet.tunnel("north") as stream:
        fleet.enroll("south", fleet.south.kubeconfig())
        fleet.south.page_size = 1 if way == "many pages" else None
        if way == "a watch":
            assert await fleet.get("south") == (200, "south")
        for number in range(8):
            fleet.south.put(bulky(number))
            await trio.sleep(0.1)
        status, text = await fleet.get("south")
        assert status == 503
        assert "more than 8 MiB" in text
        assert await echoes(stream)
        assert await fleet.get("north") == (200, "north")
        for number in range(8):
            fleet.south.delete("pods", f"bulky-{number}")
        await trio.sleep(31)
        assert await fleet.get("south") == (200, "south")


async def test_a_tenants_endless_list_is_given_up(mock_clock, tmp_path, small_quota, monkeypatch):
    listing = rest.listing

    def endless(api, request, page_size):
        if api is fleet.south and len(api.requests) < 100:
            return {"kind": "List", "metadata": {"continue": "1-0"}, "items": []}
        return listing(api, request, page_size)

    async with open_fleet(tmp_path) as fleet:
        monkeypatch.setattr(rest, "listing", endless)
        fleet.enroll("south", fleet.south.kubeconfig())
        status, text = await fleet.get("south")
        assert status == 503
        assert "more than 20 pages" in text


async def test_a_tenant_is_charged_only_for_what_is_still_held(mock_clock, tmp_path, small_quota):
    async with open_fleet(tmp_path) as fleet:
        for turn in range(18):
            fleet.north.put(bulky(0))
            await trio.sleep(0.1)
            if turn % 3 == 1:
                fleet.north.expire_watches()
            elif turn % 3 == 2:
                fleet.north.delete("pods", "bulky-0")
            await trio.sleep(3)
            assert await fleet.get("north") == (200, "north")
        quota = fleet.state.engine.clusters.current()["north"].api.quota
        assert 0 < quota.used < 100_000
    assert quota.used == 0


async def test_a_listed_cluster_has_no_quota(mock_clock, tmp_path, small_quota):
    async with open_fleet(tmp_path, clusters={"listed": {"kubeconfig": "south"}}) as fleet:
        for number in range(8):
            fleet.south.put(bulky(number))
        assert await fleet.get("listed") == (200, "south")


@pytest.mark.parametrize(
    ("secrets", "forward", "words"),
    [
        ("{name: kubeconfig}", ECHO, "clusterSecrets: every cluster would have the same Secret"),
        ("{namespace: {cluster}}", ECHO, "put it in quotes"),
        ('{name: "{tenant}-kubeconfig"}', ECHO, "clusterSecrets.name: .* is not valid here"),
        ("{}", GATEWAY | {"options": {"allowClusters": ["*"]}}, "allowClusters: .*set allowNamespaces"),
        (
            "{}",
            GATEWAY | {"options": {"allowClusters": ["North"]}},
            r"allowClusters\[0\]: .*no Secret can be named",
        ),
        ("null", GATEWAY, r"no cluster for \* to stand for"),
        ("null", ECHO, "there is no cluster 'north'"),
        ("{}", ECHO | {"target": ECHO["target"] | {"transport": "direct"}}, "transport: .*not trusted"),
    ],
)
def test_a_mistake_in_the_config_is_named(secrets, forward, words):
    text = f"clusterSecrets: {secrets}\nforwards: [{json.dumps(forward)}]"
    with pytest.raises(ConfigError, match=words):
        parse_config(text, "forward.yaml", Path(), make_forwarder, needs_of=needs_of)
