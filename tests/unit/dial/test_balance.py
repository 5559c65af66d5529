"""Keeping to a pod: `balance: one`, a Service's affinity, and pods that are not ready."""

import socket
from dataclasses import replace

import pytest
import trio

from forward.dial import affinity
from forward.dial.affinity import Pins, client_address, client_socket
from forward.dial.balancer import Balancer
from forward.dial.dialers import open_dialers
from forward.kube.endpoint import Endpoint, Readiness
from forward.model.errors import PodGone, Refused, Unavailable
from forward.model.spec import ClusterSpec, Timeouts
from forward.model.target import Target, like_kubectl
from forward.resolve.resolver import Resolver
from forward.transports.portforward import pool
from forward.transports.portforward.transport import SPARES
from tests.support.apiserver import Apiserver
from tests.support.exchange import greet
from tests.support.waiting import until

WEB = Target.service("web", port=80)
ONE = replace(WEB, balance="one")
STICKY = like_kubectl(WEB)
A, B, C = (Endpoint("pod", name, 80, affinity=100) for name in "abc")


class Client:
    family = socket.AF_INET

    def __init__(self, address):
        self.getpeername = lambda: (address, 1234)


def balancer_of(target, *endpoints, pins=None):
    return offer(Balancer(Resolver(target), pins or Pins()), *endpoints)


def offer(balancer, *endpoints):
    balancer.resolver.endpoints = endpoints
    balancer.note_endpoints()
    return balancer


def pick(balancer, client="10.0.0.1", failures=()):
    client_socket.set(Client(client))
    if endpoint := balancer.take(dict(failures)):
        balancer.release(endpoint)
    return endpoint


async def test_affinity_lasts_from_a_clients_latest_visit(mock_clock):
    balancer = balancer_of(WEB, A, B, C)
    first = pick(balancer)
    for _ in range(3):
        mock_clock.jump(99)
        assert pick(balancer) == first
    mock_clock.jump(100)
    assert pick(balancer) != first


async def test_affinity_ends_when_the_service_drops_it():
    balancer = balancer_of(WEB, A, B)
    pick(balancer)
    offer(balancer, A._replace(affinity=0), B._replace(affinity=0))
    assert pick(balancer) != pick(balancer)


async def test_a_client_keeps_its_pod_when_the_transport_changes():
    pins = Pins()
    first, second = (balancer_of(replace(WEB, transport=way), A, B, pins=pins) for way in ("relay", "proxy"))
    pick(second, "10.0.0.2")
    assert pick(first) == pick(second)


async def test_table_of_clients_forgets_the_one_that_stayed_away_longest(monkeypatch):
    monkeypatch.setattr(affinity, "MAX_CLIENTS", 2)
    pins = Pins()
    for client in ("old", "idle", "old", "new"):
        pins.set(client, "pod", 100)
    assert [pins.get(client) for client in ("old", "idle", "new")] == ["pod", None, "pod"]


async def test_a_client_is_the_same_by_either_address_family():
    for address in ("127.0.0.1", "::1", "::ffff:127.0.0.1"):
        client_socket.set(Client(address))
        assert client_address() == "127.0.0.1"


@pytest.mark.parametrize(
    ("target", "state", "failure", "moves"),
    [
        (ONE, Readiness.READY, Refused, False),
        (ONE, Readiness.UNREADY, PodGone, False),
        (ONE, Readiness.TERMINATING, Unavailable, False),
        (ONE, Readiness.TERMINATING, Refused, True),
        (WEB, Readiness.READY, Refused, True),
        (WEB, Readiness.READY, PodGone, False),
        (WEB, Readiness.READY, Unavailable, False),
    ],
)
async def test_which_failure_moves_a_client_for_good(target, state, failure, moves):
    balancer = balancer_of(target, A)
    pick(balancer)
    kept = A._replace(readiness=state)
    offer(balancer, B, kept)
    assert pick(balancer, failures={kept: failure()}) == (B if moves else None)
    assert pick(balancer) == (B if moves else kept)


async def test_one_is_one_pod_for_every_client_and_port_until_it_goes():
    pins = Pins()
    first, second = (balancer_of(replace(ONE, port=port), B, C, pins=pins) for port in (80, 443))
    assert pick(first) == B
    assert pick(offer(second, A, B, C), "10.0.0.2") == B
    assert second.expected() == (B,)
    assert pick(offer(second, A, C)) == A
    assert pick(offer(first, B, A, C)) == A


async def test_one_stays_with_an_unready_pod_that_another_forward_leaves():
    pins = Pins()
    debugged = balancer_of(replace(ONE, include_unready=True), A, B, pins=pins)
    assert pick(debugged) == A
    stopped = A._replace(readiness=Readiness.UNREADY)
    assert pick(balancer_of(ONE, B, pins=pins)) == B
    assert pick(offer(debugged, B, stopped)) == stopped


async def test_unready_pod_gets_only_what_no_ready_one_takes():
    unready = B._replace(readiness=Readiness.UNREADY)
    balancer = balancer_of(replace(WEB, balance="spread"), A, unready)
    balancer.avoid(A)
    assert {balancer.take({}) for _ in range(4)} == {A}
    assert balancer.take({A: Refused()}) == unready


@pytest.fixture
async def api():
    async with Apiserver().running() as api:
        yield api


