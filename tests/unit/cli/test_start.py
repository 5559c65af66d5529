"""What the start of `forward tcp` does not wait for. The benchmark has the times."""

import json
import select
import signal
import socket
import socketserver
import ssl
import sys
import threading
from contextlib import suppress

import pytest

from tests.support.apiserver import Apiserver
from tests.support.clients import free_port, greeting, is_listening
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


def forward(kubeconfig, folder, argv=("tcp", "svc/web", ":80"), **env):
    (folder / "config").write_text(json.dumps(kubeconfig))
    return Process(FORWARD, *argv, env={"KUBECONFIG": str(folder / "config"), **env})


def served(process):
    process.wait_for(lambda: "Forwarding" in process.stdout, "its port")
    return greeting(process.port)


def with_login(api, gate):
    """A kubeconfig whose login program connects to `gate`, and goes on when that connection is closed."""
    issued = json.dumps({"apiVersion": VERSION, "status": {"token": api.token}})
    script = f"import socket; socket.create_connection({gate.getsockname()}).recv(1); print({issued!r})"
    kubeconfig = api.kubeconfig()
    login = {"apiVersion": VERSION, "command": sys.executable, "args": ["-c", script]}
    kubeconfig["users"][0]["user"] = {"exec": login}
    return kubeconfig


def with_slow_import(folder, gate):
    """The environment for a Python whose import of trio connects to `gate`, and waits in the same way."""
    (folder / "sitecustomize.py").write_text(
        "import socket, sys\n"
        "def wait(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'trio':\n"
        f"        socket.create_connection({gate.getsockname()}).recv(1)\n"
        "sys.addaudithook(wait)\n"
        "import forward.net.hello\n"
        "forward.net.hello.STRAGGLER_SECONDS = 3  # a busy machine may be slow to make all the handshakes\n"
    )
    return {"PYTHONPATH": str(folder)}


@pytest.fixture
def gates():
    with socket.create_server(("127.0.0.1", 0)) as login, socket.create_server(("127.0.0.1", 0)) as imports:
        login.settimeout(30)
        imports.settimeout(30)
        yield login, imports


@pytest.mark.parametrize("are_cut", [False, True])
def test_the_handshakes_and_the_login_begin_before_trio_is_imported(api, tmp_path, gates, are_cut):
    with forward(with_login(api, gates[0]), tmp_path, **with_slow_import(tmp_path, gates[1])) as process:
        login, imports = (gate.accept()[0] for gate in gates)
        wait_until(lambda: len(api._connections) == 5)
        early = set(api._connections)
        if are_cut:
            api.call(api.cut_connections)
        imports.close()
        login.close()
        assert served(process) == "a"
        assert are_cut or early <= set(api._connections)
        assert not select.select([gates[0]], [], [], 0)[0], "the login program ran twice"


