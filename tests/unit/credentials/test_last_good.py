"""New credentials that the apiserver refuses give way to the last ones that it took."""

import pytest
import trio

from forward.credentials import cache
from forward.http.messages import Body, Request
from forward.kube.client import ApiClient
from forward.model.errors import Unauthorized
from forward.model.spec import ClusterSpec
from tests.support.apiserver import Apiserver
from tests.support.credentials import replace_file
from tests.support.exchange import web

PODS = "/api/v1/namespaces/default/pods"


@pytest.fixture
async def api():
    async with Apiserver(tls=True).running() as api:
        api.add_pod("web", {80: web(b"hello")})
        yield api


@pytest.fixture
def save_token(api, tmp_path):
    def save(token, server=api):
        config = server.kubeconfig()
        config["users"][0]["user"] = {"token": token}
        return str(replace_file(tmp_path / "config", config))

    return save


@pytest.fixture
async def client(api, save_token, nursery, monkeypatch):
    monkeypatch.setattr(cache, "RECHECK", 0)
    client = ApiClient(cache.Credentials(ClusterSpec(save_token(api.token))), nursery)
    await client.call("GET", PODS)
    yield client
    client.close()


@pytest.mark.parametrize("kept", [0, 5], ids=["before the token", "inside it"])
async def test_a_cut_token_fails_no_request_and_warns_once(api, client, save_token, caplog, kept):
    save_token(api.token[:kept])
    for _ in range(3):
        assert (await client.call("GET", PODS))["items"]
    assert len(caplog.records) == 1
    api.token = "rotated"
    save_token(api.token)
    assert (await client.call("GET", PODS))["items"]


async def test_a_body_that_can_be_sent_only_once_is_not_spent_on_a_cut_token(client, save_token):
    chunks = [b"", b"x" * 200_000]

    async def source():
        await trio.lowlevel.checkpoint()
        return chunks.pop()

    save_token("cut")
    path, headers = f"{PODS}/web:80/proxy/".encode(), [(b"Content-Length", b"200000")]
    response = await client.send(Request(b"POST", path, headers, Body(source=source)))
    assert (response.status, await response.receive_all(100)) == (200, b"hello")


async def test_a_token_that_was_saved_before_it_was_valid_is_used_once_the_old_one_is_refused(
    api, client, save_token
):
    save_token("early")
    await client.call("GET", PODS)
    api.token = "early"
    assert (await client.call("GET", PODS))["items"]


async def test_refused_credentials_are_tried_again_in_time(client, save_token, monkeypatch):
    monkeypatch.setattr(cache, "RETRY_REFUSED", 0.2)
    good = await client.credentials.current()
    save_token("early")
    await client.call("GET", PODS)
    with trio.fail_after(10):
        while await client.credentials.current() == good:  # noqa: ASYNC110
            await trio.sleep(0.05)


async def test_when_both_are_refused_the_caller_is_told(api, client, save_token):
    save_token("cut")
    api.token = "another"
    with pytest.raises(Unauthorized):
        await client.call("GET", PODS)


async def test_a_refusal_by_another_server_does_not_send_requests_back_to_the_old_one(client, save_token):
    async with Apiserver(tls=True).running() as other:
        save_token("wrong", other)
        with pytest.raises(Unauthorized):
            await client.call("GET", PODS)
