"""The way to the apiserver: real proxies, a real gateway, other names and IPv6.

The servers listen on the node's own address, because loopback bypasses the proxy variables.
"""

import re
import socket

import pytest
import trio

from forward import Target, Tls, connect
from tests.support import cluster
from tests.support.clients import fetch
from tests.support.cluster import NODE_IP
from tests.support.credentials import replace_file
from tests.support.environment import PROXY_VARIABLES, set_environment
from tests.support.waiting import wait_until

APISERVER = f"{NODE_IP}:{cluster.APISERVER_PORT}"
LOGIN = "me:hunter2"
NO_PROXIES = dict.fromkeys(PROXY_VARIABLES)
# The address from which the proxies connect.
OUTGOING = "127.0.0.9"


def free_port():
    with socket.create_server((NODE_IP, 0)) as listener:
        return listener.getsockname()[1]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex((NODE_IP, port)) == 0


def served(process):
    return fetch(process.port).text.startswith("web-")


@pytest.fixture
def serve(spawn):
    def serve(port, *argv):
        process = spawn(*argv)
        process.wait_for(lambda: accepts(port), f"{argv[0]} to listen")
        process.address = f"{NODE_IP}:{port}"
        return process

    return serve


@pytest.fixture
def tinyproxy(serve, tmp_path):
    def tinyproxy(*settings):
        port = free_port()
        lines = [f"Listen {NODE_IP}", f"Port {port}", f"Bind {OUTGOING}", "BasicAuth me hunter2", *settings]
        path = replace_file(tmp_path / f"tinyproxy-{port}", "\n".join([*lines, "LogLevel Connect", ""]))
        return serve(port, "stdbuf", "-oL", "tinyproxy", "-d", "-c", path)

    return tinyproxy


def requests(tinyproxy):
    return re.findall(r"Request \(file descriptor \d+\): (\S+ \S+)", tinyproxy.stdout)


@pytest.fixture
def guarded(serve):
    """An address of the apiserver that hangs up on all but the proxies: what works has gone through one."""
    port = free_port()
    listen = f"TCP-LISTEN:{port},bind={NODE_IP},fork,reuseaddr,range={OUTGOING}/32"
    relay = serve(port, "socat", "-d", listen, f"TCP:{APISERVER}")
    relay.wait_for_log("refusing connection")  # the probe that found it listening
    return relay.address


@pytest.fixture
def kubeconfig(tmp_path):
    """The administrator's, with changes to its cluster."""

    def kubeconfig(server, **entry):
        user = {
            "client-certificate": str(cluster.state("admin.crt")),
            "client-key": str(cluster.state("admin.key")),
        }
        entry = {key.replace("_", "-"): value for key, value in entry.items()}
        path = replace_file(
            tmp_path / cluster.unique("config"), cluster.kubeconfig(user, server=server, **entry)
        )
        return f"--kubeconfig={path}"

    return kubeconfig


