"""`forward discover`, `hosts` and `run` together, with curl finding the names in /etc/hosts."""

import pytest
import yaml

from tests.support import cluster
from tests.support.clients import fetch, free_port
from tests.support.process import FORWARD
from tests.support.waiting import wait_until

ROLES = {
    "slices": {"services": "list watch", "endpointslices.discovery.k8s.io": "list watch"},
    "pods": {"services": "list", "pods": "list"},
}


@pytest.fixture(scope="module")
def data(module_namespace):
    """Two pods of a StatefulSet, which answer with their names, behind Services of every sort."""
    container = {
        "name": "db",
        "image": "localhost/host:1",
        "command": [
            "/busybox",
            "sh",
            "-c",
            "/busybox hostname > /tmp/index.html; exec /busybox httpd -fp 8080 -h /tmp",
        ],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
    }
    labels = {"app": "db"}
    pod = {
        "metadata": {"labels": labels},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 0},
    }
    members = {"serviceName": "db", "replicas": 2, "podManagementPolicy": "Parallel"}
    udp = {"name": "udp", "port": 53, "protocol": "UDP"}
    ports = [{"name": f"p{port}", "port": port, "targetPort": 8080} for port in (80, 8080)]
    services = {
        "db": {"selector": labels, "ports": [{"port": 8080}]},
        "front": {"selector": labels, "ports": [*ports, udp]},
        "dns": {"selector": labels, "ports": [udp]},
        "alias": {"type": "ExternalName", "externalName": "example.com", "ports": [{"port": 80}]},
        "near": {"type": "ExternalName", "externalName": f"db.{module_namespace.name}.svc.corp.internal"},
    }
    module_namespace.apply(
        *(
            {
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": {"name": name, "labels": {"is": name}},
                "spec": spec,
            }
            for name, spec in services.items()
        ),
        {
            "apiVersion": "apps/v1",
            "kind": "StatefulSet",
            "metadata": {"name": "db"},
            "spec": members | {"selector": {"matchLabels": labels}, "template": pod},
        },
    )
    wait_until(
        lambda: all(len(module_namespace.endpoints(s)) == 2 for s in ("db", "front")), 90, what="two pods"
    )
    return module_namespace.name


def names_in(config):
    return [each["name"] for each in yaml.safe_load(config)["forwards"]]


def with_hosts(file):
    """Runs a command that sees `file` as /etc/hosts."""
    return "unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', file


@pytest.mark.parametrize("role", ROLES)
def test_unchanged_clients_reach_a_namespace_by_its_names(forward, spawn, account, data, tmp_path, role):
    kubeconfig = account(ROLES[role] | {"pods/portforward": "create"}, data)
    found = forward.run("discover", "--kubeconfig", kubeconfig, "--cluster-domain", "corp.internal")
    assert names_in(found.stdout) == [
        "db-8080",
        "db-0.db-8080",
        "db-1.db-8080",
        "front-80",
        "front-8080",
        "near-8080",
    ]
    assert "example.com, outside the cluster" in found.stderr and "has no TCP port" in found.stderr
    config, hosts = tmp_path / "forward.yaml", tmp_path / "hosts"
    admin = free_port()
    config.write_text(found.stdout.replace("admin: {}", f"admin: {{listen: {admin}}}"))
    assert forward.run("hosts", "-f", config, "--write", hosts).status == 0
    # The config alone must lead to the cluster that it came from.
    process = spawn(*with_hosts(hosts), FORWARD, "run", "-f", config, env={"KUBECONFIG": tmp_path / "none"})
    assert forward.run("wait", "--admin", admin).status == 0
    assert f"db-1.db.{data}.svc:8080" in forward.run("status", "--admin", admin).stdout

    def curl(*hosts_and_ports):
        urls = (f"http://{each}/" for each in hosts_and_ports)
        return cluster.run(*with_hosts(hosts), "curl", "-qsS", "-m20", "--noproxy", "*", *urls).split()

    for member in ("db-0", "db-1"):
        spellings = (f"{member}.db.{data}{end}:8080" for end in ("", ".svc", ".svc.corp.internal"))
        assert curl(*spellings, f"{member}.db:8080") == [member] * 4
    for service in (f"front.{data}.svc", f"front.{data}:8080", f"db.{data}.svc:8080", "front", "near:8080"):
        assert curl(service) in (["db-0"], ["db-1"])
    assert "warning" not in process.stderr


