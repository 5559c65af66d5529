"""What an idle forward asks of the apiserver, and how soon it still learns of trouble. On a mock clock."""

import contextlib

import pytest
import trio

from forward.credentials.cache import IDLE_RECHECK
from forward.dial.dialers import open_dialers
from forward.model.errors import Refused
from forward.model.spec import ClusterSpec, Timeouts
from forward.model.target import Target, like_kubectl
from tests.support.apiserver import Apiserver
from tests.support.exchange import greet
from tests.support.scripted import skip_waits


@contextlib.asynccontextmanager
async def idle(folder, services=("web",)):
    """As `forward tcp` by name, which watches each Service, its slices and its pods."""
    async with Apiserver(tls=True).running() as api:
        for name in services:
            api.add_pod(f"{name}-0", {8080: greet("old")}, {"app": name})
            api.add_service(name, {"app": name}, {80: 8080})
        skip_waits()
        async with open_dialers(ClusterSpec(str(api.write_kubeconfig(folder / "config")))) as dialers:
            held = [dialers.get(like_kubectl(Target.service(name, port=80))) for name in services]
            for dialer in held:
                dialer.hold()
            await seconds_until(lambda: len(api.watches) == 3 * len(services))
            await trio.sleep(2)
            api.requests.clear()
            yield api, dialers, held[0]


async def seconds_until(condition):
    start = trio.current_time()
    with trio.fail_after(200):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.5)
    return trio.current_time() - start


def pods_of(dialer):
    return {endpoint.name for endpoint in dialer.status(http=False).endpoints}


async def greeting(dialer):
    async with await dialer.open_stream(Timeouts()) as stream:
        return (await stream.receive_some()).strip()


async def test_four_idle_services_keep_their_watches_and_share_one_probe(tmp_path, mock_clock):
    async with idle(tmp_path, "abcd") as (api, _, _):
        lives = [int(watch.request.query["timeoutSeconds"]) for watch in api.watches]
        assert all(300 <= each <= 600 for each in lives)
        await trio.sleep(130)
        assert [request.path for request in api.requests] == ["/version"] * 13


@pytest.mark.parametrize("age", [0, 9, 25])
async def test_links_that_are_swallowed_are_replaced_within_15_s(tmp_path, mock_clock, age):
    async with idle(tmp_path) as (api, _, web):
        await trio.sleep(age)
        api.swallow_connections()
        api.add_pod("web-1", {8080: greet("new")}, {"app": "web"})
        assert await seconds_until(lambda: "web-1" in pods_of(web)) < 15
        await trio.sleep(30)
        assert len(api.seen("watch")) == 3


async def test_a_watch_with_no_bookmark_for_90_s_has_hung(tmp_path, mock_clock):
    async with idle(tmp_path) as (api, _, web):
        api.hang_watches()
        api.add_pod("web-1", {8080: greet("new")}, {"app": "web"})
        assert 80 < await seconds_until(lambda: "web-1" in pods_of(web)) < 91


async def test_watches_that_get_no_bookmarks_are_renewed_on_their_own_connections(tmp_path, mock_clock):
    async with idle(tmp_path) as (api, _, _):
        api.sends_bookmarks = False
        api.end_watches()
        await trio.sleep(100)
        connections = set(api._connections)
        api.requests.clear()
        await trio.sleep(2 * 85)
        assert len(api.seen("watch")) == 2 * 3
        assert set(api._connections) == connections

        api.sends_bookmarks = True
        await trio.sleep(2 * 85)
        assert [int(watch.request.query["timeoutSeconds"]) >= 300 for watch in api.watches] == [True] * 3


async def test_a_routine_renewal_does_not_read_the_kubeconfig_again(tmp_path, mock_clock):
    async with idle(tmp_path) as (api, dialers, _):
        loads = dialers.api.credentials._renewals
        api.end_watches()
        await seconds_until(lambda: len(api.seen("watch")) == 3)
        assert dialers.api.credentials._renewals == loads


@pytest.mark.parametrize("has_seen_none", [False, True])
async def test_a_client_that_finds_no_pod_renews_hung_watches_at_once(tmp_path, mock_clock, has_seen_none):
    async with idle(tmp_path) as (api, _, web):
        if has_seen_none:
            api.delete("pods", "web-0")
            await seconds_until(lambda: not pods_of(web))
        api.hang_watches()
        if not has_seen_none:
            api.delete("pods", "web-0")
        api.add_pod("web-1", {8080: greet("new")}, {"app": "web"})
        with trio.fail_after(2):
            assert await greeting(web) == b"new"


async def test_a_pod_that_keeps_refusing_renews_the_watches_only_every_10_s(tmp_path, mock_clock):
    async with idle(tmp_path) as (api, _, web):
        api.handlers[api.get("pods", "web-0")["metadata"]["uid"]].clear()
        with trio.move_on_after(15):
            while True:
                with pytest.raises(Refused):
                    await greeting(web)
                await trio.sleep(0.5)
        assert len(api.seen("watch")) == 2 * 3


async def test_a_revoked_token_ends_the_watches_within_15_s(tmp_path, mock_clock):
    async with idle(tmp_path) as (api, _, _):
        api.token = "another"
        assert await seconds_until(lambda: not api.watches) < 15
        api.write_kubeconfig(tmp_path / "config")
        await seconds_until(lambda: len(api.watches) == 3)


async def test_a_public_path_does_not_vouch_for_new_credentials(tmp_path, mock_clock):
    """A kubeconfig that is cut off before its token is anonymous, and anyone may read /version."""
    async with idle(tmp_path) as (api, _, _):
        await trio.sleep(IDLE_RECHECK)  # the next probe reads the kubeconfig again
        api.requests.clear()
        api.token = "rotated"
        api.write_kubeconfig(tmp_path / "config")
        await trio.sleep(25)
        assert [request.path for request in api.requests] == ["/api", "/version", "/version"]


async def test_a_secret_is_dropped_soon_after_the_right_to_it(tmp_path, mock_clock):
    async with idle(tmp_path) as (api, dialers, _):
        api.put({"kind": "Secret", "metadata": {"name": "s", "namespace": "default"}, "data": {"k": "eA=="}})
        secret = dialers.secrets.hold("default", "s", ("k",))
        await seconds_until(lambda: len(api.watches) == 4)
        assert secret.content == {"k": "x"}
        api.forbid(resource="secrets")
        assert await seconds_until(lambda: secret.content != {"k": "x"}) < 12


async def test_the_probe_ends_with_the_last_watch(tmp_path, mock_clock):
    async with idle(tmp_path) as (api, dialers, web):
        dialers.release(web)
        await trio.sleep(30)
        assert not api.requests
        assert dialers.api.reserved is None
