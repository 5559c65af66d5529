"""`forward explain`, above all when things are broken."""

import json

import pytest
import yaml

from tests.support import cluster
from tests.support.clients import free_port
from tests.support.running import save
from tests.support.waiting import wait_until


@pytest.fixture
def explain(forward):
    def explain(*arguments):
        process = forward.run("explain", *arguments, "-o", "json")
        report = json.loads(process.stdout)
        assert process.status == (0 if report["choice"] else 1)
        return report

    return explain


def outcomes(report):
    return {(trial["transport"], trial["reason"]) for trial in report["trials"]}


def test_it_follows_a_label_to_the_pods_and_tries_both_transports(explain, kubectl):
    report = explain("service", "-l", "role=frontend", "80", "--protocol", "http")
    keys = (
        "target namespace port protocol apiserver path rights trials certificates choice why role second_role"
    )
    assert list(report) == keys.split()
    [match] = report["path"]["matches"]
    assert (match["name"], match["selector"], match["ports"]) == ("web", "app=web", ["80 (www) -> http"])
    assert {(pod["name"], pod["port"]) for pod in match["pods"]} == {
        (p, 8080) for p in kubectl.pods("app=web")
    }
    assert outcomes(report) == {("portforward", None), ("proxy", None)}
    assert all(trial["seconds"] > 0 and "200" in trial["detail"] for trial in report["trials"])
    assert all(right["held"] and not right["missing"] for right in report["rights"])
    assert (report["choice"], report["apiserver"]["user"]) == ("portforward", "admin")


@pytest.mark.parametrize(
    ("arguments", "choice", "words"),
    [
        ("deploy/app 7000", "portforward", "fastest"),
        ("svc/app 443 --scheme https --transport direct", "direct", "asked for"),
        ("svc/app podip --protocol http", "proxy", "pod IP only"),
        ("svc/app podip", None, "pod IP only"),
        ("svc/app closed", None, "nor on its IP"),
        ("svc/app 443 --protocol http", None, "--scheme https"),
        ("svc/web 8080", None, "its ports are 80 (www)"),
        ("service -l app=web 80", None, "role=frontend"),
    ],
)
def test_it_names_the_cause(explain, arguments, choice, words):
    report = explain(*arguments.split())
    assert report["choice"] == choice and words in report["why"]
    assert ("direct" in dict(outcomes(report))) == ("direct" in arguments)


def test_a_node_is_tried_by_proxy_and_needs_a_cluster_role(explain, kubectl):
    node = kubectl.get("nodes")["items"][0]["metadata"]["name"]
    report = explain(f"node/{node}", "10250")
    assert (report["choice"], report["role"]["kind"]) == ("proxy", "ClusterRole")


def test_a_nodes_secret_is_granted_in_one_namespace(explain, forward, namespace, account):
    node = namespace.get("nodes")["items"][0]["metadata"]["name"]
    arguments = (f"node/{node}", "10250", "--transport", "direct", "--backend-secret", "client")
    user = account({"secrets": "list watch"}, namespace.name)
    report = explain(*arguments, "--kubeconfig", user)
    assert [each["missing"] for each in report["rights"] if each["resource"] == "secrets"] == [[]]
    text = forward.run("explain", *arguments, "--kubeconfig", user).stdout
    wide, narrow = yaml.safe_load_all(text[text.index("# The smallest") :])
    assert (wide, narrow) == (report["role"], report["second_role"])
    assert (wide["kind"], [rule["resources"] for rule in wide["rules"]]) == ("ClusterRole", [["nodes"]])
    assert (narrow["kind"], narrow["metadata"]["namespace"]) == ("Role", namespace.name)
    assert [(rule["resources"], rule["resourceNames"]) for rule in narrow["rules"]] == [
        (["secrets"], ["client"])
    ]


def test_it_says_why_a_service_has_no_ready_pod(explain, namespace):
    namespace("create", "service", "clusterip", "shop", "--tcp=80")
    assert "no pod has the labels app=shop" in explain("-n", namespace.name, "svc/shop", "80")["why"]
    namespace("run", "shop", "--labels=app=shop", "--image=localhost/absent:1", "--image-pull-policy=Never")
    wait_until(lambda: "ErrImageNeverPull" in namespace("get", "pod", "shop"), 60, what="a stuck pod")
    assert "container shop: ErrImageNeverPull" in explain("-n", namespace.name, "svc/shop", "80")["why"]