def test_discover_takes_labels_and_does_without_members_if_it_must(forward, account, data):
    assert names_in(forward.run("discover", "-n", data, "-l", "is=front").stdout) == [
        "front-80",
        "front-8080",
    ]
    narrow = forward.run("discover", "-l", "is=db", "--kubeconfig", account({"services": "list"}, data))
    assert names_in(narrow.stdout) == ["db-8080"]
    assert "members of StatefulSets are left out" in narrow.stderr
    refused = forward.run("discover", "--kubeconfig", account({"pods": "list"}, data))
    assert (refused.status, refused.stdout) == (1, "")
    assert 'cannot list resource "services"' in refused.stderr


def test_a_member_that_is_not_there_is_named(forward, data):
    config = f"forwards: [{{name: a, listen: 8080, hostnames: [db-2.db.{data}.svc]}}]"
    explained = forward.run("explain", "-f", "/dev/stdin", input=config)
    assert explained.status == 1
    assert "member db-2 of service/db has no ready pod" in explained.stdout


def test_discover_leaves_out_the_apiserver(forward):
    names = names_in(forward.run("discover").stdout)
    assert "web-80" in names and "kubernetes-443" not in names


def test_discover_takes_several_namespaces_or_all(forward, data):
    for flags in (["-n", data, "-n", "default"], ["-A"]):
        assert {"web.default-80", f"db-0.db.{data}-8080"} < set(
            names_in(forward.run("discover", *flags).stdout)
        )


def test_a_cluster_dns_name_is_a_target_for_every_command(forward, data):
    assert fetch(forward("tcp", f"db-1.db.{data}.svc", ":8080").port).text == "db-1\n"
    assert fetch(forward("http", f"db-0.db.{data}.svc.cluster.local.", ":8080").port).text == "db-0\n"
    assert forward.run("request", f"db-1.db.{data}.svc", "/").stdout == "db-1\n"
    assert forward.run("explain", f"db.{data}.svc").status == 0
    answer = forward.run("stdio", f"db-0.db.{data}.svc.corp.internal", input="GET / HTTP/1.0\r\n\r\n")
    assert answer.stdout.endswith("db-0\n")


def test_the_cluster_domain_decides_whether_an_alias_is_this_clusters(forward, data):
    request = "request", f"near.{data}.svc", "8080", "/", "--transport", "portforward"
    assert "only the relay reaches" in forward.run(*request).stderr
    assert forward.run(*request, "--cluster-domain", "corp.internal").stdout.startswith("db-")


def test_hosts_writes_and_removes_its_block_in_a_bind_mount(tmp_path):
    config, source, mounted = tmp_path / "forward.yaml", tmp_path / "source", tmp_path / "hosts"
    config.write_text(
        "forwards: [{name: a, listen: '127.0.0.9:80', hostnames: [a.example], target: {name: a}}]"
    )
    source.write_text("127.0.0.1 localhost\n")
    mounted.touch()
    in_mount = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind "$0" "$1" && shift && exec "$@"',
        source,
        mounted,
    )
    cluster.run(*in_mount, FORWARD, "hosts", "-f", config, "--write", mounted)
    assert source.read_text().splitlines()[::2] == ["127.0.0.1 localhost", "127.0.0.9 a.example"]
    cluster.run(*in_mount, FORWARD, "hosts", "-f", config, "--remove", mounted)
    assert (source.read_text(), mounted.read_text()) == ("127.0.0.1 localhost\n", "")


def test_a_bare_word_that_is_a_service_gets_that_hint(forward, account, data):
    kubeconfig = account({"services": "get", "pods": "get", "pods/portforward": "create"}, data)
    refused = forward.run("tcp", "front", ":80", "--kubeconfig", kubeconfig)
    assert refused.status == 1 and "but a Service is; write svc/front" in refused.stderr
    assert "svc/" not in forward.run("tcp", "back", ":80", "--kubeconfig", kubeconfig).stderr


def test_a_member_that_is_scaled_away_is_logged_as_that_member(forward, kubectl, data):
    def scale(count):
        kubectl("-n", data, "scale", "sts/db", f"--replicas={count}")

    scale(3)
    wait_until(lambda: "db-2" in kubectl("-n", data, "get", "pods"), what="the third pod")
    process = forward("tcp", f"db-2.db.{data}.svc", ":8080")
    scale(2)
    process.wait_for_log("member db-2 of service/db has no ready pod")
