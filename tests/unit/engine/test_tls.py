"""A listener that speaks TLS: whom it admits, how its connections end, and how its certificates change."""

import contextlib
import json
import os
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from forward import ConfigError, Target
from forward.engine import handshakes, open_engine
from forward.model.cuts import ClientCut
from forward.model.spec import ClusterSpec, ForwardSpec
from forward.model.tls import ListenerTls
from forward.net.sockets import connect_tcp
from forward.net.tls import start_tls
from forward.net.tls_context import client_context
from forward.net.tls_server import ServerTlsStream
from tests.support.apiserver import Apiserver
from tests.support.backends import Issuer, secret
from tests.support.exchange import greet, web
from tests.support.streams import read_all, read_exactly, unix_pair

OURS, OTHERS = Issuer(), Issuer()
GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"


class Scene:
    def __init__(self, folder):
        self.folder = folder
        self.write(OURS.issue("localhost"))

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).write_text(text)

    @contextlib.asynccontextmanager
    async def serving(self, pod=None, *, tls=None, **fields):
        files = {"cert_file": "tls.crt", "key_file": "tls.key", "client_ca_file": "ca.crt"}
        tls = tls or ListenerTls(**{key: self.folder / name for key, name in files.items()})
        async with Apiserver().running() as self.api:
            self.api.add_pod("a", {7: pod or greet("a")})
            async with open_engine({None: ClusterSpec(self.api.kubeconfig())}) as self.engine:
                spec = ForwardSpec("one", tls=tls, target=Target.pod("a", port=7), **fields)
                self.forward = await self.engine.add(spec)
                self.port = self.forward.listener.port
                with trio.fail_after(30):
                    yield

    def context(self, signed_by=OURS, trusts=OURS):
        context = ssl.create_default_context(cadata=trusts.pem)
        if signed_by:
            issued = signed_by.issue("client")
            self.write({"client.pem": issued["tls.crt"] + issued["tls.key"]})
            context.load_cert_chain(self.folder / "client.pem")
        return context

    async def connect(self, source=None, **who):
        """trio's TLS takes nothing but a close_notify for a clean end."""
        plain = await trio.open_tcp_stream("127.0.0.1", self.port, local_address=source)
        return trio.SSLStream(plain, self.context(**who), server_hostname="localhost")

    async def is_greeted(self, **who):
        client = await self.connect(**who)
        try:
            return await client.receive_some() == b"a\n"
        except trio.BrokenResourceError:
            return False
        finally:
            await trio.aclose_forcefully(client)

    async def wait_for_greeting(self, greeted=True, **who):
        while await self.is_greeted(**who) != greeted:  # noqa: ASYNC110
            await trio.sleep(0.05)

    @contextlib.asynccontextmanager
    async def half_closable(self):
        """The product's own client, which unlike trio's can be made to read after its close_notify."""
        async with await connect_tcp("127.0.0.1", self.port) as plain:
            yield await start_tls(plain, self.context(), "localhost")


def notify_close(client):
    with contextlib.suppress(ssl.SSLWantReadError):
        client._tls.unwrap()
    client.inner.write(client._outgoing.read())


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.fixture
def handled(monkeypatch):
    """Puts a function in the place of the forwarder, as a plug-in would be."""
    return lambda handle: monkeypatch.setattr(
        "forward.forwarders.tcp.TcpForwarder.handle", lambda _, client, __: handle(client)
    )


async def test_a_refused_client_is_told_why_and_opens_nothing_to_the_target(scene, caplog):
    async with scene.serving():
        for issuer, alert in (None, "CERTIFICATE_REQUIRED"), (OTHERS, "UNKNOWN_CA"):
            async with await scene.connect(signed_by=issuer) as client:
                with pytest.raises(trio.BrokenResourceError) as caught:
                    await client.send_all(GET)
                    await client.receive_some()
            assert alert in str(caught.value.__cause__)
        async with await trio.open_tcp_stream("127.0.0.1", scene.port) as plain:
            with pytest.raises(trio.BrokenResourceError):
                await plain.send_all(GET)
                await read_all(plain)
        await (await trio.open_tcp_stream("127.0.0.1", scene.port)).aclose()  # a health check
        assert not any(tunnel.connections for tunnel in scene.api.tunnels)
        assert await scene.is_greeted()
        assert scene.forward.stats.errors == {"tls": 3}
    for cause in ("showed no certificate", "its certificate is not trusted", "spoke plain HTTP"):
        assert cause in caplog.text


