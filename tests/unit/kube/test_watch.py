"""List and watch, against the scripted apiserver."""

import contextlib
import itertools
import math
import ssl

import pytest

from forward.credentials.cache import Credentials
from forward.kube import watch as watch_module
from forward.kube.client import ApiClient
from forward.kube.queries import Query
from forward.kube.watch import Watch, list_all
from forward.model.errors import Forbidden, ForwardError
from forward.model.spec import ClusterSpec
from tests.support.apiserver import Apiserver
from tests.support.waiting import until

PODS = Query("/api/v1/namespaces/default/pods")


class Follower:
    """Drives a watch as its users do, and notes what it says."""

    def __init__(self, watch):
        self.watch, self.events, self.errors = watch, [], []

    async def run(self):
        with contextlib.closing(self.watch):
            while True:
                try:
                    self.events += [
                        f"{e.type} {e.object['metadata']['name']}" for e in await self.watch.changes()
                    ]
                except ForwardError as error:
                    self.errors.append(error)

    async def hears(self, *events):
        """Wait for these events, and for no others."""
        await until(lambda: len(self.events) >= len(events))
        assert self.events == list(events)
        self.events.clear()


@pytest.fixture
async def api():
    async with Apiserver().running() as api:
        api.add_pod("a", {})
        yield api


@pytest.fixture
async def client(api, nursery):
    with contextlib.closing(ApiClient(Credentials(ClusterSpec(api.kubeconfig())), nursery)) as client:
        yield client


@pytest.fixture
async def follow(client, nursery):
    def follow(query=PODS):
        nursery.start_soon((follower := Follower(Watch(client, query))).run)
        return follower

    return follow


@pytest.fixture
async def follower(api, follow):
    follower = follow()
    await follower.hears("ADDED a")
    await until(lambda: api.watches)
    return follower