def test_a_handshake_is_finished_while_trio_is_imported(api, tmp_path, gates):
    with socket.create_server(("127.0.0.1", 0)) as server:
        kubeconfig = api.kubeconfig()
        kubeconfig["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{server.getsockname()[1]}"
        with forward(kubeconfig, tmp_path, **with_slow_import(tmp_path, gates[1])), gates[1].accept()[0]:
            server.settimeout(30)
            with server.accept()[0] as early:
                early.settimeout(30)
                with api._tls.wrap_socket(early, server_side=True) as secured:
                    assert secured.version()


@pytest.mark.parametrize("are_cut", [False, True])
def test_the_first_lists_are_asked_for_before_trio_is_imported_and_not_again(api, tmp_path, gates, are_cut):
    with forward(api.kubeconfig(), tmp_path, **with_slow_import(tmp_path, gates[1])) as process:
        with gates[1].accept()[0]:
            wait_until(lambda: api.seen("list", "services") and api.seen("list", "endpointslices"))
            if are_cut:
                api.call(api.cut_connections)
        assert served(process) == "a"
        assert are_cut or len(api.seen("list", "services")) == len(api.seen("list", "endpointslices")) == 1


def test_a_pod_that_is_replaced_during_the_imports_is_followed(api, tmp_path, gates):
    with forward(api.kubeconfig(), tmp_path, **with_slow_import(tmp_path, gates[1])) as process:
        with gates[1].accept()[0]:
            wait_until(lambda: api.tunnels)
            api.call(api.delete, "pods", "a")
            api.call(api.add_pod, "b", {8080: greet("b")}, {"app": "web"})
        assert served(process) == "b"


@pytest.mark.parametrize("target", [["svc/new"], ["service", "-l", "tier=new"]])
def test_a_service_that_is_created_during_the_imports_is_found(api, tmp_path, gates, target):
    argv = ["tcp", *target, ":80"]
    with forward(api.kubeconfig(), tmp_path, argv, **with_slow_import(tmp_path, gates[1])) as process:
        with gates[1].accept()[0]:
            wait_until(lambda: api.seen("list", "services"))
            api.call(api.add_service, "new", {"app": "web"}, {80: 8080}, {"tier": "new"})
        assert served(process) == "a"


@pytest.mark.parametrize("may_read_slices", [True, False])
@pytest.mark.parametrize(
    "target", [["svc/web", "80"], ["svc/web", "80", "--balance=one"], ["pod", "-l", "app=web", "8080"]]
)
def test_the_tunnel_opens_before_trio_is_imported_and_no_request_is_repeated(
    api, tmp_path, gates, target, may_read_slices
):
    api.call(api.add_pod, "b", {8080: greet("b")}, {"app": "web"})
    if not may_read_slices:
        api.call(api.forbid, "list", "endpointslices")
    argv = ["stdio", *target]
    with forward(api.kubeconfig(), tmp_path, argv, **with_slow_import(tmp_path, gates[1])) as process:
        with gates[1].accept()[0]:
            wait_until(lambda: api.tunnels)
            early = list(api.requests)
        process.wait_for(lambda: process.stdout, "the greeting")
        assert process.stdout.strip() == early[-1].name
        assert api.seen(resource="pods/portforward") == early[-1:]
        lists = api.seen("list", "services") + api.seen("list", "pods")
        assert lists and all(each in early for each in lists)


def test_a_user_who_may_only_get_the_service_is_refused_its_list_once(api, tmp_path):
    api.call(api.forbid, "list", "services")
    with forward(api.kubeconfig(), tmp_path) as process:
        assert served(process) == "a"
        assert len(api.seen("list", "services")) == 1


def test_an_early_tunnel_that_is_cut_is_replaced(api, tmp_path, gates):
    with forward(api.kubeconfig(), tmp_path, **with_slow_import(tmp_path, gates[1])) as process:
        with gates[1].accept()[0]:
            wait_until(lambda: api.tunnels)
            api.call(api.cut_connections)
        assert served(process) == "a"


@pytest.mark.parametrize("has_scout_stopped", [False, True])
def test_an_early_list_that_is_cut_before_its_answer_is_sent_again(api, tmp_path, gates, has_scout_stopped):
    if has_scout_stopped:  # it stops at this refusal, and has asked for the slices by then
        api.call(api.fail, 429, "list", "services", retry_after=1)
    api.call(api.hang, "list", "endpointslices")
    with forward(api.kubeconfig(), tmp_path, **with_slow_import(tmp_path, gates[1])) as process:
        with gates[1].accept()[0]:
            wait_until(lambda: api.seen("list", "services") and api.seen("list", "endpointslices"))
            api.call(api.cut_connections)
        assert served(process) == "a"


def test_one_handshake_that_hangs_holds_up_nothing(api, tmp_path, gates):
    """As when a load balancer passes one of the connections to a dead server."""
    env = with_slow_import(tmp_path, gates[1])
    with (tmp_path / "sitecustomize.py").open("a") as script:
        script.write(
            f"connect, addresses = socket.create_connection, [{gates[0].getsockname()}]\n"
            "socket.create_connection = lambda to, *rest: connect("
            f"addresses.pop() if addresses and to[1] == {api.port} else to)\n"
        )
    with forward(api.kubeconfig(), tmp_path, **env) as process:
        with gates[1].accept()[0]:
            wait_until(lambda: api.tunnels)
        assert served(process) == "a"


def test_a_demand_for_a_client_certificate_is_named(api, tmp_path):
    api._tls.verify_mode = ssl.CERT_REQUIRED

    class Demanding(socketserver.BaseRequestHandler):
        def handle(self):
            with api._tls.wrap_socket(self.request.dup(), True, False) as secured, suppress(OSError):
                secured.do_handshake()
            while self.request.recv(4096):  # a close with unread bytes would be a reset, and hide the alert
                pass

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Demanding) as server:
        threading.Thread(target=server.serve_forever).start()
        kubeconfig = api.kubeconfig()
        kubeconfig["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{server.server_address[1]}"
        try:
            with forward(kubeconfig, tmp_path) as process:
                assert process.wait() == 1
                assert "demands a client certificate" in process.stderr
        finally:
            server.shutdown()


def test_no_tunnel_opens_early_for_another_transport(api, tmp_path):
    with forward(api.kubeconfig(), tmp_path, ["http", "svc/web", ":80", "--transport=direct"]) as process:
        process.wait_for(lambda: "Forwarding" in process.stdout, "its port")
        assert not api.seen(resource="pods/portforward")


def test_an_early_list_that_finds_the_apiserver_busy_is_tried_again(api, tmp_path):
    api.call(api.fail, 429, "list", "services", retry_after=1)
    with forward(api.kubeconfig(), tmp_path) as process:
        assert served(process) == "a"


def test_an_early_list_of_several_pages_is_read_to_its_end(api, tmp_path):
    api.page_size = 1
    api.call(api.set_ready, "a", False)
    api.call(api.add_pod, "b", {8080: greet("b")}, {"app": "web"})
    with forward(api.kubeconfig(), tmp_path, ["tcp", "pod", "-l", "app=web", ":8080"]) as process:
        assert served(process) == "b"
        assert not [each for each in api.seen("list")[1:] if "continue" not in each.query]


def test_a_named_node_is_not_looked_up(api, tmp_path):
    (tmp_path / "config").write_text(json.dumps(api.kubeconfig()))
    with Process(FORWARD, "http", "node/n", ":8080", env={"KUBECONFIG": str(tmp_path / "config")}) as process:
        process.wait_for(lambda: "Forwarding" in process.stdout, "its port")
        assert not api.seen("list")


def test_an_apiserver_that_never_shakes_hands_is_named(api, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        kubeconfig, address = api.kubeconfig(), f"127.0.0.1:{silent.getsockname()[1]}"
        kubeconfig["clusters"][0]["cluster"]["server"] = f"https://{address}"
        with forward(kubeconfig, tmp_path) as process:
            assert process.wait() == 1
            assert f"{address} did not answer within 8 s" in process.stderr


def test_a_connect_that_hangs_during_the_imports_is_not_waited_for(api, tmp_path):
    """As when the first of the apiserver's addresses is dead."""
    (tmp_path / "sitecustomize.py").write_text(
        "import socket, threading\nsocket.create_connection = lambda *_: threading.Event().wait()\n"
    )
    with forward(api.kubeconfig(), tmp_path, PYTHONPATH=str(tmp_path)) as process:
        assert served(process) == "a"
        assert "did not answer" not in process.stderr


@pytest.mark.parametrize("command", [("tcp", "svc/web", ":80"), ("stdio", "svc/web", "80")])
def test_a_signal_during_the_imports_ends_the_login_program(api, tmp_path, gates, command):
    (tmp_path / "config").write_text(json.dumps(with_login(api, gates[0])))
    env = {"KUBECONFIG": str(tmp_path / "config"), **with_slow_import(tmp_path, gates[1])}
    with Process(FORWARD, *command, env=env) as process, gates[0].accept()[0] as login, gates[1].accept()[0]:
        process.signal(signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM
        login.settimeout(30)
        assert login.recv(1) == b""


def test_a_service_with_one_pod_does_not_wait_for_the_list_of_pods(api, tmp_path):
    api.call(api.hang, "list", "pods", times=100)
    with forward(api.kubeconfig(), tmp_path) as process:
        assert served(process) == "a"
        assert len(wait_until(lambda: api.seen("list", "pods"))) == 1


def test_no_package_metadata_is_read(api, tmp_path):
    with forward(api.kubeconfig(), tmp_path, PYTHONPROFILEIMPORTTIME="1") as process:
        assert served(process) == "a"
        assert "forward.engine" in process.stderr
        assert "importlib.metadata" not in process.stderr


def test_a_client_that_sent_nothing_does_not_delay_a_stop_during_the_start(api, tmp_path):
    api.call(api.delete, "pods", "a")
    (tmp_path / "config").write_text(json.dumps(api.kubeconfig()))
    argv = ["tcp", "svc/web", f"{(port := free_port())}:80", "--connect-timeout=1h", "--drain-timeout=1h"]
    with Process(FORWARD, *argv, env={"KUBECONFIG": str(tmp_path / "config")}) as process:
        wait_until(lambda: is_listening(port))
        process.signal(signal.SIGTERM)
        assert process.wait() == 0
        assert "has sent" not in process.stderr