def test_the_role_that_it_prints_is_enough(explain, forward, kubectl, request):
    user = cluster.unique("user")
    before = explain("svc/web", "80", "--as", user)
    assert before["choice"] is None and "the Role below" in before["why"]
    assert {right["resource"]: right["missing"] for right in before["rights"]} == {
        "services": ["list", "watch"],
        "endpointslices.discovery.k8s.io": ["list", "watch"],
        "pods/portforward": ["create"],
    }
    text = forward.run("explain", "svc/web", "80", "--as", user).stdout
    assert "no    create on pods/portforward" in text
    role = yaml.safe_load(text[text.index("# The smallest") :])
    assert role == before["role"]
    role["metadata"]["name"] = user
    request.addfinalizer(
        lambda: kubectl("delete", "--ignore-not-found", f"role/{user}", f"rolebinding/{user}")
    )
    kubectl.apply(role)
    kubectl("create", "rolebinding", user, "--role", user, "--user", user)
    after = wait_until(lambda: (report := explain("svc/web", "80", "--as", user))["choice"] and report)
    assert not any(right["missing"] for right in after["rights"])


def test_with_only_the_right_to_proxy_that_is_the_choice(explain, account):
    report = explain("svc/web", "80", "--protocol=http", "--kubeconfig", account({"services/proxy": "get"}))
    assert outcomes(report) == {("portforward", "forbidden"), ("proxy", None)}
    assert report["choice"] == "proxy" and report["rights"][-1]["held"] == ["get"]
    assert [rule["resourceNames"] for rule in report["role"]["rules"]] == [["web:80"]]


def test_an_apiserver_that_is_away_or_refuses_the_credentials_is_the_whole_answer(explain, tmp_path):
    away = explain("svc/web", "80", "--server", f"https://127.0.0.1:{free_port()}")
    assert "out of reach" in away["why"] and not away["trials"] and away["role"]["rules"]
    (tmp_path / "config").write_text(json.dumps(cluster.kubeconfig({"token": "stale-token"})))
    stale = explain("svc/web", "80", "--kubeconfig", tmp_path / "config")
    assert "log in again" in stale["why"] and "stale-token" not in json.dumps(stale)


def test_it_explains_each_forward_of_a_config_in_its_own_cluster(forward, account, tmp_path):
    web = {"name": "web", "namespace": "default"}
    routes = [
        {"path": "/a", "target": {"name": "app", "port": 81}},
        {"target": {"url": "http://127.0.0.1:1"}},
    ]
    forwards = [
        {"name": "web", "listen": 80, "hostnames": ["web.default.svc"]},
        {"name": "routed", "listen": 0, "protocol": "http", "routes": routes},
        {"name": "gateway", "listen": 0, "protocol": "gateway"},
        *({"name": name, "listen": 0, "target": web | {"cluster": name}} for name in ("narrow", "lost")),
    ]
    clusters = {"narrow": {"kubeconfig": str(account({})), "trusted": True}, "lost": {"kubeconfig": "absent"}}
    file = save(tmp_path / "forward.yaml", {"clusters": clusters, "forwards": forwards})

    every = forward.run("explain", "-f", file, "-o", "json")
    found = json.loads(every.stdout)
    assert [(each["forward"], each["cluster"], each["works"]) for each in found] == [
        ("web", None, True),
        ("routed", None, True),
        ("routed", None, None),
        ("gateway", None, None),
        ("narrow", "narrow", False),
        ("lost", "lost", False),
    ]
    assert (every.status, found[1]["report"]["choice"]) == (1, "proxy")
    assert "cannot" in found[4]["why"] and "absent" in found[5]["why"]

    one, misspelt, mixed, bare = (
        forward.start("explain", *words)
        for words in (["-f", file, "web"], ["-f", file, "wbe"], ["-f", file, "--transport=auto"], [])
    )
    assert [each.wait() for each in (one, misspelt, mixed, bare)] == [0, 2, 2, 2]
    assert one.stdout.endswith("== Summary\n  ok    web: service/web by portforward\n")
    assert "did you mean web?" in misspelt.stderr
    assert "--transport does not go with -f" in mixed.stderr and "Missing argument 'TARGET'" in bare.stderr
