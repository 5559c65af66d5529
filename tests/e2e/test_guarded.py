"""docs/tls.md, with real curl and Prometheus, and in the chart."""

import json
import re
import ssl

import pytest
import yaml

from tests.support import cluster
from tests.support.backends import Issuer, host_pod, secret, service
from tests.support.chart import CHART
from tests.support.clients import connect, fetch, free_port
from tests.support.image import image
from tests.support.release import release_fixture  # noqa: F401
from tests.support.running import Running, examples
from tests.support.waiting import wait_until

CONFIG, VALUES, SCRAPES = examples("tls.md", "yaml")
CURL, _ = examples("tls.md", "sh")
NO_PROXIES = dict.fromkeys(["no_proxy", "NO_PROXY"])

EXPORTER = """
daemon off; pid /tmp/nginx.pid; events {}
http {
  access_log off;
  client_body_temp_path /tmp/body; proxy_temp_path /tmp/proxy; fastcgi_temp_path /tmp/fastcgi;
  uwsgi_temp_path /tmp/uwsgi; scgi_temp_path /tmp/scgi;
  server {
    listen 8443 ssl; ssl_certificate /files/tls.crt; ssl_certificate_key /files/tls.key;
    return 200 'home{cluster="CLUSTER"} 1\\n';
  }
}
"""


@pytest.fixture
def servers(tmp_path):
    """Writes the files that the page names, and gives the servers' authority. Clients have another."""
    servers, clients = Issuer(), Issuer()
    client = clients.issue("prometheus")
    files = {"clients.crt": clients.pem, "client.crt": client["tls.crt"], "client.key": client["tls.key"]}
    for name, text in (servers.issue("localhost") | files).items():
        (tmp_path / name).write_text(text)
    return servers


def curl(folder, *arguments):
    return cluster.run("curl", "-qsS", "-m20", "--noproxy", "*", "--cacert", "ca.crt", *arguments, cwd=folder)


def test_curl_reaches_both_clusters_only_with_its_certificate(servers, forward, spawn, kubectl, tmp_path):
    for name in ("east", "west"):
        (tmp_path / f"{name}.yaml").write_text(kubectl("config", "view", "--flatten"))
    port = str(free_port())
    Running(forward, tmp_path, CONFIG.replace("8443", port))
    shell = spawn("bash", "-ec", CURL.replace("8443", port), cwd=tmp_path, env=NO_PROXIES)
    assert shell.wait() == 0
    assert [pod in kubectl.pods("app=web") for pod in shell.stdout.split()] == [True, True]
    with pytest.raises(cluster.CommandFailed, match="certificate required"):
        curl(tmp_path, f"https://localhost:{port}/")
    with pytest.raises(cluster.CommandFailed, match="unknown ca"):
        curl(tmp_path, "--cert", "tls.crt", "--key", "tls.key", f"https://localhost:{port}/")


def test_the_gateways_flags_take_a_certificate_and_a_token_together(servers, forward, tmp_path):
    (tmp_path / "token").write_text("sesame")
    flags = "--tls-cert tls.crt --tls-key tls.key --tls-client-ca clients.crt --token-file token"
    process = forward.start("gateway", "--listen", "127.0.0.1:0", *flags.split(), cwd=tmp_path)
    port = process.wait_for(lambda: re.search(r"serve on \S+:(\d+)\n", process.stdout), "a port")[1]
    url = f"https://localhost:{port}/api/v1/namespaces/default/services/app:80/proxy/"
    client, token = ("--cert", "client.crt", "--key", "client.key"), ("-H", "Authorization: Bearer sesame")
    (tmp_path / "upload").write_bytes(bytes(5_000_000))
    assert json.loads(curl(tmp_path, *client, *token, "--data-binary", "@upload", url))["size"] == 5_000_000
    assert "needs its token" in curl(tmp_path, *client, url)
    with pytest.raises(cluster.CommandFailed, match="certificate required"):
        curl(tmp_path, *token, url)


