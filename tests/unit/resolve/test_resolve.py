"""Keeping a target's endpoints current, and reaching one of them, against the scripted apiserver."""

import json
import math

import pytest
import trio
import trio.testing

from forward.credentials import cache as credentials
from forward.dial.dialers import open_dialers
from forward.kube import mirrors
from forward.kube import watch as watch_module
from forward.model.errors import ConfigError, NoEndpoint, NotFound, Refused, Unavailable
from forward.model.spec import ClusterSpec, Timeouts
from forward.model.target import Target
from forward.transports.portforward.upgrade import UPGRADE_SECONDS
from tests.support.apiserver import Apiserver, Fault
from tests.support.exchange import greet
from tests.support.waiting import until

WEB = Target.service("web", port=80)


def add_pod(api, name, app="web", **options):
    return api.add_pod(name, {8080: greet(name), 9090: greet(f"{name} again")}, {"app": app}, **options)


@pytest.fixture
async def api():
    async with Apiserver().running() as api:
        add_pod(api, "a")
        api.add_service("web", {"app": "web"}, {80: 8080})
        yield api


@pytest.fixture
async def dialers(api):
    async with open_dialers(ClusterSpec(api.kubeconfig())) as dialers:
        yield dialers


@pytest.fixture(params=["by slices", "by polling pods"])
async def web(request, api, dialers, monkeypatch):
    if request.param == "by polling pods":
        monkeypatch.setattr(watch_module, "POLL_SECONDS", 0.02)
        for verb, resource in [("watch", None), ("list", "services"), (None, "endpointslices")]:
            api.forbid(verb, resource)
    await finds(dialer := dialers.get(WEB), "a:8080")
    return dialer


def found(dialer):
    return {f"{endpoint.name}:{endpoint.port}" for endpoint in dialer.status(http=False).endpoints}


async def finds(dialer, *endpoints):
    if not dialer.holders:
        dialer.hold()
    await until(lambda: found(dialer) == set(endpoints))


async def greeting(dialer, timeout=10):
    async with await dialer.open_stream(Timeouts(connect=timeout)) as stream:
        return (await stream.receive_some()).decode().strip()


