"""Whether a cluster is up: the timing on a mock clock, and the daemon against the scripted apiserver."""

import logging
import math
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio

from forward.calls import response  # noqa: F401  # it defines an error
from forward.concurrency.nurseries import open_background
from forward.daemon import health, metrics, monitor
from forward.daemon.rows import notes
from forward.daemon.serve import open_daemon
from forward.daemon.source import Source
from forward.daemon.status import describe, unready_reasons
from forward.kube.heartbeat import PROBE_SECONDS
from forward.model.errors import ForwardError, Timeout, Unauthorized
from forward.model.spec import ClusterSpec
from forward.model.target import Target
from tests.support.apiserver import Apiserver
from tests.support.exchange import echo
from tests.support.running import save


class Api:
    """What `Health` sees of a client. `manner` is how the apiserver treats it."""

    def __init__(self, watches):
        self.watches, self.manner, self.calls = watches, "answers", 0
        self.succeeded_at, self.last_success = -math.inf, None
        self.credentials = SimpleNamespace(rotations=0)

    def ask(self):
        if self.manner == "answers":
            self.succeeded_at = self.last_success = trio.current_time()

    async def call(self, method, path, timeout):
        self.calls += 1
        if self.manner == "logs in":
            await trio.sleep(60)
            self.manner = "answers"
        await trio.sleep(timeout if self.manner == "is silent" else 0.3)
        if self.manner != "answers":
            raise Unauthorized("401") if self.manner == "refuses" else Timeout("no answer")
        self.ask()


@asynccontextmanager
async def followed(watches, phase=0):
    async def every(seconds, function, delay=0):
        await trio.sleep(delay)
        while True:
            function()
            await trio.sleep(seconds)

    api = Api(watches)
    async with open_background() as nursery:
        subject = health.Health("prod", api, nursery)
        if watches:
            nursery.start_soon(every, PROBE_SECONDS + 0.1, api.ask)
        nursery.start_soon(every, monitor.TICK_SECONDS, subject.tick, 0.01 + phase)
        yield api, subject


async def seconds_until(condition, limit=60):
    start = trio.current_time()
    with trio.fail_after(limit):
        while True:
            if condition():
                return trio.current_time() - start
            await trio.sleep(0.05)


@pytest.mark.parametrize("manner", ["refuses", "is silent"])
@pytest.mark.parametrize("watches", [0, 2])
async def test_an_outage_shows_within_15_s_and_counts_15_s_later(autojump_clock, manner, watches):
    for phase in (0, 0.3, 0.6, 0.9):
        async with followed(watches, phase) as (api, subject):
            await trio.sleep(20)
            await seconds_until(lambda: trio.current_time() < api.succeeded_at + 0.06)  # the worst moment
            assert subject.is_up
            api.manner = manner
            assert await seconds_until(lambda: not subject.is_up) < 14.6
            assert await seconds_until(lambda: subject.lasting_problem) == pytest.approx(15, abs=0.1)
            api.manner = "answers"
            assert await seconds_until(lambda: subject.is_up and not subject.lasting_problem) < 12


@pytest.mark.parametrize(("watches", "probes"), [(0, 20), (2, 0)])
async def test_only_a_cluster_with_no_watch_is_probed(autojump_clock, watches, probes):
    async with followed(watches) as (api, subject):
        await trio.sleep(119)
        assert (api.calls, subject.is_up) == (probes, True)


async def test_a_slow_login_shows_as_an_outage_but_is_left_to_finish(autojump_clock):
    async with followed(0) as (api, subject):
        api.manner = "logs in"
        assert await seconds_until(lambda: subject.outage) < 15
        await seconds_until(lambda: subject.is_up)
        assert api.calls == 1


async def test_a_long_outage_logs_each_kind_of_cause_once(autojump_clock, caplog):
    caplog.set_level(logging.INFO, "forward")
    async with followed(0) as (api, _):
        for api.manner in ["refuses", "is silent"] * 3 + ["answers", "refuses"]:
            await trio.sleep(60)
    assert [(each.cluster, getattr(each, "reason", "up")) for each in caplog.records] == [
        ("prod", reason) for reason in ("unauthorized", "timeout", "up", "unauthorized")
    ]


def test_every_reason_of_a_connection_has_its_counter():
    def reasons(kind):
        own = {kind.reason} if kind.__module__.startswith("forward.") else set()
        return own.union(*map(reasons, kind.__subclasses__()))

    assert set(metrics.REASONS) == reasons(ForwardError) - {"listen"}


def forward_to(cluster, **keys):
    target = {"kind": "pod", "name": "pod", "port": 7, "transport": "proxy", "cluster": cluster}
    return {"name": cluster or "own", "listen": 0, "protocol": "http", "target": target} | keys


