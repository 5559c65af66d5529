"""Real clients, against real servers in pods."""

import csv
import hashlib
import json
import re
import tarfile
from pathlib import Path

import pytest

from tests.support.cluster import manifest, run
from tests.support.waiting import wait_until

ROWS = 200_000


@pytest.fixture(scope="module")
def postgres_bin():
    return max(Path("/usr/lib/postgresql").glob("*/bin"))


@pytest.fixture(scope="module")
def servers(module_namespace, postgres_bin):
    postgres = f"""
        {postgres_bin}/initdb --auth=trust --username=postgres --no-sync /tmp/data &&
        install -m 600 /tls/tls.crt /tmp/data/server.crt &&
        install -m 600 /tls/tls.key /tmp/data/server.key &&
        exec {postgres_bin}/postgres -D /tmp/data -k /tmp -c ssl=on -c fsync=off -c listen_addresses='*'
    """
    module_namespace.apply(
        manifest("app")["Secret"],
        pod("postgres", postgres, [f"{postgres_bin}/pg_isready", "--host=127.0.0.1", "--username=postgres"]),
        pod("redis", "exec redis-server --dir /tmp --save ''", ["redis-cli", "ping"]),
    )
    wait_until(lambda: len(module_namespace.pods("role=server")) == 2, 120, what="PostgreSQL and Redis")
    return module_namespace


def pod(name, script, probe):
    container = {
        "name": name,
        "image": "localhost/host:1",
        "command": ["sh", "-c", script],
        "readinessProbe": {"exec": {"command": probe}, "periodSeconds": 1, "timeoutSeconds": 10},
        "volumeMounts": [
            {"name": "usr", "mountPath": "/usr", "readOnly": True},
            {"name": "tls", "mountPath": "/tls"},
        ],
    }
    spec = {
        "containers": [container],
        "securityContext": {"runAsUser": 65534},
        "terminationGracePeriodSeconds": 1,
        "volumes": [
            {"name": "usr", "hostPath": {"path": "/usr"}},
            {"name": "tls", "secret": {"secretName": "app"}},
        ],
    }
    metadata = {"name": name, "labels": {"role": "server"}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


@pytest.fixture(scope="module")
def postgres(module_forward, servers, postgres_bin):
    """Runs one of PostgreSQL's clients through one long-lived forward, always over TLS."""
    port = module_forward("tcp", "-n", servers.name, "postgres", ":5432").port
    address = f"host=127.0.0.1 port={port} user=postgres dbname=postgres sslmode=require"
    return lambda program, *arguments, **options: run(postgres_bin / program, *arguments, address, **options)


def query(postgres, text):
    return postgres(
        "psql", "--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--command", text
    ).strip()


def test_psql_sessions_over_tls_follow_one_another(postgres):
    # Each ends in a reset, which is the end of kubectl port-forward.
    for _ in range(10):
        assert query(postgres, "select ssl from pg_stat_ssl where pid = pg_backend_pid()") == "t"


def test_pg_dump_brings_every_row(postgres):
    query(postgres, f"create table dumped as select n, md5(n::text) from generate_series(1, {ROWS}) n")
    rows = re.findall(r"^(\d+)\t(\w{32})$", postgres("pg_dump", "--table=dumped"), re.M)
    assert rows == [(str(n), hashlib.md5(b"%d" % n).hexdigest()) for n in range(1, ROWS + 1)]


def test_pgbench_loses_no_transaction_with_kept_or_new_connections(postgres):
    postgres("pgbench", "--initialize", "--quiet")
    assert "processed: 400/400" in postgres("pgbench", "--client=8", "--transactions=50")
    assert "processed: 40/40" in postgres("pgbench", "--client=8", "--transactions=5", "--connect", "-n")
    assert query(postgres, "select count(*) from pgbench_history") == "440"


def test_redis_benchmark_counts_every_command_once(forward, servers):
    process = forward("tcp", "-n", servers.name, "redis", ":6379")
    for mode in (
        ["-n", 1600],
        ["-n", 8000, "-P", 16],
        ["-n", 400, "-k", 0],
    ):  # plain, pipelined, reconnecting
        report = run("redis-benchmark", "-p", process.port, "-c", 50, "--csv", *mode, "incr", "counted")
        assert [row[0] for row in csv.reader(report.splitlines())][-1] == "incr counted"
    assert run("redis-cli", "-p", process.port, "get", "counted") == "10000\n"
    assert " warning " not in process.stderr


REGISTRY = """
    echo '{version: 0.1, storage: {inmemory: {}}, http: {addr: ":5000"}}' >/tmp/config.yml &&
    exec docker-registry serve /tmp/config.yml
"""


def test_skopeo_pushes_to_a_registry_with_two_replicas(forward, namespace, spawn, tmp_path):
    """An upload takes several connections, and only the replica that began it can go on with it."""
    replicas = [pod(name, REGISTRY, ["socat", "/dev/null", "TCP:127.0.0.1:5000"]) for name in ("a", "b")]
    namespace.apply(manifest("app")["Secret"], *replicas)
    namespace("expose", "pod/a", "--name=registry", "--port=5000")
    wait_until(lambda: len(namespace.endpoints("registry")) == 2, 120, what="both replicas")
    with tarfile.open(layer := tmp_path / "layer.tar", "w") as archive:
        archive.add(__file__, "file")

    def skopeo(*arguments):
        process = spawn("skopeo", "--insecure-policy", *arguments, env={"HOME": tmp_path})
        process.wait(60)
        return process

    def push(*flags):
        port = forward("tcp", "-n", namespace.name, "svc/registry", ":5000", *flags).port
        image = f"docker://127.0.0.1:{port}/pushed{port}"
        return image, skopeo("copy", "--dest-tls-verify=false", f"tarball:{layer}", image)

    image, pushed = push()
    assert pushed.status == 0, pushed
    config = json.loads(skopeo("inspect", "--tls-verify=false", "--config", image).stdout)
    assert config["rootfs"]["diff_ids"] == [f"sha256:{hashlib.sha256(layer.read_bytes()).hexdigest()}"]
    _, spread = push("--balance=spread")
    assert spread.status != 0 and "blob upload" in spread.stderr
