"""The httpx transports, blocking and under both event loops."""

import contextlib
import inspect

import httpx
import pytest
import trio

import forward
from tests.support.apiserver import Apiserver
from tests.support.exchange import Peer, web
from tests.support.styles import STYLES, leaving_nothing


async def deaf(stream):
    await trio.sleep_forever()


async def cut(stream):
    await stream.receive_some()
    await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nhalf")


async def stall(stream):
    await cut(stream)
    await deaf(stream)


@pytest.fixture
def api():
    api = Apiserver()
    for name in ("db-0", "db-1"):
        page = web(lambda head, body, name=name: [name, head.target.decode(), body.decode()])
        api.add_pod(name, {80: page, 1: deaf, 2: cut, 3: stall}, {"app": "db"}, namespace="data")
    api.add_service(
        "db", {"app": "db"}, {(f"p{port}", port): port for port in (80, 1, 2, 3)}, namespace="data"
    )
    api.add_service("empty", {"app": "none"}, {80: 80})
    with api.in_thread():
        yield api


@pytest.fixture(params=STYLES, ids=lambda style: style.name)
def with_client(api, request):
    """As a decorator: runs the function with `send`, which is a client's `request`."""
    style = request.param

    async def main(test):
        async with (
            style.connect(kubeconfig=api.kubeconfig()) as cluster,
            contextlib.AsyncExitStack() as stack,
        ):
            if style.name == "sync":
                client = stack.enter_context(httpx.Client(transport=forward.httpx.Transport(cluster.inner)))
            else:
                client = httpx.AsyncClient(transport=forward.httpx.AsyncTransport(cluster))
                await stack.enter_async_context(client)

            async def send(method, url, parts=None, **options):
                if parts:
                    options["content"] = iter(parts) if style.name == "sync" else Chunks(parts)
                response = client.request(method, url, **options)
                return await response if inspect.isawaitable(response) else response

            await test(send)

    def with_client(test):
        with leaving_nothing():
            style.run(lambda: main(test))
            api.call(api.cut_connections)  # a deaf pod never notices that we have gone

    return with_client


class Chunks:
    def __init__(self, parts):
        self.parts = list(parts)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self.parts:
            raise StopAsyncIteration
        return self.parts.pop(0)


def test_cluster_names_lead_to_services_and_their_pods(with_client):
    @with_client
    async def _(send):
        response = await send("POST", "http://db.data.svc/a%2Fb", params={"q": "1"}, content=b"x")
        assert (response.reason_phrase, response.json()[1:]) == ("OK", ["/a%2Fb?q=1", "x"])
        for pod in ("db-0", "db-1", "db-1"):
            response = await send("PUT", f"http://{pod}.db.data.svc.cluster.local:80/", [b"a", b"b"])
            assert response.json() == [pod, "/", "ab"]


def test_each_timeout_and_failure_has_httpx_type(with_client):
    @with_client
    async def _(send):
        for url, parts, short, error in [
            ("http://empty.default.svc/", None, "connect", httpx.ConnectTimeout),
            ("http://db.data.svc:1/", None, "read", httpx.ReadTimeout),
            ("http://db.data.svc:3/", None, "read", httpx.ReadTimeout),
            ("http://db.data.svc:1/", [bytes(1 << 20)] * 200, "write", httpx.WriteTimeout),
            ("http://db.data.svc:2/", None, None, httpx.ReadError),
            ("http://nothing.data.svc/", None, None, httpx.ConnectError),
            ("http://outside.test/", None, None, httpx.ConnectError),
        ]:
            with pytest.raises(error):
                await send("PUT", url, parts, timeout=httpx.Timeout(None, **{short or "pool": 0.15}))


def test_a_token_does_not_follow_a_redirect_to_another_service(api, tmp_path):
    async def redirecting(stream):
        peer = Peer(stream)
        while request := await peer.next_request():
            head, _ = request
            if head.target.startswith(b"/to/"):
                await peer.respond(302, b"", [("Location", head.target.removeprefix(b"/to/"))])
            else:
                await peer.respond(200, dict(head.headers).get(b"authorization", b"nothing"))

    for name in ("own", "other"):
        api.call(api.add_pod, name, {80: redirecting}, {"app": name})
        api.call(api.add_service, name, {"app": name}, {80: 80})
    (token := tmp_path / "token").write_text("sesame")
    with forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
        transport = forward.httpx.Transport(cluster, token_file=token)
        with httpx.Client(transport=transport, follow_redirects=True) as client:
            assert client.get("http://own.default.svc/to//home").text == "Bearer sesame"
            assert client.get("http://own.default.svc/to/http://other.default.svc/").text == "nothing"
            assert client.get("http://other.default.svc/").text == "Bearer sesame"


def test_a_full_name_must_be_in_the_clusters_domain(api):
    with (
        forward.sync.connect(kubeconfig=api.kubeconfig(), cluster_domain="Corp.Internal") as cluster,
        httpx.Client(transport=forward.httpx.Transport(cluster)) as client,
    ):
        assert client.get("http://db-1.db.data.svc.corp.internal/").json()[0] == "db-1"
        with pytest.raises(httpx.ConnectError, match=r"not a Service's name.*corp\.internal"):
            client.get("http://db.data.svc.cluster.local/")
