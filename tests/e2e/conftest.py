"""Fixtures for tests on the real cluster; docs/development.md describes them."""

import contextlib
import json

import pytest

from tests.support import cluster, network
from tests.support.process import Forward, Process

# These need a cluster of their own, so they run only where they are named, as by `make ipv6`.
collect_ignore = ["test_ipv6.py"]


@pytest.fixture(scope="session", autouse=True)
def _own_cluster():
    if not cluster.in_cluster():
        pytest.fail(
            "this needs the test cluster: use `make test` or `tests/cluster/cluster exec`", pytrace=False
        )


@contextlib.contextmanager
def _spawner():
    with contextlib.ExitStack() as stack:

        def spawn(*argv, **options):
            process = stack.enter_context(Process(*argv, **options))
            stack.callback(print, process)  # pytest shows it if the test failed
            return process

        yield spawn


@contextlib.contextmanager
def _forwarder():
    with _spawner() as spawn:
        forward = Forward(network.at("near")(spawn))
        yield forward
        for process in forward.started:
            if not {"-v", "-vv", "--verbose"} & set(process.argv):
                assert "Traceback (most recent call last)" not in process.stderr, process.stderr


@contextlib.contextmanager
def _namespace():
    kubectl = cluster.create_namespace()
    yield kubectl
    cluster.delete_namespace(kubectl)


@pytest.fixture(params=["near", "far"])
def near_and_far(request):
    with network.at(request.param):
        yield


@pytest.fixture
def spawn():
    with _spawner() as spawn:
        yield spawn


@pytest.fixture
def forward():
    with _forwarder() as forward:
        yield forward


@pytest.fixture(scope="module")
def module_forward():
    with _forwarder() as forward:
        yield forward


@pytest.fixture(scope="session")
def kubectl(_own_cluster):
    return cluster.Kubectl()


@pytest.fixture
def namespace():
    with _namespace() as kubectl:
        yield kubectl


@pytest.fixture(scope="module")
def module_namespace():
    with _namespace() as kubectl:
        yield kubectl


@pytest.fixture
def account(tmp_path):
    with contextlib.ExitStack() as stack:

        def account(rights, namespace="default", cluster_wide=False):
            kubectl, name = cluster.Kubectl(namespace), cluster.unique("account")
            objects = cluster.account_objects(name, rights, namespace, cluster_wide)
            kubectl.apply(*objects)
            stack.callback(
                kubectl,
                "delete",
                "--wait=false",
                "--ignore-not-found",
                *(f"{o['kind']}/{name}" for o in objects),
            )
            token = kubectl("create", "token", name).strip()
            path = tmp_path / name
            path.write_text(json.dumps(cluster.kubeconfig({"token": token}, namespace)))
            return path

        yield account


@pytest.fixture
def restart():
    yield cluster.restart
    cluster.wait_until_settled()
