"""The long-running process, in this one, against the scripted apiserver."""

import itertools
import json
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import trio

import forward
from forward.daemon import admin, ingress, reload
from forward.daemon.serve import open_daemon
from forward.daemon.source import Source
from forward.daemon.status import describe
from forward.http import server
from forward.model.spec import ClusterSpec
from forward.net.budget import budget
from tests.support.apiserver import Apiserver
from tests.support.clients import free_port, is_listening
from tests.support.exchange import greet
from tests.support.running import save

POD = {"name": "a", "listen": 0, "target": {"kind": "pod", "name": "pod", "port": 7}}
INGRESS = {"name": "shop", "service": "front"}
URLS = {"https://shop.example.com": 8080}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(reload, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(reload, "SETTLE_SECONDS", 0.01)
    monkeypatch.setattr(ingress, "RETRY_SECONDS", 0.01)


async def until(condition):
    with trio.fail_after(20):
        for _ in itertools.count():
            if condition():
                return
            await trio.sleep(0.005)


@asynccontextmanager
async def cluster(greeting="one"):
    async with Apiserver().running() as api:
        api.add_pod("pod", {7: greet(greeting)})
        yield api


class Process:
    def __init__(self, daemon, file, api):
        self.daemon, self.state, self.file, self.api = daemon, daemon.state, file, api

    async def reload(self, config, result="success"):
        before = self.state.reloads[result]
        save(self.file, config)
        await until(lambda: self.state.reloads[result] > before)

    async def connect(self, name):
        stream = await trio.open_tcp_stream("127.0.0.1", self.state.engine.forwards[name].listener.port)
        return stream, (await stream.receive_some()).strip()

    async def connect_to_admin(self):
        return await trio.open_tcp_stream("127.0.0.1", self.state.engine.admin.listener.port)

    async def ask(self, request):
        async with await self.connect_to_admin() as stream:
            await stream.send_all(request)
            await stream.send_eof()
            return b"".join([chunk async for chunk in stream])

    def ingresses(self):
        return [each["metadata"]["name"] for each in self.api.list("ingresses")]


@asynccontextmanager
async def running(folder, config):
    file = save(folder / "forward.yaml", config)
    async with (
        cluster() as api,
        open_daemon(Source(str(file)), ClusterSpec(api.kubeconfig())) as daemon,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(daemon.run)
        await until(lambda: daemon.state.loaded_at)
        yield Process(daemon, file, api)
        nursery.cancel_scope.cancel()


async def echoes(stream):
    await stream.send_all(b"x")
    return await stream.receive_some() == b"x"


async def test_a_reload_sets_the_memory_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "limit", 0)
    async with running(tmp_path, {"forwards": [POD]}) as process:
        assert budget.limit == 16 << 20
        await process.reload({"forwards": [POD], "memoryBudget": "1Gi"})
        assert budget.limit == 1 << 30


async def test_a_busy_port_changes_nothing_until_it_is_free(tmp_path):
    old_admin, new_admin = free_port(), free_port()
    async with running(tmp_path, {"admin": {"listen": old_admin}, "forwards": [POD]}) as process:
        with socket.create_server(("127.0.0.1", 0)) as busy:
            other = POD | {"name": "b", "listen": busy.getsockname()[1]}
            config = {"admin": {"listen": new_admin}, "clusters": {"new": {}}, "forwards": [other]}
            await process.reload(config, "failure")
            assert "address already in use" in process.state.reload_error
            assert b"200 OK" in await process.ask(b"GET /readyz HTTP/1.0\r\n\r\n")
            assert (list(process.state.engine.forwards), process.state.config.clusters) == (["a"], {})
        await until(lambda: process.state.reload_error is None)
        assert (list(process.state.engine.forwards), process.state.reloads) == (
            ["b"],
            {"success": 1, "failure": 1},
        )
        assert (is_listening(old_admin), is_listening(new_admin)) == (False, True)


async def test_the_admin_server_swaps_ports_with_a_forward_and_can_be_dropped(tmp_path):
    one, two = free_port(), free_port()
    async with running(tmp_path, {"admin": {"listen": one}, "forwards": [POD | {"listen": two}]}) as process:
        await process.reload({"admin": {"listen": two}, "forwards": [POD | {"listen": one}]})
        assert (
            process.state.engine.admin.listener.port,
            process.state.engine.forwards["a"].listener.port,
        ) == (
            two,
            one,
        )
        await process.reload({"forwards": []})
        assert not is_listening(two)


async def test_a_changed_cluster_serves_new_connections_and_the_old_one_closes_once_drained(tmp_path):
    def config(kubeconfig):
        remote = {"name": "b", "listen": 0, "target": POD["target"] | {"cluster": "far"}}
        return {"clusters": {"far": {"kubeconfig": kubeconfig}}, "forwards": [POD, remote]}

    async with cluster("old") as old, cluster("new") as new:
        old.write_kubeconfig(tmp_path / "old"), new.write_kubeconfig(tmp_path / "new")
        async with running(tmp_path, config("old")) as process:
            unchanged = process.state.engine.forwards["a"]
            before, greeting = await process.connect("b")
            await process.reload(config("new"))
            after, new_greeting = await process.connect("b")
            assert (greeting, new_greeting) == (b"old", b"new")
            assert process.state.engine.forwards["a"] is unchanged
            assert [each["connections"]["active"] for each in describe(process.state)["forwards"]] == [0, 2]
            assert await echoes(before)
            await before.aclose()
            await until(lambda: not old.watches and all(tunnel.closed for tunnel in old.tunnels))
            assert await echoes(after)


async def test_a_file_that_vanishes_for_a_while_costs_no_connection(tmp_path):
    async with running(tmp_path, {"forwards": [POD]}) as process:
        stream, _ = await process.connect("a")
        process.file.unlink()
        await until(lambda: process.state.reload_error)
        await process.reload({"forwards": [POD]})
        assert process.state.reload_error is None
        assert await echoes(stream)


def far_config(**cluster):
    far = POD | {"name": "b", "target": POD["target"] | {"cluster": "far"}}
    return {"forwards": [POD, far], "clusters": {"far": {"kubeconfig": "far"} | cluster}}


BRIEF_DRAIN = {"shutdown": {"drain": 2}}


@pytest.mark.parametrize(
    "half",
    [
        {"forwards": [POD]},
        {"forwards": [POD, POD | {"name": "b"}]},
        far_config() | {"clusters": {"far": {}}},
    ],
    ids=["missing", "changed", "its cluster changed"],
)
async def test_a_forward_that_returns_unchanged_keeps_its_connections(tmp_path, half):
    async with cluster("far") as far:
        far.write_kubeconfig(tmp_path / "far")
        async with running(tmp_path, far_config()) as process:
            (kept, _), (witness, _) = await process.connect("b"), await process.connect("a")
            await process.reload(half | BRIEF_DRAIN)
            await process.reload(far_config())
            # This drain begins after the first, so it also ends after it.
            await process.reload(far_config() | {"forwards": far_config()["forwards"][1:]} | BRIEF_DRAIN)
            with pytest.raises(trio.BrokenResourceError):
                await witness.receive_some()
            assert await echoes(kept)
            assert (await process.connect("b"))[1] == b"far"
            [status] = describe(process.state)["forwards"]
            assert (status["state"], status["connections"]["active"]) == ("ready", 2)
            await process.reload({"forwards": [], "shutdown": {"drain": 0}})
            with pytest.raises(trio.BrokenResourceError):
                await kept.receive_some()
            await until(lambda: not far.watches)


async def test_a_forward_that_returns_to_another_cluster_drains_all_the_same(tmp_path):
    async with cluster("far") as far:
        far.write_kubeconfig(tmp_path / "far")
        async with running(tmp_path, far_config()) as process:
            old, _ = await process.connect("b")
            await process.reload({"forwards": []} | BRIEF_DRAIN)
            await process.reload(far_config(trusted=True))
            with trio.fail_after(20), pytest.raises(trio.BrokenResourceError):
                await old.receive_some()


async def test_a_file_is_not_taken_while_it_is_still_growing(tmp_path, monkeypatch):
    steps, look = iter(range(1, 6)), Source.look

    def look_at_a_growing_file(source):
        if count := next(steps, None):
            save(tmp_path / "forward.yaml", {"forwards": [POD | {"name": f"f{n}"} for n in range(count)]})
        return look(source)

    monkeypatch.setattr(Source, "look", look_at_a_growing_file)
    async with running(tmp_path, {"forwards": []}) as process:
        await until(lambda: process.state.reloads["success"])
        assert len(process.state.engine.forwards) == 5


def test_a_pipe_is_read_once():
    reader, writer = os.pipe()
    os.write(writer, json.dumps({"forwards": [POD]}).encode())
    os.close(writer)
    with open(reader):
        source = Source(f"/dev/fd/{reader}")
        assert len(source.load().forwards) == 1
        assert source.look() == source.loaded
        with pytest.raises(forward.ConfigError, match="read only once"):
            source.load()


def test_the_admin_routes_are_the_promised_ones():
    assert list(admin.ROUTES) == ["/startup", "/livez", "/readyz", "/metrics", "/status", "/quit"]


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"GET /status?x HTTP/1.1\r\nHost: [::1]:1", 200),
        (b"GET /status HTTP/1.0", 200),
        (b"GET /livez HTTP/1.1\r\nHost: example.com\r\nOrigin: null", 200),
        (b"GET /status HTTP/1.1\r\nHost: localhost.example.com", 403),
        (b"POST /quit HTTP/1.1\r\nHost: 127.0.0.1.example.com", 403),
        (b"POST /quit HTTP/1.1\r\nHost: localhost\r\nOrigin: http://localhost", 403),
        (b"GET /quit HTTP/1.1\r\nHost: localhost", 405),
        (b"GET / HTTP/1.1\r\nHost: localhost", 404),
        (b"\x16\x03\x01", 400),
        (b"GET /livez HTTP/1.0\r\nX: " + b"x" * server.MAX_HEAD, 431),
    ],
    ids=lambda value: str(value)[:60],
)
async def test_the_admin_server_answers_only_what_it_should(tmp_path, head, status):
    async with running(tmp_path, {"admin": {"listen": 0}, "forwards": []}) as process:
        assert (await process.ask(head + b"\r\n\r\n")).startswith(b"HTTP/1.1 %d " % status)
        assert not process.state.stopping.is_set()


