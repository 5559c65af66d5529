"""An upload through the relay reaches a slow pod, even if its client, its forward or its relay goes first."""

import signal
import sys

import pytest

from tests.support import network
from tests.support.clients import connect, fetch
from tests.support.cluster import unique
from tests.support.relay import installed_relay
from tests.support.waiting import wait_until

SIZE = 1_500_000
UPLOADS = f"""
import os, socket, sys
with socket.create_connection(("127.0.0.1", os.environ["FORWARD_LOCAL_PORT"])) as connection:
    connection.sendall(sys.argv[1].encode() + bytes({SIZE}))
"""


@pytest.fixture(scope="module")
def relay():
    with installed_relay(drainSeconds=120) as relay:
        yield relay


@pytest.fixture(scope="module")
def pod(module_namespace):
    [name] = module_namespace.deploy("app", replicas=1)
    return ["-n", module_namespace.name, name]


def size_read(forward, pod, key):
    port = forward("tcp", *pod, ":http").port
    [record] = wait_until(lambda: fetch(port, f"/records/{key}").json(), 90, what="the upload's end")
    return record["size"]


def test_an_interrupt_waits_for_the_upload_of_a_far_client_that_has_left(forward, relay, pod):
    process, key = forward("tcp", *pod, ":script", *relay.flags), unique("far")
    with network.at("far"):
        connect(process.port, f"sink {key} 300000\n".encode() + bytes(SIZE)).close()
    process.signal(signal.SIGINT)
    assert process.wait() == 0, process
    assert size_read(forward, pod, key) == SIZE


def test_a_rollout_of_the_relay_waits_for_an_upload(forward, relay, pod):
    process, key = forward("tcp", *pod, ":script", *relay.flags), unique("roll")
    connect(process.port, f"sink {key} 100000\n".encode() + bytes(SIZE)).close()
    relay.namespace("delete", "pods", "--all", "--wait=false")
    assert size_read(forward, pod, key) == SIZE
    relay.namespace("rollout", "status", "deployment/relay", "--timeout=120s")


def test_a_command_whose_upload_is_lost_does_not_exit_0(forward, relay, pod):
    command = ("--", sys.executable, "-c", UPLOADS, "stall\n")
    process = forward.start("tcp", *pod, ":script", *relay.flags, *command)
    process.wait_for_log("waiting for a pod to read")
    wait_until(lambda: len(relay.pods) == 1, what="an earlier relay to have gone")
    relay.kill(*relay.pods)
    assert process.wait() == 1
    assert "bytes are lost" in process.stderr
