"""A busy apiserver, requests to a URL, and a fallback that cannot keep to a pod."""

import json
import socket
from contextlib import closing

import h11
import pytest
import trio

import forward
from forward import Target
from forward.credentials import loader
from tests.support.environment import set_environment
from tests.support.exchange import Peer, greet, web
from tests.support.rest import Refusal
from tests.support.scripted import WEB, cluster_of

PROXIED = Target.service("web", port=80, transport="proxy")
GO_TEXT = ("Content-Type", "text/plain; charset=utf-8")
JSON = ("Content-Type", "application/json")
WAIT = ("Retry-After", "2")


def status(message):
    return b'{"kind": "Status", "message": "%s"}' % message.encode()


def failure(code, message):
    """A whole `Status`, as the apiserver writes one."""
    return json.dumps(Refusal(code, message).status).encode()


def answering(*answers):
    """A pod that gives these (status, headers, body) in turn, and then 200s."""
    left = list(answers)

    async def handler(stream):
        peer = Peer(stream)
        await peer.next_request()
        code, headers, body = left.pop(0) if left else (200, [], b"fine")
        head = h11.Response(status_code=code, headers=[*headers, ("Content-Length", str(len(body)))])
        await peer.send(head, h11.Data(body), h11.EndOfMessage())

    return handler


@pytest.mark.parametrize("code", [429, 503])
@pytest.mark.parametrize(
    ("verb", "resource"), [("list", "services"), ("list", "endpointslices"), (None, "pods/portforward")]
)
async def test_a_first_connection_waits_as_long_as_a_busy_apiserver_asks(mock_clock, code, verb, resource):
    async with cluster_of(greet("a")) as (api, cluster):
        api.fail(code, verb, resource, times=2, retry_after=3)
        started = trio.current_time()
        assert await (await cluster.open_stream(WEB)).receive_some() == b"a\n"
        assert 6 <= trio.current_time() - started < 9


@pytest.mark.parametrize(("target", "resource"), [(WEB, "services"), (PROXIED, "services/proxy")])
async def test_an_apiserver_that_stays_busy_is_named_when_the_time_is_up(mock_clock, target, resource):
    async with cluster_of(web(b"fine")) as (api, cluster):
        api.fail(429, None, resource, times=1000, message="slow down", retry_after=3)
        started = trio.current_time()
        with pytest.raises(forward.ApiError, match="slow down") as caught:
            await cluster.request("GET", target, timeout=10)
        assert caught.value.status == 429 and trio.current_time() - started < 11
        assert len(api.seen(None, resource)) == 4


async def test_a_single_call_waits_too_and_gives_up_after_ten_retries(mock_clock):
    async with cluster_of() as (api, cluster):
        api.fail(503, "get", "services", times=2, retry_after=1)
        assert (await cluster.api("services").get("web"))["kind"] == "Service"
        api.fail(429, "get", "services", times=1000, retry_after=1)
        with pytest.raises(forward.ApiError):
            await cluster.api("services").get("web")
        assert len(api.seen("get", "services")) == 3 + 11


# The scripted /proxy adds nothing to a pod's answer, so a pod can play the apiserver's part here.
@pytest.mark.parametrize(
    "answer",
    [
        (429, [GO_TEXT, WAIT], b"Too many requests, please try again later.\n"),
        (429, [GO_TEXT, WAIT], b"The apiserver is shutting down, please try again later.\n"),
        (429, [JSON, WAIT], status("storage is (re)initializing")),
        (503, [JSON, WAIT], status("apiserver is shutting down")),
    ],
)
async def test_a_post_that_the_apiserver_turns_away_from_proxy_is_sent_again(mock_clock, answer):
    async with cluster_of(answering(answer)) as (_, cluster):
        started = trio.current_time()
        assert (await cluster.request("POST", PROXIED, content=b"x")).text == "fine"
        assert trio.current_time() - started >= 2


@pytest.mark.parametrize(
    ("answer", "ours"),
    [
        ((500, [JSON], status("etcdserver: request timed out")), 503),
        ((500, [JSON], failure(500, "Internal error occurred: no preferred addresses found")), 503),
        ((504, [JSON], failure(504, "Timeout: request did not complete within the allotted timeout")), 503),
        (
            (500, [GO_TEXT], b'Internal Server Error: "/api/v1/namespaces/default/services/web:80/proxy/"'),
            503,
        ),
        ((403, [JSON], status("User me cannot impersonate resource users")), 502),
        ((400, [JSON], status("address not allowed")), 502),
    ],
)
async def test_the_apiservers_other_refusals_are_marked_as_not_the_apps(answer, ours):
    async with cluster_of(answering(answer)) as (_, cluster), cluster.forward_http(PROXIED) as local:
        response = await cluster.request("POST", Target.url(local.url))
        assert response.status == ours
        assert response.text.startswith(f"forward: the apiserver answered {answer[0]}")


