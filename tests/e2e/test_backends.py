"""The commands, with nginx for a backend that demands a client certificate."""

import json
import re
from datetime import UTC, datetime

import pytest

from tests.support.backends import Issuer, deploy_rest, secret
from tests.support.clients import fetch
from tests.support.cluster import account_objects, kubeconfig, state
from tests.support.credentials import replace_file
from tests.support.running import Running, examples
from tests.support.waiting import wait_until

ISSUER = Issuer()
BY_LABEL = ("service", "-l", "app=api-rest")


@pytest.fixture(scope="module")
def rest(module_namespace):
    """Two Services with one label, each with a certificate for its own name."""
    module_namespace.apply(secret("api-rest-client", ISSUER.issue("alice")))
    deploy_rest(module_namespace, ISSUER, "east", "west")
    return module_namespace


@pytest.fixture
def token(tmp_path):
    return replace_file(tmp_path / "token", "sesame\n")


def test_the_manuals_command_works(forward, rest, token):
    _, *words = examples("backends.md", "sh")[0].split()
    process = forward.run(*words, "-n", rest.name, cwd=token.parent)
    seen = {"caller": "alice", "authorization": "Bearer sesame", "target": "/v0/volumes"}
    assert (process.status, json.loads(process.stdout)) == (0, seen)


def test_a_deleted_secret_is_revoked(forward, rest):
    rest.apply(secret("short-lived", ISSUER.issue("dave")))
    process = forward("http", "-n", rest.name, *BY_LABEL, ":https", "--backend-secret", "short-lived")
    assert fetch(process.port).json()["caller"] == "dave"
    rest("delete", "secret", "short-lived")
    process.wait_for_log("for 30 s at most: no Secret is named short-lived")
    assert fetch(process.port).json()["caller"] == "dave"
    wait_until(lambda: "no Secret is named" in fetch(process.port).text, 45)


def test_a_service_whose_endpoints_are_not_pods_is_verified(forward):
    words = ("request", "svc/kubernetes", "https", "/livez", "--scheme", "https", "--transport", "direct")
    refused = forward.run(*words)
    assert refused.status == 1 and "not trusted" in refused.stderr and "--backend-ca" in refused.stderr
    assert forward.run(*words, "--backend-ca", state("ca.crt")).stdout == "ok"


def test_http_follows_its_files_and_logs_no_key(forward, rest, token, tmp_path):
    def issue(name):
        return [replace_file(tmp_path / key, text) for key, text in ISSUER.issue(name).items()]

    ca, cert, key = issue("bob")
    flags = ("--backend-ca", ca, "--backend-cert", cert, "--backend-key", key, "--backend-token-file", token)
    process = forward("http", "-v", "--access-log", "-n", rest.name, *BY_LABEL, ":https", *flags)
    assert [fetch(process.port).json()["caller"] for _ in range(4)] == ["bob"] * 4
    issue("carol")
    replace_file(token, "fresh")
    wanted = {"caller": "carol", "authorization": "Bearer fresh", "target": "/"}
    process.wait_for(lambda: fetch(process.port).json() == wanted, "the new credentials")
    assert [fetch(process.port).json() for _ in range(4)] == [wanted] * 4
    assert not re.search("sesame|fresh|PRIVATE", process.stderr)


def test_a_route_follows_its_secret_with_just_the_role_that_explain_gives(forward, rest, token, tmp_path):
    rest.apply(secret("rotating", ISSUER.issue("dave")))
    flags = ("-n", rest.name, "svc/east", "https", "--backend-secret", "rotating", "-o", "json")
    role = json.loads(forward.run("explain", *flags).stdout)["role"]
    assert [rule.get("resourceNames") for rule in role["rules"] if rule["resources"] == ["secrets"]] == [
        ["rotating"]
    ]
    _, *others = account_objects("forward-east", {}, rest.name)
    rest.apply(role, *others)
    user = {"token": rest("create", "token", "forward-east").strip()}
    narrow = replace_file(tmp_path / "kubeconfig", kubeconfig(user, rest.name))

    def route(name):
        target = {"name": "east", "scheme": "https", "tls": {"secret": name}, "tokenFile": "token"}
        return {"path": f"/{name}", "target": target}

    routes = [route("rotating"), route("api-rest-client")]
    config = {
        "forwards": [{"name": "a", "listen": 0, "protocol": "http", "routes": routes, "required": True}]
    }
    running = Running(forward, tmp_path, config, "--kubeconfig", narrow)
    port = running.port("a")
    assert fetch(port, "/rotating").json()["caller"] == "dave"
    rest.apply(secret("rotating", ISSUER.issue("erin")))
    running.process.wait_for(lambda: fetch(port, "/rotating").json()["caller"] == "erin", "the new Secret")
    refused = fetch(port, "/api-rest-client")
    assert (refused.status, 'secrets "api-rest-client" is forbidden' in refused.text) == (502, True)
    assert running.ask("/readyz")[0] == 503


def test_explain_shows_each_certificate_also_one_that_is_expired_or_not_trusted(forward, rest):
    rest.apply(secret("stale", ISSUER.issue("old", not_after=datetime(2020, 1, 2, tzinfo=UTC))))
    process = forward.run("explain", "-n", rest.name, *BY_LABEL, "https", "--backend-secret", "stale")
    assert re.search(r"FAIL +client: old \(names: old\), .* 2020-01-02T00:00:00Z", process.stdout)

    flags = ("--backend-secret", "api-rest-client", "--backend-name", "other.test", "-o", "json")
    process = forward.run("explain", "-n", rest.name, *BY_LABEL, "https", *flags)
    report = json.loads(process.stdout)
    assert (process.status, "not valid for 'other.test'" in report["why"]) == (1, True)
    assert {each["owner"]: each["names"] for each in report["certificates"]} == {
        "client": ["alice"],
        "pod east:8443": [f"east.{rest.name}.svc"],
        "pod west:8443": [f"west.{rest.name}.svc"],
    }


def test_a_wrong_setting_ends_the_command_at_once(forward, rest, token):
    for flags, status, message in [
        (("--backend-secret", "nothing"), 1, f"no Secret is named nothing in namespace {rest.name}"),
        (("--backend-cert", "nothing.crt"), 2, "cannot read"),
        (("--backend-token-file", token, "--transport", "direct"), 2, "port-forward or verified TLS"),
    ]:
        process = forward.run("http", "-n", rest.name, "svc/east", ":https", *flags)
        assert (process.status, message in process.stderr) == (status, True), process.stderr
