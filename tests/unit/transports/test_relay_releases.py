"""The first release's client with today's relay, and today's client with the first release's relay."""

import subprocess
import sys
from functools import partial

import pytest
import trio

from tests.support.cluster import ROOT
from tests.support.relay_scene import open_relay_scene

FIRST_RELEASE = "6e6ed3d"

# Both programs import `forward` from the folder that they run in.
RELAY = """
import os, trio, forward
from forward.net.listen import Listen, Listener
from forward.relay.serve import Limits, Policy, open_server

assert forward.__file__.startswith(os.getcwd())

class Loopback(Policy):
    def allowed(self, addresses, port, name=""):
        return [each for each in addresses if each.is_loopback]

async def main():
    async with open_server(Loopback((), lambda _: False), Limits()) as server, trio.open_nursery() as nursery:
        print(Listener(Listen(0, ("127.0.0.1",)), nursery, server.accept).port, flush=True)
        await trio.sleep_forever()

trio.run(main)
"""

CLIENT = """
import os, random, sys, trio, forward

assert forward.__file__.startswith(os.getcwd())

async def main(kubeconfig, echo, sink):
    async def connect(port):
        return await cluster.open_stream(forward.Target.pod("web-0", port=int(port), transport="relay"))

    async def send(stream):
        await stream.send_all(data)
        await stream.send_eof()

    data = random.randbytes(3_000_000)
    async with forward.connect(kubeconfig=kubeconfig, relay="door") as cluster:
        async with await connect(echo) as stream, trio.open_nursery() as nursery:
            nursery.start_soon(send, stream)
            async for first in stream:
                break
            given_up = await connect(echo)
            await given_up.send_all(b"x")
            given_up.abort()
            assert first + b"".join([chunk async for chunk in stream]) == data
        try:
            await (await connect(1)).receive_some()
        except forward.Refused:
            print("refused")
        async with await connect(sink) as stream:
            await stream.send_all(data)

trio.run(main, *sys.argv[1:])
"""


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "forward"], cwd=ROOT, stdout=subprocess.PIPE)
    assert archive.returncode == 0, "this test needs a clone with the project's history"
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("older", ["client", "relay"])
async def test_either_end_may_be_the_first_release(older, first_release, tmp_path):
    async def echo_and_cut_links(stream):
        size = 0
        async for data in stream:
            if size // 700_000 < (size := size + len(data)) // 700_000:
                scene.api.cut_connections()
            await stream.send_all(data)

    async def sink(stream):
        await sizes.send(sum([len(data) async for data in stream]))

    folders = {"client": ROOT, "relay": ROOT, older: first_release}
    sizes, uploaded = trio.open_memory_channel(1)
    async with open_relay_scene(with_relay=False) as scene:
        run_relay = partial(trio.run_process, cwd=folders["relay"], stdout=subprocess.PIPE)
        relay = await scene.nursery.start(run_relay, [sys.executable, "-c", RELAY])
        scene.add_relay_pod("relay-0", int(await relay.stdout.receive_some()))
        pod_ip = scene.add_pod("web-0")
        ports = [str(await scene.listen(pod_ip, handler)) for handler in (echo_and_cut_links, sink)]
        scene.api.write_kubeconfig(kubeconfig := tmp_path / "kubeconfig")
        command = [sys.executable, "-c", CLIENT, kubeconfig, *ports]
        client = await trio.run_process(command, cwd=folders["client"], capture_stdout=True)
        assert (client.stdout, await uploaded.receive()) == (b"refused\n", 3_000_000)
        assert scene.links > 2
