"""What the start of `forward tcp` does not wait for. The benchmark has the times."""

import json
import socket
import sys

import pytest

from tests.support.apiserver import Apiserver
from tests.support.clients import greeting
from tests.support.exchange import greet
from tests.support.process import FORWARD, Process
from tests.support.waiting import wait_until

VERSION = "client.authentication.k8s.io/v1"


@pytest.fixture
def api():
    with Apiserver(tls=True).in_thread() as api:
        api.call(api.add_pod, "a", {8080: greet("a")}, {"app": "web"})
        api.call(api.add_service, "web", {"app": "web"}, {80: 8080})
        yield api


def forward(kubeconfig, folder, **env):
    (folder / "config").write_text(json.dumps(kubeconfig))
    return Process(FORWARD, "tcp", "svc/web", ":80", env={"KUBECONFIG": str(folder / "config"), **env})


def served(process):
    process.wait_for(lambda: "Forwarding" in process.stdout, "its port")
    return greeting(process.port)


@pytest.mark.parametrize("are_cut", [False, True])
def test_the_handshakes_are_made_while_the_login_program_runs(api, tmp_path, are_cut):
    with socket.create_server(("127.0.0.1", 0)) as gate:
        issued = json.dumps({"apiVersion": VERSION, "status": {"token": api.token}})
        script = f"import socket; socket.create_connection({gate.getsockname()}).recv(1); print({issued!r})"
        kubeconfig = api.kubeconfig()
        login = {"apiVersion": VERSION, "command": sys.executable, "args": ["-c", script]}
        kubeconfig["users"][0]["user"] = {"exec": login}
        with forward(kubeconfig, tmp_path) as process:
            wait_until(lambda: len(api._connections) == 4)
            if are_cut:
                api.call(api.cut_connections)
            gate.accept()[0].close()
            assert served(process) == "a"


def test_a_service_with_one_pod_does_not_wait_for_the_list_of_pods(api, tmp_path):
    api.call(api.hang, "list", "pods", times=100)
    with forward(api.kubeconfig(), tmp_path) as process:
        assert served(process) == "a"
        assert len(api.seen("list", "pods")) == 1


def test_no_package_metadata_is_read(api, tmp_path):
    with forward(api.kubeconfig(), tmp_path, PYTHONPROFILEIMPORTTIME="1") as process:
        assert served(process) == "a"
        assert "forward.engine" in process.stderr
        assert "importlib.metadata" not in process.stderr