def test_a_tcp_forward_delivers_the_upload_of_a_client_that_exits_and_shows_a_cut(
    servers, forward, namespace, tmp_path, near_and_far
):
    [pod] = namespace.deploy("app")
    settings = {"tls": {"certFile": "tls.crt", "keyFile": "tls.key"}, "timeouts": {"halfClose": "2s"}}
    forwards = [
        {"name": port, "listen": "0.0.0.0:0", "target": {"name": "app", "port": port}, **settings}
        for port in ("script", "http")
    ]
    running = Running(forward, tmp_path, {"forwards": forwards}, "-n", namespace.name)
    context = ssl.create_default_context(cadata=servers.pem)
    with context.wrap_socket(connect(running.port("script")), server_hostname="localhost") as client:
        client.sendall(b"sink upload 4000000\n" + bytes(6_000_000))
    url = f"https://localhost:{running.port('http')}"
    wait_until(lambda: "6000000" in curl(tmp_path, f"{url}/records/upload"), what=f"the upload at {pod}")

    plain = connect(running.port("script"))
    with context.wrap_socket(plain, server_hostname="localhost", suppress_ragged_eofs=False) as client:
        client.sendall(b"reset 10\n")
        with pytest.raises((ConnectionResetError, ssl.SSLEOFError)):
            while client.recv(100):
                pass


def test_prometheus_scrapes_two_clusters_by_its_certificate(
    servers, forward, spawn, account, tmp_path, request
):
    """Each cluster is an account that has rights in one namespace, so the wrong one would be refused."""
    scrapes, homes = SCRAPES, {}
    for name in ("east", "west"):
        home = homes[name] = cluster.create_namespace()
        request.addfinalizer(lambda home=home: cluster.delete_namespace(home))
        files = servers.issue(f"exporter.{home.name}.svc") | {"nginx.conf": EXPORTER.replace("CLUSTER", name)}
        nginx = ["/usr/sbin/nginx", "-e", "stderr", "-c", "/files/nginx.conf"]
        pod = host_pod("exporter", nginx, 8443, files="exporter")
        home.apply(secret("exporter", files), pod, service("exporter", "https", 8443))
        rights = {"services": "list watch", "pods": "list watch", "pods/portforward": "create"}
        kubeconfig = ("--kubeconfig", account(rights, home.name))
        (tmp_path / f"{name}.yaml").write_text(home(*kubeconfig, "config", "view", "--flatten"))
        scrapes = scrapes.replace("exporter.default", f"exporter.{home.name}", 1)
    port, own = free_port(), free_port()
    allowed = json.dumps([home.name for home in homes.values()])
    Running(forward, tmp_path, CONFIG.replace("8443", str(port)).replace("[default]", allowed))
    scrapes = scrapes.replace("localhost:8443", f"localhost:{port}")
    (tmp_path / "prometheus.yml").write_text("global: {scrape_interval: 2s}\n" + scrapes)
    flags = f"--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:{own}"
    spawn("prometheus", *flags.split(), cwd=tmp_path).wait_for_log("ready to receive")

    def scraped():
        series = fetch(own, "/api/v1/query?query=home").json()["data"]["result"]
        return {each["metric"]["job"]: each["metric"]["cluster"] for each in series}

    expected = {"east": "east", "west": "west"}
    wait_until(lambda: scraped() == expected, 90, ignore=(OSError, AssertionError), what="both series")


def test_the_chart_serves_a_secret_that_comes_late_and_rotates(servers, release, kubectl, tmp_path):
    namespace = release.namespace
    values = yaml.safe_load(VALUES) | image().values
    values["forwards"][0]["required"] = True
    release.helm("install", CHART, rf"--set-file=files.clients\.crt={tmp_path}/clients.crt", values=values)
    wait_until(lambda: "no Secret is named web-tls" in release.log, 60)
    [pod] = release.pods
    assert "web has no certificate" in curl(tmp_path, f"http://{pod['status']['podIP']}:9091/readyz")
    address = namespace.get("service", "x-forward")["spec"]["clusterIP"]
    ask = ("--resolve", f"edge.test:8443:{address}", "https://edge.test:8443/")
    for issuer in (servers, Issuer()):
        namespace.apply(secret("web-tls", issuer.issue("edge.test")))
        (tmp_path / "ca.crt").write_text(issuer.pem)
        answer = wait_until(
            lambda: curl(tmp_path, "--cert", "client.crt", "--key", "client.key", *ask),
            ignore=cluster.CommandFailed,
        )
        assert answer.strip() in kubectl.endpoints("web")
    with pytest.raises(cluster.CommandFailed, match="certificate required"):
        curl(tmp_path, *ask)
    assert "Succeeded" in release.helm("test")