async def test_stalled_handshakes_keep_nobody_out_and_are_bounded_in_number_and_time(scene, monkeypatch):
    monkeypatch.setattr(handshakes, "MIN_PENDING_LIMIT", 3)
    monkeypatch.setattr(handshakes, "HANDSHAKE_SECONDS", 2)
    async with scene.serving(max_connections=1):
        stalled = [await trio.open_tcp_stream("127.0.0.1", scene.port) for _ in range(3)]
        await stalled[-1].send_all(b"\x16\x03\x01")
        assert await scene.is_greeted()
        for client in stalled:
            async with client:
                with pytest.raises(trio.BrokenResourceError):
                    await client.receive_some()
        assert scene.forward.stats.errors == {"overloaded": 1, "timeout": 2}


async def test_a_client_that_connected_before_the_stop_is_served_until_the_drain_ends(scene):
    async with scene.serving(), await scene.connect() as client:
        scene.engine.remove("one", drain=1.5)
        assert await read_exactly(client, 2) == b"a\n"
        with pytest.raises(trio.BrokenResourceError):
            await read_all(client)
        await scene.forward.ended.wait()


@pytest.mark.parametrize("end", ["close_notify", "FIN"])
async def test_a_half_close_passes_and_the_answer_ends_with_close_notify(scene, handled, end):
    async def reverse(client):
        await client.send_all((await read_all(client))[::-1])

    handled(reverse)
    sent = os.urandom(3_000_000)
    async with scene.serving(), scene.half_closable() as client:
        await client.send_all(sent)
        notify_close(client) if end == "close_notify" else await client.send_eof()
        assert await read_all(client) == sent[::-1]
        assert client.has_ended


async def test_a_close_notify_that_nobody_reads_does_not_destroy_the_answer(scene, handled):
    answered, sent = trio.Event(), bytearray()

    async def answer(client):
        while client.inner.unsent() < 500_000:  # the client's own buffer is full, and the rest waits in ours
            await client.send_all(bytes(10_000))
            sent.extend(bytes(10_000))
        answered.set()

    handled(answer)
    async with scene.serving(), scene.half_closable() as client:
        await answered.wait()
        await trio.testing.wait_all_tasks_blocked(0.05)
        notify_close(client)
        assert await read_all(client) == sent


@given(st.lists(st.binary(min_size=1, max_size=20), max_size=3), st.integers(0, 130), st.integers(1, 50))
async def test_a_fin_is_an_end_between_records_and_a_cut_inside_one(messages, length, step):
    near, far = unix_pair()
    server = ServerTlsStream(far, OURS.server_context("localhost", ssl.CERT_NONE))
    async with near, far:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.accept)
            client = await start_tls(near, client_context(OURS.pem), "localhost")
        wire, whole_at = b"", {0: b""}
        for count, message in enumerate(messages, 1):
            client._tls.write(message)
            wire += client._outgoing.read()
            whole_at[len(wire)] = b"".join(messages[:count])
        wire, received = wire[:length], b""
        for start in range(0, len(wire), step):
            near.write(wire[start : start + step])
            received += server.read() or b""
        await near.send_eof()
        assert received == whole_at[max(end for end in whole_at if end <= len(wire))]
        with contextlib.nullcontext() if len(wire) in whole_at else pytest.raises(ClientCut):
            assert await server.receive() == b""


@pytest.mark.parametrize("is_cut", [False, True])
async def test_only_a_pods_clean_end_gives_a_close_notify(scene, is_cut):
    async def pod(stream):
        await stream.send_all(await stream.receive_some())
        if is_cut:
            raise ConnectionResetError

    async with scene.serving(pod), await scene.connect() as client:
        await client.send_all(b"!")
        assert await read_exactly(client, 1) == b"!"
        with pytest.raises(trio.BrokenResourceError) if is_cut else contextlib.nullcontext():
            assert await client.receive_some() == b""