async def greeting(dialers, target):
    async with await dialers.get(target).open_stream(Timeouts(connect=10)) as stream:
        return (await stream.receive_some()).decode().strip()


async def test_one_refuses_while_its_pod_does_and_outlives_an_idle_dialer(api, monkeypatch):
    monkeypatch.setattr("forward.dial.dialers.MAX_TARGETS", 1)
    api.add_pod("b", ports := {8080: greet("b")}, {"app": "web"})
    api.add_service("web", {"app": "web"}, {80: 8080})
    async with open_dialers(ClusterSpec(api.kubeconfig())) as dialers:
        assert await greeting(dialers, ONE) == "b"
        api.add_pod("a", {8080: greet("a")}, {"app": "web"})
        assert await greeting(dialers, Target.pod("a", port=8080)) == "a"
        assert await greeting(dialers, ONE) == "b"
        ports.clear()
        with pytest.raises(Refused):
            await greeting(dialers, ONE)


async def test_client_of_a_named_pod_that_has_stopped_listening_waits_for_its_successor(api, nursery):
    pod = api.add_pod("db-0", {})
    api.put(pod | {"metadata": pod["metadata"] | {"deletionTimestamp": "2030-01-01T00:00:00Z"}})

    async def replace_pod():
        while sum(tunnel.connections for tunnel in api.tunnels) < 3:  # noqa: ASYNC110
            await trio.sleep(0.01)
        api.delete("pods", "db-0")
        api.add_pod("db-0", {8080: greet("successor")})

    nursery.start_soon(replace_pod)
    async with open_dialers(ClusterSpec(api.kubeconfig())) as dialers:
        assert await greeting(dialers, Target.pod("db-0", port=8080)) == "successor"


def test_only_the_auto_of_a_target_given_by_name_stands_in_for_kubectl():
    for target in (ONE, replace(WEB, balance="spread"), Target.service(selector="a=b"), Target.host("db")):
        assert like_kubectl(target) == target
    assert like_kubectl(Target.parse("deploy/web")).balance == "sticky"


async def test_a_services_affinity_wins_over_sticky():
    balancer = balancer_of(STICKY, A, B)
    assert pick(balancer, "10.0.0.1") != pick(balancer, "10.0.0.2")
    offer(balancer, A._replace(affinity=0), B._replace(affinity=0))
    assert {pick(balancer, f"10.0.0.{number}").name for number in range(4)} == {"a"}


async def test_sticky_moves_all_its_ports_for_good_once_another_pod_accepts(api):
    ports = {name: {8080: greet(name), 8081: greet(name)} for name in "abc"}
    for name in ports:
        api.add_pod(name, ports[name], {"app": "web"})
    api.add_service("web", {"app": "web"}, {("a", 80): 8080, ("b", 81): 8081, ("closed", 82): 8082})
    first, second, closed = (replace(STICKY, port=port) for port in (80, 81, 82))
    async with open_dialers(ClusterSpec(api.kubeconfig())) as dialers:
        assert {await greeting(dialers, target) for target in (first, second) * 3} == {"a"}
        with pytest.raises(Refused):
            await greeting(dialers, closed)
        assert await greeting(dialers, first) == "a"
        listener = ports["a"].pop(8080)
        assert await greeting(dialers, first) == "b"
        ports["a"][8080] = listener
        assert {await greeting(dialers, target) for target in (second, first)} == {"b"}


async def test_sticky_stays_with_a_pod_that_a_restarted_kubelet_does_not_know_yet(api):
    for name in "ab":
        api.add_pod(name, {8080: greet(name)}, {"app": "web"})
    api.add_service("web", {"app": "web"}, {80: 8080})
    async with open_dialers(ClusterSpec(api.kubeconfig())) as dialers:
        api.fail(404, resource="pods/portforward", message="pod does not exist")
        assert [await greeting(dialers, STICKY) for _ in range(2)] == ["a", "a"]


async def test_spare_tunnels_follow_sticky_to_its_new_pod(api):
    api.add_pod("a", {}, {"app": "web"})
    api.add_pod("b", {8080: greet("b")}, {"app": "web"})
    api.add_service("web", {"app": "web"}, {80: 8080})
    async with open_dialers(ClusterSpec(api.kubeconfig())) as dialers:
        (dialer := dialers.get(STICKY)).hold()
        async with await dialer.open_stream(Timeouts()) as stream:
            assert await stream.receive_some() == b"b\n"
            dialer.tick()
            with trio.fail_after(5):
                while sum(request.name == "b" for request in api.seen("create")) <= SPARES:  # noqa: ASYNC110
                    await trio.sleep(0.01)


async def test_an_unused_target_keeps_one_spare_tunnel_until_its_next_client(api, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_TICKS", 0)
    monkeypatch.setattr(pool, "REST_TICKS", 1)
    api.add_pod("a", {8080: greet("a")}, {"app": "web"})
    api.add_service("web", {"app": "web"}, {80: 8080})
    async with open_dialers(ClusterSpec(api.kubeconfig())) as dialers:
        (dialer := dialers.get(WEB)).hold()
        await until(lambda: dialers.tunnels.idle == SPARES)
        dialers.tunnels.tick()
        dialers.tunnels.tick()
        assert dialers.tunnels.idle == 1
        async with await dialer.open_stream(Timeouts()) as stream:
            assert await stream.receive_some() == b"a\n"
            await until(lambda: len(api.seen("create")) == SPARES + SPARES)