async def test_only_ready_pods_that_are_not_terminating_count(api, web):
    add_pod(api, "other", app="other")
    add_pod(api, "b", ready=False)
    pod = add_pod(api, "c")
    await finds(web, "a:8080", "c:8080")
    api.set_ready("b", True)
    api.set_ready("a", False)
    pod["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    api.put(pod)
    await finds(web, "b:8080")


async def test_named_target_port_is_found_in_each_pod(api, web):
    add_pod(api, "b", port_names={"http": 8080})
    add_pod(api, "c", port_names={"http": 9090})
    api.add_service("web", {"app": "web"}, {80: "http"})
    await finds(web, "b:8080", "c:9090")


async def test_changed_selector_and_ports_are_followed(api, web):
    add_pod(api, "b", app="next")
    api.add_service("web", {"app": "next"}, {("renamed", 80): 9090})
    await finds(web, "b:9090")
    assert await greeting(web) == "b again"
    api.add_service("web", {"app": "next"}, {81: 9090})
    await finds(web)
    with pytest.raises(NotFound, match="no TCP port 80: its ports are 81"):
        await greeting(web, timeout=0.1)


async def test_client_waits_for_a_service_that_is_made_again(api, web, nursery):
    api.delete("services", "web")
    await finds(web)

    async def make_again():
        await until(lambda: web.is_busy)
        api.add_service("web", {"app": "web"}, {80: 9090})

    nursery.start_soon(make_again)
    assert await greeting(web) == "a again"


async def test_pod_made_again_under_its_name_gets_new_tunnels(api, web):
    assert await greeting(web) == "a"
    api.delete("pods", "a")
    api.add_pod("a", {8080: greet("reborn")}, {"app": "web"})
    assert await greeting(web) == "reborn"


async def test_wait_for_a_ready_pod_is_bounded(api, web):
    api.set_ready("a", False)
    await finds(web)
    with pytest.raises(NoEndpoint, match=r"no ready pod in namespace default: .* \(waited 0.1 s\)"):
        await greeting(web, timeout=0.1)


async def test_last_endpoints_stand_while_every_lookup_fails(api, web):
    api.faults.clear()
    for verb in ("get", "list", "watch"):
        api.fail(503, verb, times=math.inf)
    api.end_watches()
    before = len(api.requests)
    await until(lambda: sum(r.plural == "endpointslices" for r in api.requests[before:]) >= 2)
    assert found(web) == {"a:8080"}
    assert await greeting(web) == "a"


async def test_403_that_was_first_excused_as_a_warm_up_still_leads_to_the_pods(api, dialers, monkeypatch):
    api.forbid(resource="endpointslices")
    monkeypatch.setattr(dialers.api, "allow_for_warm_up", lambda error: Unavailable(str(error)))
    (web := dialers.get(WEB)).hold()
    await until(lambda: web.status(http=False).problem)
    monkeypatch.undo()
    await finds(web, "a:8080")


async def test_pods_of_many_slices_all_count(api, dialers):
    for number in range(250):
        add_pod(api, f"p{number}")
    await finds(dialers.get(WEB), "a:8080", *(f"p{number}:8080" for number in range(250)))


async def test_pod_that_is_listed_for_each_address_family_counts_once(api, dialers):
    [piece] = api.list("endpointslices")
    endpoints = [{**piece["endpoints"][0], "addresses": ["fd00::1"]}]
    metadata = {"name": "web-v6", "labels": piece["metadata"]["labels"]}
    api.put({**piece, "metadata": metadata, "addressType": "IPv6", "endpoints": endpoints})
    await finds(web := dialers.get(WEB), "a:8080")
    assert [endpoint.address for endpoint in web.status(http=False).endpoints] == ["127.1.0.1"]


async def test_targets_share_their_watches_and_a_connection_makes_no_lookup(api, dialers):
    api.add_service("web", {"app": "web"}, {("one", 80): 8080, ("two", 81): 9090})
    for _ in range(3):
        assert await greeting(dialers.get(WEB)) == "a"
        assert await greeting(dialers.get(Target.service("web", port=81))) == "a again"
    await until(lambda: len(api.watches) == 2)
    assert sorted(request.plural for request in api.seen("list")) == ["endpointslices", "services"]


async def test_service_that_never_existed_fails_at_once_with_a_hint(dialers):
    with trio.fail_after(10), pytest.raises(NotFound, match="did you mean web"):
        await greeting(dialers.get(Target.service("wbe", port=80)), timeout=60)


async def test_external_name_says_what_to_do_instead(api, dialers):
    api.put(
        {
            "kind": "Service",
            "metadata": {"name": "web"},
            "spec": {"type": "ExternalName", "externalName": "db.test"},
        }
    )
    with pytest.raises(ConfigError, match=r"alias .* of db\.test.* install the chart forward-relay"):
        await greeting(dialers.get(WEB))


@pytest.mark.parametrize("status", [500, 404, 429])
async def test_many_waiting_clients_make_few_tries_at_a_tunnel(api, dialers, status):
    """A kubelet that is down gives 500, and one that is just back gives 404 for a live pod."""
    api.fail(status, resource="pods/portforward", times=math.inf)  # before any spare tunnel can open
    await finds(web := dialers.get(WEB), "a:8080")
    with pytest.raises((Unavailable, Refused), match="pod a"):
        await greeting(web, timeout=0.5)
    before, served = len(api.seen("create")), []

    async def client():
        served.append(await greeting(web))

    async with trio.open_nursery() as clients:
        for _ in range(40):
            clients.start_soon(client)
        await until(lambda: len(api.seen("create")) >= before + 3)
        first, *_, third = api.seen("create")[before : before + 3]
        api.faults.clear()
    assert third.time - first.time > 0.9
    assert served == ["a"] * 40


async def test_nobody_waits_behind_a_try_for_a_pod_whose_node_is_away(api, dialers):
    class OfPodA(Fault):
        def applies_to(self, request):
            return request.name == "a" and super().applies_to(request)

    add_pod(api, "b")
    api.faults += [OfPodA(500, "create", None, 2), OfPodA(None, "create", None, math.inf)]
    (web := dialers.get(WEB)).hold()
    await until(lambda: sum(request.name == "a" for request in api.seen("create")) == 3)
    with trio.fail_after(UPGRADE_SECONDS / 2):
        assert {await greeting(web) for _ in range(4)} == {"b"}


async def test_switching_the_kubeconfigs_context_does_not_move_a_running_forward(api, tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "RECHECK", 0)
    async with Apiserver().running() as other:
        config = api.kubeconfig()
        config["clusters"].append({"name": "other", "cluster": {"server": other.url}})
        config["contexts"].append({"name": "other", "context": {"cluster": "other", "user": "scripted"}})
        (path := tmp_path / "config").write_text(json.dumps(config))
        async with open_dialers(ClusterSpec(str(path))) as dialers:
            web = dialers.get(WEB)
            assert await greeting(web) == "a"
            path.write_text(json.dumps(config | {"current-context": "other"}))
            api.cut_connections()
            add_pod(api, "b")
            api.delete("pods", "a")
            await finds(web, "b:8080")
            assert await greeting(web) == "b"
        assert not other.requests


@pytest.mark.parametrize("by", ["name", "label", "service"])
async def test_a_pods_change_wakes_only_the_targets_that_it_bears_on(api, dialers, monkeypatch, by):
    lookups, objects = [], mirrors.MirrorView.objects

    def counted(view, query):
        lookups.append(view)
        return objects(view, query)

    def labels(name):
        return {"app": "shop", "shard": name}

    def target(name):
        if by == "service":
            return Target.service(name, port=80)
        return Target.pod(name, port=8080) if by == "name" else Target.pod(selector=labels(name), port=8080)

    monkeypatch.setattr(mirrors.MirrorView, "objects", counted)
    names = [f"p{n}" for n in range(4 * mirrors.MAX_NARROW_WATCHES)]
    for name in names:
        api.add_pod(name, {8080: greet(name)}, labels(name))
        api.add_service(name, labels(name), {80: 8080})
    targets = {}
    for name in names:
        await finds(targets.setdefault(name, dialers.get(target(name))), f"{name}:8080")
    lookups.clear()
    api.delete("pods", names[-1])
    await finds(targets[names[-1]])
    api.add_pod(names[-1], {8080: greet("back")}, labels(names[-1]))
    await finds(targets[names[-1]], f"{names[-1]}:8080")
    assert len(set(lookups)) == 1


async def test_a_relabelled_pod_moves_between_targets_that_share_a_watch(api, dialers, monkeypatch):
    monkeypatch.setattr(mirrors, "MAX_NARROW_WATCHES", 0)
    web, other = (dialers.get(Target.pod(selector=f"app={app}", port=8080)) for app in ("web", "other"))
    await finds(web, "a:8080")
    other.hold()
    await until(lambda: other.status(http=False).problem)
    pod = api.get("pods", "a")
    pod["metadata"]["labels"] = {"app": "other"}
    api.put(pod)
    await finds(other, "a:8080")
    await finds(web)


async def test_asking_for_a_status_looks_nothing_up(api, dialers):
    await dialers.api.credentials.current()
    assert dialers.get(WEB).status(http=True).endpoints == ()
    await trio.testing.wait_all_tasks_blocked(0.05)
    assert not api.requests


async def test_a_held_target_looks_up_its_fallback_before_anyone_asks(api, dialers):
    for resource in ("endpointslices", "pods"):
        api.forbid(resource=resource)
    (web := dialers.get(WEB)).hold(http=True)
    await until(lambda: web.status(http=True).endpoints)
    assert web.status(http=True).transport == "proxy"