async def test_silent_clients_cannot_keep_a_probe_out(tmp_path):
    async with running(tmp_path, {"admin": {"listen": 0}, "forwards": []}) as process:
        silent = [await process.connect_to_admin() for _ in range(server.MAX_CONNECTIONS + 1)]
        with trio.fail_after(server.CONNECTION_SECONDS / 2):
            assert await silent[0].receive_some() == b""
            answer = await process.ask(b"HEAD /livez HTTP/1.0\r\n\r\n")
        assert answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"\r\n\r\n")


async def test_a_silent_admin_client_is_dropped_in_time(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "CONNECTION_SECONDS", 0.01)
    async with running(tmp_path, {"admin": {"listen": 0}, "forwards": []}) as process:
        with trio.fail_after(20):
            assert await (await process.connect_to_admin()).receive_some() == b""


async def test_a_required_forward_is_ready_only_while_every_target_has_a_pod(tmp_path):
    routes = [{"path": "/x", "target": POD["target"] | {"name": "late"}}]
    config = {"forwards": [POD | {"protocol": "http", "required": True, "routes": routes}]}
    async with running(tmp_path, config) as process:
        await until(lambda: describe(process.state)["forwards"][0]["state"] == "degraded")
        assert not describe(process.state)["ready"]
        process.api.add_pod("late", {7: greet("late")})
        await until(lambda: describe(process.state)["ready"])
        process.api.delete("pods", "pod")
        await until(lambda: not describe(process.state)["ready"])