@pytest.fixture
async def run(tmp_path, monkeypatch, nursery):
    """Starts a daemon whose default cluster has no credentials, beside the apiserver of `far` and `spare`."""
    monkeypatch.setattr(monitor, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(health, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(health, "GRACE_SECONDS", 0)

    async def serve(forwards, task_status):
        async with Apiserver(tls=True).running() as api:
            api.add_pod("pod", {7: echo})
            api.write_kubeconfig(tmp_path / "far")
            clusters = {name: {"kubeconfig": "far"} for name in ("far", "spare")}
            file = save(tmp_path / "forward.yaml", {"clusters": clusters, "forwards": forwards})
            async with open_daemon(Source(str(file)), ClusterSpec(str(tmp_path / "none"))) as daemon:
                task_status.started((api, daemon.state))
                await daemon.run()

    return lambda *forwards: nursery.start(serve, forwards)


def ups(state):
    return {each["name"]: each["up"] for each in describe(state)["clusters"]}


async def test_a_revoked_token_shows_everywhere_until_the_kubeconfig_is_rotated(run, tmp_path, caplog):
    caplog.set_level(logging.INFO, "forward")
    api, state = await run(forward_to("far", required=True))
    await seconds_until(lambda: ups(state) == {"far": True})
    api.token = "another"
    await seconds_until(lambda: ups(state) == {"far": False})
    assert unready_reasons(state, with_causes=False) == [
        "far needs the cluster far, which is down: unauthorized"
    ]
    assert "(401)" in notes(describe(state))[0]
    assert 'forward_cluster_up{cluster="far"} 0.0' in await metrics.render(state)
    api.write_kubeconfig(tmp_path / "new").replace(tmp_path / "far")
    await seconds_until(lambda: ups(state) == {"far": True})
    assert unready_reasons(state) == notes(describe(state)) == []
    down, rotated, up = (each.message for each in caplog.records if hasattr(each, "cluster"))
    assert "far is down" in down and "rotated kubeconfig" in rotated and "far is up again" in up


@pytest.mark.parametrize(("status", "is_up"), [(403, True), (429, True), (503, False)])
async def test_a_refusal_is_no_outage_but_a_server_error_is(run, status, is_up):
    api, state = await run(forward_to("far"))
    await seconds_until(lambda: ups(state) == {"far": True})
    api.fail(status, times=math.inf)
    asked = len(api.requests)
    await seconds_until(lambda: len(api.requests) > asked + 2)
    assert ups(state) == {"far": is_up}


async def test_only_the_clusters_of_a_required_forward_decide_readiness(run):
    url = {"name": "url", "listen": 0, "protocol": "http", "target": {"url": "http://127.0.0.1:1"}}
    _, state = await run(forward_to("far", required=True), forward_to(None), url | {"required": True})
    await seconds_until(lambda: ups(state) == {None: False, "far": True} and state.health[None].outage)
    assert unready_reasons(state) == []


async def test_a_gateway_uses_the_default_cluster_and_those_that_it_allows(run):
    options = {"allowClusters": ["spare"], "allowDefaultCluster": True}
    gateway = {"name": "g", "listen": 0, "protocol": "gateway", "options": options}
    _, state = await run(gateway | {"required": True})
    await seconds_until(lambda: ups(state) == {None: False, "spare": True} and unready_reasons(state))
    assert unready_reasons(state, with_causes=False) == ["g needs the default cluster, which is down: config"]


async def test_a_gateway_for_named_clusters_is_ready_without_the_default_one(run):
    gateway = {"name": "g", "listen": 0, "protocol": "gateway", "options": {"allowClusters": ["spare"]}}
    _, state = await run(gateway | {"required": True})
    await seconds_until(lambda: ups(state) == {"spare": True})
    assert unready_reasons(state) == []


async def test_a_plug_in_that_picks_its_targets_uses_the_clusters_that_it_has_picked(run):
    url = {"name": "mine", "listen": 0, "protocol": "http", "target": {"url": "http://127.0.0.1:1"}}
    _, state = await run(url)
    await seconds_until(lambda: state.loaded_at)
    context = state.engine.forwards["mine"].context
    await (await context.open_stream(Target("pod", "pod", port=7, cluster="spare"))).aclose()
    await seconds_until(lambda: ups(state) == {"spare": True})


async def test_a_cluster_that_a_reload_leaves_unused_is_no_longer_reported(run, tmp_path):
    _, state = await run(forward_to(None))
    await seconds_until(lambda: ups(state) == {None: False})
    save(tmp_path / "forward.yaml", {"forwards": []})
    await seconds_until(lambda: ups(state) == {})
