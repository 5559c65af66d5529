"""The apiserver, the kubelet or containerd restarts under a forward."""

import contextlib
import http.client
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.soak.crowd import KUBECTL_RIGHTS
from tests.soak.relay import Relay
from tests.support import cluster
from tests.support.clients import HttpClient, connect, read_to_end, read_until
from tests.support.waiting import wait_until

BACK_WITHIN = 5
WAITING_CLIENTS = 15
# For each forward, however many clients wait.
ATTEMPTS_PER_SECOND = 4


def opens_tunnel(pod):
    """Whether the cluster itself is back, asked without the product."""
    context = ssl.create_default_context(cafile=cluster.state("ca.crt"))
    context.load_cert_chain(cluster.state("admin.crt"), cluster.state("admin.key"))
    connection = http.client.HTTPSConnection("127.0.0.1", cluster.APISERVER_PORT, context=context, timeout=10)
    headers = {
        "Connection": "Upgrade",
        "Upgrade": "SPDY/3.1",
        "X-Stream-Protocol-Version": "portforward.k8s.io",
    }
    with contextlib.closing(connection):
        connection.request("POST", f"/api/v1/namespaces/default/pods/{pod}/portforward", headers=headers)
        return connection.getresponse().status == 101


def echoed_at(port):
    with connect(port, b"waiting\n", timeout=90) as connection:
        assert read_until(connection) == b"waiting\n"
    return time.monotonic()


def posted_at(port):
    with HttpClient(port, timeout=90) as client:
        assert client.fetch("/", "POST", b"waiting").json()["size"] == 7
    return time.monotonic()


@pytest.mark.parametrize("part", ["apiserver", "kubelet", "containerd"])
def test_cut_is_seen_and_service_is_back_within_5_s_without_a_storm(
    forward, account, kubectl, restart, tmp_path, part
):
    [pod], app = kubectl.pods("app=tcp"), min(kubectl.pods("app=app"))
    with contextlib.ExitStack() as stack:
        relays = [stack.enter_context(Relay()) for _ in range(3)]
        plans = [
            (["tcp", "svc/tcp", ":7000"], None),
            (["tcp", "svc/tcp", ":7000"], account(KUBECTL_RIGHTS)),
            (["http", app, ":http"], None),
        ]
        processes = [
            forward.start(
                *arguments, "--connect-timeout=40s", "--kubeconfig", relay.kubeconfig(tmp_path, login)
            )
            for relay, (arguments, login) in zip(relays, plans, strict=True)
        ]
        watching, polling, web = [process.wait_for_ports().port for process in processes]
        held = [stack.enter_context(connect(port, b"held\n")) for port in (watching, polling)]
        # Only the connection's end marks the end of this body.
        held.append(
            stack.enter_context(connect(web, b"GET /bytes/9000000?framing=close&pause=1 HTTP/1.0\n\n"))
        )
        for connection in held:
            read_until(connection)

        restart(part, wait=False)
        for connection in held:
            with pytest.raises(ConnectionResetError):
                read_to_end(connection)
        gone = time.monotonic()
        clients = [(echoed_at, watching), (echoed_at, polling), (posted_at, web)] * WAITING_CLIENTS
        pool = stack.enter_context(ThreadPoolExecutor(len(clients)))
        waiting = [pool.submit(*client) for client in clients]
        wait_until(lambda: opens_tunnel(pod), 90, ignore=(OSError, http.client.HTTPException), what=part)
        back = time.monotonic()
        served = [client.result() for client in waiting]

    print(f"away for {back - gone:.1f} s; all served {max(served) - back:.1f} s after its return")
    assert max(served) - back < BACK_WITHIN
    # From the first success on, the waiting clients need a tunnel each.
    end = min(back, *served) - 0.5
    for relay in relays:
        attempts = sum(gone < moment < end for moment in relay.attempts)
        print(f"{attempts} attempts in {end - gone:.1f} s")
        assert attempts <= ATTEMPTS_PER_SECOND * (end - gone + 1)