def published(**block):
    routes = [{"externalUrl": "https://shop.example.com", "target": POD["target"]}]
    shop = {"name": "shop", "listen": free_port(), "protocol": "http", "routes": routes}
    return {"forwards": [shop], "ingress": INGRESS | block}


async def test_the_ingress_follows_a_rename_and_goes_with_its_block(tmp_path):
    async with running(tmp_path, published()) as process:
        await until(lambda: process.ingresses() == ["shop"])
        await process.reload(published(name="store"))
        await until(lambda: process.ingresses() == ["store"])
        await process.reload(published(name="store", service="other"))
        await until(lambda: '"other"' in json.dumps(process.api.get("ingresses", "store")))
        await process.reload({"forwards": []})
        await until(lambda: not process.ingresses())
        assert describe(process.state)["ingress"] is None


async def test_a_refused_ingress_is_reported_and_tried_again_and_needs_no_watch(tmp_path):
    async with running(tmp_path, {"forwards": [POD]}) as process:
        process.api.forbid(resource="ingresses")
        await process.reload(published())
        await until(lambda: process.state.ingress_error)
        assert "ingresses" in describe(process.state)["ingress"]["error"]
        process.api.faults.clear()
        process.api.forbid("list", "ingresses")
        await until(lambda: process.ingresses() and not process.state.ingress_error)
        process.api.delete("ingresses", "shop")
        await until(process.ingresses)