@pytest.mark.parametrize(
    "answer",
    [
        (429, [("Content-Type", "text/html"), WAIT], b"Too many requests, please try again later."),
        (429, [GO_TEXT, WAIT], b"Too Many Requests\n"),
        (429, [JSON, WAIT], b'{"error": "slow down"}'),
        (429, [JSON, WAIT, ("Audit-Id", "a"), ("Audit-Id", "b")], status("Too many requests")),
        (500, [JSON, ("Audit-Id", "a"), ("Audit-Id", "b")], failure(500, "Internal error occurred")),
        (404, [JSON], failure(404, "no such widget")),
        (503, [JSON], status("the shop is closed")),
    ],
)
async def test_the_apps_own_refusal_passes_through_proxy(answer):
    async with cluster_of(answering(answer)) as (_, cluster):
        response = await cluster.request("POST", PROXIED)
        assert (response.status, response.content) == (answer[0], answer[2])


@pytest.mark.parametrize("seconds", [2, 20])
async def test_a_request_to_a_url_obeys_the_connect_timeout(mock_clock, seconds):
    with closing(socket.create_server(("127.0.0.1", 0))) as silent:
        url = Target.url(f"https://127.0.0.1:{silent.getsockname()[1]}", tls=forward.Tls(verify=False))
        async with cluster_of() as (_, cluster), cluster.forward_http(url, timeout=seconds) as local:
            started = trio.current_time()
            response = await cluster.request("GET", Target.url(local.url), timeout=60)
            assert response.status == 504
            assert trio.current_time() - started == pytest.approx(seconds, abs=1)


async def test_a_url_that_refuses_is_unavailable_at_once(mock_clock):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with cluster_of() as (_, cluster):
            started = trio.current_time()
            with pytest.raises(forward.Unavailable, match="connection refused"):
                await cluster.request("GET", Target.url(f"http://127.0.0.1:{closed.getsockname()[1]}"))
            assert trio.current_time() - started < 1


def add_affinity(api):
    [service] = api.list("services")
    api.put(service | {"spec": service["spec"] | {"sessionAffinity": "ClientIP"}})


@pytest.mark.parametrize("may_port_forward", [False, True])
async def test_auto_does_not_give_up_an_affinity_for_proxy(may_port_forward):
    async with cluster_of(None) as (api, cluster):
        add_affinity(api)
        api.forbid(None, "pods/proxy")
        if not may_port_forward:
            api.forbid(None, "pods/portforward")
        async with cluster.forward_http(WEB) as local:
            for _ in range(2):
                response = await cluster.request("GET", Target.url(local.url))
                assert response.status == 502
                assert "sessionAffinity" in response.text and "--balance spread" in response.text
        assert not api.seen(None, "services/proxy")


async def test_an_affinity_needs_the_right_to_find_the_pods_and_spreading_does_not():
    async with cluster_of(web(b"fine")) as (api, cluster):
        add_affinity(api)
        api.forbid(None, "endpointslices")
        api.forbid(None, "pods")
        with pytest.raises(forward.Forbidden, match=r"sessionAffinity .* cannot list"):
            await cluster.request("GET", WEB)
        assert (await cluster.request("GET", Target.service("web", port=80, balance="spread"))).text == "fine"


@pytest.mark.parametrize("balance", ["auto", "spread"])
async def test_in_a_pod_the_fallback_to_proxy_keeps_to_the_node_of_a_local_service(monkeypatch, balance):
    set_environment(monkeypatch, KUBERNETES_SERVICE_HOST="127.0.0.1", KUBERNETES_SERVICE_PORT=443)
    monkeypatch.setattr(loader, "own_node", lambda *_: "here")
    async with cluster_of(web(b"far"), web(b"near")) as (api, cluster):
        [service], [_, near] = api.list("services"), api.list("pods")
        api.put(service | {"spec": service["spec"] | {"internalTrafficPolicy": "Local"}})
        api.put(near | {"spec": near["spec"] | {"nodeName": "here"}})
        api.forbid(None, "endpointslices")  # the scripted ones name no node
        api.forbid(None, "pods/portforward")
        target = Target.service("web", port=80, balance=balance)
        assert {(await cluster.request("GET", target)).text for _ in range(4)} == {"near"}
        assert not api.seen(None, "services/proxy")