@pytest.fixture
def nginx(serve, tmp_path):
    def nginx(location, ssl=True):
        port = free_port()
        temporary = " ".join(
            f"{kind}_temp_path {tmp_path}/{kind};"
            for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        config = f"""
            daemon off; master_process off; pid {tmp_path}/nginx.pid; events {{}}
            http {{
              {temporary}
              log_format brief '$status $request_uri $http_upgrade'; access_log {tmp_path}/access.log brief;
              map $http_upgrade $websocket {{ ~*^websocket$ websocket; default ""; }}
              map $websocket $upgrading {{ websocket upgrade; default ""; }}
              server {{
                listen {NODE_IP}:{port} {"ssl" if ssl else ""};
                ssl_certificate {cluster.state("server.crt")};
                ssl_certificate_key {cluster.state("server.key")};
                {location}
              }}
            }}"""
        process = serve(port, "nginx", "-e", "stderr", "-c", replace_file(tmp_path / "nginx.conf", config))
        process.log = tmp_path / "access.log"
        return process

    return nginx


def test_https_proxy_carries_lookups_tunnels_and_proxied_requests(forward, kubeconfig, tinyproxy, guarded):
    proxy, config = tinyproxy(), kubeconfig(f"https://{guarded}")
    env = NO_PROXIES | {"HTTPS_PROXY": f"{LOGIN}@{proxy.address}"}
    assert served(forward("tcp", config, "svc/web", ":80", env=env))
    assert served(forward("http", config, "--transport=proxy", "svc/web", ":80", env=env))
    assert set(requests(proxy)) == {f"CONNECT {guarded}"}


def test_a_watch_through_the_proxy_follows_the_pods(forward, kubeconfig, tinyproxy, guarded, namespace):
    proxy = tinyproxy()
    [old] = namespace.deploy("web", replicas=1)
    config = kubeconfig(f"https://{guarded}", proxy_url=f"http://{LOGIN}@{proxy.address}")
    process = forward("tcp", config, "-n", namespace.name, "svc/web", ":80", "--balance=spread")
    namespace("scale", "deploy/web", "--replicas=2")
    assert wait_until(lambda: fetch(process.port).text.strip() != old, what="the new pod")
    assert set(requests(proxy)) == {f"CONNECT {guarded}"}


@pytest.mark.parametrize(
    ("server", "more"),
    [(APISERVER, {"no_proxy": "example.com, 10.244.0.0/16"}), ("127.0.0.1:6443", {})],
    ids=["NO_PROXY", "loopback"],
)
def test_what_bypasses_the_proxy_never_reaches_it(forward, kubeconfig, tinyproxy, server, more):
    proxy = tinyproxy()
    env = NO_PROXIES | {"HTTPS_PROXY": f"{LOGIN}@{proxy.address}"} | more
    assert served(forward("tcp", kubeconfig(f"https://{server}"), "svc/web", ":80", env=env))
    assert requests(proxy) == []


def test_proxy_url_beats_the_environment(forward, kubeconfig, tinyproxy, guarded):
    own, other = tinyproxy(), tinyproxy()
    config = kubeconfig(f"https://{guarded}", proxy_url=f"http://{LOGIN}@{own.address}")
    env = NO_PROXIES | {"HTTPS_PROXY": f"{LOGIN}@{other.address}", "NO_PROXY": "*"}
    assert served(forward("tcp", config, "svc/web", ":80", env=env))
    assert (set(requests(own)), requests(other)) == ({f"CONNECT {guarded}"}, [])


def test_an_https_proxy_under_the_clusters_authority_works_as_for_kubectl(
    forward, kubeconfig, tinyproxy, guarded, serve
):
    proxy, port = tinyproxy(), free_port()
    identity = f"cert={cluster.state('server.crt')},key={cluster.state('server.key')},verify=0"
    front = serve(
        port, "socat", f"OPENSSL-LISTEN:{port},bind={NODE_IP},fork,{identity}", f"TCP:{proxy.address}"
    )
    config = kubeconfig(f"https://{guarded}", proxy_url=f"https://{LOGIN}@{front.address}")
    assert cluster.run("kubectl", config, "get", "--raw", "/readyz") == "ok"
    before = len(requests(proxy))
    assert served(forward("tcp", config, "svc/web", ":80"))
    assert set(requests(proxy)[before:]) == {f"CONNECT {guarded}"}


def test_a_socks5_proxy_with_a_password(forward, kubeconfig, guarded, serve):
    port = free_port()
    proxy = serve(
        port, "microsocks", "-i", NODE_IP, "-p", port, "-b", OUTGOING, "-u", "me", "-P", "p@ss/hunter2"
    )
    config = kubeconfig(f"https://{guarded}", proxy_url=f"socks5://me:p%40ss%2Fhunter2@{proxy.address}")
    assert served(forward("tcp", config, "svc/web", ":80"))
    assert f"connected to {guarded}" in proxy.stderr
    config = kubeconfig(f"https://{guarded}", proxy_url=f"socks5://{LOGIN}@{proxy.address}")
    assert "rejects the user or password" in forward.run("tcp", config, "svc/web", ":80").stderr


@pytest.mark.parametrize(
    ("login", "settings", "message"),
    [("me:hunter22", [], "rejects the user or password"), (LOGIN, ["ConnectPort 443"], "forbids CONNECT")],
)
def test_a_proxys_refusal_is_explained_without_the_password(
    forward, kubeconfig, tinyproxy, login, settings, message
):
    proxy = tinyproxy(*settings)
    config = kubeconfig(f"https://{APISERVER}", proxy_url=f"http://{login}@{proxy.address}")
    process = forward.run("tcp", "-v", config, "svc/web", ":80")
    assert process.status != 0
    assert re.search(f"{proxy.address}.*{message}", process.stderr)
    assert "hunter2" not in process.stderr


def test_an_http_server_is_asked_without_connect(forward, kubeconfig, tinyproxy, serve):
    proxy, port = tinyproxy("ConnectPort 443"), free_port()
    plain = serve(
        port, "kubectl", "proxy", f"--address={NODE_IP}", f"--port={port}", f"--accept-hosts={NODE_IP}"
    )
    env = NO_PROXIES | {"HTTP_PROXY": f"{LOGIN}@{proxy.address}"}
    config = kubeconfig(f"http://{plain.address}")
    assert served(forward("http", config, "--transport=proxy", "svc/web", ":80", env=env))
    assert any(re.match(f"GET http://{plain.address}/api/.*/proxy/", line) for line in requests(proxy))


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_url_targets_follow_the_variables_as_they_change(nginx, tinyproxy, monkeypatch, scheme):
    server = nginx("location / { return 200 '$remote_addr $http_proxy_authorization'; }", scheme == "https")
    proxy = tinyproxy("ConnectPort 443") if scheme == "http" else tinyproxy()
    tls = Tls(ca=cluster.state("ca.crt").read_text()) if scheme == "https" else None
    target = Target.url(f"{scheme}://{server.address}", tls=tls)
    variables = {"KUBECONFIG": cluster.state("kubeconfig"), f"{scheme}_proxy": f"{LOGIN}@{proxy.address}"}
    for no_proxy, source in [("", OUTGOING), (server.address, NODE_IP)]:
        set_environment(monkeypatch, **variables, NO_PROXY=no_proxy)
        async with connect() as connection, connection.forward_http(target) as local:
            assert (await trio.to_thread.run_sync(fetch, local.port, "/page")).text == f"{source} "
    assert requests(proxy) == [f"CONNECT {server.address}" if tls else f"GET http://{server.address}/page"]


def test_a_prefix_behind_a_gateway_that_passes_only_websocket_upgrades(forward, kubeconfig, nginx, account):
    gateway = nginx(f"""
        location / {{ return 404; }}
        location /k8s/c-1/ {{
          proxy_pass https://{APISERVER}/; proxy_http_version 1.1; proxy_buffering off;
          proxy_set_header Upgrade $websocket; proxy_set_header Connection $upgrading;
        }}""")
    rights = {"services": "get", "pods": "get list", "pods/portforward": "create get"}
    server = f"--server=https://{gateway.address}/k8s/c-1/"
    process = forward("tcp", "--kubeconfig", account(rights), server, "svc/web", ":80", env=NO_PROXIES)
    assert all(served(process) for _ in range(5))
    process.stop()
    tunnel = r"^101 /k8s/c-1/api/\S+/portforward\S* websocket$"
    wait_until(lambda: re.search(tunnel, gateway.log.read_text(), re.M), what="a WebSocket in the log")
    assert not re.search(r"^404|^101 .* SPDY", gateway.log.read_text(), re.M)


def test_tls_server_name_is_the_name_that_is_verified(forward, kubeconfig):
    server = "https://127.0.0.2:6443"  # not on the certificate
    assert served(
        forward("tcp", kubeconfig(server, tls_server_name="kubernetes.default.svc"), "svc/web", ":80")
    )
    for config in (kubeconfig(server), kubeconfig("https://127.0.0.1:6443", tls_server_name="other.test")):
        process = forward.run("tcp", config, "svc/web", ":80")
        assert (process.status, "not trusted" in process.stderr) == (1, True)


def test_an_ipv6_server_directly_and_through_a_proxy(forward, kubeconfig, serve):
    assert served(forward("tcp", kubeconfig("https://[::1]:6443"), "svc/web", ":80"))
    port = free_port()
    proxy = serve(port, "microsocks", "-i", NODE_IP, "-p", port)
    config = kubeconfig("https://[::1]:6443", proxy_url=f"socks5://{proxy.address}")
    assert served(forward("tcp", config, "svc/web", ":80"))
    assert "connected to ::1:6443" in proxy.stderr
