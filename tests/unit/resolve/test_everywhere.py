"""A target by label in all namespaces."""

import pytest

import forward
from forward import Target, Tls
from tests.support.apiserver import Apiserver
from tests.support.exchange import web
from tests.support.waiting import wait_until

LABEL = {"role": "metrics"}


def everywhere(**options):
    return Target.service(selector=LABEL, port=80, all_namespaces=True, **options)


def install(api, namespace, port=80):
    """The names are the same in every namespace, as when one chart is installed many times."""
    api.add_pod("prom-0", {8080: web(namespace.encode())}, {"app": "prom"}, namespace=namespace)
    api.add_service("prom", {"app": "prom"}, {port: 8080}, labels=LABEL, namespace=namespace)


@pytest.fixture
def api():
    with Apiserver().in_thread() as api:
        yield api


@pytest.fixture
def cluster(api):
    with forward.sync.connect(kubeconfig=api.kubeconfig()) as cluster:
        yield cluster


def answers(cluster, target, times=24):
    return {cluster.request("GET", target).text for _ in range(times)}


@pytest.mark.parametrize("transport", ["portforward", "proxy"])
def test_requests_spread_over_every_namespace_by_few_watches(api, cluster, transport):
    namespaces = {f"team-{number}" for number in range(12)}
    for namespace in namespaces:
        api.call(install, api, namespace)
    api.call(install, api, "other-port", 81)
    assert answers(cluster, everywhere(transport=transport)) == namespaces
    assert len(api.watches) <= 3


def test_one_keeps_to_its_pod_when_a_namesake_appears_and_moves_when_it_goes(api, cluster):
    api.call(install, api, "b")
    one = everywhere(balance="one")
    assert answers(cluster, one) == {"b"}
    api.call(install, api, "a")
    wait_until(lambda: answers(cluster, everywhere(), 4) == {"a", "b"}, 10, what="the new namespace")
    assert answers(cluster, one) == {"b"}
    api.call(api.delete, "services", "prom", "b")
    wait_until(lambda: answers(cluster, one, 1) == {"a"}, 10, what="the move")


def test_no_match_names_the_labels_that_there_are(api, cluster):
    api.call(install, api, "a")
    with pytest.raises(forward.NotFound, match=r"role=metric in any namespace; .*role=metrics"):
        cluster.request("GET", Target.service(selector="role=metric", all_namespaces=True))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: everywhere(token_file="token"), "would receive it"),
        (lambda: everywhere(scheme="https", tls=Tls(cert_file="tls.crt")), "would receive it"),
        (lambda: everywhere(scheme="https", tls=Tls(secret="client")), "would receive it"),
        (lambda: everywhere(namespace="a"), "not both"),
        (lambda: Target.service("prom", all_namespaces=True), "only a label"),
        (lambda: Target.node(selector="a=b", all_namespaces=True), "in no namespace"),
    ],
)
def test_what_does_not_go_with_it_is_refused(make, message):
    with pytest.raises(forward.ConfigError, match=message):
        make()
