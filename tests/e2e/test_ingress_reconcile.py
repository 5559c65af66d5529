"""The Ingress that `forward run` and the library keep, on a real apiserver."""

import json
import sys

import yaml

from tests.support.clients import free_port
from tests.support.running import Running, examples
from tests.support.waiting import wait_until

RIGHTS = {"ingresses.networking.k8s.io": "create get list watch update delete"}


def example():
    config = yaml.safe_load(examples("ingress.md", "yaml")[0])
    config["forwards"][0]["listen"] = f"127.0.0.1:{free_port()}"
    return config


def ingresses(namespace):
    return {each["metadata"]["name"]: each for each in namespace.get("ingresses")["items"]}


def hosts(namespace):
    return [rule["host"] for each in ingresses(namespace).values() for rule in each["spec"]["rules"]]


def test_run_creates_follows_repairs_and_deletes_its_ingress(forward, namespace, account, tmp_path):
    config = example()
    running = Running(forward, tmp_path, config, "--kubeconfig", account(RIGHTS, namespace.name))
    running.process.wait_for_log("created the Ingress shop")
    created = namespace.get("ingress", "shop")
    backend = {"service": {"name": "shop-forward", "port": {"number": running.port("shop")}}}
    paths = [{"path": "/", "pathType": "Prefix", "backend": backend}]
    assert created["spec"] == {
        "ingressClassName": "traefik",
        "tls": [{"hosts": ["shop.example.com"], "secretName": "shop-tls"}],
        "rules": [{"host": "shop.example.com", "http": {"paths": paths}}],
    }
    assert running.status["ingress"] == {"name": "shop", "result": "created", "error": None}

    drift = {
        "metadata": {"annotations": {"theirs": "kept"}},
        "spec": {"tls": None, "defaultBackend": backend},
    }
    namespace("patch", "ingress", "shop", "--type=merge", "-p", json.dumps(drift))
    running.process.wait_for_log("updated the Ingress shop")
    repaired = namespace.get("ingress", "shop")
    assert (repaired["spec"], repaired["metadata"]["annotations"]["theirs"]) == (created["spec"], "kept")
    namespace("delete", "ingress", "shop", "--wait=false")
    wait_until(lambda: hosts(namespace) == ["shop.example.com"])

    [route] = config["forwards"][0]["routes"]
    route["externalUrl"] = "http://new.example.com"
    running.reload(config)
    wait_until(lambda: hosts(namespace) == ["new.example.com"])
    route["host"] = route.pop("externalUrl").removeprefix("http://")
    running.reload(config)
    running.process.wait_for_log("deleted the Ingress shop")
    assert ingresses(namespace) == {}
    assert running.process.stderr.count("updated the Ingress") == 2


def test_run_leaves_anothers_ingress_alone_and_goes_on(forward, namespace, tmp_path):
    namespace("create", "ingress", "shop", "--rule=theirs.example.com/=theirs:80")
    before = ingresses(namespace)
    running = Running(forward, tmp_path, example(), "-n", namespace.name)
    running.process.wait_for_log("error .*the Ingress shop belongs to someone else")
    assert "belongs to someone else" in running.status["ingress"]["error"]
    assert (running.ask("/readyz")[0], running.metric("forward_ingress_in_sync")) == (200, 0)
    assert ingresses(namespace) == before
    namespace("delete", "ingress", "shop", "--wait=false")
    wait_until(lambda: running.metric("forward_ingress_in_sync") == 1)
    assert running.process.stop() == 0
    assert hosts(namespace) == ["shop.example.com"]


def test_the_librarys_example_creates_it_and_then_writes_nothing(spawn, namespace, account):
    def run_example():
        code = examples("ingress.md", "python")[0]
        program = spawn(sys.executable, "-c", code, env={"KUBECONFIG": kubeconfig})
        assert program.wait() == 0
        return program.stdout

    kubeconfig = account(RIGHTS, namespace.name)
    assert [run_example(), run_example()] == ["created\n", "unchanged\n"]
    assert hosts(namespace) == ["shop.example.com"]
