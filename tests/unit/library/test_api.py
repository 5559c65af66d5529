"""`cluster.api(...)` against the scripted apiserver."""

import pytest
import trio

import forward
from forward.kube import discovery
from tests.support.apiserver import Apiserver, Fault
from tests.support.objects import Resource
from tests.support.styles import STYLES, leaving_nothing


def config_map(name, namespace="default", labels=None, **data):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    return {"kind": "ConfigMap", "metadata": metadata, "data": data}


def names(objects):
    return [each["metadata"]["name"] for each in objects]


class GroupFault(Fault):
    """`resource` is the API version whose discovery fails."""

    def applies_to(self, request):
        return request.api_version == self.resource and not request.plural


@pytest.fixture
def api():
    api = Apiserver()
    api.resources["widgets"] = Resource("widgets", "Widget", "example.com/v1", ("wd",))
    with api.in_thread():
        yield api


@pytest.fixture
def cluster(api):
    with leaving_nothing(), forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
        yield cluster


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
def test_objects_are_made_changed_watched_and_deleted(api, style):
    async def main():
        async with style.connect(kubeconfig=api.kubeconfig()) as cluster:
            maps = cluster.api("configmaps")
            async with maps.watch(label_selector={"a": "b"}, timeout=10) as events:
                await maps.create({"metadata": {"name": "other"}})
                made = await maps.create(config_map("x", labels={"a": "b"}, n="1"))
                await maps.update(made | {"data": {"n": "2"}})
                with pytest.raises(forward.Conflict):
                    await maps.update(made)
                assert (await maps.patch("x", {"data": {"n": "3"}})) == await maps.get("x")
                await maps.delete("x")
                with pytest.raises(forward.NotFound):
                    await maps.get("x")
                seen = [await anext(events) for _ in range(4)]
        return [(event.type, event.object["data"]["n"]) for event in seen]

    with leaving_nothing():
        assert style.run(main) == [("ADDED", "1"), ("MODIFIED", "2"), ("MODIFIED", "3"), ("DELETED", "3")]


def test_list_pages_selects_and_spans_namespaces(api, cluster):
    for number in range(5):
        api.call(api.put, config_map(f"m{number}", labels={"odd": str(number % 2)}))
    api.call(api.put, config_map("far", "other"))
    maps = cluster.api("cm")
    assert names(maps.list(page_size=2)) == ["m0", "m1", "m2", "m3", "m4"]
    assert len(api.seen("list", "configmaps")) == 3
    assert names(maps.list(label_selector="odd=1", field_selector="metadata.name!=m1")) == ["m3"]
    assert names(cluster.api("cm", namespace="other").list()) == ["far"]
    everywhere = cluster.api("cm", all_namespaces=True)
    assert len(everywhere.list()) == 6
    with pytest.raises(forward.ConfigError, match="all_namespaces"):
        everywhere.get("far")


def test_every_spelling_finds_a_resource_and_discovery_is_remembered(api, cluster):
    api.call(api.put, {"kind": "Widget", "metadata": {"name": "w"}})
    for name in ("widgets", "Widget", "widget", "wd", "widgets.example.com", "widgets.v1.example.com"):
        assert cluster.api(name).get("w")["apiVersion"] == "example.com/v1"
    assert [request.path for request in api.requests].count("/apis/example.com/v1") == 1
    assert cluster.api("ns", namespace="ignored").get("default")["kind"] == "Namespace"


def test_resource_that_appears_or_moves_later_is_found(api, cluster):
    gadgets = cluster.api("gadgets")
    with pytest.raises(forward.NotFound, match="no resource 'gadgets'"):
        gadgets.list()
    api.resources["gadgets"] = Resource("gadgets", "Gadget", "example.com/v1")
    assert gadgets.list() == []
    api.resources["gadgets"] = Resource("gadgets", "Gadget", "example.com/v2")  # not the preferred version
    with pytest.raises(forward.NotFound):
        gadgets.list()
    assert gadgets.create({"metadata": {"name": "g"}})["apiVersion"] == "example.com/v2"


