"""What forwards cost while nobody uses them: requests to the apiserver, and CPU time."""

import contextlib
import json
import re
import ssl
import time
from functools import partial

import trio

from tests.bench import contenders
from tests.bench.work import Wrong, small_request
from tests.support import cluster
from tests.support.clients import free_port
from tests.support.process import Process
from tests.support.waiting import wait_until

SERVICES = 4
CLUSTERS = 100
# On a quiet cluster a watch gets one bookmark at most, after a minute. It is first renewed 90 s after that.
SETTLE_SECONDS = 155
# From then on it is renewed this often, so the count takes in one whole period.
COUNT_SECONDS = 85

_LIST_OR_WATCH = re.compile(rb"^GET (\S+/(?:services|endpointslices|pods)\?\S+) HTTP", re.MULTILINE)


def requests_of_idle_services(name, stage):
    """A watch that outlasts the count is charged by the time for which it asked to stay open."""
    forwards = [{"name": each, "target": _target(stage, each)} for each in stage.add_services(SERVICES)]
    requests = []

    async def count():
        async with trio.open_nursery() as nursery:
            port = await nursery.start(_note_requests, requests)
            path = stage.folder / "counted"
            path.write_text(json.dumps(cluster.kubeconfig({}, server=f"http://127.0.0.1:{port}")))
            await trio.to_thread.run_sync(idle, path)
            nursery.cancel_scope.cancel()

    def idle(kubeconfig):
        with _running(stage, forwards, {}, kubeconfig):
            early.extend(requests)
            requests.clear()
            time.sleep(COUNT_SECONDS)

    early = []
    trio.run(count)
    lives = _lives(early)
    if len(lives) < SERVICES:
        raise Wrong("the Services are not watched")
    outlasting = lives.keys() - _lives(requests).keys()
    a_second = len(requests) / COUNT_SECONDS + sum(1 / lives[each] for each in outlasting)
    return {"idle requests": a_second * 60}


def cpu_of_idle_clusters(name, stage):
    """The clusters are one apiserver under many names, each with a forward to a Service."""
    names = [f"c{number}" for number in range(CLUSTERS)]
    clusters = {each: {"kubeconfig": str(cluster.state("kubeconfig")), "trusted": True} for each in names}
    forwards = [{"name": each, "target": _target(stage, "web") | {"cluster": each}} for each in names]
    with _running(stage, forwards, clusters, cluster.state("kubeconfig")) as running:
        before = running.cpu_seconds()
        time.sleep(COUNT_SECONDS)
        return {"idle cpu": (running.cpu_seconds() - before) / COUNT_SECONDS * 100}


def _lives(requests):
    """For each query that is watched, the seconds that its latest watch asked for."""
    matches = (re.fullmatch(rb"(.*)&watch=true.*timeoutSeconds=(\d+).*", each) for each in requests)
    return {match[1]: int(match[2]) for match in matches if match}


def _target(stage, service):
    return {"name": service, "namespace": stage.namespace, "port": 80}


@contextlib.contextmanager
def _running(stage, forwards, clusters, kubeconfig):
    """`forward run`, once every forward has served a request. Each must serve another at the end."""
    ports = {}
    while len(ports) < len(forwards):
        ports[free_port()] = None
    forwards = [each | {"listen": port} for each, port in zip(forwards, ports, strict=True)]
    config = stage.folder / "idle.json"
    config.write_text(json.dumps({"version": 1, "clusters": clusters, "forwards": forwards}))
    with Process(contenders.FORWARD, "run", "-f", config, env={"KUBECONFIG": str(kubeconfig)}) as process:
        process.wait_for(lambda: all(map(contenders.is_bound, ports)), "its ports")
        peers = [contenders.Running(process, port, "", 0, [process.pid]) for port in ports]
        for peer in peers:
            wait_until(partial(small_request, peer, stage), 60, what="a first answer", ignore=TimeoutError)
        time.sleep(SETTLE_SECONDS)
        yield peers[0]
        for peer in peers:
            small_request(peer, stage)


async def _note_requests(requests, *, task_status):
    """Take plain HTTP, and pass it on to the apiserver as its administrator."""
    tls = ssl.create_default_context(cafile=cluster.state("ca.crt"))
    tls.load_cert_chain(cluster.state("admin.crt"), cluster.state("admin.key"))

    async def copy(source, sink, both):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                requests.extend(_LIST_OR_WATCH.findall(data))
                await sink.send_all(data)
        both.cancel_scope.cancel()

    async def relay(client):
        async with await trio.open_tcp_stream("127.0.0.1", cluster.APISERVER_PORT) as link:
            server = trio.SSLStream(link, tls, server_hostname="127.0.0.1")
            async with trio.open_nursery() as both:
                both.start_soon(copy, client, server, both)
                both.start_soon(copy, server, client, both)

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    task_status.started(listener.socket.getsockname()[1])
    await trio.serve_listeners(relay, [listener])