@pytest.fixture
def brisk(monkeypatch):
    monkeypatch.setattr(watch_module, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(watch_module, "POLLS_BETWEEN_WATCHES", 3)


def gaps(requests):
    return [later.time - earlier.time for earlier, later in itertools.pairwise(requests)]


async def test_one_list_and_one_watch_bring_every_change(api, follower):
    api.add_pod("b", {})
    api.set_ready("a", False)
    api.delete("pods", "b")
    await follower.hears("ADDED b", "MODIFIED a", "DELETED b")
    assert [request.verb for request in api.requests] == ["list", "watch"]
    assert list(follower.watch.objects) == [("default", "a")]


async def test_list_goes_through_every_page_and_starts_again_when_its_token_expires(api, client, monkeypatch):
    for name in "bcde":
        api.add_pod(name, {})
    call = client.call

    async def expiring_on_the_second_page(*arguments, **options):
        if len(api.requests) == 1:
            api.fail(410, "list")
        return await call(*arguments, **options)

    monkeypatch.setattr(client, "call", expiring_on_the_second_page)
    items, version = await list_all(client, PODS, page_size=2)
    assert [item["metadata"]["name"] for item in items] == list("abcde")
    assert version == str(api.version)
    assert ["continue" in request.query for request in api.requests] == [False, True, False, True, True]


@pytest.mark.parametrize("end", [Apiserver.end_watches, Apiserver.cut_connections])
async def test_watch_that_ends_resumes_where_it_was_without_a_list(api, follower, end):
    version = api.add_pod("b", {})["metadata"]["resourceVersion"]
    await follower.hears("ADDED b")
    end(api)
    api.add_pod("c", {})
    await follower.hears("ADDED c")
    assert [request.verb for request in api.requests] == ["list", "watch", "watch"]
    assert api.requests[-1].query["resourceVersion"] == version


@pytest.mark.parametrize("way", ["410 event", "410 status", "too large"])
async def test_lost_history_brings_a_list_and_only_the_differences(api, follower, way):
    for name in ("same", "reborn", "changed"):
        api.add_pod(name, {})
    await follower.hears("ADDED same", "ADDED reborn", "ADDED changed")
    if way == "410 event":
        api.expire_watches()
    else:
        api.fail(
            *((410, "watch") if way == "410 status" else (504, "watch")),
            message="Too large resource version" * (way == "too large"),
        )
        api.end_watches()
    api.delete("pods", "a")
    api.delete("pods", "reborn")
    api.add_pod("reborn", {})
    api.set_ready("changed", False)
    await follower.hears("DELETED a", "DELETED reborn", "MODIFIED changed", "ADDED reborn")
    api.add_pod("later", {})
    await follower.hears("ADDED later")
    assert len(api.seen("list")) == 2
    assert not follower.errors


async def test_429_is_waited_out_for_as_long_as_it_asks_without_a_list(api, follower):
    api.fail(429, "watch", retry_after=1)
    api.end_watches()
    api.add_pod("b", {})
    await follower.hears("ADDED b")
    assert [request.verb for request in api.requests] == ["list", "watch", "watch", "watch"]
    assert gaps(api.requests)[-1] >= 1


async def test_failures_are_retried_ever_more_slowly(api, follow):
    api.fail(503, "list", times=3)
    await follow().hears("ADDED a")
    assert all(gap >= least for gap, least in zip(gaps(api.seen("list")), [0.17, 0.35, 0.7], strict=True))


async def test_watches_that_end_at_once_are_not_renewed_in_a_tight_loop(api, follow, monkeypatch):
    monkeypatch.setattr(watch_module, "WATCH_SECONDS", 0)
    follow()
    await until(lambda: len(api.seen("watch")) >= 3)
    assert min(gaps(api.seen("watch"))) >= 0.17


@pytest.mark.parametrize("when", ["before its head", "after its head"])
async def test_watch_that_hangs_is_replaced_and_nothing_is_missed(api, follow, monkeypatch, when):
    monkeypatch.setattr(watch_module, "WATCH_SECONDS", 1)
    monkeypatch.setattr(watch_module, "WATCH_GRACE", 0.3)
    monkeypatch.setattr(watch_module, "OPEN_SECONDS", 1)
    if when == "before its head":
        api.hang("watch")
    follower = follow()
    await until(lambda: api.seen("watch"))
    api.hang_watches()
    api.add_pod("b", {})
    await follower.hears("ADDED a", "ADDED b")
    assert [request.verb for request in api.requests[:3]] == ["list", "watch", "watch"]


async def test_list_that_hangs_is_given_up_and_the_next_gets_longer(api, follow, monkeypatch):
    monkeypatch.setattr(watch_module, "PAGE_SECONDS", 0.3)
    api.hang("list", times=2)
    follower = follow()
    await follower.hears("ADDED a")
    assert [str(error).rpartition("within ")[2] for error in follower.errors[:2]] == ["0.3 s", "0.6 s"]


async def test_without_the_right_to_watch_it_polls_until_that_is_granted(api, follow, brisk):
    api.forbid("watch")
    follower = follow()
    await until(lambda: api.seen("watch"))
    api.add_pod("b", {})
    await follower.hears("ADDED a", "ADDED b")
    api.delete("pods", "a")
    await follower.hears("DELETED a")
    assert not follower.errors
    api.faults.clear()
    await until(lambda: api.watches)


async def test_with_only_the_right_to_get_it_follows_a_named_object(api, follow, brisk):
    api.forbid("list")
    api.forbid("watch")
    follower = follow(PODS._replace(name="a"))
    await follower.hears("ADDED a")
    api.delete("pods", "a")
    await follower.hears("DELETED a")
    api.add_pod("a", {})
    await follower.hears("ADDED a")
    assert not follower.errors


@pytest.mark.parametrize("refused", [["watch"], ["watch", "list"]])
async def test_polling_goes_on_when_a_new_try_for_a_missing_right_fails_otherwise(
    api, follow, brisk, refused
):
    """That is how a 403 looks while an apiserver is only just back."""
    for verb in refused:
        api.fail(403, verb)
        api.fail(503, verb, times=math.inf)
    follower = follow(PODS._replace(name="a"))
    await until(lambda: follower.errors)
    api.set_ready("a", False)
    await follower.hears("ADDED a", "MODIFIED a")


async def test_reconnections_resume_one_tls_session_since_reading_one_can_leak(nursery, monkeypatch):
    reads, session = [], ssl.SSLObject.session
    monkeypatch.setattr(ssl.SSLObject, "session", property(lambda tls: reads.append(1) or session.fget(tls)))
    async with Apiserver(tls=True).running() as api:
        client = ApiClient(Credentials(ClusterSpec(api.kubeconfig())), nursery)
        for _ in range(5):
            await list_all(client, PODS)
            client.drop_idle()
    assert len(reads) == 1


async def test_missing_right_to_list_is_named(api, follow):
    api.forbid("list")
    follower = follow()
    await until(lambda: follower.errors)
    assert isinstance(follower.errors[0], Forbidden)
    assert 'cannot list resource "pods"' in str(follower.errors[0])