@pytest.mark.parametrize("status", [503, None], ids=["fails", "hangs"])
def test_failing_group_does_not_hide_the_others(api, cluster, monkeypatch, status):
    monkeypatch.setattr(discovery, "GROUP_SECONDS", 1)
    api.faults.append(GroupFault(status, None, "apps/v1", 99))
    assert cluster.api("widgets").list() == []
    if status:
        with pytest.raises(forward.NotFound, match="apps/v1 could not be asked"):
            cluster.api("deployments").list()
        with pytest.raises(forward.ApiError) as caught:
            cluster.api("deployments.apps").list()
        assert caught.value.status == 503


def test_first_api_version_that_the_cluster_has_is_used(api, cluster):
    bases = ["networking.k8s.io/v2", "apps/v1", "/apis/networking.k8s.io/v1"]
    assert cluster.api("ingresses", api_version=bases).list() == []
    assert api.requests[-1].path == "/apis/networking.k8s.io/v1/namespaces/default/ingresses"
    with pytest.raises(forward.NotFound, match=r"in networking\.k8s\.io/v2 or apps/v1"):
        cluster.api("ingresses", api_version=bases[:2]).list()
    api.faults.append(GroupFault(503, None, "example.com/v2", 99))
    with pytest.raises(forward.ApiError) as caught:  # one that is only down is not passed over
        cluster.api("widgets", api_version=["example.com/v2", "example.com/v1"]).list()
    assert caught.value.status == 503


def test_watch_gives_the_changes_it_missed_after_a_410(api, cluster):
    for name in ("kept", "changed", "gone"):
        api.call(api.put, config_map(name))

    def while_away():
        api.put(config_map("changed", n="2"))
        api.delete("configmaps", "gone")
        api.put(config_map("new"))
        api.expire_watches()

    with cluster.api("configmaps").watch(timeout=10) as events:
        for _ in range(3):
            next(events).object.clear()  # they are the caller's to change
        api.call(while_away)
        missed = {(event.type, *names([event.object])) for event in (next(events) for _ in range(3))}
        assert missed == {("MODIFIED", "changed"), ("DELETED", "gone"), ("ADDED", "new")}
        api.call(api.put, config_map("last"))
        assert names([next(events).object]) == ["last"]
    assert len(api.seen("list", "configmaps")) == 2


def test_watch_waits_out_what_is_transient_and_raises_what_is_not(api, cluster):
    maps = cluster.api("configmaps")
    api.fail(503, "watch")
    with maps.watch(timeout=10) as events:
        api.call(api.put, config_map("x"))
        assert next(events).type == "ADDED"
    quiet = maps.watch(label_selector="no=such", timeout=0.1)
    with quiet as events, pytest.raises(forward.Timeout, match="did not change"):
        next(events)
    api.forbid("list")
    with pytest.raises(forward.Forbidden), maps.watch():
        pass


def test_throttled_call_is_repeated_and_a_hung_one_times_out(api, cluster):
    api.fail(429, "create", retry_after=0)
    cluster.api("configmaps").create(config_map("x"))
    assert len(api.seen("create")) == 2
    api.hang("get", "configmaps")
    with pytest.raises(forward.Timeout, match=r"GET configmaps within 0\.1 s"):
        cluster.api("configmaps", timeout=0.1).get("x")


def test_names_stay_within_their_path_segment(api, cluster):
    maps = cluster.api("configmaps")
    for name in ("", "..", "../secrets/x", "a%2Fb", "a\n", None):
        for use in (maps.get, maps.delete, lambda name: maps.apply({"metadata": {"name": name}})):
            with pytest.raises(forward.ConfigError, match="not a valid name"):
                use(name)
    for options in ({"namespace": ""}, {"namespace": "a/b"}, {"api_version": "../v1"}):
        with pytest.raises(forward.ConfigError):
            cluster.api("configmaps", **options)
    assert not api.requests
    with pytest.raises(forward.ConfigError, match="not a valid namespace"):
        maps.create(config_map("x", "../.."))
    with pytest.raises(forward.NotFound):
        maps.get("a?watch=1")
    assert api.requests[-1].target.endswith("/configmaps/a%3Fwatch%3D1")


async def test_cancelled_wait_for_an_event_loses_none(api):
    async with forward.connect(kubeconfig=api.kubeconfig()) as cluster, cluster.api("cm").watch() as events:
        with trio.move_on_after(0.05):
            await anext(events)
        await cluster.api("cm").create(config_map("x"))
        assert names([(await anext(events)).object]) == ["x"]