@asynccontextmanager
async def library():
    async with cluster() as api, forward.connect(kubeconfig=api.kubeconfig()) as connected:

        async def reconcile(**changes):
            return await forward.reconcile_ingress(
                connected, "shop", **{"service": "front", "urls": URLS} | changes
            )

        yield api, reconcile


async def test_reconciling_removes_only_what_it_once_set():
    async with library() as (api, reconcile):
        assert await reconcile(annotations={"a": "1", "b": "2"}, class_name="ours") == "created"
        assert await reconcile(annotations={"a": "1"}) == "updated"
        live = api.get("ingresses", "shop")
        assert "b" not in live["metadata"]["annotations"] and "ingressClassName" not in live["spec"]
        live["metadata"]["annotations"]["theirs"], live["spec"]["ingressClassName"] = "x", "default"
        live = api.put(live)
        assert await reconcile(annotations={"a": "1"}) == "unchanged"
        assert api.get("ingresses", "shop") == live
        assert [await reconcile(urls={}), await reconcile(urls={})] == ["deleted", "absent"]


async def test_reconciling_neither_takes_nor_deletes_the_ingress_of_another_service():
    async with library() as (api, reconcile):
        await reconcile(service="rival")
        before = api.get("ingresses", "shop")
        with pytest.raises(forward.Conflict, match="behind the Service rival"):
            await reconcile()
        assert await reconcile(urls={}) == "absent"
        assert api.get("ingresses", "shop") == before


async def test_a_lost_race_is_run_again_but_not_for_ever():
    async with library() as (api, reconcile):
        api.fail(409, "create", "ingresses")
        assert await reconcile() == "created"
        api.fail(409, "update", "ingresses", times=100)
        with pytest.raises(forward.Conflict):
            await reconcile(secret_name="tls")


@pytest.mark.parametrize(
    "urls", [["https://a.example.com"], {"a.example.com": 80}, {"http://a.example.com": 0}]
)
async def test_wrong_urls_are_refused_before_any_request(urls):
    async with library() as (api, reconcile):
        with pytest.raises(forward.ConfigError):
            await reconcile(urls=urls)
        assert not api.seen(resource="ingresses")


@pytest.mark.parametrize(
    ("module", "spared"),
    [
        ("forward.cli.admin, forward.cli.run", "pydantic yaml rich prometheus_client kubernetes"),
        ("forward.daemon.serve", "pydantic rich prometheus_client kubernetes"),
    ],
)
def test_heavy_libraries_are_not_loaded_before_they_are_needed(module, spared):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not set(spared.split()) & set(loaded.split())