async def test_http_names_the_client_and_https_and_refuses_in_tls_when_full(scene):
    pod = web(lambda head, _: {name.decode(): value.decode() for name, value in head.headers})
    options = {"forwardedHeaders": True}
    serving = scene.serving(pod, protocol="http", options=options, max_connections=1)
    async with serving, await scene.connect() as first, await scene.connect() as second:
        await first.send_all(GET)
        seen = json.loads((await first.receive_some()).partition(b"\r\n\r\n")[2])
        assert (await read_all(second)).startswith(b"HTTP/1.1 503")
    assert (seen["x-forwarded-for"], seen["x-forwarded-proto"]) == ("127.0.0.1", "https")


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has only one loopback address")
async def test_a_services_affinity_tells_clients_apart(scene):
    async with scene.serving():
        for name in "bc":
            scene.api.add_pod(name, {7: greet(name)}, labels={"app": "web"})
        service = scene.api.add_service("web", {"app": "web"}, {7: 7})
        scene.api.put(service | {"spec": service["spec"] | {"sessionAffinity": "ClientIP"}})
        spec = replace(scene.forward.spec, name="two", target=Target.service("web"))
        scene.port = (await scene.engine.add(spec)).listener.port
        pods = []
        async with contextlib.AsyncExitStack() as stack:
            for source in ("127.0.0.2", "127.0.0.2", "127.0.0.3", "127.0.0.3", "127.0.0.2"):
                client = await stack.enter_async_context(await scene.connect(source))
                pods.append(await read_exactly(client, 2))
        assert pods[0] == pods[1] == pods[4] != pods[2] == pods[3]


async def test_a_grpc_clients_http2_passes_through(scene):
    echo = grpc.unary_unary_rpc_method_handler(lambda request, _: request[::-1])
    handler = grpc.method_handlers_generic_handler("Text", {"Reverse": echo})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")

    async def copy(source, sink):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                await sink.send_all(data)

    async def pod(stream):
        async with await trio.open_tcp_stream("127.0.0.1", port) as app, trio.open_nursery() as nursery:
            nursery.start_soon(copy, app, stream)
            await copy(stream, app)
            nursery.cancel_scope.cancel()

    def call():
        issued = OURS.issue("client")
        keys = (text.encode() for text in (OURS.pem, issued["tls.key"], issued["tls.crt"]))
        options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", "localhost")]
        with grpc.secure_channel(
            f"127.0.0.1:{scene.port}", grpc.ssl_channel_credentials(*keys), options
        ) as channel:
            return channel.unary_unary("/Text/Reverse")(b"abc" * 100_000, timeout=20)

    server.start()
    try:
        async with scene.serving(pod):
            assert await trio.to_thread.run_sync(call) == b"cba" * 100_000
    finally:
        server.stop(0).wait()


async def test_new_files_come_into_use_and_a_certificate_without_its_key_does_not(scene, caplog):
    async with scene.serving(), await scene.connect() as early:
        assert await read_exactly(early, 2) == b"a\n"
        renewed = OTHERS.issue("localhost")
        scene.write({"tls.crt": renewed["tls.crt"]})
        while "keeping the last good" not in caplog.text:
            assert await scene.is_greeted()
            await trio.sleep(0.1)
        scene.write(renewed)
        await scene.wait_for_greeting(signed_by=OTHERS, trusts=OTHERS)
        assert not await scene.is_greeted(trusts=OTHERS)
        await early.send_all(b"!")
        assert await early.receive_some() == b"!"


async def test_a_kept_http_connection_does_not_outlive_its_authority(scene):
    async with scene.serving(web(b"hi"), protocol="http"), await scene.connect() as client:
        await client.do_handshake()
        scene.write({"ca.crt": OTHERS.pem})
        answer = b""
        while b"Connection: close" not in answer:
            await trio.sleep(0.1)
            await client.send_all(GET)
            answer = await client.receive_some()
        assert await client.receive_some() == b""


async def test_an_emptied_authority_shuts_everyone_out_after_the_grace(scene, monkeypatch):
    monkeypatch.setattr("forward.dial.credentials.GRACE_SECONDS", 0)
    async with scene.serving():
        scene.write({"ca.crt": "# nobody\n"})
        await scene.wait_for_greeting(False)
        assert not await scene.is_greeted(signed_by=None)


async def test_a_secret_may_come_late_and_change_and_its_watch_ends_with_the_forward(scene):
    async with scene.serving(tls=ListenerTls(secret="edge")):
        assert not await scene.is_greeted()
        assert "no Secret is named edge" in scene.forward.stats.last_error
        for issuer in OURS, OTHERS:
            scene.api.put(secret("edge", issuer.issue("localhost"), "default"))
            await scene.wait_for_greeting(signed_by=None, trusts=issuer)
        secrets = scene.forward.context.clusters[None].dialers.secrets
        await scene.engine.remove("one", drain=0).ended.wait()
        assert not secrets._secrets


async def test_files_that_do_not_fit_stop_the_start(scene):
    async with scene.serving():
        scene.write({"tls.key": OURS.issue("other")["tls.key"]})
        with pytest.raises(ConfigError, match=r"server key does not belong.*tls\.crt"):
            await scene.engine.add(replace(scene.forward.spec, name="two"))
