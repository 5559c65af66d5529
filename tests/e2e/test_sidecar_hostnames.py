"""Unchanged clients in an injected pod reach another cluster's servers by their own names.

The test cluster has no DNS, so a name can lead nowhere but to the sidecar.
"""

import json
from pathlib import Path

import pytest
import trustme
import yaml

from tests.support.cluster import run
from tests.support.image import admin_user, image, kubeconfig_secret
from tests.support.waiting import wait_until

APP = """
apiVersion: v1
kind: Pod
metadata: {name: app}
spec:
  securityContext: {runAsUser: 65534}
  terminationGracePeriodSeconds: 1
  containers:
    - name: app
      image: localhost/host:1
      securityContext: {capabilities: {drop: [ALL]}}
      volumeMounts: [{name: usr, mountPath: /usr, readOnly: true}, {name: ca, mountPath: /ca}]
  volumes: [{name: usr, hostPath: {path: /usr}}, {name: ca, configMap: {name: ca}}]
"""


@pytest.fixture(scope="module")
def data(module_namespace):
    """The servers' namespace, once they serve."""
    ca, name = trustme.CA(), module_namespace.name
    issued = ca.issue_cert(f"postgres.{name}.svc", f"api.{name}.svc")
    files = {"tls.crt": issued.cert_chain_pems[0], "tls.key": issued.private_key_pem, "ca.crt": ca.cert_pem}
    crt, key, authority = (f"--from-literal={file}={pem.bytes().decode()}" for file, pem in files.items())
    module_namespace("create", "secret", "generic", "tls", crt, key)
    module_namespace("create", "configmap", "ca", authority)
    module_namespace("apply", "-f", Path(__file__).parent / "data/named-servers.yaml")
    wait_until(lambda: len(module_namespace.pods("role=server")) == 4, 120, what="the servers")
    members = [pod["status"]["podIP"] for pod in module_namespace.get("pods", "-l", "app=redis")["items"]]
    run("redis-cli", "--cluster", "create", *(f"{each}:6379" for each in members), "--cluster-yes")

    def is_formed(member):
        info, nodes = (run("redis-cli", "-h", member, "cluster", what) for what in ("info", "nodes"))
        return "cluster_state:ok" in info and nodes.count(".svc") == 3

    wait_until(lambda: all(map(is_formed, members)), what="the Redis cluster")
    return name


@pytest.fixture(scope="module")
def in_app(module_namespace, module_forward, data, tmp_path_factory):
    """Runs a command in the injected pod. Its config is `discover`'s, turned to another cluster."""
    config = yaml.safe_load(module_forward.run("discover", "-n", data).stdout)
    del config["admin"]  # on loopback, where the kubelet cannot probe it
    config["clusters"] = {"prod": {"kubeconfig": "/etc/prod/value"}}
    for each in config["forwards"]:
        each["target"] = each.get("target", {}) | {"cluster": "prod"}
    path = tmp_path_factory.mktemp("config") / "forward.yaml"
    path.write_text(json.dumps(config))
    flags = ["-f", path, "--image", image().name, "--secret", "prod:/etc/prod"]
    injected = module_forward.run("inject", "-", *flags, input=APP)
    assert "a new name needs a new pod" in injected.stderr
    module_namespace.apply(kubeconfig_secret("prod", "value", admin_user()), injected.stdout)
    module_namespace("wait", "pod/app", "--for=condition=Ready", "--timeout=90s")
    return lambda *command, **options: module_namespace(
        "exec", "-i", "app", "-c", "app", "--", *command, **options
    )


def test_psql_verifies_its_server_curl_speaks_https_and_redis_cli_follows_redirections(in_app, data):
    psql = max(Path("/usr/lib/postgresql").glob("*/bin/psql"))
    address = f"host=postgres.{data}.svc user=postgres sslmode=verify-full sslrootcert=/ca/ca.crt"
    query = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
    assert in_app(psql, "-XAtc", query, address, input="") == "t\n"

    assert "s_server" in in_app(
        "curl", "-fsS", "--cacert", "/ca/ca.crt", f"https://api.{data}.svc/", input=""
    )

    keys = "abc"  # one on each member
    commands = "".join([*(f"set {key} {key}!\n" for key in keys), *(f"get {key}\n" for key in keys)])
    output = in_app("redis-cli", "-c", "-h", f"redis.{data}", input=commands)
    assert [line for line in output.splitlines() if line.endswith("!")] == ["a!", "b!", "c!"]
    for member in range(3):
        assert f"located at redis-{member}.redis.{data}.svc.cluster.local:6379" in output
